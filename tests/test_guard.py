import itertools
import random

import pytest
from double import use
from helpers import last_message, lookup, of_type

from reinlog import Agent, ToolError, tool
from reinlog.testing import ScriptedModel, call


def order(number: int) -> str:
    raise KeyError(f"no order {number}")


STUCK = {
    "same call": lambda n: use("lookup", key="a"),
    "same parallel calls": lambda n: [use("lookup", key="a"), use("lookup", key="b"), use("lookup", key="a")],
    "invalid calls": lambda n: [use("lookup", wrong=n), use(f"tool{n}"), {"name": "lookup", "input": "{bad"}][n % 3],
    "same error": lambda n: use("order", number=n),
}


@pytest.mark.parametrize("habit", STUCK)
async def test_a_stuck_model_gets_a_notice_and_ends_by_the_fourth_call(habit, make_agent, provider, model):
    agent = make_agent(lambda body: STUCK[habit](len(provider.requests)), model=model, tools=[lookup, order])
    result = await agent.run("go", session_id="s")
    assert (result.subtype, result.num_turns, len(provider.requests)) == ("error_loop_detected", 4, 4)
    assert ["Once more ends" in last_message(provider, n) for n in range(4)] == [False, False, False, True]
    assert (await agent.run(session_id="s")).num_turns == 4
    provider.script = [STUCK[habit](1), "done"]
    assert (await agent.run("a new prompt counts anew", session_id="s")).subtype == "success"


async def run_script(script, tools):
    async with Agent(ScriptedModel(script), tools=tools) as agent:
        result = await agent.run("go")
        return result, of_type(await agent.history(result.session_id), "notice")


@pytest.mark.parametrize("seed", range(40))
async def test_a_cycle_ends_by_its_fourth_round(seed):
    rng = random.Random(seed)
    work = [call("lookup", key=f"new{n}") for n in range(rng.randrange(6))]
    kinds = [lambda n: call("lookup", key=str(n)), lambda n: call("order", number=n), lambda n: call("lookup", bad=n)]
    cycle = [rng.choice(kinds)(n) for n in range(rng.randint(1, 4))]
    result, notices = await run_script(itertools.chain(work, itertools.cycle(cycle)), [lookup, order])
    assert result.subtype == "error_loop_detected"
    assert result.num_turns <= len(work) + 4 * len(cycle)
    assert {notice.kind for notice in notices} == {"loop"}


async def test_key_order_does_not_hide_a_repeat():
    add = tool(lambda a, b: a + b, name="add")
    result, _ = await run_script(itertools.cycle([call("add", a=1, b=2), call("add", b=2, a=1)]), [add])
    assert result.num_turns == 4


async def test_a_resume_does_not_reset_the_count(make_agent):
    await make_agent(lambda body: use("lookup", key="a"), tools=[lookup], max_turns=2).run("go", session_id="s")
    assert (await make_agent(tools=[lookup]).run(session_id="s")).num_turns == 4


async def test_edit_and_test_work_is_left_alone():
    def run_tests() -> str:
        raise ToolError("1 failed")

    script = [step for n in range(12) for step in (call("edit", line=n), call("run_tests"), call("lookup", key="a"))]
    result, notices = await run_script([*script, "done"], [tool(lambda line: "ok", name="edit"), run_tests, lookup])
    assert (result.subtype, notices) == ("success", [])


@pytest.mark.parametrize(("answers", "polling"), [(itertools.count(), False), (itertools.repeat("busy"), True)])
async def test_polling_is_left_alone(answers, polling):
    status = tool(lambda: next(answers), name="status", read_only=True, polling=polling)
    result, notices = await run_script([call("status")] * 12 + ["done"], [status])
    assert (result.subtype, notices) == ("success", [])


async def test_many_failures_in_one_reply_count_once():
    result, notices = await run_script([[call("order", number=n) for n in range(8)], "none exist"], [order])
    assert (result.subtype, notices) == ("success", [])


async def test_a_model_that_heeds_the_notice_goes_on():
    result, notices = await run_script([call("lookup", key="a")] * 3 + [call("lookup", key="b"), "done"], [lookup])
    assert (result.subtype, len(notices)) == ("success", 1)
