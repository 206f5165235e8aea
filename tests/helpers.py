import asyncio
import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from reinlog import Agent, tool
from reinlog.insight.export import Recording, from_store
from reinlog.insight.readers.journal import traces_of
from reinlog.insight.replay import replay
from reinlog.journal import open_store
from reinlog.testing import ScriptedModel, call

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
REMOTE = "openai:text-embedding-3-small"


def needs_shared(folder):
    return pytest.mark.skipif(not (SHARED / folder).is_dir(), reason=f"../shared/{folder} is not here")


@tool(read_only=True)
async def lookup(key: str) -> str:
    """Look up a key."""
    return f"value of {key}"


def text_of(value):
    return json.dumps(value, ensure_ascii=False)


def last_message(provider, request=-1):
    return text_of(provider.requests[request]["messages"][-1])


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def result_count(body):
    """How many tool results a request holds, in either format."""
    return sum(
        m["role"] == "tool"
        or (isinstance(m["content"], list) and sum(b["type"] == "tool_result" for b in m["content"]))
        for m in body["messages"]
    )


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def use_tools(turns, **settings):
    """The result of a run in which the model makes these calls."""
    async with Agent(ScriptedModel([*turns, "done"]), **settings) as agent:
        return await agent.run("go", session_id="s")


def program(name, *folders):
    """Where a program is. Without it a test skips, or in CI fails."""
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"]))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, **options):
    with subprocess.Popen(command, **options) as server:
        try:
            while True:
                assert server.poll() is None, f"{command[0]} did not start"
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield server
        finally:
            server.send_signal(signal.SIGINT)


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


async def use_tool(name, settings=None, /, **arguments):
    """What the model sees when it calls a built-in tool."""
    model = ScriptedModel([call(name, **arguments), "done"])
    async with Agent(model, **{"tools": [name]} | (settings or {})) as agent:
        return (await agent.run("go")).tool_calls[0]


async def found(memory, query, limit=5, **options):
    return [hit.id for hit in await memory.search(query, limit, **options)]


async def texts_in(memory, **options):
    return [hit.text async for hit in memory.items(**options)]


def stored_bytes():
    return b"".join(file.read_bytes() for file in Path().rglob("*.db*") if file.is_file())


def trace_of(session_id, events):
    return next(traces_of(Recording(session_id, events, {})))


async def recording(session_id="s"):
    store = open_store()
    try:
        return await from_store(store, session_id)
    finally:
        await store.close()


def offline(agent, **changes):
    return dataclasses.replace(agent, **{"api_key": None, "base_url": None, "store": "unused/"} | changes)


async def difference(agent, session_id="s", **changes):
    """What a replay finds, as text."""
    return str(await replay(await recording(session_id), offline(agent, **changes).setup) or "")


def refusal_under_memory_cap(code, megabytes=1024):
    """The message of the ReinlogError that `code` ends in, in a process that cannot take more memory than this."""
    script = (
        f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({megabytes} << 20,) * 2)\n"
        "import asyncio, reinlog\n"
        f"async def main():\n{textwrap.indent(textwrap.dedent(code), '    ')}\n"
        "try: asyncio.run(main())\n"
        "except reinlog.ReinlogError as error: print(error)\n"
        "else: raise SystemExit('it was accepted')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", timeout=60)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout
