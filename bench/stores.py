"""Postgres beside LangGraph's checkpointer, a history read from Redis, and a fleet. Needs the tests' services.

python bench/stores.py [steps] [history] [fleet] [--venvs FOLDER]
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from run import HERE, QUIET, SCENARIOS, install

from reinlog import Agent
from reinlog.testing import ScriptedModel

sys.path.insert(0, str(HERE.parent / "tests"))
from fleet import running_fleet
from served import message
from services import Postgres, Redis

JOBS = {name: SCENARIOS[name][0] for name in ("10", "100")} | {"many": {"steps": 20, "sessions": 50}}


@contextmanager
def model():
    with subprocess.Popen([sys.executable, HERE / "model_server.py"], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


async def steps(options):
    install("langgraph", options.venvs / "langgraph")
    with model() as url, Postgres() as postgres, Redis() as redis:
        contenders = {
            "reinlog on Postgres": (sys.executable, "reinlog", postgres),
            "reinlog on Redis": (sys.executable, "reinlog", redis),
            "LangGraph on Postgres": (options.venvs / "langgraph/bin/python", "langgraph", postgres),
        }

        def measure(python, driver, server, job):
            given = {"driver": driver, "variant": "postgres", "url": url, "folder": server.new_store()} | job
            output = subprocess.check_output(
                [python, HERE / "measure.py", json.dumps(given)], env=QUIET | {"HOME": "."}
            )
            return json.loads(output)

        print("| | CPU, 10 steps | CPU, 100 steps | steps a second, 50 sessions |\n|---|---|---|---|")
        for name, contender in contenders.items():
            cells = [
                median(
                    measure(*contender, job)["per_second" if key == "many" else "cpu_ms"]
                    for _ in range(options.repeats)
                )
                for key, job in JOBS.items()
            ]
            print(f"| {name} | {cells[0]:.2f} ms | {cells[1]:.2f} ms | {cells[2]:,.0f} |")


async def history(options):
    with Redis() as redis:
        async with Agent(ScriptedModel(lambda request: "word " * 100), store=redis.new_store()) as agent:
            for _ in range(50):
                await agent.run("word " * 40, session_id="s")
            times = []
            for _ in range(200):
                started, events = time.perf_counter(), await agent.history("s")
                times.append(time.perf_counter() - started)
    print(f"100 messages ({len(events)} events) from Redis: {1000 * median(times):.2f} ms")


async def fleet(options):
    Path("a.toml").write_text(f'tools = ["{HERE}/workload.py:lookup"]\nmax_turns = 1000\nmax_budget_usd = 1000\n')
    with model() as url:
        async with running_fleet(SimpleNamespace(url=url), "a.toml") as running:
            server, worker = await running.add_all("serve", "worker")

            async def start(prompt):
                return await server.session(agent="agent_a", initial_events=[message(prompt)])

            def count(query):
                return running.postgres.run(query, running.store)[0][0]

            started = time.monotonic()
            await asyncio.gather(*(start("steps=20") for _ in range(200)))
            while count("SELECT count(*) FROM reinlog.sessions WHERE status = 'success'") < 200:
                await asyncio.sleep(0.2)
            print(f"200 sessions of 20 steps on one worker: {4000 / (time.monotonic() - started):.0f} steps a second")
            print(f"{count('SELECT pg_total_relation_size($$reinlog.events$$)') / 4000:,.0f} bytes of events a step")
            for member in (server, worker):
                status = Path(f"/proc/{member.process.pid}/status").read_text()
                print(member.command, int(status.split("VmHWM:")[1].split()[0]) // 1024, "MB")
            print(worker.log.read_text().count("Task not found"), "tasks timed out in the worker")
            for how in (signal.SIGKILL, signal.SIGSTOP):
                ids = await asyncio.gather(*(start("steps=1 delay_ms=600000") for _ in range(20)))
                owned = f"SELECT count(*) FROM reinlog.sessions WHERE id IN {tuple(ids)} AND owner NOTNULL AND epoch"
                while count(f"{owned} = 1") < 20:
                    await asyncio.sleep(0.1)
                lost, worker = worker, await running.add("worker")
                lost.process.send_signal(how)
                started = time.monotonic()
                while count(f"{owned} > 1") < 20:
                    await asyncio.sleep(0.1)
                print(f"the last of 20 runs is taken over {time.monotonic() - started:.1f} s after {how.name}")
                for session in ids:
                    await server.send(session, {"type": "user.interrupt"})
                    await server.settled(session)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "history", "fleet"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--venvs", type=lambda text: Path(text).absolute(), default=HERE.parent / ".cache/bench")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_", "REINLOG_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for part in options.parts:
            asyncio.run({"steps": steps, "history": history, "fleet": fleet}[part](options))
