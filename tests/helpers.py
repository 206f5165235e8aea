import asyncio
import json
from pathlib import Path

import pytest

from reinlog import Agent, tool
from reinlog.testing import ScriptedModel, call

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"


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


async def use_tool(name, settings=None, /, **arguments):
    """What the model sees when it calls a built-in tool."""
    model = ScriptedModel([call(name, **arguments), "done"])
    async with Agent(model, **{"tools": [name]} | (settings or {})) as agent:
        return (await agent.run("go")).tool_calls[0]
