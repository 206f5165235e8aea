"""The local model's plain-text tool use. test_real_models.py runs the model itself."""

import json
from types import SimpleNamespace

import pytest
from helpers import lookup, of_type

from reinlog import Agent, ConfigError
from reinlog.models.local import LocalModel
from reinlog.models.local_prompt import read_calls

A, B = '{"name": "lookup", "arguments": {"key": "a"}}', '{"name": "lookup", "arguments": {"key": "b"}}'


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>[{A}, {B}]</tool_call>",
        f"Sure.<tool_call>\n{A}\n</tool_call>\n<tool_call>{B}</tool_call> I hope {{this}} helps",
        f"<tool_call>\n{A}, {B}",
    ],
)
def test_calls_are_read_as_small_models_write_them(text):
    assert [json.loads(call["function"]["arguments"]) for call in read_calls(text)] == [{"key": "a"}, {"key": "b"}]


async def test_tools_and_results_are_written_into_the_turns_and_calls_are_not_streamed(monkeypatch):
    replies, prompts = iter([f'If a < b <tool_call>[{A}, {{"name": "lookup", "arguments": {{bad', "It is <"]), []

    def generate(self, messages, max_tokens, stop, emit):
        prompts.append(messages)
        for character in next(replies):
            emit(character)
        return "stop", {"prompt_tokens": 9, "completion_tokens": 9}

    monkeypatch.setattr(LocalModel, "_generate", generate)
    monkeypatch.setattr("reinlog.checks.find_spec", lambda name: True)
    monkeypatch.setattr("reinlog.models.local._load", lambda repo: SimpleNamespace(max_sequence_length=lambda: 8192))
    async with Agent("local:any/model", system="Help.", tools=[lookup], max_budget_usd=0) as agent:
        events = [event async for event in agent.stream("go")]
    result = events[-1]
    assert "".join(event.text for event in of_type(events, "text_delta")) == "If a < b It is <"
    assert ([call.status for call in result.tool_calls], result.total_cost_usd) == (["ok", "invalid"], 0)
    assert [turn["role"] for turn in prompts[1]] == ["system", "user", "assistant", "user"]
    assert '"parameters": {"key": "string"}' in prompts[1][0]["content"]
    assert "<tool_response>\nvalue of a\n" in prompts[1][3]["content"]


async def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr("reinlog.checks.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'reinlog\[local\]'"):
        await Agent("local:any/model").run("go")
