"""Every route and console page, `migrate` and `prune`, on each store. Needs the tests' services.

python bench/routes.py [--scales 1 100] [--stores SQLite Postgres Redis]

At scale 100 a store has 100,000 sessions, 1,000 agents, 1,000 deployments and 10,000 work items; one session has
5,000 steps, and one result 10 MB. A cell has a time in milliseconds for each scale. A row with several routes has the
slowest of them.
"""

import argparse
import asyncio
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median

from msgspec import json
from server import HERE, KEY, new_session, peak_megabytes, process, read_until_idle, send, serving
from workload import MODEL, SCHEMA

from reinlog.journal.schema import SEQ_BITS

sys.path.insert(0, str(HERE.parent / "tests"))
from services import Postgres, Redis

STEPS_PER_COMPACTION = 250
LOOKUP = {"type": "custom", "name": "lookup", "description": "Look up a key.", "input_schema": SCHEMA}
AGENT = {"name": "a", "model": MODEL, "system": "Be brief. " * 200, "tools": [LOOKUP]}


def saying(words):
    return [{"type": "user.message", "content": [{"type": "text", "text": words}]}]


def nightly(agent):
    schedule = {"type": "cron", "expression": "0 2 29 2 *", "timezone": "Asia/Ho_Chi_Minh"}
    given = {"name": "night", "agent": agent, "environment_id": "env_default", "schedule": schedule}
    return given | {"initial_events": saying("steps=0")}


class Client:
    def __init__(self, http):
        self.http, self.times = http, defaultdict(lambda: defaultdict(list))

    async def timed(self, row, what, work):
        started = time.perf_counter()
        result = await work
        self.times[row][what].append((time.perf_counter() - started) * 1000)
        return result

    async def fetch(self, method, path, **options):
        body = await (reply := await self.http.request(method, path, allow_redirects=False, **options)).read()
        return json.decode(body) if reply.content_type == "application/json" else body.decode()

    async def call(self, row, method, path, body=None, **options):
        route = method + re.sub(r"_[0-9a-f]{24}\d*", "", path)
        return await self.timed(row, route, self.fetch(method, path, json=body, **options))

    async def get(self, row, *paths):
        for path in paths * 3:
            found = await self.call(row, "GET", path)
        return found

    async def turn(self, session, events):
        stream = await self.http.get(f"/v1/sessions/{session}/events/stream")
        await self.fetch("POST", f"/v1/sessions/{session}/events", json={"events": events})
        async for line in stream.content:
            if line.startswith(b'data: {"type":"session.status_idle"'):
                stream.close()
                return json.decode(line[6:])["stop_reason"]
        raise AssertionError("the stream ended early")


def lengthen(db, session, steps):
    """Repeats its one step, with the compactions that a real session would have."""
    start = db.execute("SELECT key FROM sessions WHERE id = ?", [session]).fetchone()[0] << SEQ_BITS
    rows = db.execute("DELETE FROM events WHERE id > ?1 AND id < ?1 + 1000 RETURNING id, body", [start]).fetchall()
    bodies = [body for _, body in sorted(rows)]
    asks = [at for at, body in enumerate(bodies) if '"model_requested"' in body]
    events = [*map(json.decode, bodies[: asks[0]])]
    for step in range(steps):
        if step % STEPS_PER_COMPACTION == STEPS_PER_COMPACTION - 1:
            summary = {"reason": "compaction", "summary": "So far.", "keep_from": len(events) + 1}
            events.append({"type": "generation_started", "at": events[-1]["at"], **summary})
        events += [json.decode(body.replace("toolu_", f"toolu_{step}")) for body in bodies[asks[0] : asks[1]]]
    events += map(json.decode, bodies[asks[1] :])
    rows = [(start | seq, json.encode(event | {"seq": seq}).decode()) for seq, event in enumerate(events, 1)]
    db.executemany("INSERT INTO events VALUES (?, ?)", rows)
    db.execute("UPDATE sessions SET turns = ? WHERE id = ?", [steps, session])


def numbers(count):
    return f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"


def multiply_record(db, record, count):
    db.execute(
        f"{numbers(count)} INSERT INTO resources"
        " (id, kind, created_at, parent, tag, state, number, session, revision, body)"
        " SELECT id || i, kind, created_at, parent, tag, state, number, iif(session = id, id || i, session), 0,"
        " replace(body, id, id || i) FROM n, resources WHERE id = ?",
        [record],
    )


def multiply_session(db, session, count):
    """Each copy has the first three events."""
    multiply_record(db, session, count)
    db.execute(
        f"{numbers(count)} INSERT INTO sessions (id, agent, created_at, updated_at, status, title, words, turns)"
        " SELECT id || i, agent, 1, 1, status, 'Kiểm tra máy chủ web' || i || ' báo đĩa gần đầy lúc nửa đêm',"
        " 'kiem tra may chu web' || i || ' bao dia gan day luc nua dem', turns FROM n, sessions WHERE id = ?",
        [session],
    )
    db.execute(
        f"INSERT INTO events SELECT events.id + (copy.key - original.key << {SEQ_BITS}), body"
        " FROM sessions AS copy CROSS JOIN sessions AS original CROSS JOIN events WHERE copy.created_at = 1"
        " AND original.id = ?"
        f" AND events.id BETWEEN original.key << {SEQ_BITS} AND (original.key << {SEQ_BITS}) + 3",
        [session],
    )


async def seed(folder, model_port, scale):
    """A few of each thing through the API, multiplied in the file."""
    async with serving(folder, model_port, "--store", "seed.db") as (http, _):
        client = Client(http)

        async def post(path, body=None):
            return await client.fetch("POST", f"/v1/{path}", json=body)

        agent = (await post("agents", AGENT))["id"]
        deployment = (await post("deployments", nightly("agent_bench")))["id"]
        run = await post(f"deployments/{deployment}/run")
        queue = (await post("environments", {"name": "theirs", "config": {"type": "self_hosted"}}))["id"]
        hosted = (await post("sessions", {"agent": "agent_bench", "environment_id": queue}))["id"]
        await client.turn(hosted, saying("steps=0"))
        work = (await client.fetch("GET", f"/v1/environments/{queue}/work/poll"))["id"]
        await post(f"environments/{queue}/work/{work}/stop")
        stream = await http.get(f"/v1/sessions/{(long := await new_session(http))}/events/stream")
        await send(http, long, "steps=1 words=20")
        await read_until_idle(stream, [])
    with closing(sqlite3.connect(folder / "seed.db")) as db, db:
        lengthen(db, long, 50 * scale)
        multiply_session(db, run["session_id"], 1_000 * scale)
        for record, count in ((agent, 10), (deployment, 10), (run["id"], 100), (work, 100)):
            multiply_record(db, record, count * scale)
    return {"agent": agent, "deployment": deployment, "run": run["id"], "queue": queue, "long": long}


async def resources(client, agent, deployment, run, queue, **_):
    for _ in range(3):
        for kind, body in {"agents": AGENT, "environments": {"name": "e"}, "deployments": nightly(agent)}.items():
            row = "agents, environments, deployments: create, get, update, archive"
            path = f"/v1/{kind}/{(await client.call(row, 'POST', f'/v1/{kind}', body))['id']}"
            await client.call(row, "POST", path, {"name": "renamed"})
            await client.get(row, path, *[f"{path}/versions"] * (kind == "agents"))
            for action in (*("pause", "unpause") * (kind == "deployments"), "archive"):
                await client.call(row, "POST", f"{path}/{action}")
            if kind == "environments":
                await client.call(row, "DELETE", path)
        row = "sessions: create, get, update, archive, delete"
        made = await client.call(row, "POST", "/v1/sessions", {"agent": agent, "environment_id": queue})
        await client.call(row, "POST", path := f"/v1/sessions/{made['id']}", {"title": "t"})
        await client.get(row, path)
        await client.call(row, "POST", f"{path}/archive")
        await client.turn((await client.fetch("POST", "/v1/sessions", json=given(made)))["id"], saying("steps=0"))
        await client.call(row, "DELETE", path)
        row, work = "work queue: all routes", f"/v1/environments/{queue}/work"
        await client.call(row, "POST", f"/v1/environments/{queue}/key")
        item = f"{work}/{(await client.call(row, 'GET', f'{work}/poll?block_ms=999'))['id']}"
        for action, body in {"/ack": None, "/heartbeat": None, "": {"metadata": {}}, "/stop": {"force": True}}.items():
            await client.call(row, "POST", item + action, body)
        await client.get(row, item, work, f"{work}/stats", f"{work}/poll")
    await client.call("a deployment: run now", "POST", f"/v1/deployments/{deployment}/run")
    lists = ("agents", "environments", "deployments", "deployment_runs", "sessions")
    await client.get("a page of 100 of any kind", *(f"/v1/{kind}?limit=100" for kind in lists))
    filters = ("agent_id=agent_bench&page=500", f"deployment_id={deployment}&statuses[]=running", "order=asc")
    await client.get("sessions: filtered", *(f"/v1/sessions?{one}" for one in filters), f"/v1/deployment_runs/{run}")
    await client.get("sessions: a date that none has", "/v1/sessions?created_at[lt]=2020-01-01T00:00:00Z")
    await client.get("health, metrics", "/health", "/metrics")


def given(session):
    return {"agent": session["agent"]["id"], "environment_id": session["environment_id"]}


async def long_session(client, long, **_):
    events = f"/v1/sessions/{long}/events"

    async def page_through(query):
        ids, page = [], ""
        while page is not None:
            found = await client.fetch("GET", f"{events}?{query}&page={page}")
            ids, page = ids + [event["id"] for event in found["data"]], found["next_page"]
        return ids

    async def stream(last_id):
        reply = await client.http.get(f"{events}/stream", headers={"last-event-id": last_id} if last_id else {})
        return await read_until_idle(reply, []) if last_id else reply.close()

    await client.call("long session: its newest events, first read", "GET", f"{events}?order=desc&limit=20")
    await client.get("long session: its newest events again", f"{events}?order=desc&limit=20")
    await client.timed("long session: open a stream", "", stream(None))
    ids = await client.timed("long session: all pages", "", page_through("limit=1000"))
    assert await client.timed("long session: streamed from the start", "", stream(ids[0])) == ids[1:]
    await client.call("long session: console page, first read", "GET", f"/sessions/{long}")
    await client.get("long session: console page and refresh", f"/sessions/{long}", f"/sessions/{long}/standing")
    await client.call("long session: console, from the start", "GET", f"/sessions/{long}?all")
    await client.call("long session: waste report", "GET", f"/sessions/{long}/waste")
    assert (await client.timed("long session: one more turn", "", client.turn(long, saying("go"))))[
        "type"
    ] == "end_turn"


async def large_result(client, agent, scale, **_):
    session = (await client.fetch("POST", "/v1/sessions", json={"agent": agent, "environment_id": "env_default"}))["id"]
    (call,) = (await client.turn(session, saying("steps=1")))["event_ids"]
    content = [{"type": "text", "text": "value of k0: " + os.urandom(50_000 * scale).hex()}]
    result = {"type": "user.custom_tool_result", "custom_tool_use_id": call, "content": content}
    assert (await client.timed("large result: sent, until idle", "", client.turn(session, [result])))[
        "type"
    ] == "end_turn"
    await client.get(
        "large result: listed, and in the console", f"/v1/sessions/{session}/events", f"/sessions/{session}"
    )


async def console(client, long, deployment, **_):
    token = re.search(r'name="token" value="(\w+)"', await client.get("console: lists and spend", "/"))[1]
    await client.get("console: lists and spend", "/spend", "/schedules")
    await client.get("console: a search that finds nothing", "/?search=hoa+don", "/?status=error_loop")
    forms = {"/sessions": {"agent": "agent_bench", "environment": "env_default", "message": "steps=0"}}
    for path, form in (forms | {f"/schedules/{deployment}/pause": {}, f"/sessions/{long}/interrupt": {}}).items():
        await client.call("console: forms", "POST", path, data=form | {"token": token})


def command(folder, *arguments):
    """Its milliseconds, and its peak in megabytes."""
    started = time.perf_counter()
    run = subprocess.Popen([sys.executable, "-m", "reinlog", *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    while run.poll() is None:  # its resource usage would start from this process's own peak
        with suppress(TypeError):  # it has just ended
            peak = peak_megabytes(run.pid)
        time.sleep(0.02)
    assert not run.returncode, arguments
    return (time.perf_counter() - started) * 1000, peak


async def measure(folder, model_port, store, ids, scale):
    cells = {}
    cells["`migrate` from SQLite"], cells["its peak, MB"] = command(folder, "migrate", "seed.db", store)
    records = ["--records", "seed.db"] * store.startswith("redis")
    async with serving(folder, model_port, "--store", store, *records) as (http, pid):
        client = Client(http)
        await client.call("console: forms", "POST", "/login", data={"key": KEY})
        for part in (resources, long_session, large_result, console):
            await part(client, scale=scale, **ids)
        cells |= {row: max(map(median, routes.values())) for row, routes in client.times.items()}
        cells["the server's peak, MB"] = peak_megabytes(pid)
    cells["`prune` of them all"], _ = command(folder, "prune", "--older-than", "0s", "--store", store)
    return cells


async def main(options):
    table = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        _, model_port = stack.enter_context(process(HERE / "model_server.py"))
        kinds = {"Postgres": Postgres, "Redis": Redis}
        servers = {name: stack.enter_context(kinds[name]()) for name in options.stores if name in kinds}
        for scale in options.scales:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            ids = await seed(folder, model_port, scale)
            for name in sorted(options.stores, key="Redis".__eq__):  # which writes its records to the seed
                store = servers[name].new_store() if name in servers else "copy.db"
                for row, value in (await measure(folder, model_port, store, ids, scale)).items():
                    table[row][name].append(f"{value:,.0f}")
    print(f"| ms at scale {' / '.join(map(str, options.scales))} | {' | '.join(options.stores)} |")
    print("|---" * (len(options.stores) + 1) + "|")
    for row, cells in table.items():
        print(f"| {row} | {' | '.join(' / '.join(cells[name]) for name in options.stores)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 100])
    parser.add_argument("--stores", nargs="+", default=["SQLite", "Postgres", "Redis"])
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_", "REINLOG_"))]:
        del os.environ[name]
    asyncio.run(main(parser.parse_args()))
