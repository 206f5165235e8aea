import base64
import itertools
import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from double import Raw, Refuse, Say, use
from double.streams import frame
from helpers import last_message, lookup, of_type, text_of

from reinlog import ConfigError, tool
from reinlog.budget.money import to_dollars
from reinlog.budget.prices import find_tariff
from reinlog.events import Usage


def endless(**reply):
    keys = itertools.count()
    return lambda body: Say(calls=[use("lookup", key=str(next(keys)))], **reply)


def dense_text(rng, size):
    return (
        rng.choice(
            [
                lambda: "".join(chr(rng.randrange(0x4E00, 0x9FFF)) for _ in range(size // 3)),
                lambda: base64.b64encode(rng.randbytes(size * 3 // 4)).decode(),
                lambda: "Đơn hàng đã được giao. " * (size // 33),
                lambda: '"\\\n' * (size // 3),
            ]
        )()
        + "."
    )


@pytest.mark.parametrize("seed", range(120))
async def test_the_bill_never_passes_the_cap(seed, make_agent, provider, quick_retries):
    rng = random.Random(seed)
    rate = rng.choice([0.1, 0.37, 2, 10])
    prices = {"input": rate, "output": rate * rng.choice([1, 5]), "cache_read": rate / 10, "cache_write": rate * 1.25}
    prices = {kind: round(price, 4) for kind, price in prices.items()}
    provider.meter.prices, provider.meter.caches = prices, rng.random() < 0.7
    provider.meter.bytes_per_token, provider.meter.hidden_tokens = rng.choice([1, 1, 2, 4]), rng.randrange(800)
    provider.counts_tokens = rng.random() < 0.5
    faults = rng.choice([0, 0, 0.3])
    keys, lost = itertools.count(), []

    @tool(read_only=True)
    async def fetch(key: int) -> str:
        return dense_text(rng, rng.choice([10, 3_000, 25_000, 90_000]))

    def script(body):
        calls = [use("fetch", key=next(keys)) for _ in range(rng.choice([1, 1, 3]))]
        reply = Say(calls=calls, tokens=rng.choice([None, None, 900, body["max_tokens"], 10**6]))
        if rng.random() < faults:
            if rng.random() < 0.4:
                return Refuse(rng.choice([429, 500, 529]))
            reply.fault = rng.choice(["drop", "hang_up", "error_event", "unfinished"])
            lost.append(reply)
        return reply

    cap = Decimal(str(round(rate * 10 ** rng.uniform(-2.7, -0.4), 5)))
    settings = {"model": rng.choice(["claude-x", "openai:claude-x", "openai:other"]), "tools": [fetch]}
    settings |= {"prices": dict.fromkeys(["claude-x", "other"], prices), "max_tokens": rng.choice([500, 4000, 16000])}
    settings |= {"context_window": rng.choice([None, 40_000])}
    prompt = dense_text(rng, rng.choice([10, 2_000, 60_000]))
    for _ in range(3):
        agent = make_agent(script, **settings, max_budget_usd=cap, max_turns=rng.choice([2, 30]))
        result, prompt = await agent.run(prompt, session_id="s"), None
        bill, counted = float(provider.meter.bill), result.total_cost_usd + result.unconfirmed_cost_usd
        assert provider.meter.bill <= cap
        assert bill - 1e-12 <= counted <= float(cap) + 1e-12
        assert lost or (result.total_cost_usd, result.unconfirmed_cost_usd) == (bill, 0)
        cap *= rng.choice([1, 1, 2])


@pytest.mark.parametrize("cap", [0.04, 0.1, 0.25, 0.5])
@pytest.mark.parametrize("result_size", [10, 29_000])
async def test_near_the_cap_the_model_wraps_up(cap, result_size, make_agent, provider, model):
    fetch = tool(lambda key: key + "x" * result_size, name="lookup", read_only=True)
    provider.counts_tokens = False
    result = await make_agent(endless(tokens=900), model=model, tools=[fetch], max_budget_usd=cap).run("go")
    assert (result.subtype, result.is_error, result.result) == ("error_max_budget_usd", True, "My findings so far.")
    assert "last reply" in last_message(provider)
    assert provider.requests[-1]["tools"] == provider.requests[0]["tools"]
    assert cap / 4 < provider.meter.bill <= Decimal(str(cap))
    assert min(request["max_tokens"] for request in provider.requests) >= 1024


async def test_the_same_cap_buys_no_second_wrap_up_and_a_higher_one_goes_on(make_agent, provider):
    agent = make_agent(endless(tokens=900), tools=[lookup], max_budget_usd=0.1)
    stopped = await agent.run("go", session_id="s")
    again = await agent.run(session_id="s")
    assert (again.subtype, again.num_turns, again.result) == (stopped.subtype, stopped.num_turns, stopped.result)
    assert "max_budget_usd=0.1" in again.errors[0]
    agent.max_budget_usd, provider.script = 1, ["Finished."]
    result = await agent.run(session_id="s")
    assert (result.subtype, result.total_cost_usd) == ("success", float(provider.meter.bill))
    assert "go on" in last_message(provider)


async def test_calls_in_a_wrap_up_do_not_run(make_agent, provider):
    def ignores_tool_choice(body):
        body.pop("tool_choice", None)
        return Say("So far.", [use("lookup", key=str(len(provider.requests)))], tokens=900)

    agent = make_agent(ignores_tool_choice, tools=[lookup], max_budget_usd=0.06)
    result = await agent.run("go", session_id="s")
    assert len(result.tool_calls) == result.num_turns - 1
    provider.script = ["fine"]
    assert (await agent.run("next", session_id="s")).subtype == "success"


async def test_zero_spends_nothing_and_none_lifts_the_default_of_five(make_agent, provider):
    result = await make_agent("unused", max_budget_usd=0).run("go")
    assert (result.subtype, provider.requests, provider.counted) == ("error_max_budget_usd", [], 0)
    await make_agent(endless(tokens=15_000), tools=[lookup]).run("go")
    assert 4.5 < provider.meter.bill <= 5
    result = await make_agent(tools=[lookup], max_budget_usd=None, max_turns=40).run("go")
    assert (result.subtype, result.total_cost_usd > 5) == ("error_max_turns", True)


async def test_the_session_cap_covers_all_prompts(make_agent, provider):
    agent = make_agent(lambda body: Say("ok", tokens=1000), max_session_usd=0.05)
    results = [await agent.run("go", session_id="s") for _ in range(6)]
    assert results[0].subtype == "success"
    assert "max_session_usd" in results[-1].errors[0]
    assert provider.meter.bill <= Decimal("0.05")


@pytest.mark.parametrize(("counts", "subtype"), [(True, "success"), (False, "error_max_budget_usd")])
async def test_an_exact_count_admits_a_prompt_that_the_bound_does_not(counts, subtype, make_agent, provider):
    provider.counts_tokens = counts
    assert (await make_agent("ok", max_budget_usd=0.2).run("word " * 30_000)).subtype == subtype


async def test_a_lost_reply_is_counted_at_its_worst_case_given_what_was_reported(make_agent, provider, quick_retries):
    result = await make_agent(Say("cut short", fault="drop"), Refuse(529), "ok", max_tokens=2000).run("go")
    lost, whole = provider.usages
    assert result.unconfirmed_cost_usd == pytest.approx((lost["input"] * 2 + 2000 * 10) / 1e6)
    assert result.total_cost_usd == pytest.approx((whole["input"] * 2 + whole["output"] * 10) / 1e6)


async def test_usage_past_its_reservation_is_recorded_and_widens_later_bounds(make_agent, provider):
    provider.meter.hidden_tokens = 50_000
    agent = make_agent("a", "b", max_tokens=100)
    await agent.run("go", session_id="s")
    await make_agent(max_tokens=100, system="A new generation knows no size.").run("go", session_id="s")
    first, second = of_type(await agent.history("s"), "model_replied")
    assert (first.overrun > 1, second.overrun) == (True, 0)


async def test_no_usage_is_charged_as_a_labelled_estimate_and_the_cap_holds(make_agent, provider, model):
    provider.meter.bytes_per_token, provider.meter.caches = 1, False
    agent = make_agent(endless(usage=False), model=model, tools=[lookup], max_budget_usd=0.2)
    result = await agent.run("很长的问题" * 300)
    assert (result.subtype, result.cost_is_estimate) == ("error_max_budget_usd", True)
    assert 0 < result.total_cost_usd < provider.meter.bill <= Decimal("0.2")


async def test_a_gateways_own_charge_is_the_cost_unless_the_user_gave_prices(make_agent):
    usage = {"prompt_tokens": 10, "completion_tokens": 10, "cost": 0.0123}
    reply = Raw(frame({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}], "usage": usage}))
    assert (await make_agent(reply, model="openai:gpt-4o").run("go")).total_cost_usd == 0.0123
    own = {"gpt-4o": {"input": 1, "output": Decimal(2)}}
    assert (await make_agent(reply, model="openai:gpt-4o", prices=own).run("go")).total_cost_usd == 0.00003


@pytest.mark.parametrize("cap", [{"max_budget_usd": 5}, {"max_budget_usd": 0}, {"max_session_usd": 1}])
def test_an_unpriced_model_is_refused_under_a_users_cap(cap, make_agent):
    with pytest.raises(ConfigError, match=r'prices=\{"house-model"'):
        make_agent(model="house-model", **cap)


async def test_an_unpriced_model_runs_within_a_token_limit_and_its_cost_is_unknown(make_agent, provider, monkeypatch):
    monkeypatch.setattr("reinlog.budget.ledger.UNPRICED_TOKEN_LIMIT", 50_000)
    result = await make_agent(endless(tokens=900), model="house-model", tools=[lookup]).run("go")
    assert (result.subtype, result.total_cost_usd) == ("error_max_budget_usd", None)
    assert 25_000 < sum(sum(usage.values()) for usage in provider.usages) <= 50_000
    assert "prices=" in result.errors[0]


async def test_what_cannot_be_bounded_needs_the_cap_lifted(make_agent, provider):
    search, url = {"type": "web_search_20250305", "name": "web_search"}, "https://shop.example/invoice.png"
    with pytest.raises(ConfigError, match="max_budget_usd=None"):
        make_agent(tools=[search])
    with pytest.raises(ConfigError, match="by URL"):
        await make_agent().run("go", attachments=[url])
    await make_agent("ok", tools=[search], max_budget_usd=None).run("go", attachments=[url])
    assert url in last_message(provider)
    assert "web_search_20250305" in text_of(provider.requests[0]["tools"])


@pytest.mark.parametrize(
    "name", ["claude-sonnet-5-6", "claude-haiku-5-5", "claude-sonnet-4-5", "gpt-5.6-sol", "gpt-4o"]
)
def test_costs_equal_those_of_genai_prices_and_never_pass_the_worst_case(name):
    rng, price = random.Random(name), find_tariff(name).now()
    for prompt in [100_000, 100_001, 200_000, 200_001, *(rng.randrange(900_000) for _ in range(50))]:
        read = rng.randrange(prompt)
        written = rng.randrange(prompt - read)
        usage = Usage(prompt - read - written, rng.randrange(9000), read, written)
        theirs = genai_prices.Usage(
            input_tokens=prompt, output_tokens=usage.output, cache_read_tokens=read, cache_write_tokens=written
        )
        expected = genai_prices.calc_price(theirs, name, genai_request_timestamp=datetime.now(UTC)).total_price
        assert to_dollars(price.cost(usage)) == expected
        assert price.cost(usage) <= price.worst_case(prompt + rng.randrange(200_000), usage.output)


@pytest.mark.parametrize(("prices", "factor"), [(None, "1.1"), ({"claude-sonnet-5-6": {"input": 2, "output": 10}}, 1)])
async def test_inference_in_the_us_only_is_counted_and_reserved_a_tenth_higher(prices, factor, make_agent):
    usage = {"input_tokens": 100, "output_tokens": 100, "inference_geo": "us"}
    agent = make_agent(
        Raw(json.dumps({"content": [{"type": "text", "text": "a"}], "usage": usage})), "b", prices=prices
    )
    assert (await agent.run("go", session_id="s")).total_cost_usd == float(Decimal("0.0012") * Decimal(factor))
    await agent.run("again", session_id="s")
    second = of_type(await agent.history("s"), "model_requested")[1]
    listed = second.prompt_bound * 2.5e-6 + second.max_tokens * 1e-5
    assert float(second.reserved_usd) == pytest.approx(listed * float(factor))
