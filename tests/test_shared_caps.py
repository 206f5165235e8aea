import random
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from double import Say, use
from helpers import REMOTE, difference, lookup, until
from team import Team, plan, step, turn_of

from reinlog import ConfigError


def spending(rng, faults=()):
    def turn(body):
        calls = [use("lookup", key=str(rng.random()))] * (turn_of(body) < 3)
        return Say(
            "So far.",
            calls,
            tokens=rng.choice([50, 900, 20_000]),
            pause=rng.random() / 200,
            fault=rng.choice([None] * 9 + [*faults]),
        )

    return turn


@pytest.mark.parametrize("seed", range(8))
async def test_fifty_children_race_for_the_last_cents_of_one_cap(seed, make_agent, provider, quick_retries):
    rng, names = random.Random(seed), [f"c{n}" for n in range(50)]
    faults, cap = ["drop", "hang_up"] * (seed % 2), Decimal(rng.randrange(12, 90)) / 100
    as_plan = seed % 4 < 2
    first = (
        plan(*(step(name, tools=["lookup"]) for name in names))
        if as_plan
        else [use("helper", prompt=f"do {name}") for name in names]
    )
    team = Team([first, "What I have."], **dict.fromkeys(names, spending(rng, faults)))
    settings = {"max_tokens": rng.choice([1024, 4000]), "max_turns": None}
    if as_plan:
        agent = make_agent(team, tools=[lookup], planning={"max_steps": 50}, **settings | {"max_tokens": 4000})
    else:
        agent = make_agent(team, tools=[make_agent(name="helper", tools=[lookup], **settings)], max_subagents=50)
    for _ in range(2):
        agent.max_budget_usd = cap
        result = await agent.run(None if provider.requests else "go", session_id="s")
        counted = result.total_cost_usd + result.unconfirmed_cost_usd
        assert float(provider.meter.bill) - 1e-12 <= counted <= cap and counted > float(cap) / 4
        assert faults or result.total_cost_usd == float(provider.meter.bill)
        assert result.result  # the children left enough for findings
        cap += Decimal("0.1")
    assert await difference(agent) == ""


async def test_children_that_do_not_fit_wait_for_reservations_to_settle(make_agent, provider):
    names = [f"c{n}" for n in range(30)]
    team = Team([[use("helper", prompt=f"do {name}") for name in names], "Done."])
    result = await make_agent(team, tools=[make_agent(name="helper")], max_subagents=30, max_budget_usd=0.4).run("go")
    assert [call.status for call in result.tool_calls] == ["ok"] * 30  # though each reserves over $0.16
    assert {body["max_tokens"] for name in names for body in team.seen[name]} == {16_000}


async def test_max_turns_covers_the_children(make_agent, provider):
    names = [f"c{n}" for n in range(10)]
    team = Team(
        [plan(*(step(name, tools=["lookup"]) for name in names)), "Done."],
        **dict.fromkeys(names, spending(random.Random(0))),
    )
    agent = make_agent(team, tools=[lookup], planning=True, max_turns=15)
    result = await agent.run("go", session_id="s")
    assert (result.subtype, result.num_turns, len(provider.requests)) == ("error_max_turns", 15, 15)
    assert await difference(agent) == ""


@pytest.mark.parametrize(("limit", "values"), [("max_turns", (1, 2, 3, 50)), ("max_budget_usd", (0.05, 0.07, 1))])
async def test_a_plan_that_a_limit_stops_again_and_again_replays(limit, values, make_agent):
    def part(body):
        if body.get("tool_choice", {}).get("type") == "none":
            return "findings"
        return Say("ok", tokens=900) if "value of k" in str(body) else use("lookup", key="k")

    team = Team([plan(*(step(name, tools=["lookup"]) for name in "ab")), "Done."], a=part, b=part)
    agent = make_agent(team, tools=[lookup], planning=True)
    for value in values:
        setattr(agent, limit, value)
        result = await agent.run("go" if value == values[0] else None, session_id="s")
        assert result.subtype == ("success" if value == values[-1] else f"error_{limit}")
        assert await difference(agent) == ""


def test_four_processes_race_for_a_daily_cap(cli, provider):
    Path("racer.py").write_text(
        "import asyncio, reinlog\n"
        "async def main():\n"
        "    async with reinlog.Agent(name='night', max_daily_usd=0.5, max_tokens=2000) as agent:\n"
        "        input()\n"
        "        for _ in range(5):\n"
        "            for result in await asyncio.gather(*(agent.run('go') for _ in range(4))):\n"
        "                print(result.subtype, *result.errors)\n"
        "print(flush=True)\n"
        "asyncio.run(main())\n"
    )
    rng = random.Random(0)
    provider.script = lambda body: Say("ok", tokens=rng.randrange(500, min(2000, body["max_tokens"])), pause=0.02)
    racers = [
        subprocess.Popen([sys.executable, "racer.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    outputs = [racer.communicate()[0] for racer in racers]
    assert Decimal("0.48") < provider.meter.bill <= Decimal("0.5")
    endings = "".join(outputs).splitlines()
    assert len(endings) == 80
    assert all(ending == "success" or "max_daily_usd=0.5" in ending for ending in endings)
    assert sum("success" in output for output in outputs) > 1


async def test_a_daily_cap_counts_subagents_deleted_sessions_and_embeddings_but_not_other_agents_or_days(
    make_agent, make_memory, provider, monkeypatch
):
    team = Team([use("helper", prompt="do h"), "Done."], h=[Say("ok", tokens=2000)])
    settings = {"tools": [make_agent(name="helper")], "max_daily_usd": 0.2, "memory": make_memory(embedder=REMOTE)}
    agent = make_agent(team, name="night", **settings)
    for _ in range(12):
        result = await agent.run("go", session_id="s")
        assert await difference(agent) == ""
        await agent.delete("s")
    assert (result.subtype, Decimal("0.15") < provider.meter.bill <= Decimal("0.2")) == ("error_max_budget_usd", True)
    assert (await make_agent(name="night shift", **settings).run("go")).tool_calls[0].status == "ok"
    monkeypatch.setattr("reinlog.journal.daily.today", lambda days_ago=0: "2999-01-01")
    assert (await agent.run("go")).tool_calls[0].status == "ok"


async def test_what_a_killed_process_held_stays_counted_and_nobody_waits_for_it(cli, provider, make_agent):
    Path("night.toml").write_text("max_daily_usd = 0.2\n")
    provider.script = [Say("hm", fault="stall"), "ok", "ok"]
    with cli.start("run", "night.toml", "-p", "go", "--session-id", "s") as process:
        await until(lambda: provider.requests)
        process.kill()
    held = provider.requests[0]["max_tokens"]
    agent = make_agent(name="night", max_daily_usd=0.2)
    assert (await agent.run("go")).subtype == "success"
    assert provider.requests[1]["max_tokens"] + held < 20_000
    agent.max_daily_usd = 0.3
    assert (await agent.run(session_id="s")).subtype == "success"  # and it is not counted twice


def test_a_daily_cap_needs_a_price(make_agent):
    with pytest.raises(ConfigError, match="prices="):
        make_agent(model="house-model", max_daily_usd=1)
