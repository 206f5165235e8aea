import asyncio
import enum
import functools
import sqlite3
import sys
import threading
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from reinlog import Agent, ConfigError, ToolContext, tool
from reinlog.testing import ScriptedModel, call


async def run(tools, *turns, **options):
    async with Agent(ScriptedModel([*turns, "done"]), tools=tools, secrets=["hunter2-hunter2"]) as agent:
        return (await agent.run("go", **options)).tool_calls


class Size(enum.Enum):
    SMALL = "s"


class Order(BaseModel):
    """An order."""

    model_config = ConfigDict(strict=True)
    title: str
    due: date
    parts: list["Order"] = []

    @field_validator("title")
    @classmethod
    def buggy(cls, title):
        return {"book": "book"}[title]


def test_a_schema_comes_from_the_signature_and_docstring():
    @tool
    def find(schema: str, context: ToolContext[int], title: Annotated[int, Field(ge=1)] = 3) -> str:
        """Find things.

        Args:
            schema: Where to look.
        """

    properties = {
        "schema": {"type": "string", "description": "Where to look."},
        "title": {"type": "integer", "minimum": 1, "default": 3},
    }
    schema = {"type": "object", "properties": properties, "required": ["schema"], "additionalProperties": False}
    assert find.spec == {"name": "find", "description": "Find things.", "input_schema": schema}


async def test_arguments_are_validated_and_typed_before_a_tool_runs():
    seen = []

    def ship(size: Size, on: date, count: int = 1) -> None:
        seen.append((size, on, count))

    good, bad = call("ship", size="s", on="2027-01-02", count="2"), call("ship", size="xl", extra=1)
    made = await run([ship], [good, bad, call("shipp")])
    assert seen == [(Size.SMALL, date(2027, 1, 2), 2)]
    assert [one.status for one in made] == ["ok", "invalid", "invalid"]
    assert all(word in made[1].output for word in ("size: Input should be 's'", "on: Field required", "extra: Extra"))
    assert "Did you mean 'ship'?" in made[2].output


async def test_a_pydantic_model_is_the_whole_schema():
    def place(order: Order) -> Order:
        return order

    assert (tool(place).spec["description"], tool(place).spec["input_schema"]["type"]) == ("An order.", "object")
    good, buggy = await run([place], [call("place", title=title, due="2027-01-02") for title in ("book", "pen")])
    assert good.output == '{"title":"book","due":"2027-01-02","parts":[]}'
    assert buggy.status == "invalid"


async def test_a_raw_schema_is_sent_as_it_is_and_enforced():
    schema = {"type": "object", "title": "T", "properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]}
    functions = {"keywords": lambda **given: given["n"], "named": lambda n: n, "whole": lambda given: given["n"]}
    tools = [tool(function, name=name, schema=schema) for name, function in functions.items()]
    made = await run(tools, [*(call(name, n=2) for name in functions), call("named", n=9)])
    assert tools[0].spec["input_schema"] == schema
    assert [one.output for one in made[:3]] == ["2"] * 3
    assert "n: 9 is greater than the maximum" in made[3].output


async def test_methods_partials_and_callable_objects_are_tools():
    class Shop:
        async def stock(self, item: str) -> int:
            return len(item)

        async def __call__(self, item: str) -> str:
            return item

    def query(database: sqlite3.Connection, text: str) -> str:
        return f"{database} {text}"

    tools = [Shop().stock, Shop(), functools.partial(query, "db")]
    made = await run(tools, [call("stock", item="abc"), call("Shop", item="x"), call("query", text="t")])
    assert [one.output for one in made] == ["3", "x", "db t"]


def takes_a_connection(database: sqlite3.Connection): ...


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tool(takes_a_connection), "ToolContext.deps"),
        (lambda: tool(lambda: 1), "Pass name="),
        (lambda: tool(lambda *words: 1, name="t"), "ordinary named"),
        (lambda: tool(lambda self: 1, name="t"), "bound one"),
        (lambda: tool(lambda: 1, name="t", timeout=0), "timeout"),
        (lambda: tool(lambda **_: 1, name="t", schema={"type": "objekt"}), "not a usable JSON Schema"),
        (lambda: tool(lambda **_: 1, name="t", schema={"$ref": "file:///schema.json"}), "never fetched"),
        (lambda: Agent(tools=[tool(lambda: 1, name="t"), tool(lambda: 2, name="t")]), "two tools"),
        (lambda: Agent(tools=["read"]), "Did you mean 'Read'"),
    ],
)
def test_a_tool_that_cannot_work_is_refused(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


async def test_reads_overlap_and_effects_keep_their_order():
    log, pair = [], threading.Barrier(2, timeout=10)

    @tool(read_only=True)
    def read(n: int) -> None:
        pair.wait()
        log.append("read")

    async def write(n: int) -> None:
        await asyncio.sleep(0.03 / n)
        log.append(f"write {n}")

    batch = [call("read", n=1), call("read", n=2), call("write", n=1), call("write", n=3)]
    made = await run([read, write], [*batch, call("read", n=3), call("read", n=4)])
    assert log == ["read", "read", "write 1", "write 3", "read", "read"]
    assert [one.input["n"] for one in made] == [1, 2, 1, 3, 3, 4]


async def test_a_hung_thread_times_out_and_is_told_so():
    told = threading.Event()

    @tool(read_only=True, timeout=0.05)
    def hang(context: ToolContext) -> None:
        while not context.abandoned:
            time.sleep(0.005)
        told.set()

    (made,) = await run([hang], call("hang"))
    assert (made.status, made.output) == ("error", "The call failed: it timed out after 0.05 seconds.")
    assert told.wait(10)


@pytest.mark.parametrize(("options", "attempts"), [({"read_only": True}, 3), ({"idempotent": True}, 3), ({}, 1)])
async def test_only_safe_tools_are_retried(options, attempts, quick_retries):
    tries = []

    def unreachable() -> None:
        tries.append(1)
        raise ConnectionRefusedError

    assert (await run([tool(unreachable, **options)], call("unreachable")))[0].status == "error"
    assert len(tries) == attempts


async def test_nothing_that_a_tool_raises_ends_the_run():
    async def cancelled() -> None:
        raise asyncio.CancelledError

    tools = [
        tool(sys.exit, name="quit", schema={"type": "object"}),
        tool(lambda: next(iter([])), name="stop"),
        cancelled,
    ]
    made = await run(tools, [call("quit"), call("stop"), call("cancelled")])
    assert [one.status for one in made] == ["error", "error", "unknown"]


async def test_the_context_holds_the_session_and_the_applications_objects():
    def who(context: ToolContext[dict]) -> list:
        return [context.session_id, context.user, context.deps["db"]]

    (made,) = await run([who], call("who"), session_id="s", user="u", deps={"db": "orders"})
    assert made.output == '["s","u","orders"]'


@dataclass
class Row:
    total: Decimal


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (None, "(no output)"),
        (" ", "(no output)"),
        (0, "0"),
        ({"tên": [Row(Decimal("1.50"))]}, '{"tên":[{"total":"1.50"}]}'),
        (b"\xff", r"b'\xff'"),
        ("password=hunter2-hunter2", "password=[redacted]"),
    ],
)
async def test_results_become_text(value, shown):
    assert (await run([tool(lambda: value, name="get")], call("get")))[0].output == shown
