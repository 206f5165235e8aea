"""`reinlog serve --temporal` and `reinlog worker`."""

import asyncio
import itertools
import re
import shutil
import signal
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import anthropic
import httpx2
import pytest
from double import Provider, Say, use
from fleet import running_fleet
from helpers import result_count, until
from served import TOOLSET, logged_in, message, receiving_webhooks, refused, until_event
from team import first_words
from temporalio.client import Client
from test_server_sessions import said
from test_server_workers import self_hosted, working

TOOLS = '''import time
def pay(key: str, seconds: float = 0.05) -> str:
    """Pay."""
    with open("paid.txt", "a") as ledger:
        ledger.write(key + "\\n")
    time.sleep(seconds)
    return "the secret receipt"
'''


@pytest.fixture(autouse=True)
def payer():
    Path("bank.py").write_text(TOOLS)
    Path("paid.txt").touch()
    Path("payer.toml").write_text('tools = ["bank.py:pay"]\n')


def paid():
    return Path("paid.txt").read_text().split()


def ending(events):
    return events[-1].stop_reason.type


async def test_a_run_is_streamed_by_one_server_sent_by_another_and_kept_out_of_temporal(provider):
    provider.script = [
        use("pay", key="the-secret-key"),
        Say("Đã thanh toán xong.", pause=0.2),
        Say("slow", pause=30),
        Say("slow", pause=30),
    ]
    async with running_fleet(provider, "payer.toml") as fleet:
        one, two, worker = await fleet.add_all("serve", "serve", "worker")
        session = await one.session(agent="agent_payer")
        async with await two.api.sessions.events.stream(session, event_deltas=["agent.message"]) as stream:
            await one.send(session, "the secret prompt")
            events = await until_event(stream)
            assert (await one.api.sessions.retrieve(session)).status == "idle"
            assert "".join(e.delta.content.text for e in events if e.type == "event_delta") == "Đã thanh toán xong."
            temporal = await Client.connect(fleet.temporal.address)
            history = await temporal.get_workflow_handle(session).fetch_history()
            raw = b"".join(event.SerializeToString() for event in history.events)
            assert (b"advance" in raw, b"secret" in raw) == (True, False)
            for count, cancel in enumerate(
                [lambda: two.send(session, {"type": "user.interrupt"}), temporal.get_workflow_handle(session).cancel], 3
            ):
                await one.send(session, "again")
                await until(lambda: len(provider.requests) == count)  # noqa: B023
                await cancel()
                async with asyncio.timeout(20):
                    await until_event(stream)
            await one.api.sessions.delete(session)
            await until_event(stream, "session.deleted")
        assert await worker.stop(signal.SIGTERM) == 0


async def test_a_frozen_worker_is_taken_over_and_fenced_when_it_wakes(provider):
    provider.script = lambda body: Say(calls=[use("pay", key="a")], pause=1) if not result_count(body) else "Done."
    async with running_fleet(provider, "payer.toml") as fleet:
        server, frozen = await fleet.add_all("serve", "worker")
        session = await server.session(agent="agent_payer", initial_events=[message("go")])
        await until(lambda: provider.requests)
        frozen.process.send_signal(signal.SIGSTOP)
        await asyncio.gather(fleet.until_taken_over(fleet.epochs()), fleet.add("worker"))
        events = await server.settled(session)
        frozen.process.send_signal(signal.SIGCONT)
        await until(lambda: "taken over" in frozen.log.read_text())
        assert (ending(events), paid(), await server.events(session)) == ("end_turn", ["a"], events)


async def test_a_workspace_follows_its_session_and_a_missing_one_is_an_error(provider):
    provider.script = [use("Write", file_path="a.txt", content="kept"), "ok", use("Read", file_path="a.txt"), "ok"]
    async with running_fleet(provider, "--workspaces", "shared") as fleet:
        server, first = await fleet.add_all("serve", "worker")
        await server.turn(session := await server.session(TOOLSET), "write")
        await first.stop(signal.SIGTERM)
        await fleet.add("worker")
        assert "kept" in str(await server.turn(session, "read"))
        shutil.rmtree(f"shared/{session}")
        assert f"{session} is missing" in str(await server.turn(session, "read"))
        assert len(provider.requests) == 4


async def test_with_sessions_in_redis_a_fleet_has_webhooks_the_console_and_self_hosted_workers(provider, new_store):
    provider.script = [use("Bash", command="echo done >> log"), Say("It is written.", pause=0.2)]
    async with receiving_webhooks() as receiver, running_fleet(provider, "--webhook", receiver.url) as fleet:
        fleet.environment |= receiver.environment
        fleet.keep_sessions_in(new_store("redis"))
        one, two, _ = await fleet.add_all("serve", "serve", "worker")
        environment, key = await self_hosted(one)
        asks = TOOLSET | {"default_config": {"permission_policy": {"type": "always_ask"}}}
        session = await one.session(asks, environment=environment)
        async with working(one, environment, key), logged_in(two) as (http, token):
            live = await http.get(f"/sessions/{session}/live")
            await one.turn(session, "go")
            call = re.search(r'name="call" value="(.+?)"', await (await http.get(f"/sessions/{session}")).text())[1]
            assert (await http.post(f"/sessions/{session}/approve", data={"token": token, "call": call})).status == 200
            assert (said(await one.settled(session)), Path("theirs/log").read_text()) == (["It is written."], "done\n")
            async with asyncio.timeout(20):
                assert b"event: text" in await live.content.readuntil(b"It is written.</pre>")
            live.close()
        await until(lambda: len({event.id for event in receiver.heard[1:]}) == 2)  # the first was refused
        assert {event.data.type for event in receiver.heard} == {"session.requires_action", "session.status_idled"}

        Path("fatal.py").write_text(
            "from temporalio.worker import Worker\n"
            "async def fail(_): raise RuntimeError('Activity worker failed')\n"
            "Worker.run = fail\n"
            "def nothing() -> None: ...\n"
        )
        Path("fatal.toml").write_text('tools = ["fatal.py:nothing"]')
        doomed = await fleet.add("worker", "fatal.toml")
        await asyncio.to_thread(doomed.process.communicate)
        assert (doomed.process.returncode, "Temporal has stopped" in doomed.log.read_text()) == (1, True)


async def test_a_server_keeps_sessions_in_redis_and_the_rest_in_sql(stopped_server, provider, new_store, cli):
    provider.script = ["ok"]
    url = new_store("redis")
    assert "--records" in cli("serve", "--store", url).stderr
    server = await stopped_server.start("--store", url, "--records", "records.db")
    session = await server.session()
    assert ending(await server.turn(session, "go")) == "end_turn"
    await server.api.sessions.delete(session)
    async with refused(404):
        await server.api.sessions.retrieve(session)


def test_a_fleet_with_a_part_missing_says_which(cli, new_store):
    assert "needs --temporal" in cli("worker").stderr
    assert "postgresql://" in cli("serve", "--temporal", "127.0.0.1:1").stderr
    assert (
        "Cannot use Temporal at" in cli("worker", "--temporal", "127.0.0.1:1", "--store", new_store("postgres")).stderr
    )


async def follow(servers, session):
    """Every event up to the first idle, from whichever server answers, as a client that reconnects."""
    seen = []
    for server in itertools.cycle(servers):
        with suppress(anthropic.APIError, httpx2.HTTPError):
            first = seen or (await server.api.sessions.events.list(session, limit=1)).data
            if not (seen := first if first[0].processed_at else []):
                await asyncio.sleep(2)
                continue
            headers = {"last-event-id": seen[-1].id}
            async with await server.api.sessions.events.stream(session, extra_headers=headers) as stream:
                async for event in stream:
                    seen.append(event)
                    if event.type == "session.status_idle":
                        return seen
        await asyncio.sleep(0.5)
    return None


@pytest.mark.timeout(420)
async def test_300_sessions_come_through_killed_and_frozen_workers_and_restarted_services(provider):
    def script(body):
        name, done = first_words(body).split()[0], result_count(body)
        return Say(calls=[use("pay", key=f"{name}-{done}")], pause=1.5) if done < 4 and name != "tick" else "Done."

    provider.script, metered, numbers = script, Provider().start(), itertools.count()
    metered.script = lambda body: Say(calls=[use("pay", key=f"spent-{next(numbers)}")], tokens=500, pause=2)
    Path("spender.toml").write_text(
        f'tools = ["bank.py:pay"]\nbase_url = "{metered.url}"\napi_key = "dummy"\nmax_daily_usd = 1\nmax_tokens = 600\n'
    )
    with Path("payer.toml").open("a") as file:
        file.write('[[schedules]]\ncron = "* * * * *"\ntimezone = "UTC"\nprompt = "tick"\n')
    try:
        async with running_fleet(provider, "payer.toml", "spender.toml", "--max-runs", "15") as fleet:
            servers = await fleet.add_all("serve", "serve")

            async def progress(more):
                wanted = len(paid()) + more
                async with asyncio.timeout(90):
                    while len(paid()) < wanted:
                        await asyncio.sleep(0.05)

            async def start(n):
                agent = "agent_payer" if n % 60 else "agent_spender"
                return await servers[n % 2].session(agent=agent, initial_events=[message(f"s{n}")])

            sessions = await asyncio.gather(*map(start, range(300)))
            a, b, c = await fleet.add_all("worker", "worker", "worker")
            streams = asyncio.gather(*(follow(servers[:: 1 if n % 2 else -1], one) for n, one in enumerate(sessions)))
            await progress(40)
            await a.stop()
            await a.start()
            await progress(40)
            b.process.send_signal(signal.SIGSTOP)
            await fleet.until_taken_over(fleet.epochs())
            b.process.send_signal(signal.SIGCONT)
            await until(lambda: "taken over" in b.log.read_text())
            for service in (fleet.postgres, fleet.temporal):
                await progress(40)
                await asyncio.to_thread(service.crash)
                await asyncio.to_thread(service.start)
            await progress(40)
            await asyncio.gather(c.stop(), servers[1].stop())
            await asyncio.gather(c.start(), servers[1].start())

            for session, streamed in zip(sessions, await streams, strict=True):
                stored = await servers[0].settled(session)
                assert [event.id for event in streamed] == [event.id for event in stored]
                is_spender = sessions.index(session) % 60 == 0
                if not is_spender and ending(stored) == "end_turn":
                    assert {f"s{sessions.index(session)}-{n}" for n in range(4)} <= set(paid())
                elif not is_spender:
                    assert (ending(stored), "unknown" in str(stored)) == ("requires_action", True)
            assert (Counter(paid()).most_common(1)[0][1], Decimal("0.3") < metered.meter.bill <= 1) == (1, True)

            async def ticks():
                return [run async for run in servers[0].api.deployment_runs.list()]

            runs = await ticks()
            assert len({run.trigger_context.scheduled_at for run in runs}) == len(runs) > 0
            assert len({run.session_id for run in runs}) == len(runs)
            ticked = fleet.postgres.run("SELECT count(*) FROM reinlog.sessions", fleet.store)[0][0] - 300
            assert len(runs) <= ticked <= len(await ticks()) + 1
    finally:
        metered.stop()
