"""`reinlog init` and `reinlog doctor`."""

import json
import re
from pathlib import Path

import pytest
from double import Raw, Refuse, Say, use
from helpers import free_port

from reinlog import Agent, load_agent
from reinlog.diagnosis import diagnose
from reinlog.policy import sandbox

KEY = "sk-doctor-0123456789"


def statuses(done):
    return {line.split()[1]: line.split()[0] for line in done.stdout.splitlines()}


async def findings(**settings):
    async with Agent(**settings) as agent:
        return {found.subject: found async for found in diagnose(agent, offline=False)}


def test_the_commands_that_init_prints_work(cli, provider):
    Path("ghi chú.txt").write_text("xin chào")
    provider.script = ["1 2 3", use("Read", file_path="ghi chú.txt"), "A greeting."]
    assert "reinlog doctor agent.toml" in cli("init").stdout
    checked = cli("doctor")
    assert statuses(checked) == dict.fromkeys(
        ["settings", "key", "price", "endpoint", "store", "sandbox", "tools"], "ok"
    )
    assert (checked.returncode, provider.requests[0]["max_tokens"], cli("sessions").stdout) == (
        0,
        16,
        "No sessions yet.\n",
    )
    result = json.loads(cli("run", "agent.toml", "-p", "What is here?", "--output-format", "json").stdout)
    assert (result["result"], result["tool_calls"][0]["status"]) == ("A greeting.", "ok")


@pytest.mark.parametrize("model", ["claude-opus-5-6", 'openai:nhà "mình"', "local:any/model"])
def test_init_writes_a_valid_file_also_with_its_comments_turned_on(model, cli, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", KEY)
    path = Path("new/helper.toml")
    assert cli("init", str(path), "--model", model).returncode == 0
    assert load_agent(path).model == model
    path.write_text(re.sub(r"(?m)^# (?=\w+ =|\[)", "", path.read_text()))
    assert load_agent(path, tools=["Read", "Bash"]).max_budget_usd == 0.5


def test_init_overwrites_nothing(cli):
    Path("agent.toml").write_text("mine")
    done = cli("init")
    assert (done.returncode, Path("agent.toml").read_text()) == (2, "mine")
    assert "exists" in done.stderr


def test_doctor_goes_on_past_a_fault_and_shows_no_key(cli, provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    provider.script = [Refuse(401, f"invalid key {KEY}")]
    Path("notes.txt").write_text("This is not a database. " * 100)
    done = cli("doctor", "--store", "notes.txt")
    assert done.returncode == 1
    assert [statuses(done)[name] for name in ("endpoint", "store", "sandbox")] == ["fail", "fail", "ok"]
    assert "ANTHROPIC_API_KEY" in done.stdout and KEY not in done.stdout + done.stderr


@pytest.mark.parametrize("flags", [["--offline"], ["--max-budget-usd", "0"]])
def test_doctor_can_spend_nothing(flags, cli, provider):
    done = cli("doctor", *flags)
    assert (done.returncode, statuses(done)["endpoint"], provider.requests) == (0, "note", [])


def test_doctor_names_a_wrong_setting(cli):
    Path("agent.toml").write_text('modle = "x"')
    done = cli("doctor")
    assert (done.returncode, statuses(done)) == (1, {"settings": "fail"})
    assert "Did you mean 'model'" in done.stdout


async def test_a_missing_key_and_a_closed_port_are_faults(provider):
    assert "Set ANTHROPIC_API_KEY" in (await findings(base_url=provider.url))["key"].text
    found = await findings(base_url=f"http://127.0.0.1:{free_port()}", api_key=KEY)
    assert found["endpoint"].status == "fail" and "Cannot connect" in found["endpoint"].text


async def test_an_endpoint_is_judged_by_what_the_cap_needs(model, provider):
    usage = {"input_tokens": 9, "prompt_tokens": 9, "output_tokens": 200, "completion_tokens": 200}
    endless = {"content": [], "choices": [{"message": {"content": "1 2 3"}}], "usage": usage}
    provider.script = [Say("1 2 3", tokens=200), Say("1 2 3", usage=False), Raw(json.dumps(endless))]
    found = [(await findings(model=model, base_url=provider.url, api_key=KEY))["endpoint"].status for _ in range(3)]
    assert found == ["ok", "note", "fail"]


async def test_a_tool_that_cannot_start_is_a_fault(provider):
    provider.script = ["1"]
    found = await findings(base_url=provider.url, api_key=KEY, mcp_servers={"gone": {"command": "no-such-program"}})
    assert found["tools"].status == "fail" and "gone" in found["tools"].text


async def test_a_machine_without_a_sandbox_is_a_note_for_an_agent_without_bash(provider, monkeypatch):
    monkeypatch.setattr("reinlog.policy.sandbox.landlock_version", lambda: 0)
    found = (await findings(base_url=provider.url))["sandbox"]
    assert found.status == "note" and "Landlock" in found.text


async def test_a_sandbox_that_lets_a_command_out_is_a_fault(provider, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("reinlog.policy.sandbox._SYSTEM", [*sandbox._SYSTEM, str(tmp_path)])
    found = (await findings(base_url=provider.url))["sandbox"]
    assert found.status == "fail" and "reached a file outside" in found.text
