"""The core on inputs of the usual size and ten times that, through the library and the command, on each store.

The model is scripted and in this process, so the figures are reinlog's own work. Prints Markdown.
"""

import argparse
import asyncio
import contextlib
import inspect
import os
import subprocess
import sys
import tempfile
import time
from hashlib import shake_128
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from services import Postgres, Redis

from reinlog import Agent, tool
from reinlog.events import Usage
from reinlog.insight.export import from_store
from reinlog.insight.replay import replay
from reinlog.journal import open_store
from reinlog.models.base import Reply
from reinlog.testing import ScriptedModel, call

LINE = "2027-01-02 09:00:01 lỗi kết nối tới cơ sở dữ liệu, request_id="


@tool(read_only=True)
async def lookup(key: str, size: int = 1000) -> str:
    """Look up a key."""
    return f"{LINE}{shake_128(key.encode()).hexdigest(18)}\n" * (size // 100)


class Model(ScriptedModel):
    """It does not parse or keep its requests, which would be most of the time measured."""

    def __init__(self, calls=()):
        super().__init__([], priced_as="claude-sonnet-5-6")
        self.calls = iter(calls)

    async def complete(self, attempt):
        request = attempt.request
        usage = Usage(min(len(self.wire.body(request, 1)) // 3, request.size.bound), 20)
        if b'"tools"' in request.head[:100] and (block := next(self.calls, None)):
            return Reply([block], "tool_use", usage)
        return Reply([{"type": "text", "text": "Xong."}], "end_turn", usage)


def agent_for(store, calls=(), tools=(lookup,)):
    return Agent(Model(calls), tools=list(tools), store=store, max_budget_usd=None, max_turns=None)


def steps(count, **arguments):
    return (call("lookup", key=f"k{step}", **arguments) for step in range(count))


async def timed(work):
    started = time.perf_counter()
    outcome = await work
    assert getattr(outcome, "subtype", "success") == "success", outcome.errors
    return time.perf_counter() - started


async def replayed(agent, session_id):
    store = open_store(agent.store)
    try:
        assert (difference := await replay(await from_store(store, session_id), agent.setup)) is None, difference
    finally:
        await store.close()


async def library(store, count):
    name = f"long{count}"
    async with agent_for(store, steps(count)) as agent:
        yield "run it", await timed(agent.run("go", session_id=name))
    async with agent_for(store) as agent:
        yield "read its history", await timed(agent.history(name))
        yield "replay it", await timed(replayed(agent, name))
        yield "fork it at its end", await timed(agent.fork(name, count, f"fork{count}"))
        yield "give it a new prompt", await timed(agent.run("more", session_id=f"fork{count}"))
        yield "delete it", await timed(agent.delete(f"fork{count}"))


async def inputs(store, scale):
    name = f"big{scale}"
    async with agent_for(store, steps(10, size=scale * 1_000_000)) as agent:
        yield "10 results of 1 MB, or 10 MB", await timed(agent.run("go", session_id=name))
        yield "replay those", await timed(replayed(agent, name))

    async def with_many_tools():
        more = [tool(name=f"lookup_{number}", read_only=True)(lookup.function) for number in range(20 * scale - 1)]
        async with agent_for(store, steps(100), [lookup, *more]) as agent:
            return await agent.run("go")

    yield "declare 20 tools, or 200, and run 100 steps", await timed(with_many_tools())
    async with agent_for(store) as agent:
        yield "a prompt of 50 KB, or 500 KB", await timed(agent.run(LINE * 800 * scale))

        async def chat():
            for number in range(50 * scale):
                await agent.run(f"{LINE}{number}", session_id=f"chat{scale}")

        yield "a chat of 50 prompts, or 500", await timed(chat())


def command(*words):
    """Seconds, and the most memory."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "reinlog", *words], stdout=subprocess.DEVNULL)
    while True:  # the child's own peak: wait4's figure starts at this process's
        with contextlib.suppress(OSError, StopIteration):
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        with contextlib.suppress(subprocess.TimeoutExpired):
            assert process.wait(0.01) == 0, words
            return f"{time.perf_counter() - started:.2f} s, {peak >> 10} MB"


def commands(store, count):
    name = f"long{count}"
    imports = f"from hashlib import shake_128\nfrom reinlog import tool\nLINE = {LINE!r}\n"
    Path("tools.py").write_text(imports + inspect.getsource(lookup.function))
    Path("agent.toml").write_text(
        'tools = ["tools.py:lookup"]\nmax_budget_usd = "none"\nmax_turns = "none"\napi_key = "dummy"'
    )
    for words in (
        ["sessions"],
        ["show", name],
        ["analyze", name],
        ["cost"],
        ["export", name],
        ["run", "agent.toml", "-q", "--resume", name],
        ["replay", name, "agent.toml", "--ignore-prompt"],
        ["fork", name, "--at", str(count), "--copy-only", "--session-id", "copy"],
        ["prune", "copy"],
    ):
        yield f"`{words[0]}{' --resume' * (words[0] == 'run')}`", command(*words, "--store", store)


def print_table(title, columns):
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for label in next(iter(columns.values())):
        print(f"| {label} | {' | '.join(column[label] for column in columns.values())} |", flush=True)


async def both_sizes(measure, store, sizes):
    usual, large = [{label: seconds async for label, seconds in measure(store, size)} for size in sizes]
    return {label: f"{usual[label] * 1000:,.0f} / {large[label] * 1000:,.0f}" for label in usual}


async def main(stores):
    for title, measure, sizes in (("500 / 5,000 steps, ms", library, (500, 5000)), ("ms", inputs, (1, 10))):
        print_table(title, {kind: await both_sizes(measure, store, sizes) for kind, store in stores.items()})
    cases = [(next(iter(stores)), 500), *((kind, 5000) for kind in stores)]
    print_table("command", {f"{kind}, {count:,} steps": dict(commands(stores[kind], count)) for kind, count in cases})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", default=["SQLite", "Postgres", "Redis"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        os.chdir(folder)
        makers = {"Postgres": Postgres, "Redis": Redis}
        places = {
            kind: servers.enter_context(makers[kind]()).new_store() if kind in makers else f"{folder}/journal.db"
            for kind in parser.parse_args().stores
        }
        asyncio.run(main(places))
