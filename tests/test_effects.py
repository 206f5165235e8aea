"""A call with effects never runs twice by itself."""

import asyncio

import pytest
from double import use
from helpers import last_message, lookup, text_of, until

from reinlog import SessionError, ToolContext, ToolError, tool


class ReadTimeout(Exception):
    """Like an HTTP client's own error."""


def flaky_payment(how, **options):
    """Its first call takes effect and then fails in the given way."""
    paid = []

    @tool(timeout=0.05 if how == "timeout" else 60, **options)
    async def pay(amount: int, context: ToolContext) -> str:
        paid.append((amount, context.idempotency_key))
        if len(paid) == 1:
            if isinstance(how, Exception):
                raise how
            await asyncio.sleep(60)
        return "paid"

    return pay, paid


async def first_run(agent, how, paid):
    running = asyncio.create_task(agent.run("pay", session_id="s"))
    if how in ("cancel", "ctrl-c"):
        await until(lambda: paid)
        await agent.cancel("s") if how == "cancel" else running.cancel()
        await asyncio.wait([running])
        return await agent.run(session_id="s")
    return await running


@pytest.mark.parametrize("how", ["timeout", "cancel", "ctrl-c", ConnectionResetError(), ReadTimeout()], ids=repr)
async def test_after_an_unknown_outcome_the_tool_waits_for_a_person(how, make_agent, provider, model):
    pay, paid = flaky_payment(how)
    script = [use("pay", amount=1), use("lookup", key="a"), use("pay", amount=2), use("pay", amount=3), "done"]
    agent = make_agent(*script, model=model, tools=[pay, lookup])
    result = await first_run(agent, how, paid)
    assert "outcome is unknown" in last_message(provider, 1)
    assert (result.subtype, [call.input for call in result.pending]) == ("requires_action", [{"amount": 2}])
    assert (await agent.run(session_id="s")).pending == result.pending
    assert len(paid) == 1

    await make_agent().approve("s", result.pending[0].call_id)
    assert (await agent.run(session_id="s")).subtype == "success"
    assert [amount for amount, _ in paid] == [1, 2, 3]


async def test_a_denied_retry_cannot_be_had_by_asking_again(make_agent, provider):
    pay, paid = flaky_payment("timeout")
    agent = make_agent(*[use("pay", amount=1)] * 3, "I stopped.", use("pay", amount=9), "done", tools=[pay])
    await agent.run("pay", session_id="s")
    await agent.deny("s", reason="It went through.")
    assert (await agent.run(session_id="s")).subtype == "requires_action"
    assert "It went through." in last_message(provider)
    await agent.deny("s")
    result = await agent.run(session_id="s")
    assert (result.subtype, len(result.permission_denials), len(paid)) == ("success", 2, 1)
    assert (await agent.run("now pay another", session_id="s")).subtype == "success"
    assert len(paid) == 2


async def test_a_new_prompt_denies_waiting_calls_but_resolves_nothing(make_agent, provider, model):
    pay, paid = flaky_payment("timeout")
    batch = [use("pay", amount=2), use("lookup", key="after")]
    agent = make_agent(use("pay", amount=1), batch, use("pay", amount=3), model=model, tools=[pay, lookup])
    await agent.run("pay", session_id="s")
    result = await agent.run("never mind", session_id="s")
    assert text_of(provider.requests[-1]).count("did not run") == 2
    assert (result.subtype, len(paid)) == ("requires_action", 1)


async def test_the_unknown_call_itself_can_be_resolved(make_agent):
    pay, paid = flaky_payment("timeout")
    agent = make_agent(use("pay", amount=1), "Please check.", use("pay", amount=2), "done", tools=[pay])
    unknown = (await agent.run("pay", session_id="s")).tool_calls[0]
    with pytest.raises(SessionError, match=f"These do: {unknown.call_id}"):
        await agent.approve("s", "other")
    await agent.approve("s", unknown.call_id)
    with pytest.raises(SessionError, match="No call does"):
        await agent.approve("s", unknown.call_id)
    assert (await agent.run("again", session_id="s")).subtype == "success"
    assert len(paid) == 2


async def test_an_interrupted_call_can_be_resolved_before_the_resume(make_agent):
    pay, paid = flaky_payment("hang")
    agent = make_agent(use("pay", amount=1), use("pay", amount=1), "done", tools=[pay])
    running = asyncio.create_task(agent.run("pay", session_id="s"))
    await until(lambda: paid)
    running.cancel()
    await asyncio.wait([running])
    await agent.approve("s")
    assert [call.status for call in (await agent.run(session_id="s")).tool_calls] == ["unknown", "ok"]


@pytest.mark.parametrize("how", ["timeout", "cancel", "ctrl-c", ConnectionResetError()], ids=repr)
async def test_an_idempotent_tool_reruns_with_its_original_key(how, make_agent, quick_retries):
    pay, paid = flaky_payment(how, idempotent=True)
    result = await first_run(make_agent(use("pay", amount=1), use("pay", amount=2), "done", tools=[pay]), how, paid)
    assert [call.status for call in result.tool_calls] == ["ok", "ok"]
    assert paid[0] == paid[1] != (1, paid[2][1])


async def test_an_idempotent_tool_that_never_answers_has_an_unknown_outcome(make_agent, quick_retries):
    pay, _ = flaky_payment("timeout", idempotent=True, retries=0)
    result = await make_agent(use("pay", amount=1), use("pay", amount=1), tools=[pay]).run("pay")
    assert result.subtype == "requires_action"


@pytest.mark.parametrize("error", [ValueError("no funds"), ConnectionRefusedError(), ToolError("timed out")], ids=repr)
async def test_a_known_failure_is_not_retried_and_holds_nothing_up(error, make_agent):
    pay, paid = flaky_payment(error)
    result = await make_agent(use("pay", amount=1), use("pay", amount=2), "done", tools=[pay]).run("pay")
    assert ([call.status for call in result.tool_calls], len(paid)) == (["error", "ok"], 2)


async def test_a_call_is_judged_by_what_its_tool_was_when_it_started(make_agent):
    pay, paid = flaky_payment("hang")
    running = asyncio.create_task(make_agent(use("pay", amount=1), "done", tools=[pay]).run("pay", session_id="s"))
    await until(lambda: paid)
    running.cancel()
    await asyncio.wait([running])
    result = await make_agent(tools=[tool(pay.function, idempotent=True)]).run(session_id="s")
    assert (result.tool_calls[0].status, len(paid)) == ("unknown", 1)


async def test_the_intent_is_flushed_before_an_effect_and_only_then(make_agent, monkeypatch):
    order = []
    monkeypatch.setattr("reinlog.journal.database.os.fsync", lambda descriptor: order.append("flush"))
    act = tool(lambda: order.append("effect"), name="act")
    await make_agent(use("lookup", key="a"), use("act"), "done", tools=[act, lookup]).run("go")
    assert order == ["flush", "effect"]


async def test_one_approval_runs_one_call_also_when_a_new_prompt_is_interrupted(make_agent, provider):
    paid = []

    @tool(timeout=0.2)
    async def pay(amount: int) -> None:
        paid.append(amount)
        await asyncio.sleep(60)

    agent = make_agent(*(use("pay", amount=n) for n in (1, 2, 3)), tools=[pay])
    await agent.run("pay", session_id="s")
    await agent.approve("s")
    running = asyncio.create_task(agent.run("a new prompt", session_id="s"))
    await until(lambda: len(paid) == 2)
    running.cancel()
    await asyncio.wait([running])
    assert ((await agent.run(session_id="s")).subtype, paid) == ("requires_action", [1, 2])
    assert "a new prompt" in last_message(provider)


def raised_after_a_refusal(error):
    error.__context__ = ConnectionRefusedError()
    return error


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ConnectionResetError(), "unknown"),
        (ConnectionError(), "unknown"),
        (type("ConnectionError", (Exception,), {})(), "error"),
    ],
)
async def test_a_failover_that_is_lost_is_unknown_and_a_clients_wrapped_refusal_is_not(error, status, make_agent):
    pay, _ = flaky_payment(raised_after_a_refusal(error))
    assert (await make_agent(use("pay", amount=1), "ok", tools=[pay]).run("pay")).tool_calls[0].status == status


async def test_a_cancel_is_for_a_run_that_had_been_asked_for(make_agent):
    pay, paid = flaky_payment(ValueError())
    agent = make_agent("hello", use("pay", amount=1), "done", tools=[pay])
    await agent.run("hi", session_id="s")
    running = asyncio.create_task(agent.run("pay", session_id="s", attachments=[b"slow to prepare"]))
    await asyncio.sleep(0)
    await agent.cancel("s")
    assert ((await running).errors, paid) == (["The run was cancelled."], [])
    await agent.cancel("s")
    assert (await agent.run(session_id="s")).subtype == "success"
