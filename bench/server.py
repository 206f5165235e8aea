"""The server under load, on a scripted model. The server, the model and this client share the machine.

python bench/server.py [load] [idle]
"""

import asyncio
import gc
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import model_server
from aiohttp import web
from msgspec import json

HERE, KEY = Path(__file__).resolve().parent, "benchmark-key"
AGENT = f'tools = ["{HERE}/workload.py:lookup"]\nmax_turns = 1000\n'
SESSIONS, STEPS, STEPS_A_SECOND = 1_000, 10, 300


@contextmanager
def process(*command, **options):
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, **options) as started:
        try:
            yield started, int(re.search(r"\d+$", started.stdout.readline())[0])
        finally:
            started.kill()


@asynccontextmanager
async def serving(folder, model_port, *flags):
    (folder / "bench.toml").write_text(AGENT)
    environment = {
        "HOME": str(folder),
        "REINLOG_API_KEY": KEY,
        "ANTHROPIC_API_KEY": "dummy",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    command = [
        "-m",
        "reinlog",
        "serve",
        "bench.toml",
        "--port",
        "0",
        "--max-runs",
        str(SESSIONS),
        "--base-url",
        f"http://127.0.0.1:{model_port}",
        *flags,
    ]
    with process(*command, cwd=folder, env=environment) as (server, port):
        options = {
            "connector": aiohttp.TCPConnector(limit=0),
            "cookie_jar": aiohttp.CookieJar(unsafe=True),
            "raise_for_status": True,
        }
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers={"x-api-key": KEY}, **options) as http:
            yield http, server.pid


async def new_session(http):
    return (
        await (await http.post("/v1/sessions", json={"agent": "agent_bench", "environment_id": "env_default"})).json()
    )["id"]


async def send(http, session, words):
    await (
        await http.post(
            f"/v1/sessions/{session}/events",
            json={"events": [{"type": "user.message", "content": [{"type": "text", "text": words}]}]},
        )
    ).read()


async def read_until_idle(stream, arrivals):
    ids = []
    async for line in stream.content:
        if line.startswith(b"data: ") and "id" in (event := json.decode(line[6:])):
            ids.append(event["id"])
            arrivals.append((time.time(), event["processed_at"], event["type"]))
            if event["type"] == "session.status_idle":
                assert event["stop_reason"]["type"] == "end_turn", event
                stream.close()
                return ids
    raise AssertionError("the stream ended early")


def spread(delays):
    return f"{median(delays):.1f} ms, {quantiles(delays, n=100)[98]:.1f} ms"


def cpu_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


async def load(folder):
    """An event's delay runs from when the loop records it to when its reader has parsed it."""
    delay, arrivals = SESSIONS / STEPS_A_SECOND * 0.98, []

    async def converse(session, stream):
        await asyncio.sleep(random.uniform(0, delay))
        await send(http, session, f"steps={STEPS} delay_ms={delay * 1000:.0f} words=5")
        return await read_until_idle(stream, arrivals)

    with process(HERE / "model_server.py") as (_, model_port):
        async with serving(folder, model_port) as (http, pid):
            sessions = [await new_session(http) for _ in range(SESSIONS)]
            streams = [
                await http.get(f"/v1/sessions/{one}/events/stream?event_deltas[]=agent.message") for one in sessions
            ]
            before = cpu_seconds(pid)
            streamed = await asyncio.gather(*map(converse, sessions, streams))
            used, peak = cpu_seconds(pid) - before, peak_megabytes(pid)
            listed = [(await (await http.get(f"/v1/sessions/{one}/events")).json())["data"] for one in sessions]
    wrong = sum(ids != [event["id"] for event in events] for ids, events in zip(streamed, listed, strict=True))
    delays = [(at - datetime.fromisoformat(recorded).timestamp()) * 1000 for at, recorded, _ in arrivals]
    steps = [at for at, _, kind in arrivals if kind == "span.model_request_end"][SESSIONS:-SESSIONS]
    rate = len(steps) / (steps[-1] - steps[0])
    print(f"| {SESSIONS:,} sessions with open streams | {rate:.0f} steps a second, {peak} MB |")
    print(f"| streams that differ from the journal | {wrong} ({len(delays):,} events) |")
    print(f"| an event's delay: median, p99 | {spread(delays)} |")
    print(f"| the server's CPU per step | {used / SESSIONS / (STEPS + 1) * 1000:.2f} ms |")


async def idle(folder):
    """From before the client sends its message to when the model has the request, with the flush to disk."""
    asked, delays = [], []

    async def model(request):
        asked.append(time.perf_counter())
        return await model_server.messages(request)

    (app := web.Application()).router.add_post("/v1/messages", model)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with serving(folder, runner.addresses[0][1]) as (http, _):
        for _ in range(200):
            stream = await http.get(f"/v1/sessions/{(session := await new_session(http))}/events/stream")
            sent = time.perf_counter()
            await send(http, session, "steps=0")
            await read_until_idle(stream, [])
            delays.append((asked[-1] - sent) * 1000)
    await runner.cleanup()
    print(f"| message to model request, idle: median, p99 | {spread(delays)} |")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # this client's own pauses are not the server's
    print("| | |\n|---|---|")
    for part in (load, idle):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                asyncio.run(part(Path(scratch)))
