import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from double import Say, use
from helpers import last_message, text_of

TOOLS = """import time
from reinlog import tool

@tool(timeout=0.05)
def pay(amount: int) -> str:
    open("paid", "a").write(f"{amount} ")
    time.sleep(amount == 1 and 60)
    return "paid"
"""


def test_run_puts_the_answer_on_stdout_and_progress_on_stderr(cli, provider):
    Path("a.log").write_text("upstream down")
    provider.script = [Say("Let me look.", [use("Read", file_path="a.log")]), "Máy chủ \x1b[2Jđã dừng."]
    done = cli(
        "run", "--tools", "Read,Grep", "--session-id", "s", input="\ufeffTại sao?\r\n", env=os.environ | {"LC_ALL": "C"}
    )
    assert (done.returncode, done.stdout) == (0, "Máy chủ \ufffd[2Jđã dừng.\n")
    assert all(
        words in done.stderr for words in ("Let me look.", '→ Read {"file_path":"a.log"}  [$0.00', "success · 2 turns")
    )
    assert provider.requests[0]["messages"][0]["content"][0]["text"] == "Tại sao?"

    assert cli("sessions").stdout.splitlines()[1].split()[0::4] == ["s", "success", "sao?"]
    assert json.loads(cli("sessions", "--json").stdout)[0]["cost_usd"] == float(provider.meter.bill)
    shown = cli("show", "s").stdout
    assert all(words in shown for words in ("> Tại sao?", "upstream down", "step 2", "first token"))
    assert "\x1b" not in shown + done.stderr
    assert json.loads(cli("show", "s", "--json").stdout.splitlines()[-1])["type"] == "run_ended"


def test_on_one_screen_the_answer_appears_once(cli, provider):
    provider.script = ["The answer."]
    assert cli("run", "-p", "-1 + 2?", stderr=subprocess.STDOUT).stdout.count("The answer.") == 1


def test_json_output_has_the_fields_of_claude_agent_sdk(cli, provider):
    Path("a.toml").write_text('output = "shapes.py:Total"')
    Path("shapes.py").write_text("import pydantic, datetime\nclass Total(pydantic.BaseModel):\n    due: datetime.date")
    provider.script = ['{"due": "2027-01-02"}'] * 2
    result = json.loads(cli("run", "a.toml", "-p", "go", "--output-format", "json").stdout)
    assert {"subtype", "is_error", "duration_ms", "duration_api_ms", "num_turns", "session_id"} < set(result)
    assert (result["type"], result["structured_output"]) == ("result", {"due": "2027-01-02"})
    lines = cli("run", "a.toml", "-p", "go", "--output-format", "stream-json").stdout.splitlines()
    kinds = [json.loads(line)["type"] for line in lines]
    assert (kinds[0], "text_delta" in kinds, kinds[-1]) == ("session_started", True, "result")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "cancel"])
def test_text_streams_and_an_interrupted_run_resumes_with_its_flags(stop, cli, provider):
    provider.script = [Say("Streaming words that never come to an end", fault="stall"), "Finished."]
    flags = ["--model", "claude-haiku-4-5", "--max-tokens", "1234", "--user", "u1"]
    with cli.start("run", "-p", "go", "--session-id", "s", *flags) as process:
        assert process.stderr.read(9) == "Streaming"
        cli("cancel", "s") if stop == "cancel" else process.send_signal(stop)
        out, err = process.communicate(timeout=30)
    assert (out, "Traceback" in err) == ("", False)
    if stop in (signal.SIGINT, signal.SIGTERM):
        assert (process.returncode, "reinlog run --resume s" in err) == (130, True)
    assert ("interrupted" in cli("sessions").stdout) == (stop != "cancel")
    assert cli("run", "--resume", "s").stdout == "Finished.\n"
    assert provider.raw[0] == provider.raw[1]


def test_a_resume_keeps_the_cap_until_it_is_raised(cli, provider):
    provider.script = ["ok"]
    assert cli("run", "-p", "go", "--session-id", "s", "--max-budget-usd", "0.001").returncode == 1
    assert "max_budget_usd=0.001" in cli("run", "--resume", "s").stderr
    assert cli("run", "--resume", "s", "--max-budget-usd", "1").stdout == "ok\n"


@pytest.mark.parametrize(("decision", "paid"), [("approve", "1 2 "), ("deny", "1 ")])
def test_a_waiting_call_has_its_own_exit_code_and_a_command_resolves_it(decision, paid, cli, provider):
    Path("tools.py").write_text(TOOLS)
    Path("a.toml").write_text('tools = ["tools.py:pay"]')
    provider.script = [use("pay", amount=1), use("pay", amount=2), "done"]
    waiting = cli("run", "a.toml", "-p", "go", "--session-id", "s")
    assert (waiting.returncode, "reinlog approve s toolu_2" in waiting.stderr) == (3, True)
    assert "Waiting: pay" in cli("show", "s").stdout
    assert cli(decision, "s", "toolu_2").returncode == 0
    assert (cli("run", "--resume", "s").returncode, Path("paid").read_text()) == (0, paid)


def test_chat_keeps_one_session(cli, provider):
    Path("note.txt").write_text("a note")
    provider.script = ["Chào An.", "An."]
    done = cli("chat", input="Tôi là An\n\n/attach missing.png\nlost\n/attach note.txt\nTôi tên gì?\n/exit\nunread\n")
    assert (done.returncode, done.stdout, "missing.png" in done.stderr) == (0, "Chào An.\nAn.\n", True)
    assert "Tôi là An" in text_of(provider.requests[1])
    assert "a note" in last_message(provider)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "typo.toml", "-p", "go"], "unknown key 'modle'"),
        (["run", "none.toml", "-p", "go"], "No such file"),
        (["run", "-p", "go", "--model", "openai:gpt-4o"], "OPENAI_API_KEY"),
        (["run", "-p", "go", "--store", "typo.toml/x.db"], "Cannot use the store"),
        (["run", "-p", "go", "--store", "typo.toml"], "not a reinlog store"),
        (["run", "-p", "go", "--max-budget-usd", "-1"], "max_budget_usd"),
        (["run"], "Give a prompt"),
        (["run", "--resume", "s"], "no sessions yet"),
        (["show", "s"], "no sessions yet"),
    ],
    ids=str,
)
def test_wrong_input_gives_one_line_and_creates_nothing(arguments, words, cli, provider):
    Path("typo.toml").write_text('modle = "x"\n' + "# comment\n" * 20)
    done = cli(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert words in done.stderr
    assert (provider.requests, os.listdir()) == ([], ["typo.toml"])


def test_a_url_with_credentials_is_not_saved(cli, provider):
    provider.script = ["ok"]
    cli("run", "-p", "go", "--session-id", "s", "--base-url", provider.url.replace("//", "//u:pass-word@"))
    assert b"pass-word" not in Path(".reinlog/journal.db").read_bytes()
    assert "Give it again" in cli("run", "--resume", "s", "-p", "more").stderr
