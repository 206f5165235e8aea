import asyncio
import json
import random
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from double import Refuse, Say, use
from helpers import difference, lookup, of_type, text_of, until
from pydantic import BaseModel
from team import Team, first_words, plan, step, verdict
from test_attachments import picture

from reinlog import ConfigError, HookMatcher, SessionError, tool
from reinlog.events import ChildEnded, RestartRequested
from reinlog.journal import open_store
from reinlog.loop.run import Restart


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: float, currency: str = "VND") -> str:
        paid.append(amount)
        return f"receipt {len(paid)}"

    return pay


def states(result):
    return {one.id: one.state for one in result.plan}


async def test_a_step_starts_when_its_dependencies_finish_and_sees_only_their_results(make_agent, provider, model):
    reached = asyncio.Event()

    @tool(read_only=True, timeout=20)
    async def wait() -> str:
        return str(await reached.wait())

    async def signal() -> None:
        reached.set()

    steps = [
        step("last", "slow", "next"),
        step("next", "quick", tools=["signal"]),
        step("slow", tools=["wait"]),
        step("quick"),
    ]
    team = Team(
        [plan(*steps), "All done."], slow=[use("wait"), "result of slow"], next=[use("signal"), "result of next"]
    )
    agent = make_agent(team, model=model, tools=[wait, signal, lookup], planning=True)
    result = await agent.run("Tìm nguyên nhân", session_id="s")

    assert (result.subtype, result.result, set(states(result).values())) == ("success", "All done.", {"completed"})
    assert "True" in team.told("slow")  # so next did not wait for slow, which is listed after it
    assert [name for name in ("quick", "slow", "next") if f"result of {name}" in team.told("last")] == ["slow", "next"]
    assert "Tìm nguyên nhân" in team.told("last") and "result of last" in team.told("root")
    assert "wait" in text_of(team.seen["slow"][0]["tools"]) and "lookup" not in text_of(team.seen["slow"][0]["tools"])
    assert (result.total_cost_usd, result.num_turns) == (float(provider.meter.bill), len(provider.requests))
    assert 0 < sum(one.cost_usd for one in result.plan) < result.total_cost_usd
    assert await difference(agent) == ""


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([step("a", "b"), step("b", "a")], "wait for each other"),
        ([step("a", "a")], "wait for each other"),
        ([step("logs"), step("b", "log")], "Did you mean 'logs'"),
        ([step("a", tools=["lookups"])], "Did you mean 'lookup'"),
        ([step("a", tools=["Plan"])], "no tool"),
        ([step("a"), step("a")], "2 steps have the id"),
        ([step("a", replaces=["z"])], "no unfinished step"),
        ([step(f"s{n}") for n in range(11)], "1 to 10"),
        ([], "1 to 10"),
        ([{"id": "a", "description": "do a"}], "success"),
    ],
)
async def test_a_bad_plan_is_sent_back_for_repair_before_anyone_is_asked(steps, words, make_agent):
    team = Team([plan(*steps), plan(step("good")), "Done."])
    agent = make_agent(team, tools=[lookup], planning={"approve": True})
    result = await agent.run("go", session_id="s")
    assert words in team.told("root") and set(team.seen) == {"root"}
    assert [call.input for call in result.pending] == [{"steps": [step("good")]}]


@pytest.mark.parametrize(("turn", "subtype"), [("I know.", "error_during_execution"), (plan(), "error_loop_detected")])
async def test_no_plan_is_never_quietly_taken_for_one(turn, subtype, make_agent, provider):
    result = await make_agent(Team([turn]), planning=True).run("go")
    assert (result.subtype, len(provider.requests), result.plan) == (subtype, 4, [])


async def test_a_plan_waits_for_approval_and_a_denial_gets_another(make_agent, pay, paid):
    team = Team(
        [plan(step("big", tools=["pay"])), plan(step("small", tools=["pay"])), "Paid."],
        small=[use("pay", amount=1), "ok"],
    )
    agent = make_agent(team, tools=[pay], planning={"approve": True})
    assert (await agent.run("go", session_id="s")).subtype == "requires_action"
    await agent.deny("s", reason="Pay less.")
    assert (await agent.run(session_id="s")).subtype == "requires_action"
    assert "Pay less." in team.told("root") and not paid
    await agent.approve("s")
    assert (states(await agent.run(session_id="s")), paid) == ({"small": "completed"}, [1])
    assert await difference(agent) == ""


def judge_by_answer(body):
    case = json.loads(first_words(body))
    return verdict(False, "BROKEN figures", "Add them up twice.") if "wrong" in case["answer"] else verdict(True)


async def test_a_failure_blocks_only_its_dependants_and_the_answer_says_what_was_not_done(make_agent):
    steps = [step("bad"), step("after", "bad"), step("later", "after", "fine"), step("fine"), step("other", "fine")]
    team = Team([plan(*steps), "All went well!"], judge_by_answer, bad=["a wrong answer"])
    agent = make_agent(team, planning=True)
    result = await agent.run("go", session_id="s")

    assert list(states(result).values()) == ["failed", "blocked", "blocked", "completed", "completed"]
    assert (result.plan[0].attempts, result.plan[0].result, len(team.seen["bad"])) == (3, None, 3)
    assert "Add them up twice." in team.told("bad") and "after" not in team.seen
    assert "a wrong answer" not in team.told("root") and "call Plan again" in team.told("root")
    assert (result.subtype, len(result.errors)) == ("error_during_execution", 3)
    assert result.result.startswith("All went well!\n\nNot done:\n- Step 'bad' (do bad): failed.")
    assert await difference(agent) == ""


@pytest.mark.parametrize("replaces", [["bad"], []])
async def test_a_replan_builds_on_completed_steps_and_repeats_no_effect(replaces, make_agent, pay, paid):
    first = plan(step("fine"), step("bad", tools=["pay"]))
    second = plan(step("fine"), step("anew", "fine", tools=["pay"], replaces=replaces))
    again = [use("pay", amount=5.0, currency="VND"), use("pay", amount=6), "paid"]
    team = Team([first, second, "Done."], judge_by_answer, bad=[use("pay", amount=5), "wrong"], anew=again)
    agent = make_agent(team, tools=[pay], planning=True)
    result = await agent.run("go", session_id="s")

    assert (paid, len(team.seen["fine"])) == ([5, 6], 1)
    assert "have taken effect" in team.told("anew", 0) and "result of fine" in team.told("anew", 0)
    assert "Not run again" in team.told("anew", 1) and "receipt 1" in team.told("anew", 1)
    assert result.is_error == (not replaces)  # a step that a replan merely drops is still not done
    assert await difference(agent) == ""


async def test_replans_are_bounded(make_agent):
    team = Team([plan(step("bad"))] * 3 + ["Gave up."], judge_by_answer, bad=["wrong"])
    result = await make_agent(team, planning={"max_replans": 1}, max_attempts=1).run("go")
    assert (len(team.seen["bad"]), [call.status for call in result.tool_calls]) == (2, ["ok", "ok", "invalid"])


async def test_a_step_cannot_use_a_tool_that_it_was_not_given_and_nor_can_the_planner(make_agent, pay, paid):
    team = Team([use("pay", amount=1), plan(step("a", tools=["lookup"])), "Done."], a=[use("pay", amount=1), "no"])
    await make_agent(team, tools=[pay, lookup], planning=True, check=False).run("go")
    assert not paid and "There is no tool 'pay'" in team.told("a") and "critic" not in team.seen


async def test_calls_of_steps_wait_for_a_person_while_the_rest_go_on(make_agent, pay, paid):
    same_id = {"id": "call_0"}
    steps = [step("a", tools=["pay"]), step("b", tools=["pay"]), step("c"), step("d", "a")]
    team = Team(
        [plan(*steps), "Done."], a=[use("pay", amount=1) | same_id, "ok"], b=[use("pay", amount=2) | same_id, "ok"]
    )
    agent = make_agent(team, tools=[pay], planning=True, permissions={"ask": ["pay"]})
    result = await agent.run("go", session_id="s")
    assert (result.subtype, list(states(result).values())) == (
        "requires_action",
        ["in_progress"] * 2 + ["completed", "pending"],
    )
    by_amount = {call.input["amount"]: call.call_id for call in result.pending}
    with pytest.raises(SessionError, match="Name the call"):
        await agent.approve("s")
    await agent.deny("s", by_amount[2], "No.")
    await agent.approve("s")
    result = await agent.run(session_id="s")
    assert (result.subtype, paid, len(team.seen["c"])) == ("success", [1], 1)
    assert [denial["tool_input"] for denial in result.permission_denials] == [{"amount": 2}]
    assert await difference(agent) == ""


async def test_a_decision_that_comes_while_other_steps_run_is_taken_up_in_the_same_run(make_agent, pay, paid):
    @tool(read_only=True)
    async def operator() -> None:
        while True:
            with suppress(SessionError):
                return await agent.approve("s")
            await asyncio.sleep(0.005)

    team = Team(
        [plan(step("a", tools=["pay"]), step("b", tools=["operator"])), "Done."],
        a=[use("pay", amount=1), "ok"],
        b=[use("operator"), "ok"],
    )
    agent = make_agent(team, tools=[pay, operator], planning=True, permissions={"ask": ["pay"]})
    assert ((await agent.run("go", session_id="s")).subtype, paid) == ("success", [1])
    assert await difference(agent) == ""


async def test_an_unknown_outcome_in_one_step_makes_that_tool_wait_in_later_ones(make_agent):
    calls = []

    def send(to: str) -> str:
        calls.append(to)
        if len(calls) == 1:
            raise ConnectionResetError
        return "sent"

    steps = [step("a", tools=["send"]), step("b", "a", tools=["send"]), step("c", "b", tools=["send"])]
    team = Team([plan(*steps), "Done."], **{name: [use("send", to=name), "ok"] for name in "abc"})
    agent = make_agent(team, tools=[send], planning=True)
    result = await agent.run("go", session_id="s")
    assert (calls, "may or may not" in result.pending[0].reason) == (["a"], True)
    await agent.approve("s")
    assert ((await agent.run(session_id="s")).subtype, calls) == ("success", ["a", "b", "c"])
    assert await difference(agent) == ""


async def test_a_plan_that_runs_out_of_money_gives_its_findings_and_goes_on_when_the_cap_is_raised(
    make_agent, provider
):
    team = Team(
        [plan(step("a"), step("b", "a", tools=["lookup"]), step("c", "b")), "Done."],
        b=[Say("half of b", [use("lookup", key="k")], tokens=4000), "result of b"],
    )
    agent = make_agent(team, tools=[lookup], planning=True, check=False, max_budget_usd=0.085)
    result = await agent.run("go", session_id="s")
    assert (result.subtype, list(states(result).values())) == (
        "error_max_budget_usd",
        ["completed", "in_progress", "pending"],
    )
    assert all(words in result.result for words in ("result of a", "(unfinished)", "Not done:\n- Step 'b'"))
    agent.max_budget_usd = 1
    result = await agent.run(session_id="s")
    assert (result.result, result.total_cost_usd) == ("Done.", float(provider.meter.bill))
    assert [len(team.seen[name]) for name in "ac"] == [1, 1]
    assert await difference(agent) == ""


@pytest.mark.parametrize("status", [529, 401])
async def test_an_outage_or_a_wrong_key_is_not_a_failed_step(status, make_agent):
    team = Team([plan(step("a")), "Done."], a=[Refuse(status)])
    agent = make_agent(team, planning=True, retry_timeout=0)
    assert states(await agent.run("go", session_id="s")) == {"a": "in_progress"}
    team.parts["a"] = ["back"]
    assert (await agent.run(session_id="s")).subtype == "success"
    assert await difference(agent) == ""


@pytest.mark.parametrize("then", [None, "Forget that."])
async def test_a_cancel_stops_every_step(then, make_agent, provider, pay, paid):
    hang = Say("hm", fault="stall")
    team = Team(
        [plan(step("a", tools=["pay"]), step("b"), step("c")), "Done."], a=[use("pay", amount=1), hang], b=[hang]
    )
    agent = make_agent(team, tools=[pay], planning=True, check=False)
    running = asyncio.create_task(agent.run("go", session_id="s"))
    await until(lambda: len(provider.requests) == 5)
    await asyncio.sleep(0.05)
    await agent.cancel("s")
    result = await running
    assert (result.errors, result.unconfirmed_cost_usd > 0) == (["The run was cancelled."], True)
    team.parts |= {"a": ["", "paid"], "b": ["b"], "root": ["", plan(step("z")), "Done."] if then else ["", "Done."]}
    result = await agent.run(then, session_id="s")
    assert (result.subtype, paid, len(team.seen["c"]), len(team.seen["b"])) == ("success", [1], 1, 1 if then else 2)
    assert ("stopped part way" in team.told("root") and "pay {" in team.told("root")) == bool(then)
    assert await difference(agent) == ""


async def test_a_cancel_withdraws_the_waiting_call_of_a_step(make_agent, pay, paid):
    team = Team(
        [plan(step("a", tools=["pay"]), step("b")), "Done."], a=[use("pay", amount=1)], b=[Say("hm", fault="stall")]
    )
    agent = make_agent(team, tools=[pay], planning=True, permissions={"ask": ["pay"]})
    async for event in agent.stream("go", session_id="s"):
        if isinstance(event, ChildEnded) and event.pending:
            waiting = event.pending[0].call_id
            await agent.cancel("s")
    assert (event.errors, event.pending) == (["The run was cancelled."], [])
    with pytest.raises(SessionError, match="needs no decision"):
        await agent.approve("s", waiting)
    await agent.run(session_id="s")
    assert not paid and "stopped part way" in team.told("root")
    assert await difference(agent) == ""


async def test_a_restart_stops_children_at_any_depth_between_their_steps_and_cuts_no_call(make_agent, pay, paid):
    began, ended = [], []

    async def work(seconds: float) -> None:
        began.append(seconds)
        await until(lambda: len(began) == 2)
        if not seconds:
            await (store := open_store()).post("s", RestartRequested())
            await store.close()
        await asyncio.sleep(0.5 + seconds)
        ended.append(seconds)

    team = Team(
        [plan(step("a", tools=["work", "pay"]), step("b", tools=["helper"]), step("c", "a")), "Done."],
        a=[use("work", seconds=0), use("pay", amount=1), "ok"],
        b=[use("helper", prompt="do h"), "ok"],
        h=[use("work", seconds=0.2), use("pay", amount=2), "ok"],
    )
    agent = make_agent(team, tools=[work, pay, make_agent(name="helper", tools=[work, pay])], planning=True)
    with pytest.raises(Restart):
        await agent.run("go", session_id="s")
    assert (sorted(ended), paid, of_type(await agent.history("s"), "run_ended")) == ([0, 0.2], [], [])
    result = await agent.run(session_id="s")
    assert (result.subtype, len(began), sorted(paid), result.unconfirmed_cost_usd) == ("success", 2, [1, 2], 0)
    assert await difference(agent) == ""


async def test_a_hook_that_halts_one_step_ends_the_whole_run(make_agent):
    team = Team(
        [plan(step("a", tools=["lookup"]), step("b"), step("c", "a")), "Done."],
        a=[use("lookup", key="k")],
        b=[Say("hm", fault="stall")],
    )
    hooks = {"PreToolUse": [HookMatcher("lookup", [lambda *_: {"continue": False, "stopReason": "enough"}])]}
    agent = make_agent(team, tools=[lookup], planning=True, hooks=hooks)
    result = await agent.run("go", session_id="s")
    assert "enough" in result.errors[0] and "c" not in team.seen and len(team.seen["root"]) == 1
    assert await difference(agent) == ""


async def test_steps_and_critics_see_the_attachments_and_only_the_final_answer_is_structured(make_agent):
    class Total(BaseModel):
        total: int

    team = Team([plan(step("read")), '{"total": 7}'])
    agent = make_agent(team, planning=True, output=Total)
    result = await agent.run("go", session_id="s", attachments=[picture()])
    assert result.structured_output == Total(total=7)
    assert all('"image"' in team.told(name) for name in ("read", "critic"))
    assert "Schema" not in text_of(team.seen["read"][0].get("system"))
    assert await difference(agent) == ""


async def test_children_run_and_are_deleted_only_with_their_parent(make_agent, cli):
    agent = make_agent(Team([plan(step("a")), "Done."]), planning=True)
    child = (await agent.run("go", session_id="s", user="u")).plan[0].session_id
    assert [one["session_id"] for one in json.loads(cli("sessions", "--json").stdout)] == ["s"]
    for attempt in (agent.run("escape", session_id=child, user="u"), agent.delete(child)):
        with pytest.raises(SessionError, match="child of 's'"):
            await attempt
    copy = await agent.fork("s", 1)
    await agent.delete("s")
    with pytest.raises(SessionError):
        await agent.history(child)
    assert (await agent.run(session_id=copy, user="u")).result == "Done."
    assert await difference(agent, copy) == ""


async def test_a_replay_finds_a_change_inside_a_step(make_agent):
    agent = make_agent(
        Team([plan(step("a", tools=["lookup"])), "Done."], a=[use("lookup", key="k"), "ok"]),
        tools=[lookup],
        planning=True,
    )
    await agent.run("go", session_id="s")
    assert (await difference(agent, permissions={"deny": ["lookup"]})).startswith("Step 1 of step 'a' differs.")
    assert "critic" in await difference(agent, check=False)


@pytest.mark.parametrize("planning", ["yes", {"max_step": 3}, {"max_steps": 0}])
def test_wrong_settings(planning, make_agent):
    with pytest.raises(ConfigError, match="planning"):
        make_agent(planning=planning)


AGENT = """
planning = true
tools = ["tools.py:pay"]
"""
TOOLS = """
def pay(who: str) -> str:
    with open("paid.log", "a") as log:
        log.write(who + "\\n")
    return "paid"
"""


@pytest.fixture
def files():
    Path("agent.toml").write_text(AGENT)
    Path("tools.py").write_text(TOOLS)


def paying(*names):
    return {name: [use("pay", who=name), f"result of {name}"] for name in names}


def test_the_terminal_shows_the_plan_and_the_reports_show_the_tree(cli, provider, files):
    provider.script = Team([plan(step("a", tools=["pay"]), step("b", "a")), "Xong."], **paying("a"))
    waiting = cli("run", "agent.toml", "--approve-plan", "-p", "go", "--session-id", "s")
    assert waiting.returncode == 3 and "○ b: do b  (after a)" in waiting.stderr
    cli("approve", "s")
    done = cli("run", "--resume", "s")
    assert done.stdout == "Xong.\n"
    assert all(line in done.stderr for line in ("▶ a in progress", "a │ → pay", "✓ b completed: result of b"))

    report = json.loads(cli("analyze", "s", "--json").stdout)
    tree = [(row["depth"], row["label"]) for row in report["tree"]]
    assert tree == [(0, "session"), (1, "step a"), (2, "critic"), (1, "step b"), (2, "critic")]
    assert report["total_cost_usd"] == report["tree"][0]["cost_usd"] == float(provider.meter.bill)
    for source in ([], ["s"]):
        assert json.loads(cli("cost", *source, "--json").stdout)["total_cost_usd"] == float(provider.meter.bill)
    assert all("│ ├ critic" in cli(command, "s").stdout for command in ("show", "analyze"))
    assert 'pay {"who":"a"}  (in ' in cli("show", "s", "--audit").stdout
    cli("analyze", "s", "--html", "page.html")
    assert "step b" in Path("page.html").read_text()

    cli("export", "s", "-o", "s.jsonl")
    assert cli("replay", "s.jsonl", "agent.toml", "--approve-plan").stdout == "Nothing differs in 7 steps.\n"
    lines = Path("s.jsonl").read_text().splitlines()
    last_child = max(number for number, line in enumerate(lines) if "reinlog_session" in line)
    Path("s.jsonl").write_text("\n".join(lines[:last_child]))
    assert "incomplete" in cli("replay", "s.jsonl", "agent.toml").stderr


@pytest.mark.parametrize("seed", range(4))
async def test_after_kill_9_finished_steps_are_neither_run_nor_paid_for_again(seed, cli, provider, files, make_agent):
    names, rng = "abcde", random.Random(seed)
    steps = [
        step(name, *rng.sample(names[:n], min(n, rng.randrange(2))), tools=["pay"]) for n, name in enumerate(names)
    ]
    team, operator = Team([plan(*steps), "Done."], **paying(*names)), make_agent()

    def script(body):
        if len(provider.requests) == kill_at:
            process.send_signal(signal.SIGKILL)
        return team(body)

    provider.script, arguments, asked_when_done = script, ("agent.toml", "-p", "go", "--session-id", "s"), {}
    while True:
        kill_at = len(provider.requests) + rng.randrange(4, 9)
        with cli.start("run", *arguments, "--output-format", "json") as process:
            output, _ = process.communicate("")
        for change in of_type(await operator.history("s"), "step_changed"):
            if change.state == "completed":
                assert asked_when_done.setdefault(change.step, len(team.seen[change.step])) == len(
                    team.seen[change.step]
                )
        if process.returncode == 0:
            break
        assert process.returncode in (-signal.SIGKILL, 3), output
        for waiting in json.loads(output)["pending"] if output else ():  # the kill came during another step's payment
            await operator.approve("s", waiting["call_id"])
        arguments = ("--resume", "s")

    result = json.loads(output)
    assert max(Counter(Path("paid.log").read_text().split()).values()) == 1
    assert result["total_cost_usd"] < provider.meter.bill <= result["total_cost_usd"] + result["unconfirmed_cost_usd"]
    assert result["num_turns"] == 2 + 3 * len(names) < len(provider.requests)
    assert cli("replay", "s").stdout == "Nothing differs in 17 steps.\n"
