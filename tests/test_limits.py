"""Input past a limit is refused with its cause, in a process that has no memory to hold it."""

import json
import os
import resource
import unicodedata
from pathlib import Path

import pytest
from double import Raw, use
from helpers import ROOT, lookup, refusal_under_memory_cap

from reinlog.text import composed

HUGE = object()
HEADER = (ROOT / "examples/invoice/loop.jsonl").read_text().partition("\n")[0] + "\n"


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"agent.toml": HUGE}, "agent.toml has over 2,000,000 characters"),
        ({"agent.toml": "a = " + "[" * 5000 + "]" * 5000}, "nested over 100 deep"),
        ({"agent.toml": f"[mcp_servers{'.a' * 2000}]"}, "nested over 100 deep"),
        ({"agent.toml": 'output = "s.json"', "s.json": HUGE}, "s.json has over"),
        ({"agent.toml": 'output = "s.json"', "s.json": "[" * 100_000 + "]" * 100_000}, "s.json is nested over"),
        ({"agent.toml": "", ".env": HUGE}, ".env has over"),
    ],
)
def test_a_settings_file(files, problem):
    for name, text in files.items():
        Path(name).write_text("" if text is HUGE else text)
        if text is HUGE:
            os.truncate(name, 3 << 30)
    assert problem in refusal_under_memory_cap("reinlog.load_agent('agent.toml')")


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_prompt_without_end(command, cli, provider):
    with open("/dev/zero") as endless:
        done = cli(command, stdin=endless, input=None, preexec_fn=capped)
    assert (done.returncode, provider.requests) == (2, [])
    assert "over 10,000,000 characters" in done.stderr


def test_a_prompt_that_is_cut_inside_a_letter_is_still_too_long(cli):
    assert "over 10,000,000 characters" in cli("run", input="đ" * 20_000_001).stderr


@pytest.mark.parametrize(("start", "problem"), [("", "is not a session"), (HEADER, "a line of over 256 MB")])
def test_an_export(start, problem):
    Path("run.jsonl").write_text(start)
    os.truncate("run.jsonl", 3 << 30)
    code = "from reinlog.insight.export import from_file; from_file('run.jsonl')"
    assert problem in refusal_under_memory_cap(code)


@pytest.mark.parametrize(
    ("start", "piece", "megabytes", "problem"),
    [
        ("data: [", "[],", 60, "A frame of the reply is larger than 16 MB"),
        ("[", "[],", 60, "A frame of the reply is larger than 16 MB"),
        ("data: [\n", f"data: {'[],' * 100}\n", 60, "A frame of the reply is larger than 16 MB"),
        ("", f": {'ping' * 1000}\n\n", 130, "The reply is larger than 128 MB"),
        ("data: ", "[" * 1000 + "\n\n", 1, "Cannot read the reply"),
    ],
)
def test_a_reply(start, piece, megabytes, problem, cli, provider):
    provider.script = [Raw(start + piece * ((megabytes << 20) // len(piece)))]
    Path("agent.toml").write_text("retry_timeout = 0")
    result = json.loads(cli("run", "agent.toml", "-p", "go", "--output-format", "json", preexec_fn=capped).stdout)
    assert problem in result["errors"][0] and result["unconfirmed_cost_usd"] > 0


@pytest.mark.parametrize("value", ["[" * 150 + "]" * 150, "[" * 100_000, json.dumps("x" * (9 << 20))], ids=len)
async def test_a_calls_arguments(value, model, make_agent, provider, monkeypatch):
    monkeypatch.setattr("double.streams.pieces", lambda text, size=0: [text])
    monkeypatch.setattr(provider.meter, "tokens", lambda block: 10)
    agent = make_agent(use("lookup") | {"input": f'{{"key": {value}}}'}, "ok", model=model, tools=[lookup])
    result = await agent.run("go")
    assert (result.subtype, result.tool_calls[0].status) == ("success", "invalid")
    assert "at most 8 MB and 100 levels" in result.tool_calls[0].output


def test_a_result_keeps_its_head_and_tail():
    code = """
        from reinlog.testing import ScriptedModel, call
        def dump() -> str:
            "Dump."
            return "a" * 150_000_000 + "end"
        script = [call("dump") | {"id": "c"}, call("ReadResult", call_id="c", offset=26_666_600), "done"]
        calls = (await reinlog.Agent(ScriptedModel(script), tools=[dump]).run("go")).tool_calls
        raise reinlog.ToolError(calls[0].output[-3:] + calls[1].output)
    """
    said = refusal_under_memory_cap(code)
    assert said.startswith("end") and "110,000,003 characters left out" in said


def test_a_pile_of_tone_marks_is_normalised_in_pieces(monkeypatch):
    """Sorted as one run, these take minutes."""
    marks, normalize, sizes = "\u0301\u0323" * 200_000, unicodedata.normalize, []
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: sizes.append(len(text)) or normalize(form, text))
    text = composed(f"Vie\u0323\u0302t x{marks} Hue\u0302\u0301 {'─' * 3000}")
    assert text.startswith("Việt x") and text.endswith(f" Huế {'─' * 3000}") and max(sizes) < 2_000
