import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from double import use
from helpers import last_message, lookup, of_type, text_of, use_tools

from reinlog import Agent, ConfigError, HookMatcher, tool
from reinlog.testing import call


def pre(decision=None, reason="because", **more):
    fields = {"permissionDecision": decision, "permissionDecisionReason": reason} if decision else {}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **fields, **more}}


def answering(*outputs, matcher=None, timeout=None):
    def hook_for(output):
        async def check(input_data, tool_use_id, context):
            return output(input_data) if callable(output) else output

        return check

    return [HookMatcher(matcher, [hook_for(output) for output in outputs], timeout)]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    def pay(amount: int) -> str:
        paid.append(amount)
        return "card 4111"

    return pay


async def test_hooks_get_the_sdks_input(pay, tmp_path):
    seen = []

    def record(input_data, tool_use_id, context):
        seen.append((input_data, tool_use_id, context))
        input_data.get("tool_input", {})["amount"] = 999  # only a returned change counts

    matchers = [SimpleNamespace(matcher=None, hooks=[record], timeout=None, on_failure=None)]  # as the SDK's own class
    events = ["UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "Stop"]
    turns = [call("pay", amount=1) | {"id": "c1"}, call("Read", file_path="none")]
    result = await use_tools(turns, tools=[pay, "Read"], hooks=dict.fromkeys(events, matchers))
    prompt, before, after, _, failed, stop = (data for data, *_ in seen)
    assert [data["hook_event_name"] for data in (prompt, before, after, failed, stop)] == events
    assert all(
        (data["session_id"], data["cwd"]) == ("s", str(tmp_path)) and data["transcript_path"] for data, *_ in seen
    )
    assert (prompt["prompt"], before["tool_name"], before["tool_use_id"], *seen[1][1:]) == (
        "go",
        "pay",
        "c1",
        "c1",
        {"signal": None},
    )
    assert (after["tool_response"], "does not exist" in failed["error"]) == ("card 4111", True)
    assert (stop["stop_hook_active"], stop["last_assistant_message"]) == (False, "done")
    assert result.tool_calls[0].input == {"amount": 1}


@pytest.mark.parametrize(
    ("matcher", "matches"),
    [
        (None, True),
        ("*", True),
        ("pay", True),
        ("Write|pay", True),
        ("p.y", True),
        ("pa", False),
        ("Pay", False),
        ("^mcp__", False),
    ],
)
async def test_matchers(matcher, matches, pay, paid):
    await use_tools([call("pay", amount=1)], tools=[pay], hooks={"PreToolUse": answering(pre("deny"), matcher=matcher)})
    assert (paid == []) == matches


NO = {
    "deny": [pre("deny")],
    "deny among allows": [pre("allow"), pre("deny"), pre("allow"), pre("ask")],
    "block": [{"decision": "block", "reason": "because"}],
    "raises": [lambda data: 1 / 0],
    "a misspelt decision": [pre("Deny")],
    "a decision in the wrong place": [{"permissionDecision": "deny"}],
    "False": [False],
    "a string": ["deny"],
    "an invalid change": [pre("allow", updatedInput={"amount": "many"})],
    "a change that a rule forbids": [pre("allow", updatedInput={"amount": "13"})],
}


@pytest.mark.parametrize("answers", NO)
async def test_anything_but_a_clear_yes_is_a_no(answers, pay, paid):
    settings = {
        "hooks": {"PreToolUse": answering(*NO[answers])},
        "permissions": {"allow": ["pay"], "deny": ["pay(amount:13)"]},
    }
    result = await use_tools([call("pay", amount=1)], tools=[pay], **settings)
    assert (result.subtype, paid) == ("success", [])
    assert result.tool_calls[0].status == ("invalid" if "invalid" in answers else "denied")


@pytest.mark.parametrize("hook", [lambda *_: time.sleep(5), lambda *_: asyncio.sleep(5)], ids=["sync", "async"])
async def test_a_guard_that_times_out_denies(hook, pay, paid):
    result = await use_tools(
        [call("pay", amount=1)], tools=[pay], hooks={"PreToolUse": [HookMatcher(None, [hook], 0.05)]}
    )
    assert ("timed out" in result.tool_calls[0].output, paid) == (True, [])
    assert result.permission_denials[0]["tool_input"] == {"amount": 1}


async def test_a_hook_cannot_allow_what_a_rule_denies_or_singles_out(pay, paid):
    settings = {"tools": [pay], "hooks": {"PreToolUse": answering(pre("allow"))}}
    permissions = {"deny": ["pay(amount:1)"], "ask": ["pay", "pay(amount:3)"]}
    result = await use_tools([call("pay", amount=n) for n in (1, 2, 3)], **settings, permissions=permissions)
    assert (paid, result.pending[0].input) == ([2], {"amount": 3})


@pytest.mark.parametrize("decision", ["ask", "defer"])
async def test_what_runs_after_an_approval_is_what_the_person_saw(decision, make_agent, pay, paid):
    amounts = iter([5, 500])
    hooks = {"PreToolUse": answering(lambda data: pre(decision, updatedInput={"amount": next(amounts)}))}
    result = await make_agent(use("pay", amount=1), "done", tools=[pay], hooks=hooks).run("go", session_id="s")
    assert (result.pending[0].input, result.pending[0].reason) == ({"amount": 5}, "hook check: because")
    later = make_agent(tools=[pay], hooks=hooks)
    await later.approve("s")
    assert ((await later.run(session_id="s")).subtype, paid) == ("success", [5])


async def test_context_follows_the_results_and_output_can_be_replaced_before_it_is_stored(
    make_agent, provider, model, pay
):
    masked = {
        "hookSpecificOutput": {
            "updatedToolOutput": [{"type": "text", "text": "card ****"}],
            "additionalContext": "AFTER",
        }
    }
    hooks = {
        "UserPromptSubmit": answering({"hookSpecificOutput": {"additionalContext": "It is Saturday."}}),
        "PreToolUse": answering(pre(additionalContext="BEFORE"), {"systemMessage": "for the user", "unknown": 1}),
        "PostToolUse": answering(
            masked, lambda data: {"decision": "block", "reason": data["tool_response"][0]["text"][:4].upper()}
        ),
    }
    agent = make_agent([use("pay", amount=1), use("pay", amount=2)], "done", model=model, tools=[pay], hooks=hooks)
    result = await agent.run("go", session_id="s")
    assert "It is Saturday." in last_message(provider, 0)
    assert all(word in last_message(provider) for word in ("BEFORE", "AFTER", "CARD"))
    assert [made.output for made in result.tool_calls] == ["card ****"] * 2
    assert "card 4111" not in repr(await agent.history("s"))
    assert "for the user" not in text_of(provider.requests)


async def test_output_is_withheld_when_the_hook_that_checks_it_fails(pay, paid):
    result = await use_tools([call("pay", amount=1)], tools=[pay], hooks={"PostToolUse": answering(lambda data: 1 / 0)})
    assert (result.tool_calls[0].status, "withheld" in result.tool_calls[0].output, paid) == ("ok", True, [1])


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
@pytest.mark.parametrize("key", ["continue", "continue_"])
async def test_a_hook_can_end_the_run(event, key, make_agent, provider, pay, paid):
    hooks = {event: answering({key: False, "stopReason": "enough"})}
    agent = make_agent([use("pay", amount=1), use("pay", amount=2)], "hello", tools=[pay], hooks=hooks)
    result = await agent.run("go", session_id="s")
    assert (result.errors, paid) == (["The run was ended by hook check: enough"], [1] if event == "PostToolUse" else [])
    assert (await agent.run("again", session_id="s")).result == "hello"


@pytest.mark.parametrize("refusal", [{"decision": "block", "reason": "no cards"}, {"continue_": False}, "crash"])
async def test_a_blocked_prompt_is_neither_sent_nor_stored(refusal, make_agent, provider):
    agent = make_agent(
        "a", "b", hooks={"UserPromptSubmit": answering(lambda data: refusal if "card 4111" in data["prompt"] else None)}
    )
    blocked = await agent.run("my card 4111", session_id="s")
    assert (blocked.is_error, blocked.total_cost_usd, "blocked" in blocked.errors[0]) == (True, 0, True)
    await agent.run("hello", session_id="s")
    await agent.send("s", "card 4111 again")
    assert (await agent.run("bye", session_id="s")).result == "b"
    assert "card 4111" not in repr(await agent.history("s")) + text_of(provider.requests)


async def test_a_stop_hook_sends_the_model_back_a_bounded_number_of_times(make_agent, provider):
    once = answering(
        lambda data: None if data["stop_hook_active"] else {"decision": "block", "reason": "Cite the log."}
    )
    assert (await make_agent("draft", "final", hooks={"Stop": once}).run("go")).result == "final"
    assert "Cite the log." in last_message(provider)
    result = await make_agent(lambda body: "draft", hooks={"Stop": answering({"decision": "block"})}).run("go")
    assert (result.subtype, result.num_turns, result.result) == ("error_during_execution", 4, "draft")
    assert (await make_agent(hooks={"Stop": answering(lambda data: 1 / 0)}).run("go")).is_error


@pytest.mark.parametrize(("output", "generations"), [(None, 2), ({"decision": "block"}, 1)])
async def test_pre_compact(output, generations, make_agent):
    triggers = []
    hooks = {"PreCompact": answering(lambda data: triggers.append(data["trigger"]) or output, matcher="auto")}
    agent = make_agent(
        *(use("lookup", key=f"{n}" * 3000) for n in range(5)),
        "notes",
        "done",
        tools=[lookup],
        hooks=hooks,
        context_window=10_000,
    )
    await agent.run("go", session_id="s")
    assert (triggers[0], len(of_type(await agent.history("s"), "generation_started"))) == ("auto", generations)


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"PreTooluse": []}, "Did you mean 'PreToolUse'"),
        ({"Stop": [print]}, "list of HookMatcher"),
        ({"Stop": HookMatcher(None, [print])}, "list of HookMatcher"),
        ({"PreToolUse": [HookMatcher("(", [print])]}, "cannot use the matcher"),
    ],
)
def test_wrong_hooks_are_refused(hooks, words):
    with pytest.raises(ConfigError, match=words):
        Agent(hooks=hooks)


def test_the_audit_log_has_every_decision_with_its_reason(cli, provider, tmp_path):
    (tmp_path / "guard.py").write_text(
        "def no_logs(data, *_):\n    return {'decision': 'block', 'reason': 'not\\nlogs'} if 'log' in str(data['tool_input']) else {}"
    )
    (tmp_path / "a.toml").write_text(
        'tools = ["Glob", "Write"]\n[permissions]\nask = ["Write"]\ndeny = ["Write(*.conf)"]\n'
        '[[hooks.PreToolUse]]\nmatcher = "Write"\nhooks = ["guard.py:no_logs"]'
    )
    writes = [use("Write", file_path=name, content="x") for name in ("a.conf", "a.log", "guard.py", "a.txt")]
    provider.script = [[use("Glob", pattern="*"), *writes], "done"]
    assert cli("run", "a.toml", "-p", "go", "--session-id", "s").returncode == 3
    for decision, code in (("approve", 3), ("deny", 0)):
        cli(decision, "s")
        assert cli("run", "--resume", "s").returncode == code
    assert "no_logs" in (tmp_path / "guard.py").read_text()  # approved, but the agent's own files are protected
    listed = [json.loads(line) for line in cli("show", "s", "--audit", "--json").stdout.splitlines()]
    assert [(one["decision"], one["by"], one["reason"]) for one in listed] == [
        ("allow", "policy", "no rule applies"),
        ("deny", "policy", "deny rule Write(*.conf)"),
        ("deny", "PreToolUse", "hook no_logs: not\nlogs"),
        ("deny", "policy", "hook no_logs: not\nlogs"),
        ("ask", "policy", "ask rule Write"),
        ("allow", "person", ""),
        ("allow", "policy", "approved by a person"),
        ("ask", "policy", "ask rule Write"),
        ("deny", "person", ""),
    ]
    assert len(cli("show", "s", "--audit").stdout.splitlines()) == 2 * len(listed)
