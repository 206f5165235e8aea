import asyncio
import time
from email.utils import formatdate

import pytest
from double import Provider, Raw, Refuse, Say, use
from helpers import difference, last_message, lookup, of_type, text_of, until

from reinlog import tool
from reinlog.models.backoff import Backoff
from reinlog.models.faults import ModelFault, fault_from_error

HALF = "Half of an answer that must never be returned"
FAULTS = {
    **{str(status): Refuse(status) for status in (408, 429, 500, 502, 503, 529)},
    **{fault: Say(HALF, fault=fault) for fault in ("drop", "hang_up", "stall", "error_event", "unfinished")},
    "empty body": Raw(""),
    "garbage": Raw("data: {not json\n\n"),
    "wrong shape": Raw('data: {"type": "content_block_delta", "choices": 5}\n\n'),
    "proxy page": Raw("<html>Bad gateway</html>", 502, "text/html"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_is_retried_and_its_text_retracted(fault, make_agent, provider, model, quick_retries):
    agent = make_agent(FAULTS[fault], "Whole.", model=model, idle_timeout=0.5)
    shown = ""
    async for event in agent.stream("go"):
        if event.type == "text_delta":
            shown += event.text
        elif event.type == "text_retracted":
            shown = shown[: -event.characters]
    assert (event.subtype, event.result, event.num_turns, shown) == ("success", "Whole.", 1, "Whole.")
    assert provider.raw[0] == provider.raw[1]
    assert (event.unconfirmed_cost_usd == 0) == (getattr(FAULTS[fault], "status", 200) != 200)


async def test_when_retries_run_out_nothing_partial_is_returned_and_a_resume_works(make_agent, provider, quick_retries):
    ran = []
    half = Say(HALF, [use("act")], fault="unfinished")
    agent = make_agent(lambda body: half, tools=[tool(lambda: ran.append(1), name="act")], retry_timeout=0.001)
    result = await agent.run("go", session_id="s")
    assert (result.subtype, result.result, ran) == ("error_during_execution", None, [])
    provider.script = ["Whole."]
    assert (await agent.run(session_id="s")).result == "Whole."


async def test_retry_after_is_honoured(make_agent, provider, quick_retries):
    await make_agent(Refuse(429, headers={"retry-after": "0.3"}), "ok").run("go")
    assert provider.times[1] - provider.times[0] >= 0.3
    result = await make_agent(Refuse(429, headers={"retry-after": "86400"})).run("go")
    assert "86400 seconds" in result.errors[0]


def test_retry_headers():
    def wait(**headers):
        return fault_from_error({}, 429, {key.replace("_", "-"): value for key, value in headers.items()}).retry_after

    assert (wait(retry_after_ms="250", retry_after="9"), wait(retry_after="soon"), wait(retry_after="-1")) == (
        0.25,
        None,
        0,
    )
    assert 20 < wait(retry_after=formatdate(time.time() + 30, usegmt=True)) <= 30
    assert fault_from_error({}, 500, {"x-should-retry": "false"}).kind == "fatal"
    assert fault_from_error({"error": {"code": "insufficient_quota"}}, 429).kind == "fatal"


def test_default_retries_outlast_a_minute_and_then_end(make_agent, monkeypatch):
    now, waits = [1.0], []
    backoff = Backoff(make_agent().retry_timeout, 1)
    with monkeypatch.context() as patch:
        patch.setattr("reinlog.models.backoff.time", type("Clock", (), {"monotonic": lambda: now[0]}))
        while (wait := backoff.wait_after(ModelFault("transient", "down"))) is not None:
            now[0] += wait
            waits.append(wait)
    assert 60 < sum(waits) < 120
    assert waits[0] <= 0.5 < 8 < waits[-1]


async def test_a_provider_that_is_down_costs_nothing_and_is_waited_for(make_agent, quick_retries):
    late = Provider().start()
    late.stop()
    late.script = ["Back."]
    async for event in make_agent(base_url=late.url).stream("go"):
        if event.type == "model_failed" and late._loop.is_closed():
            assert "Check base_url" in event.message
            late.start()
    late.stop()
    assert (event.result, event.unconfirmed_cost_usd) == ("Back.", 0)


async def test_a_cancel_interrupts_a_backoff(make_agent, provider):
    agent = make_agent(Refuse(429, headers={"retry-after": "600"}))
    running = asyncio.create_task(agent.run("go", session_id="s"))
    await until(lambda: provider.requests)
    await agent.cancel("s")
    assert (await running).errors == ["The run was cancelled."]


async def test_401_and_404_fail_at_once_and_name_the_fix(make_agent, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-secret-key")
    agent = make_agent(Refuse(401, "Bad key sk-the-secret-key"), model="openai:gpt-4o", api_key=None)
    (error,) = (await agent.run("go")).errors
    assert "OPENAI_API_KEY" in error
    assert "secret-key" not in error
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{provider.url}/wrong")
    (error,) = (await make_agent(base_url=None).run("go")).errors
    assert f"{provider.url}/wrong/v1/messages" in error
    assert "ANTHROPIC_BASE_URL" in error
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    "answer", [Raw("<html>Log in</html>", 200, "text/html"), Refuse(307, headers={"location": "/x"})]
)
async def test_a_web_page_or_a_redirect_is_a_wrong_url(answer, make_agent, provider):
    result = await make_agent(answer).run("go")
    assert ("Check base_url" in result.errors[0], len(provider.requests)) == (True, 1)


async def test_a_call_cut_off_by_max_tokens_never_runs(make_agent, provider, model):
    calls = [use("lookup", key="whole"), {"name": "lookup", "input": '{"key": "ha'}]
    result = await make_agent(Say(calls=calls, stop="max_tokens"), "done", model=model, tools=[lookup]).run("go")
    assert (result.result, result.tool_calls) == ("done", [])
    assert "None of its tool calls ran" in last_message(provider)


@pytest.mark.parametrize("stop", ["max_tokens", "server_timeout"])
async def test_text_that_is_cut_off_is_continued_or_reported(stop, make_agent):
    result = await make_agent(Say("The first ", stop=stop), "and the rest.").run("go")
    assert (result.subtype, result.result) == ("success", "The first and the rest.")
    result = await make_agent(lambda body: Say("more ", stop=stop)).run("go")
    assert (result.subtype, result.num_turns, "max_tokens" in result.errors[0]) == ("error_during_execution", 4, True)


@pytest.mark.parametrize("stop", ["pause_turn", "compaction"])
async def test_a_paused_turn_is_sent_back_as_it_is(stop, make_agent, provider):
    block = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}
    result = await make_agent(Say(stop=stop, blocks=[block]), Say("Found.", think=False)).run("go")
    assert (result.result, provider.requests[1]["messages"][-1]["content"][-1]) == ("Found.", block)


async def test_a_paused_turn_is_no_prefill_for_another_model(make_agent, provider):
    await make_agent(Say("Searching", stop="pause_turn"), "ok", max_turns=1).run("go", session_id="s")
    assert (await make_agent(model="openai:gpt-4o").run(session_id="s")).subtype == "success"


@pytest.mark.parametrize(("stop", "words"), [("refusal", "refused"), ("brand_new_reason", "brand_new_reason")])
async def test_other_stops_are_errors_that_run_nothing_and_break_nothing(stop, words, make_agent, model):
    agent = make_agent(Say("I", [use("lookup", key="a")], stop=stop), "Hello.", model=model, tools=[lookup])
    result = await agent.run("go", session_id="s")
    assert (result.is_error, result.stop_reason, result.tool_calls) == (True, stop, [])
    assert words in result.errors[0]
    assert (await agent.run("other", session_id="s")).result == "Hello."


async def test_a_reply_that_failed_its_schema_is_dropped(make_agent, provider):
    bad = Say("DROPPED", [use("lookup", key="a")], stop="schema_enforcement_failed")
    result = await make_agent(bad, "ok", tools=[lookup]).run("go")
    assert (result.result, result.tool_calls, "DROPPED" in text_of(provider.requests[1])) == ("ok", [], False)
    assert (await make_agent(lambda body: bad, tools=[lookup]).run("go")).num_turns == 4


async def test_stop_sequence_ends_a_turn(make_agent):
    assert (await make_agent(Say("ok", stop="stop_sequence")).run("go")).subtype == "success"


async def test_empty_replies_are_asked_about_once_and_never_sent_back(make_agent, model):
    agent = make_agent(
        Say(" \n"), "Here.", Say(), Say(), use("lookup", key="a"), Say(), Say(), model=model, tools=[lookup]
    )
    subtypes = [(await agent.run("go", session_id="s")).subtype for _ in range(3)]
    assert subtypes == ["success", "error_during_execution", "success"]


async def test_a_refused_signature_is_retried_once_in_a_new_generation(make_agent, provider):
    refusal = Refuse(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    agent = make_agent(use("lookup", key="a"), refusal, "done", tools=[lookup])
    assert (await agent.run("go", session_id="s")).result == "done"
    assert ["thinking" in text_of(request) for request in provider.requests] == [False, True, False]
    assert [event.reason for event in of_type(await agent.history("s"), "generation_started")] == ["start", "signature"]
    provider.script = lambda body: refusal
    assert (await agent.run("more", session_id="s")).is_error
    assert len(provider.requests) == 5


async def test_a_block_that_the_provider_refuses_is_replaced_by_a_note(make_agent, provider, model):
    def script(body):
        for index, message in enumerate(body["messages"]):
            if "value of poison" in text_of(message) or "bad prompt" in text_of(message):
                return Refuse(400, f"messages.{index}.content.0: this content is not allowed")
        return use("lookup", key="poison") if len(provider.requests) == 1 else "done"

    agent = make_agent(script, model=model, tools=[lookup], system="Help.")
    assert (await agent.run("my task", session_id="s")).result == "done"
    assert "provider refused it" in last_message(provider)
    assert "my task" in text_of(provider.requests[-1])
    assert (await agent.run("bad prompt", session_id="s")).is_error
    assert (await agent.run("good prompt", session_id="s")).result == "done"


async def test_any_other_400_fails_at_once_and_keeps_the_context(make_agent, provider):
    agent = make_agent(Refuse(400, "Your credit balance is too low"), "ok")
    assert "credit balance" in (await agent.run("my task", session_id="s")).errors[0]
    assert (await agent.run(session_id="s")).result == "ok"
    assert provider.raw[0] == provider.raw[1]


async def test_an_endpoints_own_limits_are_learnt_from_its_refusals(make_agent, provider):
    def script(body):
        if "max_tokens" in body:
            return Refuse(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        if "stream_options" in body:
            return Refuse(422, "Extra inputs are not permitted: stream_options")
        return Refuse(400, "max_tokens is too large: at most 4096") if body["max_completion_tokens"] > 4096 else "ok"

    agent = make_agent(script, model="openai:deepseek-chat")
    assert [(await agent.run("go")).result for _ in range(2)] == ["ok", "ok"]
    assert len(provider.requests) == 6


@pytest.mark.parametrize("refusal", [Say(stop="refusal"), Refuse(400, "The request was blocked by a content filter")])
async def test_what_was_refused_without_being_named_does_not_block_later_prompts(refusal, make_agent):
    def script(body):
        return (
            refusal
            if "value of poison" in text_of(body)
            else "ok"
            if "next" in text_of(body)
            else use("lookup", key="poison")
        )

    agent = make_agent(script, tools=[lookup])
    assert (await agent.run("go", session_id="s")).is_error
    assert (await agent.run("next", session_id="s")).result == "ok"


async def test_content_that_was_not_to_blame_comes_back(make_agent, provider):
    agent = make_agent(*[Refuse(400, "This organization has been disabled")] * 3, "ok")
    for prompt in ("first words", "second words", None):
        result = await agent.run(prompt, session_id="s")
    assert (result.result, "first words" in last_message(provider)) == ("ok", True)


async def test_a_dropped_reply_does_not_lose_the_first_half_of_an_answer(make_agent):
    script = [Say("First half, ", stop="max_tokens"), Say("x", stop="schema_enforcement_failed"), "second half."]
    assert (await make_agent(*script).run("go")).result == "First half, second half."


async def test_endless_pauses_are_a_loop(make_agent):
    result = await make_agent(lambda body: Say(stop="pause_turn")).run("go")
    assert (result.subtype, result.num_turns) == ("error_loop_detected", 4)


@pytest.mark.parametrize(
    "refusal",
    [
        Refuse(400, "Your credit balance is too low to access the Anthropic API."),
        Refuse(400, "You have reached your specified workspace API usage limits."),
        Refuse(429, "You have reached your API usage limits: your organization has crossed its monthly threshold."),
    ],
)
async def test_an_account_that_cannot_pay_is_an_outage_that_is_not_retried(refusal, make_agent, provider):
    agent = make_agent(refusal, "Here.", fallback="claude-haiku-4-5")
    assert (await agent.run("go", session_id="s")).result == "Here."
    assert [request["model"] for request in provider.requests] == ["claude-sonnet-5-6", "claude-haiku-4-5"]
    assert await difference(agent) == ""
