import asyncio
import base64
import gzip
import io
import itertools
import json
import os
import random
import signal
import subprocess
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import aiohttp
import anthropic
import openai
import pytest
from double import Raw, Refuse, Say, use
from helpers import ROOT, SHARED, free_port, needs_shared, program, result_count, trace_of
from test_attachments import picture

from reinlog.budget.money import to_pico
from reinlog.insight.analysis import analyze
from reinlog.insight.proxy.caps import SharedCap
from reinlog.insight.proxy.server import Proxy
from reinlog.insight.trace import Reading
from reinlog.journal import open_store
from reinlog.models.endpoint import resolve_endpoint

KEY, MODEL = "sk-MARKER-key", "claude-sonnet-5-6"
TOOLS = [{"name": "lookup", "description": "Look.", "input_schema": {"type": "object"}}]
HELLO = {"model": MODEL, "max_tokens": 2000, "stream": True, "messages": [{"role": "user", "content": "go"}]}


class Running:
    def __init__(self, upstream):
        self.upstream, self.store, self.proxy = upstream, open_store(), None

    async def start(self, total=None, per_session=None):
        upstreams = {
            format: resolve_endpoint(format, self.upstream, None, {}, {}) for format in ("anthropic", "openai")
        }
        cap = SharedCap(*(None if dollars is None else to_pico(dollars) for dollars in (total, per_session)))
        self.proxy = Proxy(self.store, upstreams, cap, {}, "theirs", lambda *_: None)
        self.url = f"http://127.0.0.1:{await self.proxy.start(0)}"

    async def post(self, body, path="/v1/messages", **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        async with aiohttp.request(
            "POST", self.url + path, data=io.BytesIO(data), headers={"x-api-key": KEY} | headers
        ) as response:
            return response.status, await response.read()

    async def sessions(self):
        await asyncio.sleep(0.02)  # a reply is saved after it has been passed on
        return [await self.store.events(info.session_id) for info in reversed(await self.store.sessions(limit=999))]

    async def report(self):
        return analyze([trace_of("s", events) for events in await self.sessions()], Reading(detailed=True))


@pytest.fixture
async def proxy(provider):
    running = Running(provider.url)
    yield running
    await running.proxy.close()
    await running.store.close()


async def anthropic_agent(url, steps=99, edit=lambda messages: messages, result="value", prompt="go"):
    messages = [{"role": "user", "content": prompt}]
    async with anthropic.AsyncAnthropic(base_url=url, api_key=KEY) as client:
        for _ in range(steps):
            async with client.messages.stream(
                model=MODEL, max_tokens=2000, tools=TOOLS, messages=edit(messages)
            ) as stream:
                reply = await stream.get_final_message()
            if not (calls := [block for block in reply.content if block.type == "tool_use"]):
                return reply.content[-1].text
            results = [
                {"type": "tool_result", "tool_use_id": call.id, "content": f"{result} {call.input}"} for call in calls
            ]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return None


async def openai_agent(url):
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "go"}]
    request = {"model": MODEL, "max_tokens": 2000, "stream_options": {"include_usage": True}}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        while True:
            async with client.chat.completions.stream(**request, messages=messages) as stream:
                message = (await stream.get_final_completion()).choices[0].message
            if not message.tool_calls:
                return message.content
            messages += [
                message.to_dict(),
                *({"role": "tool", "tool_call_id": c.id, "content": "value"} for c in message.tool_calls),
            ]


@pytest.mark.parametrize("agent", [anthropic_agent, openai_agent])
async def test_a_python_agents_loop_is_recorded_as_one_session_and_found(agent, proxy, provider):
    provider.script = [Refuse(529, headers={"retry-after-ms": "1"}), *[use("lookup", key="a")] * 17, "done"]
    await proxy.start()
    assert await agent(proxy.url) == "done"
    analysis = await proxy.report()
    assert (len(analysis.sessions), analysis.total_cost_usd) == (1, float(provider.meter.bill))
    assert [(finding.kind, finding.steps) for finding in analysis.findings if finding.kind != "cache_miss"] == [
        ("loop", list(range(1, 18))),
        ("failed_call", [1]),
    ]
    assert KEY in str(provider.headers[-1])


async def test_identical_agents_at_once_get_a_session_each_and_each_message_is_stored_once(proxy, provider):
    provider.script = lambda body: use("lookup", key=result_count(body)) if result_count(body) < 10 else "done"
    await proxy.start()
    await asyncio.gather(*(anthropic_agent(proxy.url, result=f"BULK {KEY}") for _ in range(5)))
    sessions = await proxy.sessions()
    assert [repr(events).count("BULK") for events in sessions] == [10] * 5
    assert "MARKER" not in repr(sessions)


async def test_a_sliding_window_stays_one_session_and_is_named_as_the_cause_of_cache_misses(proxy, provider):
    def window(messages):
        *earlier, last = [messages[0], *messages[1:][-4:]]
        blocks = last["content"] if isinstance(last["content"], list) else [{"type": "text", "text": last["content"]}]
        return [*earlier, last | {"content": [blocks[0] | {"cache_control": {"type": "ephemeral"}}]}]

    provider.script = [*(Say(calls=[use("lookup", key=n)], think=False) for n in range(8)), "done"]
    await proxy.start()
    await anthropic_agent(proxy.url, edit=window, result="BULK" + " x" * 2000)
    (events,) = await proxy.sessions()
    assert (repr(events).count("BULK"), [event.imported for event in events if getattr(event, "imported", ())]) == (
        8,
        [],
    )
    assert "the client changed its history: message 2" in (await proxy.report()).findings[0].title


async def test_a_chat_that_began_before_the_proxy_is_taken_in_once(proxy, provider):
    provider.script, history = [Say("b", think=False), Say("c", think=False)], []
    await proxy.start()
    for words, answer in (("one", "a"), ("two", "b"), ("three", "c")):
        history.append({"role": "user", "content": words})
        if answer != "a":
            await proxy.post(HELLO | {"messages": history})
        history.append({"role": "assistant", "content": answer})
    (events,) = await proxy.sessions()
    assert [len(event.imported) for event in events if event.type == "generation_started"] == [0, 2]
    assert [event.text for event in events if event.type == "user_message"] == ["two", "three"]


@needs_shared("data/wire")
async def test_every_recording_passes_byte_for_byte(proxy, provider):
    provider.strict = False
    await proxy.start()
    replies = 0
    for path in sorted((SHARED / "data/wire").glob("*.json")):
        recording = json.loads(path.read_text())
        if recording["request"] and "count" not in recording["api"]:
            provider.script = [Raw(recording["response_text"], recording["status"], recording["content_type"])]
            sent = json.dumps(recording["request"], indent=1).encode()
            route = "/v1/chat/completions" if recording["api"] == "openai-chat" else "/v1/messages"
            assert await proxy.post(sent, route) == (recording["status"], recording["response_text"].encode())
            assert provider.raw[-1] == sent
            replies += recording["status"] == 200
    assert sum(not step.error for step in (await proxy.report()).steps) == replies - 2  # two streams end in an error


async def test_bytes_pass_as_they_stream_and_a_cut_is_passed_on_as_one(proxy, provider):
    provider.script = [Say("Never finished, this", fault="stall"), Say("Half of a reply", fault="drop")]
    await proxy.start()
    async with aiohttp.request("POST", f"{proxy.url}/v1/messages", json=HELLO) as response:
        await response.content.readuntil(b"text_delta")
    with pytest.raises(aiohttp.ClientPayloadError):
        await proxy.post(HELLO)
    analysis = await proxy.report()
    assert (analysis.total_cost_usd, analysis.unconfirmed_cost_usd >= provider.meter.bill) == (0, True)


@pytest.mark.parametrize("seed", range(8))
async def test_agents_that_race_for_the_cap_never_pass_it(seed, proxy, provider):
    rng, keys = random.Random(seed), itertools.count()
    cap, provider.meter.bytes_per_token = Decimal(rng.randrange(5, 60)) / 100, rng.choice([1, 4])
    provider.script = lambda body: Say(
        calls=[use("lookup", key=next(keys))], tokens=rng.choice([50, body["max_tokens"]]), pause=0.002
    )
    await proxy.start(total=cap)
    endings = await asyncio.gather(
        *(anthropic_agent(proxy.url, result="字" * rng.randrange(900)) for _ in range(10)), return_exceptions=True
    )
    assert all(error.status_code == 402 and "--max-budget-usd" in error.message for error in endings)
    assert cap - Decimal("0.06") < provider.meter.bill <= cap
    assert (await proxy.report()).total_cost_usd == float(provider.meter.bill)


async def test_a_cap_for_each_conversation(proxy, provider):
    provider.script = lambda body: Say(calls=[use("lookup", key=1)], tokens=1000)
    await proxy.start(per_session=0.05)
    for _ in range(2):
        with pytest.raises(anthropic.APIStatusError, match="max-session-usd"):
            await anthropic_agent(proxy.url)
    assert [0.025 < session.cost_usd <= 0.05 for session in (await proxy.report()).sessions] == [True, True]


async def test_under_a_cap_what_cannot_be_bounded_is_refused_and_a_missing_limit_is_set(proxy, provider):
    def image(source):
        return HELLO | {"messages": [{"role": "user", "content": [{"type": "image", "source": source}]}]}

    await proxy.start(total=1)
    search = {"type": "web_search_20250305", "name": "web_search"}
    for body in (
        HELLO | {"tools": [search]},
        HELLO | {"model": "house"},
        HELLO | {"n": 3},
        HELLO | {"fallbacks": [{"model": "claude-opus-5-5"}]},
        HELLO | {"modalities": ["text", "audio"]},
        chat(
            [
                {
                    "type": "document",
                    "source": {"type": "content", "content": [{"type": "image", "source": {"url": "u"}}]},
                }
            ]
        ),
        image({"type": "url", "url": "https://a.example"}),
    ):
        assert (await proxy.post(body))[0] == 402
    assert [(await proxy.post(*request))[0] for request in ((HELLO, "/v1/responses"), (b"{not json",))] == [402, 400]
    assert provider.requests == []
    provider.script = ["ok", "ok"]
    await proxy.post(
        image(
            {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture() + bytes(900_000)).decode()}
        )
    )
    await proxy.post({"model": "gpt-4o", "messages": HELLO["messages"]}, "/chat/completions")
    assert (provider.requests[0]["max_tokens"], provider.requests[1]["max_completion_tokens"]) == (2000, 16_000)
    assert (
        await proxy.post(
            {"model": MODEL, "messages": HELLO["messages"]}, "/v1/messages/count_tokens", **{"anthropic-version": "1"}
        )
    )[0] == 200
    assert (await proxy.post(HELLO, origin="https://page.example"))[0] == 403


def chat(*texts):
    roles = itertools.cycle(("user", "assistant"))
    return HELLO | {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


async def test_chats_that_end_alike_are_kept_apart_even_when_the_client_edits_replies(proxy, provider):
    provider.script = lambda body: Say("OK", think=False)
    await proxy.start()
    for count, names in ((1, "ab"), (3, "ab"), (5, "ba"), (7, "ab")):
        for name in names:
            await proxy.post(chat(*[name, "OK", "yes", "OK", f"{name}3", "edited", f"{name}4"][:count]))
    prompts = [[event.text for event in events if event.type == "user_message"] for events in await proxy.sessions()]
    assert sorted(prompts) == [["a", "yes", "a3", "a4"], ["b", "yes", "b3", "b4"]]


async def test_the_cap_counts_an_earlier_message_that_has_grown(proxy, provider):
    def first(size):
        return [{"type": "text", "text": "go"}, {"type": "search_result", "content": "x" * size}]

    provider.strict, provider.script = False, [Say("OK", think=False)]
    await proxy.start(total=0.05)
    assert (await proxy.post(chat(first(1))))[0] == 200
    assert (await proxy.post(chat(first(500_000), "OK", "more")))[0] == 402


async def test_under_a_cap_a_reply_without_usage_keeps_its_whole_reservation(proxy, provider):
    frame = {"choices": [{"index": 0, "delta": {"content": "OK"}, "finish_reason": "stop"}]}
    provider.script = lambda body: Raw(f"data: {json.dumps(frame)}\n\ndata: [DONE]\n\n", 200, "text/event-stream")
    await proxy.start(total=0.05)
    assert 402 in [(await proxy.post(chat(str(n)), "/v1/chat/completions"))[0] for n in range(5)]


async def test_an_idle_conversation_goes_on_unless_it_was_deleted(proxy, provider, monkeypatch):
    monkeypatch.setattr("reinlog.insight.proxy.conversations._IDLE_SECONDS", 0.01)
    provider.script = lambda body: Say("OK", think=False)
    await proxy.start()
    for texts in (["a"], ["a", "OK", "b"]):
        await proxy.post(chat(*texts) | {"tools": [TOOLS[0] | {"description": KEY}]})
        await asyncio.sleep(0.2)
    assert "MARKER" not in repr(await proxy.sessions())
    (only,) = await proxy.store.sessions(limit=9)
    await proxy.store.delete(only.session_id)
    assert ((await proxy.post(chat("a", "OK", "b", "OK", "c")))[0], len(await proxy.sessions())) == (200, 1)


async def test_an_upstream_that_is_down_costs_nothing(proxy):
    proxy.upstream = f"http://127.0.0.1:{free_port()}"
    await proxy.start(total=1)
    assert ((await proxy.post(HELLO))[0], (await proxy.report()).unconfirmed_cost_usd) == (502, 0)


@contextmanager
def command(cli, provider):
    with cli.start(
        "proxy", "--port", "0", "--upstream", provider.url, "--max-budget-usd", "1", "--name", "node"
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(), "Traceback" in process.stderr.read()) == (0, False)


def test_node_agents_need_only_a_base_url(cli, provider):
    if not (ROOT / "tests/node/node_modules").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `npm install` in tests/node")
    provider.script = [use("lookup", key="a"), use("lookup", key="b"), "done"] * 2
    with command(cli, provider) as url:
        settings = {
            "ANTHROPIC_BASE_URL": url,
            "OPENAI_BASE_URL": f"{url}/v1",
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_API_KEY": KEY,
        }
        done = subprocess.run(
            [program("node"), ROOT / "tests/node/agent.js"], env=os.environ | settings, capture_output=True, text=True
        )
    assert done.stdout == "done done\n", done.stderr
    sessions = json.loads(cli("sessions", "--json").stdout)
    assert [(one["agent"], one["status"], one["turns"]) for one in sessions] == [("node", "success", 3)] * 2
    assert json.loads(cli("cost", "--json").stdout)["total_cost_usd"] == float(provider.meter.bill)
    assert b"MARKER" not in Path(".reinlog/journal.db").read_bytes()
    assert "lookup" in cli("show", sessions[0]["session_id"]).stdout


@pytest.mark.parametrize(
    ("route", "given", "sent"), [("messages", 0, 0), ("chat/completions", 0, 16_000), ("chat/completions", -1, 16_000)]
)
async def test_under_a_cap_a_limit_that_means_none_is_set(route, given, sent, proxy, provider):
    provider.strict, provider.script = False, [Raw("{}", 400, "application/json")]
    await proxy.start(total=1)
    await proxy.post(HELLO | {"max_tokens": given}, f"/v1/{route}")
    assert provider.requests[0]["max_tokens"] == sent


async def test_a_request_past_a_limit_is_refused_and_not_sent(proxy, provider, monkeypatch):
    monkeypatch.setattr("reinlog.insight.proxy.server.MAX_REQUEST_BYTES", 12 << 20)
    await proxy.start(total=1)
    packed = {"content-encoding": "gzip"}
    for body, headers, expected in (
        (gzip.compress(bytes(13 << 20)), packed, (413, "larger than 12 MB")),
        (b"not gzip", packed, (400, "cannot be decoded")),
        (b"[" * 10_000_001, {}, (413, "JSON values")),
        (b'{"model": "m", "messages": ' + b"[" * 100_000, {}, (400, "cannot read")),
        (b'{"\xff": 1, "model": "gpt-4o", "messages": [{"role": "user"}]}', {}, (400, "UTF-8")),
    ):
        status, answer = await proxy.post(body, **headers)
        assert (status, expected[1] in json.loads(answer)["error"]["message"]) == (expected[0], True)
    assert provider.requests == []


async def test_a_key_stays_out_of_arguments_that_cannot_be_read(proxy, provider):
    call = {"id": "c", "function": {"name": "lookup", "arguments": "{" + KEY}}
    reply = {"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    provider.strict, provider.script = False, [Raw(json.dumps(reply), 200, "application/json")]
    await proxy.start()
    await proxy.post(HELLO, "/v1/chat/completions")
    assert ("{[redacted]" in (recorded := repr(await proxy.sessions())), "MARKER" in recorded) == (True, False)
