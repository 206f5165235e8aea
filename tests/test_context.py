"""Caching, compaction and long results."""

import itertools
import random
import re

import pytest
from double import Refuse, Say, use
from helpers import last_message, lookup, of_type, text_of

from reinlog import tool

MARK = b',"cache_control":{"type":"ephemeral"}'


def sized(characters):
    return tool(lambda key: f"start {key} " + "x" * characters + f" end {key}", name="fetch", read_only=True)


def is_summary(body):
    return "<transcript>" in text_of(body["messages"][-1])


def worker(steps, text="", calls=1):
    counter = itertools.count()

    def script(body):
        if is_summary(body):
            return "NOTES: the address is 12 Lê Lợi."
        step = next(counter)
        return Say(text, [use("fetch", key=f"{step}.{n}") for n in range(calls)]) if step < steps else "done"

    return script


async def generations(agent):
    return of_type(await agent.history("s"), "generation_started")


async def test_each_request_extends_the_bytes_of_the_last_also_after_a_restart(make_agent, provider, model):
    settings = {"model": model, "tools": [sized(3000)], "system": "Be brief."}
    await make_agent(worker(6), **settings, max_turns=3).run("go", session_id="s")
    await make_agent(**settings).run(session_id="s")
    bodies = [raw.replace(MARK, b"").rpartition(b'],"max_')[0] for raw in provider.raw]
    assert len(bodies) == 7
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(bodies))


@pytest.mark.parametrize("calls", [1, 30])
async def test_everything_sent_before_is_read_from_the_cache(calls, make_agent, provider, model):
    await make_agent(worker(5, calls=calls), model=model, tools=[sized(500)]).run("go " * 1000)
    for earlier, later in itertools.pairwise(provider.usages):
        assert (later["cache_read"], later["input"]) == (earlier["cache_read"] + earlier["cache_write"], 0)


async def test_a_new_session_reads_the_system_prompt_from_the_cache(make_agent, provider):
    agent = make_agent("a", "b", system="Policy. " * 1000)
    await agent.run("one")
    assert (await agent.run("two")).usage["cache_read_input_tokens"] > 2000


async def test_a_changed_definition_starts_a_generation(make_agent, provider):
    await make_agent(use("lookup", key="a"), "one", tools=[lookup]).run("go", session_id="s")
    agent = make_agent("two", "three", tools=[lookup], system="New rules.")
    await agent.run("again", session_id="s")
    await agent.run("again", session_id="s")
    assert [event.reason for event in await generations(agent)] == ["start", "definition"]
    assert text_of(provider.requests[-1]).count('"signature"') == 1


async def test_a_long_result_is_stored_whole_and_can_be_paged_and_searched(make_agent, provider, model):
    whole = "".join(f"dòng {n}: {'LỖI nghiêm trọng' if n == 4321 else 'ổn'}\n" for n in range(9000))
    pages = []

    def script(body):
        if len(provider.requests) == 1:
            return use("dump") | {"id": "big"}
        if len(provider.requests) == 2:
            return use("ReadResult", call_id="big", pattern="lỗi")
        more = re.search(r"Continue with offset=(\d+)", text_of(body["messages"][-1]))
        pages.append(more)
        return use("ReadResult", call_id="big", offset=int(more[1]) if more else 0) if more or len(pages) == 1 else "ok"

    result = await make_agent(script, model=model, tools=[tool(lambda: whole, name="dump")]).run("go")
    shown, found, *read = (call.output for call in result.tool_calls)
    assert shown.startswith("dòng 0:")
    assert shown.endswith("dòng 8999: ổn\n")
    assert ('ReadResult, call_id "big"' in shown, len(shown) < 30_000) == (True, True)
    assert found == f"offset {whole.index('dòng 4321')}: dòng 4321: LỖI nghiêm trọng"
    assert "".join(page.rpartition("\n[Characters")[0] for page in read) == whole


async def test_another_sessions_result_cannot_be_read(make_agent):
    agent = make_agent(
        use("fetch", key="k") | {"id": "big"}, "ok", use("ReadResult", call_id="big"), "ok", tools=[sized(50_000)]
    )
    await agent.run("go")
    assert "There is no result" in (await agent.run("go")).tool_calls[0].output


async def test_at_150_000_tokens_old_results_become_references(make_agent, provider):
    agent = make_agent(worker(40), tools=[sized(25_000)], max_budget_usd=None)
    result = await agent.run("go", session_id="s")
    sizes = [sum(usage.values()) for usage in provider.usages]
    assert (result.subtype, 135_000 < max(sizes) < 155_000) == ("success", True)
    assert [(event.reason, event.summary) for event in await generations(agent)][1:] == [("compaction", None)] * 2
    assert "start 0.0" not in text_of(provider.requests[-1])
    provider.script = [use("ReadResult", call_id=result.tool_calls[0].call_id), "ok"]
    assert (await agent.run("and the first?", session_id="s")).tool_calls[0].output.startswith("start 0.0")


async def test_what_clearing_cannot_shrink_is_summarised_and_the_task_kept_word_for_word(make_agent, provider, model):
    agent = make_agent("Noted.", model=model, tools=[sized(10)], context_window=20_000)
    await agent.run("I live at 12 Lê Lợi.", session_id="s")
    provider.script, before = worker(30, "Long musing. " * 250), provider.meter.bill
    result = await agent.run("THE TASK", session_id="s")
    summaries = [body for body in provider.requests if is_summary(body)]
    assert (result.subtype, 1 <= len(summaries) <= 3) == ("success", True)
    assert "I live at 12 Lê Lợi." in text_of(summaries[0])
    assert all("NOTES: the address" in text_of(body) for body in summaries[1:])
    assert re.search("NOTES: the address.*THE TASK", text_of(provider.requests[-1]["messages"][0]))
    assert (result.num_turns, result.total_cost_usd) == (31 + len(summaries), float(provider.meter.bill - before))
    assert max(sum(usage.values()) for usage in provider.usages) < 20_000


@pytest.mark.parametrize("seed", range(25))
async def test_an_overflow_compacts_and_retries(seed, make_agent, provider):
    rng = random.Random(seed)
    provider.window, provider.meter.bytes_per_token = rng.choice([8_000, 20_000, 50_000]), rng.choice([1, 2, 4])
    script = worker(25, "Musing. " * rng.choice([1, 300]), rng.choice([1, 1, 4]))
    model = rng.choice(["claude-sonnet-5-6", "openai:gpt-4o"])
    agent = make_agent(script, model=model, tools=[sized(rng.choice([9_000, 28_000]))], max_budget_usd=None)
    result = await agent.run("go", session_id="s")
    assert (result.subtype, result.errors) == ("success", [])
    assert "overflow" in {event.reason for event in await generations(agent)}


async def test_an_overflow_that_names_no_limit_is_survived(make_agent, provider):
    steps = worker(12)
    too_long = Refuse(400, "The total length of all messages is too long. context_length_exceeded")
    agent = make_agent(lambda body: too_long if len(text_of(body)) > 30_000 else steps(body), tools=[sized(5000)])
    assert (await agent.run("go")).subtype == "success"


async def test_a_reply_that_ran_past_the_window_is_dropped_and_asked_for_again(make_agent, provider):
    cut = Say("HALF", stop="model_context_window_exceeded")
    calls = [use("fetch", key=str(n)) for n in range(4)]
    result = await make_agent(*calls, cut, "Whole.", tools=[sized(9000)]).run("go")
    assert (result.result, "HALF" in text_of(provider.requests[-1])) == ("Whole.", False)
    assert len(provider.raw[-1]) < len(provider.raw[-2]) / 2


async def test_a_prompt_that_can_never_fit_fails_clearly_and_the_session_goes_on(make_agent, provider):
    provider.window = 10_000
    agent = make_agent(lambda body: "NOTES" if is_summary(body) else "ok")
    result = await agent.run("word " * 20_000, session_id="s")
    assert ("does not fit" in result.errors[0], result.total_cost_usd) == (True, 0)
    assert (await agent.run("a short one", session_id="s")).result == "ok"
    assert "a short one" in last_message(provider)


async def test_a_huge_prompt_does_not_cause_a_compaction_at_every_step(make_agent):
    agent = make_agent(worker(8), tools=[sized(1000)], max_budget_usd=None)
    await agent.run("word " * 130_000, session_id="s")
    assert len(await generations(agent)) == 1


async def test_a_model_that_will_not_summarise_is_asked_once_and_the_chat_goes_on(make_agent, provider):
    agent = make_agent(lambda body: Say() if is_summary(body) else "Musing. " * 400, context_window=10_000)
    results = [await agent.run(f"fact {n}", session_id="s") for n in range(12)]
    assert ({result.subtype for result in results}, sum(map(is_summary, provider.requests))) == ({"success"}, 1)
    assert "fact 0" in text_of(provider.requests[-1])


@pytest.mark.parametrize("counts_tokens", [True, False])
async def test_a_chat_does_not_outgrow_a_small_cap(counts_tokens, make_agent, provider):
    provider.counts_tokens = counts_tokens
    agent = make_agent(lambda body: "NOTES" if is_summary(body) else "An answer. " * 250, max_budget_usd=0.1)
    assert {(await agent.run("And then?", session_id="s")).subtype for _ in range(70)} == {"success"}
    assert sum(map(is_summary, provider.requests)) < 10
