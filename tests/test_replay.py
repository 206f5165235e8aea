import asyncio
import itertools
import json
import random
from pathlib import Path

import pytest
from double import Refuse, Say, use
from helpers import lookup, offline, recording, text_of, until
from test_attachments import picture
from test_context import is_summary
from test_hooks import answering, pre

from reinlog import Agent, ConfigError, ToolError, tool
from reinlog.insight.replay import replay
from reinlog.testing import assert_replays


@pytest.mark.parametrize("seed", range(60))
async def test_any_session_replays_with_no_difference_and_no_effect(seed, make_agent, provider, quick_retries):
    rng, keys, ran, hanging = random.Random(seed), itertools.count(), [], []

    async def act(key: int, how: str) -> object:
        ran.append(key)
        await asyncio.sleep(rng.random() / 500)
        if how == "hang" and len(hanging) < 1:
            hanging.append(key)
            await asyncio.sleep(60)
        if how == "message":
            await agent.send("s", f"By the way {key}")
        if error := {"error": ToolError("no"), "lost": ConnectionResetError()}.get(how):
            raise error
        return {"large": "x" * 40_000, "medium": f"{key} " * 3000, "secret": "card 4111"}.get(how, key)

    def script(body):
        if is_summary(body):
            return "NOTES"
        hows = ["ok"] * 4 + [
            "large",
            "medium",
            "medium",
            "error",
            "lost",
            "hang",
            "message",
            "secret",
            "denied",
            "ask",
            5,
        ]
        calls = [
            use(rng.choice(["read", "read", "put", "pay"]), key=next(keys), how=rng.choice(hows))
            for _ in range(rng.choice([1, 1, 3]))
        ]
        odd = [
            Refuse(529),
            Refuse(401),
            Say("half", fault="drop"),
            Say("cut", stop="max_tokens"),
            Say(stop="refusal"),
            "done",
            "done",
        ]
        odd += [Refuse(400, "Invalid signature in thinking block"), Refuse(400, "prompt is too long")]
        return rng.choice(odd) if rng.random() < 0.3 else Say("Musing. " * rng.choice([1, 300]), calls, tokens=900)

    def mask(data):
        return {
            "hookSpecificOutput": {"updatedToolOutput": "card", "additionalContext": "x"}
            if "card" in data["tool_response"]
            else {}
        }

    hooks = {
        "UserPromptSubmit": answering({"hookSpecificOutput": {"additionalContext": "context"}}),
        "PreToolUse": answering(
            lambda data: (
                pre(updatedInput=data["tool_input"] | {"key": -1}) if data["tool_input"]["key"] % 7 == 0 else None
            )
        ),
        "PostToolUse": answering(mask),
    }
    tools = [tool(act, name="read", read_only=True), tool(act, name="put", idempotent=True), tool(act, name="pay")]
    settings = {"tools": tools, "hooks": hooks, "permissions": {"deny": ["*(how:denied)"], "ask": ["*(how:ask)"]}}
    settings |= {
        "model": rng.choice(["claude-sonnet-5-6", "openai:claude-sonnet-5-6"]),
        "context_window": rng.choice([None, 20_000]),
    }
    agent, prompt = make_agent(script, **settings, max_budget_usd=rng.choice([0.1, 0.4, 5]), max_turns=6), "go"
    for _ in range(6):
        hanging.clear()
        running = asyncio.create_task(agent.run(prompt, session_id="s", attachments=[picture()] * (prompt == "go")))
        await until(lambda: running.done() or hanging)  # noqa: B023
        if not running.done():
            await agent.cancel("s") if rng.random() < 0.5 else running.cancel()
        await asyncio.wait([running])
        for waiting in [] if running.cancelled() else running.result().pending:
            await rng.choice([agent.approve, agent.deny])("s", waiting.call_id)
        prompt, agent.max_turns = rng.choice([None, None, "more"]), agent.max_turns + 2
    agent.max_turns -= 2
    recorded, counts = await recording(), (len(ran), len(provider.requests))
    agent.max_turns = [event.max_turns for event in recorded.events if event.type == "run_started"][-1]
    assert str(await replay(recorded, offline(agent).setup)) == "None"
    assert ((len(ran), len(provider.requests)), Path("unused").exists()) == (counts, False)


@pytest.fixture
async def original(make_agent):
    script = [
        use("lookup", key="a"),
        [use("lookup", key="b"), use("lookup", key="secret")],
        use("lookup", key="c"),
        "done",
    ]
    agent = make_agent(
        *script, tools=[lookup], system="Be kind.\nBe brief.", permissions={"deny": ["lookup(key:secret)"]}
    )
    await agent.run("go", session_id="s")
    return agent


async def other_lookup(key: str) -> str:
    """Look up a key."""
    return "changed" if key == "b" else f"value of {key}"


CHANGES = {
    "the system prompt": ({"system": "Be kind.\nBe long."}, 1, "-Be brief.\n+Be long."),
    "the model": ({"model": "claude-opus-5-6"}, 1, "+model: anthropic:claude-opus-5-6"),
    "a description": ({"tools": [tool(lookup.function, description="New.")]}, 1, '+  "description": "New.",'),
    "a new rule": ({"permissions": {"deny": ["lookup(key:secret)", "lookup(key:c)"]}}, 3, "+status: denied"),
    "a lifted rule": ({"permissions": {}}, 2, "+runs"),
    "a question": ({"permissions": {"ask": ["lookup"]}}, 1, "+waits for a person"),
    "a lower limit": ({"max_turns": 2}, 2, "+the run ends: error_max_turns"),
    "a lower cap": ({"max_budget_usd": 0.001}, 1, "error_max_budget_usd"),
    "a changed input": ({"hooks": {"PreToolUse": answering(pre(updatedInput={"key": "z"}))}}, 1, '+ "key": "z"'),
    "a changed output": (
        {"hooks": {"PostToolUse": answering({"hookSpecificOutput": {"updatedToolOutput": "x"}})}},
        1,
        "+x",
    ),
    "a stop hook": (
        {"hooks": {"Stop": answering({"decision": "block", "reason": "More."})}},
        4,
        "-the run ends: success",
    ),
    "a blocked prompt": (
        {"hooks": {"UserPromptSubmit": answering({"decision": "block"})}},
        1,
        "+The prompt was blocked",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_shows_as_a_diff_at_its_first_step(change, original):
    settings, step, line = CHANGES[change]
    difference = await replay(await recording(), offline(original, **settings).setup)
    assert (difference.step, line in str(difference)) == (step, True), str(difference)


async def test_the_prompt_can_be_ignored_and_tools_run_for_real(original):
    changed = offline(original, system="New.", tools=[tool(other_lookup, name="lookup", read_only=True)])
    assert await replay(await recording(), changed.setup, ignore_prompt=True) is None
    assert await replay(await recording(), offline(original).setup, run_tools=True) is None
    difference = await replay(await recording(), changed.setup, ignore_prompt=True, run_tools=True)
    assert (difference.step, "-value of b\n+changed" in str(difference)) == (2, True)


def test_a_production_run_becomes_a_regression_test(cli, provider, monkeypatch):
    Path("big.txt").write_text("x" * 50_000)
    Path("a.toml").write_text('tools = ["Read", "Write"]\napi_key = "${ANTHROPIC_API_KEY}"')
    provider.script = [use("Read", file_path="big.txt"), use("Write", file_path="out", content="x"), "done"]
    cli("run", "a.toml", "-p", "go", "--session-id", "s")
    Path("out").unlink()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert (cli("replay", "s").stdout, Path("out").exists()) == ("Nothing differs in 3 steps.\n", False)
    assert (cli("replay", "s", "--system", "New.").returncode, len(provider.requests)) == (1, 3)

    exported = cli("export", "s").stdout
    assert str(Path.cwd()) not in exported
    Path("s.jsonl").write_bytes(exported.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert_replays("s.jsonl", Agent(tools=["Read", "Write"]))
    with pytest.raises(AssertionError, match=r"(?s)Step 2 differs.*\+status: denied"):
        assert_replays("s.jsonl", Agent(tools=["Read", "Write"], permissions={"deny": ["Write"]}))
    Path("cut.jsonl").write_text(exported[:-100])
    with pytest.raises(ConfigError, match="incomplete"):
        assert_replays("cut.jsonl", Agent(tools=["Read", "Write"]))
    assert json.loads(cli("analyze", "cut.jsonl", "--json").stdout)["skipped"] == {"unreadable lines": 1}


async def test_mcp_servers_are_not_started(make_agent):
    from test_mcp import OWN

    agent = make_agent(use("mcp__own__chart"), "done", mcp_servers=OWN)
    await agent.run("go", session_id="s")
    assert (
        await replay(await recording(), offline(agent, mcp_servers={"own": {"command": "no-such-program"}}).setup)
        is None
    )


def test_fork_goes_on_from_a_step_and_leaves_the_original(cli, provider):
    Path("a.txt").write_text("hello")
    provider.script = [use("Read", file_path="a.txt"), use("Glob", pattern="*"), "first", "second", "third", "fourth"]
    cli("run", "-p", "go", "--tools", "Read,Glob", "--session-id", "s", "--user", "u")
    before = cli("show", "s", "--json").stdout
    result = json.loads(
        cli("fork", "s", "--at", "1", "-p", "Now in French", "--session-id", "f", "--output-format", "json").stdout
    )
    sent = text_of(provider.requests[-1]["messages"])
    assert (result["result"], "hello" in sent, "Now in French" in sent, "Glob" in sent) == ("second", True, True, False)
    assert cli("fork", "s", "--at", "2", "--model", "claude-opus-5-6").stdout == "third\n"
    assert (cli("fork", "s", "--at", "0").stdout, provider.raw[-1]) == ("fourth\n", provider.raw[0])
    assert cli("show", "s", "--json").stdout == before

    analysis = json.loads(cli("analyze", "f", "--json").stdout)
    assert ([step["step"] for step in analysis["steps"]], analysis["total_cost_usd"]) == ([2], result["total_cost_usd"])
    assert json.loads(cli("cost", "--json").stdout)["total"]["calls"] == 6
    assert cli("replay", "f").returncode == 0
    assert [
        "steps 1 to 3" in cli("fork", "s", "--at", "4").stderr,
        "already" in cli("fork", "s", "--at", "1", "--session-id", "f").stderr,
    ] == [True] * 2


async def test_a_masking_hook_that_is_gone_or_changed_is_a_difference(make_agent):
    def masking(text):
        return {"PostToolUse": answering({"hookSpecificOutput": {"updatedToolOutput": text}})}

    agent = make_agent(use("lookup", key="a"), "done", tools=[lookup], hooks=masking("***"))
    await agent.run("go", session_id="s")
    assert "+no hook checks its output" in str(await replay(await recording(), offline(agent, hooks={}).setup))
    assert "+###" in str(await replay(await recording(), offline(agent, hooks=masking("###")).setup, run_tools=True))
