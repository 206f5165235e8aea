import asyncio
import dataclasses
import decimal
import subprocess
import sys
from contextlib import aclosing

import pytest
from double import Say, use
from helpers import last_message, lookup, of_type, text_of, until

import reinlog
from reinlog import Agent, ConfigError, Result, SessionBusyError, SessionError, tool
from reinlog.testing import ScriptedModel, call


def test_public_names():
    assert all(hasattr(reinlog, name) for name in reinlog.__all__)
    assert {"Agent", "tool", "Result", "ToolContext", "load_agent"} <= set(reinlog.__all__)


async def test_a_run_calls_tools_and_reports_the_providers_bill(make_agent, provider, model):
    agent = make_agent(Say("Looking.", [use("lookup", key="a")]), "Đã xong.", model=model, tools=[lookup], system="Hi")
    result = await agent.run("Tìm a")
    assert (result.subtype, result.is_error, result.result, result.num_turns) == ("success", False, "Đã xong.", 2)
    assert [(c.name, c.input, c.output) for c in result.tool_calls] == [("lookup", {"key": "a"}, "value of a")]
    assert result.total_cost_usd == float(provider.meter.bill) > 0
    assert result.usage["output_tokens"] == sum(usage["output"] for usage in provider.usages)
    assert all(request["stream"] for request in provider.requests)
    assert len(provider.connections) == 1


async def test_a_session_continues_in_a_new_agent_and_each_prompt_has_its_own_totals(make_agent, provider, model):
    first = await make_agent("Noted.", model=model).run("My address is 12 Lê Lợi", session_id="s")
    second = await make_agent("12 Lê Lợi", model=model).run("Where do I live?", session_id="s")
    assert "12 Lê Lợi" in text_of(provider.requests[1]["messages"][0])
    assert second.num_turns == 1
    assert first.total_cost_usd + second.total_cost_usd == pytest.approx(float(provider.meter.bill))


async def test_resuming_a_finished_prompt_returns_its_result_and_spends_nothing(make_agent, provider):
    agent = make_agent("Done.")
    first = await agent.run("go")
    assert await agent.run(session_id=first.session_id) == first
    assert len(provider.requests) == 1
    with pytest.raises(SessionError, match="no session 'other'"):
        await agent.run(session_id="other")


async def test_a_session_belongs_to_its_user(make_agent):
    agent = make_agent("a", "b")
    await agent.run("hi", session_id="s", user="u1")
    for user in ("u2", None):
        with pytest.raises(SessionError, match="another user"):
            await agent.run("hi", session_id="s", user=user)
    assert (await agent.run("hi", session_id="s", user="u1")).result == "b"


async def test_stream_gives_deltas_then_the_journal_then_the_result(make_agent, model):
    agent = make_agent(use("lookup", key="a"), Say("A long enough answer.", pause=0.1), model=model, tools=[lookup])
    events = [event async for event in agent.stream("go", session_id="s")]
    assert "".join(event.text for event in of_type(events, "text_delta")) == events[-1].result
    assert isinstance(events[-1], Result)
    assert [event for event in events if hasattr(event, "seq")] == await agent.history("s")
    reply = of_type(events, "model_replied")[-1]
    assert reply.ttft_ms < reply.duration_ms


async def test_closing_a_stream_leaves_a_session_that_resumes(make_agent):
    agent = make_agent(Say("This will never be finished", fault="stall"), "Whole.")
    async with aclosing(agent.stream("go", session_id="s")) as events:
        async for event in events:
            if event.type == "text_delta":
                break
    result = await agent.run(session_id="s")
    assert result.result == "Whole."
    assert result.unconfirmed_cost_usd > 0


async def test_run_sync_works_with_and_without_a_running_loop(make_agent):
    agent = make_agent("inside", "outside")
    assert agent.run_sync("go", session_id="s").result == "inside"
    assert (await asyncio.to_thread(agent.run_sync, "go", session_id="s")).result == "outside"


def test_a_short_script_needs_no_close_and_git_ignores_its_store(provider, tmp_path):
    provider.script = ["one", "two"]
    script = f"""import asyncio, reinlog
agent = reinlog.Agent(base_url={provider.url!r}, api_key="dummy")
print(asyncio.run(agent.run("go")).result, agent.run_sync("go").result)"""
    subprocess.run(["git", "init", "-q"], check=True)
    done = subprocess.run([sys.executable, "-X", "dev", "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("one two\n", "")
    assert subprocess.run(["git", "status", "--porcelain"], capture_output=True).stdout == b""
    assert (tmp_path / ".reinlog/journal.db").stat().st_mode & 0o077 == 0


async def test_messages_to_a_busy_session_take_turns_in_order(make_agent, provider):
    agent = make_agent(lambda body: Say("ok", pause=0.03))
    await asyncio.gather(*(agent.run(f"message {n}", session_id="s") for n in range(5)))
    assert [f"message {n}" in last_message(provider, n) for n in range(5)] == [True] * 5
    assert len(provider.requests[-1]["messages"]) == 9


async def test_the_wait_for_a_busy_session_has_a_limit(make_agent, provider):
    first = asyncio.create_task(make_agent(Say("slow", fault="stall")).run("one", session_id="s"))
    await until(lambda: provider.requests)
    other = make_agent(busy_timeout=0.05)
    with pytest.raises(SessionBusyError, match="not recorded"):
        await other.run("two", session_id="s")
    await other.cancel("s")
    assert (await first).errors == ["The run was cancelled."]


async def test_a_message_sent_mid_run_follows_the_tool_results(make_agent, provider, model):
    async def slow() -> str:
        await agent.send("s", "Also check the disk.")
        return "checked"

    agent = make_agent(use("slow"), "done", model=model, tools=[slow])
    result = await agent.run("go", session_id="s")
    assert "Also check the disk." in last_message(provider)
    assert result.num_turns == 2


async def test_a_message_sent_during_the_last_reply_is_answered(make_agent, provider):
    running = asyncio.create_task(make_agent(Say("first", pause=0.5), "second").run("go", session_id="s"))
    await until(lambda: provider.requests)
    await make_agent().send("s", "And another thing")
    assert (await running).result == "second"


async def test_a_message_to_an_idle_session_is_delivered_once(make_agent, provider):
    agent = make_agent("a", "b", "c")
    await agent.run("go", session_id="s")
    await agent.send("s", "later")
    assert (await agent.run(session_id="s")).result == "b"
    await agent.run("more", session_id="s")
    assert text_of(provider.requests[-1]).count("later") == 1


async def test_a_cancel_that_came_too_late_does_not_hit_the_next_prompt(make_agent):
    agent = make_agent("a", "b")
    await agent.run("go", session_id="s")
    await agent.cancel("s")
    assert (await agent.run("again", session_id="s")).result == "b"


async def test_max_turns_stops_and_a_higher_one_goes_on(make_agent):
    agent = make_agent(*(use("lookup", key=str(n)) for n in range(3)), "done", tools=[lookup], max_turns=2)
    for prompt in ("go", None):
        result = await agent.run(prompt, session_id="s")
        assert (result.subtype, result.num_turns, result.is_error) == ("error_max_turns", 2, True)
    agent.max_turns = 10
    assert (await agent.run(session_id="s")).num_turns == 4


async def test_costs_are_exact_under_the_programs_own_decimal_context(make_agent, provider):
    with decimal.localcontext(prec=2):
        result = await make_agent("An answer of some length.").run("go")
    assert result.total_cost_usd == float(provider.meter.bill)


async def test_the_scripted_model_runs_the_real_loop():
    model = ScriptedModel([["Looking.", call("lookup", key="a"), call("lookup", nope=1)], "done"], priced_as="gpt-4o")
    async with Agent(model, tools=[lookup]) as agent:
        result = await agent.run("go")
        assert [made.status for made in result.tool_calls] == ["ok", "invalid"]
        assert result.total_cost_usd > 0
        assert "value of a" in text_of(model.requests[1])
        assert (await agent.run("more")).errors == ["The script has no turn for request 3."]


def test_settings_other_than_limits_cannot_be_changed_in_silence():
    agent = Agent(ScriptedModel([]))
    with pytest.raises(ConfigError, match=r"dataclasses\.replace"):
        agent.system = "new"
    assert dataclasses.replace(agent, system="new").system == "new"


async def test_a_tool_stays_an_ordinary_function():
    assert await lookup("k") == "value of k"
    assert tool(lambda text: text * 2, name="double")("a") == "aa"
