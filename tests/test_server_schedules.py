import asyncio
from collections import Counter
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from double import Say, use
from helpers import until
from served import MODEL, TOOLSET, budget, message, receiving_webhooks, refused
from test_server_sessions import INTERRUPT, said

from reinlog.server import schedules
from reinlog.server.options import Options
from reinlog.server.records import Cron, Deployment, DeploymentRun, Served
from reinlog.server.services import Services

NIGHTLY = {"type": "cron", "expression": "0 2 * * *", "timezone": "Asia/Ho_Chi_Minh"}


def ms(text, zone="UTC"):
    return int(datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).timestamp() * 1000)


async def test_deployments(server, provider):
    deployments, runs = server.api.deployments, server.api.deployment_runs
    agent = await server.api.agents.create(name="a", model=MODEL)
    settings = {
        "name": "night",
        "agent": agent.id,
        "environment_id": "env_default",
        "initial_events": [message("Look.")],
    }
    made = await deployments.create(**settings, schedule=NIGHTLY, budget=budget(50), metadata={"user": "ops"})
    assert [at.hour for at in made.schedule.upcoming_runs_at] == [19] * 5  # in UTC
    for wrong, words in [
        ({"expression": "0 2 30 2 *"}, "cron"),
        ({"expression": "* * * * * *"}, "five"),
        ({"timezone": "../x"}, "time zone"),
    ]:
        async with refused(400, words):
            await deployments.update(made.id, schedule=NIGHTLY | wrong)
    assert (await deployments.pause(made.id)).paused_reason.type == "manual"
    assert [len((await deployments.list(status=status)).data) for status in ("active", "paused")] == [0, 1]
    assert (await deployments.unpause(made.id)).schedule.upcoming_runs_at == made.schedule.upcoming_runs_at

    provider.script = [Say("hm", fault="stall"), "Seen."]
    first = await deployments.run(made.id)
    async with refused(409, "overlap"):
        await deployments.run(made.id)
    await until(lambda: provider.requests)
    await server.turn(first.session_id, INTERRUPT)
    second = await deployments.run(made.id)
    assert said(await server.settled(second.session_id)) == ["Seen."]
    newest = (await server.api.sessions.list(deployment_id=made.id)).data[0]
    assert (newest.id, newest.budget.max_list_cost.amount, newest.metadata) == (
        second.session_id,
        "50",
        {"user": "ops"},
    )

    await server.api.agents.archive(agent.id)
    failed = await deployments.run(made.id)
    assert (failed.error.type, await runs.retrieve(failed.id)) == ("agent_archived_error", failed)
    assert [
        run.id async for run in runs.list(deployment_id=made.id, has_error=False, trigger_type="manual", limit=1)
    ] == [second.id, first.id]
    assert (await deployments.update(made.id, schedule=None, name="day")).schedule is None
    await deployments.archive(made.id)
    assert (await deployments.list()).data == []


@pytest.mark.parametrize(("day", "expression"), [("2027-03-28", "30 2 * * *"), ("2027-10-31", "30 2 * * *")])
def test_a_tick_comes_once_on_the_days_when_clocks_change(day, expression):
    start, cron, seen = ms(f"{day}T00:00", "Europe/Berlin"), Cron(expression, "Europe/Berlin"), set()
    for now in range(start, start + 6 * 3_600_000, 600_000):
        seen.add(schedules.next_tick(cron, now))
    assert len([tick for tick in seen if tick < start + 20 * 3_600_000]) == 1


@pytest.fixture
def clock(monkeypatch, provider):
    """Set `clock[0]` to move the server's clock."""
    clock = [ms("2027-02-01T00:00")]
    monkeypatch.setattr("reinlog.server.records.time", type("Time", (), {"time": lambda: clock[0] / 1000}))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    Path("night.toml").write_text(
        '[[schedules]]\ncron = "0 2 * * *"\ntimezone = "UTC"\nprompt = "Look."\nmax_session_usd = 0.5\n'
    )
    return clock


async def tick(clock, at, *, crash_in=None, finish=True):
    """One life of a server, in which the clock says this. Returns the ticks that have fired so far."""
    clock[0] = ms(at)
    async with aclosing(Services(Options([Path("night.toml")]))) as services:
        await services.open()
        services.queue.is_draining = not finish
        if crash_in:
            crash_in(services)
            with pytest.raises(ZeroDivisionError):
                await services.schedules.fire_due()
        else:
            await asyncio.gather(services.schedules.fire_due(), services.schedules.fire_due())
            await services.start()
        await services.drain()
        return [run.scheduled_at for run in await services.records.find(DeploymentRun, newest_first=False)]


async def test_each_tick_fires_once_across_restarts_and_clock_changes(clock, provider):
    provider.script, first, second = lambda body: "ok", ms("2027-02-01T02:00"), ms("2027-02-02T02:00")
    assert await tick(clock, "2027-02-01T01:59") == []
    assert await tick(clock, "2027-02-01T02:00") == await tick(clock, "2027-02-01T02:01") == [first]
    assert await tick(clock, "2027-02-01T01:00") == await tick(clock, "2027-02-01T02:00") == [first]  # set back
    assert (
        await tick(clock, "2027-02-09T12:00") == await tick(clock, "2027-02-09T12:01") == [first, second]
    )  # down for a week
    assert (
        len(await tick(clock, "2099-01-01T00:00")) == len(await tick(clock, "2027-02-10T12:00")) == 3
    )  # far ahead, and put right
    assert (await tick(clock, "2027-02-11T02:00"))[3:] == [ms("2027-02-11T02:00")]
    assert len(provider.requests) == 4


@pytest.mark.parametrize("record", [Served, DeploymentRun, Deployment])
async def test_a_crash_at_any_point_of_a_tick_starts_one_session(record, clock, provider):
    def crash_in(services):
        add = services.records.add
        services.records.add = lambda one: 1 / 0 if isinstance(one, record) else add(one)
        services.schedules._move_on = lambda *_: 1 / 0

    provider.script = lambda body: "ok"
    await tick(clock, "2027-02-01T01:00")
    await tick(clock, "2027-02-01T02:00", crash_in=crash_in, finish=False)
    assert len(await tick(clock, "2027-02-01T02:05")) == len(provider.requests) == 1
    assert len(provider.requests[0]["messages"][0]["content"]) == 1


async def test_a_tick_waits_for_the_last_run_and_a_schedule_leaves_with_its_file(clock, provider):
    provider.script = lambda body: "ok"
    await tick(clock, "2027-02-01T01:00")
    assert (
        len(await tick(clock, "2027-02-01T02:00", finish=False))
        == len(await tick(clock, "2027-02-02T02:00", finish=False))
        == 1
    )
    await tick(clock, "2027-02-02T03:00")
    assert len(await tick(clock, "2027-02-02T03:01")) == 2
    Path("night.toml").write_text("")
    assert len(await tick(clock, "2027-02-05T02:00")) == 2


@pytest.fixture
async def receiver():
    async with receiving_webhooks() as receiver:
        yield receiver


async def test_two_servers_that_are_asked_at_once_start_one_run(clock):
    async with aclosing(Services(Options([Path("night.toml")]))) as one, aclosing(Services(one.options)) as two:
        for services in (one, two):
            await services.open()
            services.queue.is_draining = True
        (deployment,) = await one.records.find(Deployment)
        asked = [services.schedules.run_now(deployment) for services in (one, two) * 3]
        outcomes = Counter(type(one).__name__ for one in await asyncio.gather(*asked, return_exceptions=True))
        assert (outcomes, len(await one.store.sessions(limit=9))) == ({"DeploymentRun": 1, "Overlap": 5}, 1)


async def test_a_signed_webhook_tells_of_endings_and_waits_and_outlives_a_kill(stopped_server, provider, receiver):
    server, heard = stopped_server, receiver.heard
    server.environment |= receiver.environment
    await server.start("--webhook", receiver.url)
    provider.script = [use("Glob", pattern="*"), "Done."]
    session = await server.session(TOOLSET | {"default_config": {"permission_policy": {"type": "always_ask"}}})
    await server.turn(session, "go")
    await until(lambda: heard)
    await server.stop()
    await server.start()
    await until(lambda: len(heard) == 2)
    await server.turn(session, "Never mind.")
    await until(lambda: len(heard) == 3)
    assert [(event.data.type, event.data.session_id) for event in heard] == [
        *[("session.requires_action", session)] * 2,
        ("session.status_idled", session),
    ]
    assert heard[0].id == heard[1].id != heard[2].id
