"""Whatever a provider sends, the run ends with a result and its session can go on."""

import json

import pytest
from double import Raw, streams
from helpers import lookup, of_type
from mutations import altered, damaged, rounds

from reinlog.cli.terminal import as_json

USAGE = {"input": 20, "output": 9, "cache_read": 3, "cache_write": 2}
CONTENT = [
    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
    {"type": "text", "text": "Xin chào bạn"},
    {"type": "tool_use", "id": "c1", "name": "lookup", "input": '{"key": "a"}'},
]
WHOLE = {
    "claude-sonnet-5-6": {
        "content": [*CONTENT[:2], CONTENT[2] | {"input": {"key": "a"}}],
        "stop_reason": "tool_use",
        "stop_details": {"explanation": "none"},
        "usage": {"input_tokens": 20, "output_tokens": 9, "iterations": [{"type": "advisor_message", "model": "m"}]},
    },
    "openai:claude-sonnet-5-6": {
        "choices": [
            {
                "finish_reason": "tool_calls",
                "message": {
                    "content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"text": "<think>a</think>b"}],
                    "refusal": None,
                    "reasoning_details": [{"type": "reasoning.text", "text": "a"}, {"type": "reasoning.text"}],
                    "tool_calls": [{"id": "c1", "function": {"name": "lookup", "arguments": '{"key": "a"}'}, "x": 1}],
                },
            }
        ],
        "usage": {"prompt_tokens": 20, "completion_tokens": 9, "cost": 0.001},
    },
}


def events_of(model, content=CONTENT, stop="tool_use"):
    write = streams.openai_frames if model.startswith("openai") else streams.anthropic_frames
    lines = (frame.partition("data: ")[2] for frame in write("m", content, stop, USAGE))
    return [json.loads(line) for line in lines if "[DONE]" not in line]


def as_stream(events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + b"data: [DONE]\n\n"


async def survive(agent, provider, body, session_id="s"):
    provider.strict, provider.script = False, [Raw(body), *["fine"] * 3]
    results = [await agent.run(prompt, session_id=session_id) for prompt in ("go", "again")]
    assert "Traceback" not in as_json([results, await agent.history(session_id)])
    assert (results[1].subtype, results[1].result) == ("success", "fine"), body
    return results[0]


async def test_a_damaged_reply_never_breaks_its_session(model, make_agent, provider):
    agent = make_agent(model=model, tools=[lookup], retry_timeout=0, max_budget_usd=None)
    for number, rng in enumerate(rounds(80)):
        events = events_of(model, CONTENT[: rng.randint(2, 3)], rng.choice(["tool_use", "end_turn", "refusal"]))
        body = as_stream(altered(events, rng)) if number % 2 else json.dumps(altered(WHOLE[model], rng)).encode()
        await survive(agent, provider, damaged(body, rng), str(number))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"stop_reason": 1.5}, "wrong type"),
        ({"content": [{"type": "text", "text": ["a"]}]}, "not a string"),
        ({"stop_reason": "refusal", "stop_details": "no"}, "wrong type"),
        ({"usage": {"input_tokens": 2**70}}, "over 100,000,000 tokens"),
        ({"content": [{"type": "new", "deep": json.loads("[" * 400 + "]" * 400)}]}, "nested more than 110 deep"),
    ],
)
async def test_a_reply_that_the_journal_could_not_read_back_is_not_stored(change, problem, make_agent, provider):
    body = json.dumps(WHOLE["claude-sonnet-5-6"] | change)
    assert problem in (await survive(make_agent(retry_timeout=0), provider, body)).errors[0]


async def test_a_thought_in_tags_is_whole_however_it_is_split(make_agent, provider):
    thought = "Nghĩ </thin một chút. " * 20
    events = events_of("openai:m", [{"type": "text", "text": f"<think>{thought}</think>\nXong."}], "end_turn")
    agent = make_agent(Raw(as_stream(events)), model="openai:claude-sonnet-5-6")
    assert (await agent.run("go", session_id="s")).result == "Xong."
    assert of_type(await agent.history("s"), "model_replied")[0].content[0]["thinking"] == thought
