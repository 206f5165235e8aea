"""Real providers' exchanges, read by reinlog and by the official SDKs."""

import json
import random
import re

import anthropic
import openai
import pytest
from double import Raw
from helpers import SHARED, needs_shared

from reinlog.budget.bounds import PromptSize, media_bound, prompt_size
from reinlog.events import Media, encode
from reinlog.models.anthropic import AnthropicAssembler
from reinlog.models.faults import ModelFault
from reinlog.models.openai_reply import OpenAIAssembler

pytestmark = needs_shared("data/wire")
RECORDINGS = {path.stem: json.loads(path.read_text()) for path in sorted((SHARED / "data/wire").glob("*.json"))}
IN_STREAM_ERRORS = ["groq--tool-use-failed-error-streaming-0", "openrouter--stream-error-0"]
FAILURES = [name for name, r in RECORDINGS.items() if r["status"] != 200 or name in IN_STREAM_ERRORS]
REPLIES = [name for name, r in RECORDINGS.items() if name not in FAILURES and "count" not in r["api"]]


def is_stream(recording):
    return "event-stream" in recording["content_type"]


def assemble(recording, rng=None):
    body, shown = recording["response_text"].encode(), []
    assembler = (OpenAIAssembler if recording["api"] == "openai-chat" else AnthropicAssembler)(shown.append)
    position = 0
    while position < len(body):
        size = rng.choice([1, 3, 50, 4000]) if rng else len(body)
        assembler.feed(body[position : position + size])
        position += size
    return assembler.finish(), "".join(shown)


def by_anthropic_sdk(recording, url):
    with anthropic.Anthropic(base_url=url, api_key="dummy") as client:
        request = {"model": "m", "max_tokens": 10**4, "messages": [{"role": "user", "content": "x"}]}
        if is_stream(recording):
            with client.beta.messages.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = client.beta.messages.create(**request)
    passes = [message.usage, *(part for part in message.usage.iterations or () if part.type == "compaction")]
    prompt = sum(
        u.input_tokens + (u.cache_read_input_tokens or 0) + (u.cache_creation_input_tokens or 0) for u in passes
    )
    return {
        "text": "".join(block.text for block in message.content if block.type == "text"),
        "calls": [(block.name, block.input) for block in message.content if block.type == "tool_use"],
        "tokens": (prompt, sum(u.output_tokens for u in passes), sum(u.cache_read_input_tokens or 0 for u in passes)),
        "blocks": [block.type for block in message.content],
        "signatures": [block.signature for block in message.content if block.type == "thinking"],
        "citations": [len(block.citations or ()) for block in message.content if block.type == "text"],
        "stop": message.stop_reason,
    }


def by_openai_sdk(recording, url):
    """The SDK decodes the frames. Its own accumulator fails on several gateways, so the pieces are joined here."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="dummy") as client:
        request = {"model": "m", "max_tokens": 10**4, "messages": [{"role": "user", "content": "x"}]}
        answer = client.chat.completions.create(**request, stream=is_stream(recording))
        chunks = [chunk.to_dict(warnings=False) for chunk in (answer if is_stream(recording) else [answer])]
    deltas = [choice.get("delta") or choice.get("message") or {} for chunk in chunks for choice in chunk["choices"]]
    calls = []
    for piece in (piece["function"] for delta in deltas for piece in delta.get("tool_calls") or ()):
        if piece.get("name"):
            calls.append([piece["name"], ""])
        calls[-1][1] += piece.get("arguments") or ""
    usage = [found for c in chunks if (found := c.get("usage") or (c.get("x_groq") or {}).get("usage"))][-1]
    text = "".join(delta["content"] for delta in deltas if isinstance(delta.get("content"), str))
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return {
        "text": re.sub(r"(?s)^\s*<think>.*?</think>\s*", "", text),
        "calls": [(name, json.loads(arguments or "{}")) for name, arguments in calls],
        "tokens": (usage["prompt_tokens"], usage["total_tokens"] - usage["prompt_tokens"], cached),
    }


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_reads_as_the_official_sdk_reads_it_however_it_is_split(name, provider):
    recording = RECORDINGS[name]
    provider.script = [Raw(recording["response_text"], 200, recording["content_type"])]
    expected = (by_openai_sdk if recording["api"] == "openai-chat" else by_anthropic_sdk)(recording, provider.url)
    for rng in (None, random.Random(name)):
        reply, shown = assemble(recording, rng)
        ours = {
            "text": "".join(block["text"] for block in reply.content if block["type"] == "text"),
            "calls": [(block["name"], block["input"]) for block in reply.content if block["type"] == "tool_use"],
            "tokens": (reply.usage.prompt, reply.usage.output, reply.usage.cache_read),
            "blocks": [block["type"] for block in reply.content],
            "signatures": [block.get("signature") for block in reply.content if block["type"] == "thinking"],
            "citations": [len(block.get("citations") or ()) for block in reply.content if block["type"] == "text"],
            "stop": reply.stop_reason,
        }
        assert {key: ours[key] for key in expected} == expected
        assert shown == expected["text"]
        assert (reply.stop_reason == "tool_use") == bool(expected["calls"])


@pytest.mark.parametrize("name", [name for name in REPLIES if is_stream(RECORDINGS[name])])
def test_a_stream_cut_anywhere_is_a_fault_or_the_whole_reply(name):
    recording, rng = RECORDINGS[name], random.Random(name)
    whole, text = assemble(recording)[0], recording["response_text"]
    for end in [*rng.sample(range(len(text)), 15), *range(len(text) - 600, len(text), 37)]:
        try:
            reply = assemble(recording | {"response_text": text[: max(end, 0)]})[0]
        except (ModelFault, ValueError):
            continue
        assert (reply.content, reply.usage) == (whole.content, whole.usage)


@pytest.mark.parametrize("name", FAILURES)
async def test_an_error_reaches_the_user_and_gets_the_right_treatment(name, make_agent, quick_retries):
    recording = RECORDINGS[name]
    answer = Raw(recording["response_text"], recording["status"], recording["content_type"])
    model = "openai:gpt-4o" if recording["api"] == "openai-chat" else "claude-sonnet-5-6"
    agent = make_agent(lambda body: answer, model=model, retry_timeout=0.001)
    result = await agent.run("go", session_id="s")
    message = json.loads(re.search(r'"message": ?("(?:[^"\\]|\\.)*")', recording["response_text"])[1])
    assert result.subtype == "error_during_execution"
    assert message.rstrip(".") in result.errors[0]
    kinds = {"context-length": "overflow", "tool-use-failed": "misfire", "errors-raised": "transient", "": "fatal"}
    failures = [event.kind for event in await agent.history("s") if event.type == "model_failed"]
    assert set(failures) == {next(kind for hint, kind in kinds.items() if hint in name)}


@pytest.mark.parametrize("name", REPLIES)
async def test_a_reply_goes_back_in_the_next_request(name, make_agent, provider):
    recording = RECORDINGS[name]
    provider.strict = False  # the signatures are not the double's own
    model = "openai:gpt-4o" if recording["api"] == "openai-chat" else "claude-sonnet-5-6"
    answer = Raw(recording["response_text"], 200, recording["content_type"])
    agent = make_agent(answer, "ok", "ok", model=model, max_budget_usd=None, context_window=10**6)
    await agent.run("go", session_id="s")
    assert (await agent.run("and then", session_id="s")).subtype == "success"
    reply, sent = assemble(recording)[0], provider.requests[1]["messages"]
    if reply.stop_reason == "refusal":
        assert len(sent) == 1
    elif model.startswith("claude"):
        assert sent[1]["content"] == [b for b in reply.content if b["type"] != "text" or b["text"].strip()]
    else:
        for field in ("reasoning_content", "reasoning_details", "extra_content"):
            assert sent[1].get(field) == reply.extra.get(field)


def is_bounded(recording):
    """Provider-side tools and files fetched by URL are what a cap refuses."""
    request = recording["request"] or {"mcp_servers": 1}
    own_tools = all("input_schema" in t or "function" in t for t in request.get("tools", ()))
    by_provider = re.search(r'"(defer_loading|mcp_servers|url)"|compound', json.dumps(request))
    return own_tools and not by_provider


def test_the_bound_covers_every_recorded_prompt():
    checked = 0
    for name in (name for name in REPLIES if is_bounded(RECORDINGS[name])):
        request = RECORDINGS[name]["request"]
        images = media_bound(Media("", "", pixels=1), request["model"]) * json.dumps(request).count('"image"')
        bound = prompt_size(PromptSize(0, 0), len(encode(request)), images).bound
        assert assemble(RECORDINGS[name])[0].usage.prompt <= bound, name
        checked += 1
    assert checked >= 45


@pytest.mark.parametrize(
    ("name", "subtype"), [("with-tool-search-replay-0", "success"), ("error-0", "error_max_budget_usd")]
)
async def test_a_count_is_used_and_a_failed_one_is_done_without(name, subtype, make_agent, provider):
    recording = RECORDINGS[f"anthropic--count-tokens-{name}"]
    provider.counts_tokens = Raw(recording["response_text"], recording["status"], recording["content_type"])
    assert (await make_agent("ok", max_budget_usd=0.2).run("word " * 30_000)).subtype == subtype
