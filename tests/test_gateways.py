import json

import anthropic
import openai
import pytest
from double import Raw, Say, use
from double.streams import frame
from helpers import last_message, lookup, of_type, text_of

from reinlog import ConfigError
from reinlog.models.endpoint import resolve_endpoint

USAGE = {"prompt_tokens": 50, "completion_tokens": 5}
DONE = "data: [DONE]\n\n"


def chunks(*deltas, finish="stop"):
    frames = [frame({"choices": [{"index": 0, "delta": delta}]}) for delta in deltas]
    return "".join(frames) + frame({"choices": [{"delta": {}, "finish_reason": finish}], "usage": USAGE}) + DONE


def piece(arguments, name=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


A, B = '{"key":"a"}', '{"key":"b"}'
TWO_CALLS = {
    "one index, own ids": [piece(A, "lookup", index=0, id="x"), piece(B, "lookup", index=0, id="y")],
    "one index, no ids": [piece(A, "lookup", index=0, id=""), piece(B, "lookup", index=0, id="")],
    "one index, one id": [piece(A, "lookup", index=0, id="x"), piece(B, "lookup", index=0, id="x")],
    "no index": [piece("", "lookup", id="x"), piece(A), piece(B[:4], "lookup", id="y"), piece(B[4:])],
    "one index, in pieces": [
        piece("", "lookup", index=0),
        piece(A, index=0),
        piece("", "lookup", index=0),
        piece(B, index=0),
    ],
    "interleaved": [
        piece(A[:3], "lookup", index=0),
        piece(B[:3], "lookup", index=1),
        piece(A[3:], index=0),
        piece(B[3:], index=1),
    ],
    "interleaved by id": [
        *(piece(A[:3], "lookup", index=0, id="x"), piece(B[:3], "lookup", index=0, id="y")),
        *(piece(A[3:], index=0, id="x"), piece(B[3:], index=0, id="y")),
    ],
    "name and id on every piece": [
        *(piece(part, "lookup", index=0, id="x") for part in ("", A[:5], A[5:], "")),
        piece(B, "lookup", index=1, id="y"),
    ],
    "objects and double encoding": [piece({"key": "a"}, "lookup", index=0), piece(json.dumps(B), "lookup", index=1)],
}


@pytest.mark.parametrize("habit", TWO_CALLS)
async def test_calls_under_finish_reason_stop_with_any_numbering(habit, make_agent):
    reply = Raw(chunks(*TWO_CALLS[habit]))
    result = await make_agent(reply, reply, "done", model="openai:gpt-4o", tools=[lookup]).run("go")
    assert [call.output for call in result.tool_calls] == ["value of a", "value of b"] * 2
    assert len({call.call_id for call in result.tool_calls}) == 4


async def test_ids_that_are_empty_or_reused_each_turn(make_agent, model):
    turns = [[use("lookup", key=f"{n}{call_id}") | {"id": call_id} for call_id in ("", "same")] for n in range(3)]
    result = await make_agent(*turns, "done", model=model, tools=[lookup]).run("go")
    assert (result.subtype, len({call.call_id for call in result.tool_calls})) == ("success", 6)


async def test_a_session_moves_between_formats_with_legal_ids_and_no_foreign_thinking(make_agent, provider):
    odd = [use("lookup", key=key) | {"id": f"functions.lookup:{key}"} for key in "01"]
    await make_agent(odd, "one", model="openai:gpt-4o", tools=[lookup]).run("go", session_id="s")
    assert "functions.lookup:0" in text_of(provider.requests[1])
    for model in ("claude-sonnet-5-6", "claude-opus-5-6", "openai:gpt-4o"):
        agent = make_agent(use("lookup", key=model), "next", model=model, tools=[lookup])
        assert (await agent.run("again", session_id="s")).subtype == "success"
        assert "value of 0" in text_of(provider.requests[-2])
        assert "thinking" not in text_of(provider.requests[-2])


FRAMINGS = {
    "windows line ends": lambda body: body.replace("\n", "\r\n"),
    "no space": lambda body: body.replace("data: ", "data:"),
    "comments and a mark": lambda body: "\ufeff: hello\n\n" + body.replace("\n\n", "\n\n: ping\n\n"),
    "no blank lines": lambda body: body.replace("\n\n", "\n"),
    "several data lines": lambda body: body.replace('"choices":', '\ndata: "choices":'),
    "no final newline": str.rstrip,
    "no [DONE]": lambda body: body.removesuffix(DONE),
}


@pytest.mark.parametrize("framing", FRAMINGS)
async def test_any_legal_framing_gives_the_same_text(framing, make_agent):
    body = FRAMINGS[framing](chunks({"content": "Xin "}, {"content": "chào\u2028!"}))
    result = await make_agent(Raw(body, content_type="text/plain"), model="openai:gpt-4o").run("go")
    assert (result.result, result.usage["input_tokens"]) == ("Xin chào\u2028!", 50)


async def test_plain_json_is_accepted_for_a_streamed_request(make_agent):
    message = {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn", "usage": {"input_tokens": 9}}
    assert (await make_agent(Raw(json.dumps(message))).run("go")).result == "a"
    completion = {"choices": [{"message": {"content": "b"}, "finish_reason": ""}], "usage": USAGE}
    assert (await make_agent(Raw(json.dumps(completion, indent=2)), model="openai:gpt-4o").run("go")).result == "b"


@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        (["<th", "ink>hm", "</thi", "nk>\n\n", "Yes"], "Yes"),
        (["<", "b>Yes"], "<b>Yes"),
        (["<"], "<"),
        (["a <think>"], "a <think>"),
    ],
)
async def test_leading_think_tags_are_not_part_of_the_answer(pieces, text, make_agent):
    agent = make_agent(Raw(chunks(*({"content": part} for part in pieces))), model="openai:gpt-4o")
    events = [event async for event in agent.stream("go")]
    assert "".join(event.text for event in of_type(events, "text_delta")) == events[-1].result == text


async def test_unknown_blocks_and_fields_go_back_unchanged(make_agent, provider):
    block = {"type": "hologram", "data": {"deep": [1, None]}}
    await make_agent(
        Say(calls=[use("lookup", key="a") | {"caller": {"type": "direct"}}], blocks=[block]), "ok", tools=[lookup]
    ).run("go")
    assert provider.requests[1]["messages"][1]["content"][1] == block
    assert provider.requests[1]["messages"][1]["content"][2]["caller"] == {"type": "direct"}

    details = [
        {"reasoning_details": [{"type": "reasoning.text", "index": 0, **part}]}
        for part in ({"text": "a"}, {"text": "b", "signature": "s"})
    ]
    reply = chunks(*details, {"novelty": 7}, piece(A, "lookup", index=0, id="x", extra_content={"sig": "z"}))
    await make_agent(Raw(reply), "ok", model="openai:gpt-4o", tools=[lookup]).run("go")
    sent = provider.requests[3]["messages"][1]
    assert sent["reasoning_details"] == [{"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}]
    assert (sent["novelty"], sent["tool_calls"][0]["extra_content"]) == (7, {"sig": "z"})


async def test_lone_surrogates_from_anyone_break_nothing(make_agent, provider):
    def broken() -> str:
        return "half \ud83d"

    reply = chunks({"content": "X"}, piece("{}", "broken", index=0, id="x")).replace('"X"', '"a\\ud83d"')
    result = await make_agent(Raw(reply), "ok", model="openai:gpt-4o", tools=[broken], system="\udcff").run("go \udc80")
    assert result.subtype == "success"
    assert "half \ufffd" in last_message(provider)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
async def test_a_base_url_works_with_or_without_v1_for_any_model_name(suffix, make_agent, provider):
    for model in ("anthropic:deepseek-v3.2", "openai:claude-sonnet-5-6", "qwen3:8b"):
        assert (await make_agent("ok", model=model, base_url=provider.url + suffix).run("go")).result == "ok"
    assert provider.paths == ["/v1/messages", "/v1/chat/completions", "/v1/messages"]
    assert [request["model"] for request in provider.requests] == ["deepseek-v3.2", "claude-sonnet-5-6", "qwen3:8b"]


@pytest.mark.parametrize(
    ("base", "url"),
    [
        ("https://g.example/v1beta/openai/", "https://g.example/v1beta/openai/chat/completions"),
        ("https://g.example/api/paas/v4", "https://g.example/api/paas/v4/chat/completions"),
        ("https://g.example/d/chat/completions?api-version=1", "https://g.example/d/chat/completions?api-version=1"),
    ],
)
def test_other_shapes_of_base_url(base, url):
    assert resolve_endpoint("openai", base, "key", {}, {}).url == url


def test_each_makers_own_host_gets_what_its_sdk_sends():
    with anthropic.Anthropic(api_key="key") as theirs:
        ours = resolve_endpoint("anthropic", None, "key", {}, {})
        assert ours.url == str(theirs.base_url.join("/v1/messages"))
        assert ours.headers["anthropic-version"] == theirs.default_headers["anthropic-version"]
        assert (ours.headers["authorization"], "x-api-key" in ours.headers) == (
            theirs.auth_headers["Authorization"],
            False,
        )
    with openai.OpenAI(api_key="key") as theirs:
        assert resolve_endpoint("openai", None, "key", {}, {}).url == str(theirs.base_url.join("chat/completions"))


async def test_a_gateway_gets_the_older_headers_and_the_users_own(make_agent, provider):
    await make_agent("ok", headers={"X-Team": "night"}).run("go")
    sent = provider.headers[0]
    assert (sent["anthropic-version"], sent["x-api-key"], sent["x-team"]) == ("2023-06-01", "dummy", "night")


async def test_sampling_settings_reach_the_request(make_agent, provider):
    await make_agent("ok", effort="low", thinking="adaptive", max_tokens=777).run("go")
    await make_agent("ok", model="claude-haiku-4-5", thinking=2000, temperature=1).run("go")
    await make_agent("ok", model="openai:gpt-5.6-sol", effort="high").run("go")
    new, old, other = provider.requests
    assert (new["output_config"], new["thinking"], new["max_tokens"]) == ({"effort": "low"}, {"type": "adaptive"}, 777)
    assert (old["thinking"], old["temperature"]) == ({"type": "enabled", "budget_tokens": 2000}, 1)
    assert (other["reasoning_effort"], other["max_completion_tokens"]) == ("high", 16_000)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.2},
        {"thinking": 2000},
        {"thinking": "disabled"},
        {"effort": "low", "model": "claude-haiku-4-5-20251001"},
        {"temperature": 0.2, "model": "claude-haiku-4-5", "base_url": None},
    ],
)
def test_settings_that_a_model_refuses_are_caught_first(settings, make_agent):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        make_agent(**settings)
