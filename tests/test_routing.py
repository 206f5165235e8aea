import json
from pathlib import Path

import pytest
from double import Provider, Refuse, Say, use
from helpers import difference, lookup, of_type, text_of
from team import Team, plan, step

from reinlog import Agent, ConfigError

CHEAP, STRONG = "claude-haiku-4-5", "claude-sonnet-5-6"
CASCADE = {"model": CHEAP, "escalate_to": STRONG}


@pytest.fixture(autouse=True)
def prices(provider):
    provider.meter.prices_by_model[CHEAP] = {"input": 1, "output": 5, "cache_read": 0.1, "cache_write": 1.25}


@pytest.fixture
def other():
    other = Provider().start()
    yield other
    other.stop()
    assert other.violations == []


def models(provider):
    return [body["model"] for body in provider.requests]


async def routes(agent):
    return [(event.kind, event.reason) for event in of_type(await agent.history("s"), "routed")]


@pytest.mark.parametrize("format", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("outage", "tries"),
    [
        (Refuse(529), 3),
        (Say("half", fault="drop"), 3),
        (Refuse(429, headers={"retry-after": "300"}), 1),
        (Refuse(402), 1),
    ],
)
async def test_an_outage_falls_back_in_a_new_generation(
    format, outage, tries, make_agent, provider, other, quick_retries
):
    other.script = [use("lookup", key="b"), "From the other."]
    fallback = {"model": f"{format}:{STRONG}", "base_url": other.url, "api_key": "another-key"}
    agent = make_agent(
        use("lookup", key="a"),
        *[outage] * tries,
        "Back.",
        tools=[lookup],
        fallback=[fallback],
        headers={"x-team": "ours"},
    )
    result = await agent.run("go", session_id="s")

    assert (result.result, len(provider.requests), "value of a" in text_of(other.requests[0])) == (
        "From the other.",
        1 + tries,
        True,
    )
    assert "thinking" not in text_of(other.requests[0]["messages"])
    assert other.headers[0]["authorization"] == "Bearer another-key" and "x-team" not in other.headers[0]
    assert [kind for kind, _ in await routes(agent)] == ["fallback"]
    assert (await agent.run("And now?", session_id="s")).result == "Back."
    assert await difference(agent) == ""


async def test_a_wrong_key_does_not_fall_back_and_the_last_model_ends_the_run(make_agent, provider, quick_retries):
    agent = make_agent(Refuse(401), *[Refuse(503)] * 2, "ok", fallback=CHEAP, retry_timeout=0)
    assert (await agent.run("go", session_id="s")).is_error and (await agent.run(session_id="s")).is_error
    assert ((await agent.run(session_id="s")).result, models(provider)) == ("ok", [STRONG, STRONG, CHEAP, STRONG])


async def test_the_agents_key_does_not_go_to_another_provider(provider, other, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    async with Agent(api_key="for-anthropic", fallback="openai:gpt-4o") as agent:
        with pytest.raises(ConfigError, match="OPENAI_API_KEY"):  # now, and not in the middle of an outage
            await agent.run("go")


SCHEMA = {"type": "object", "required": ["n"]}
GOOD = '{"n": 1}'


@pytest.mark.parametrize(
    ("evidence", "settings", "words"),
    [
        (["no JSON"], {"output": SCHEMA}, "schema"),
        ([use("lookup", key="same")] * 3, {}, "circles"),
        ([Say("No.", stop="refusal")], {}, "refused"),
        (["bad"], {"check": lambda attempt: attempt.answer == GOOD}, "failed its check"),
        ([use("AskStrongerModel", reason="It is hard.")], {}, "It is hard."),
    ],
)
async def test_a_cascade_moves_up_on_evidence_keeps_the_work_and_stays_up(
    evidence, settings, words, make_agent, provider
):
    paid = []

    def pay() -> str:
        paid.append(1)
        return "receipt 7"

    agent = make_agent(use("pay"), *evidence, use("pay"), GOOD, GOOD, tools=[pay, lookup], **CASCADE, **settings)
    result = await agent.run("The task", session_id="s")
    assert (result.subtype, models(provider)) == ("success", [CHEAP] * (1 + len(evidence)) + [STRONG] * 2)
    assert all(kept in text_of(provider.requests[-2]) for kept in ("The task", "receipt 7"))
    assert (paid, result.total_cost_usd) == ([1], float(provider.meter.bill))
    assert [kind for kind, _ in await routes(agent)] == ["start", "up"] and words in (await routes(agent))[1][1]
    await agent.run("An easy one", session_id="s")
    assert models(provider)[-1] == CHEAP
    assert await difference(agent) == ""


async def test_it_stays_up_across_a_resume_and_a_loop_at_the_top_still_ends(make_agent, provider):
    agent = make_agent(lambda body: use("lookup", key="same"), tools=[lookup], max_turns=4, **CASCADE)
    await agent.run("go", session_id="s")
    agent.max_turns = 50
    assert ((await agent.run(session_id="s")).subtype, models(provider)) == (
        "error_loop_detected",
        [CHEAP] * 3 + [STRONG] * 4,
    )


@pytest.mark.parametrize(
    "rule",
    [
        "hoàn tiền|refund",
        lambda prompt: "tiền" in prompt and "It is about money.",
        lambda prompt: 1 / ("Chào" in prompt) < 0,
    ],
)
async def test_a_rule_sends_a_task_straight_to_the_strong_model(rule, make_agent, provider):
    agent = make_agent("a", "b", escalate_if=rule, **CASCADE)
    for prompt in ("Chào bạn", "Hoàn tiền cho tôi"):
        await agent.run(prompt, session_id="s")
    assert models(provider) == [CHEAP, STRONG] and "escalate_if" in (await routes(agent))[1][1]
    assert await difference(agent) == ""


async def test_each_step_has_its_own_cascade(make_agent):
    team = Team([plan(step("easy"), step("hard")), "Done."], hard=[use("AskStrongerModel", reason="hard"), "solved"])
    agent = make_agent(team, planning=True, **CASCADE)
    await agent.run("go", session_id="s")
    used = {name: [body["model"] for body in bodies] for name, bodies in team.seen.items()}
    assert used == {"root": [CHEAP] * 2, "easy": [CHEAP], "hard": [CHEAP, STRONG], "critic": [STRONG] * 2}
    assert await difference(agent) == ""


def test_cost_shows_the_saving_net_of_wasted_attempts(cli, provider):
    Path("agent.toml").write_text(f'model = "{CHEAP}"\nescalate_to = ["{STRONG}"]\n')
    provider.script = [Say("easy", tokens=5000), use("AskStrongerModel", reason="hard"), "solved"]
    for prompt in ("one", "two"):
        cli("run", "agent.toml", "-p", prompt, "--session-id", "s")
    easy, wasted, _ = ((usage["input"] + 5 * usage["output"]) / 1e6 for usage in provider.usages)
    for source in ([], ["s"]):  # the strong model costs twice as much
        saving = json.loads(cli("cost", *source, "--json").stdout)["cascade"]
        assert saving == pytest.approx({"saved_usd": easy, "wasted_usd": wasted, "net_usd": easy - wasted})
    assert f"The cascade saved ${easy - wasted:.4f}" in cli("cost").stdout


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"escalate_if": "x"}, "without escalate_to"),
        (CASCADE | {"escalate_if": "("}, "regular expression"),
        ({"fallback": [{"model": CHEAP, "url": "x"}]}, "fallback.*url"),
        ({"fallback": 3}, "fallback"),
        ({"escalate_to": "house-model", "max_budget_usd": 1}, "house-model"),
    ],
)
def test_wrong_settings(settings, words, make_agent):
    with pytest.raises(ConfigError, match=words):
        make_agent(**settings)
