"""Running one tool call, and saying truthfully what is known about how it ended."""

import asyncio
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, NamedTuple

from reinlog.errors import ToolError
from reinlog.events import CallStatus, Effect, Json
from reinlog.tools.attachments import Attachment, Prepared, prepare
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import AnyTool

# By name, so that the HTTP and database clients that tools use need not be imported.
_LOST = re.compile(
    r"Timeout|TimedOut|Reset|Abort|BrokenPipe|Disconnect|Protocol|IncompleteRead|(Read|Write|Payload)Error"
    r"|^ConnectionError OSError"  # the built-in class itself
)
_PERHAPS_LOST = re.compile(r"Connection|NetworkError")  # clients also wrap a refusal in these
_LOST_MESSAGE = re.compile(r"connection.{0,30}(lost|closed|reset)|(lost|closed the) connection|gone away", re.I)
_NEVER_SENT = re.compile(
    r"ConnectionRefusedError|gaierror|Connect(Timeout|Error)|ClientConnectorError|NewConnectionError|PoolTimeout"
)
_RETRY_PAUSE_SECONDS = 0.25
_MOST_FILES, _MOST_YIELDED = 100, 1_000_000


class Outcome(NamedTuple):
    status: CallStatus
    parts: list[Prepared]


def unknown_outcome(cause: str) -> str:
    return (
        f"The outcome is unknown: {cause}, so the call may or may not have taken effect. Do not assume either. Check "
        "with a read-only tool if you can, and tell the user. Further calls to this tool wait for a person."
    )


async def run_tool(tool: AnyTool, arguments: Json, effect: Effect, context: AnyContext) -> Outcome:
    may_have_acted = False
    for attempt in range(1 if effect == "once" else tool.retries + 1):
        if attempt:
            await asyncio.sleep(_RETRY_PAUSE_SECONDS * 2 ** (attempt - 1))
            context = replace(context, abandoned=False)
        deadline = asyncio.timeout(tool.timeout)
        try:
            async with deadline:
                value = await tool.invoke(arguments, context)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            context.abandoned = True
            task = asyncio.current_task()
            if task and task.cancelling():
                raise asyncio.CancelledError from error
            problem = f"it timed out after {tool.timeout:g} seconds" if deadline.expired() else _describe(error)
            failure = "lost" if deadline.expired() or isinstance(error, asyncio.CancelledError) else _classify(error)
            if failure == "other":
                break
            may_have_acted |= effect != "none" and failure == "lost"
            if effect == "none" and deadline.expired():
                break  # it has had its time; the model can ask for less
        else:
            return Outcome("ok", [value] if isinstance(value, str) else await _render(value))
    if may_have_acted:
        return Outcome("unknown", [unknown_outcome(problem)])
    return Outcome("error", [f"The call failed: {problem}." if deadline.expired() else problem])


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}".removesuffix(": ")


def _classify(error: BaseException) -> Literal["lost", "never sent", "other"]:
    """A sure sign of a lost request outranks a refusal: the tool may have failed over to another server."""
    chain = [(" ".join(base.__name__ for base in type(one).__mro__), str(one)[:1000]) for one in _with_causes(error)]
    sent = [(names, text) for names, text in chain if not _NEVER_SENT.search(names)]
    if any(_LOST.search(names) or _LOST_MESSAGE.search(text) for names, text in sent):
        return "lost"
    if len(sent) < len(chain):
        return "never sent"
    return "lost" if any(_PERHAPS_LOST.search(names) for names, _ in sent) else "other"


def _with_causes(error: BaseException | None, depth: int = 10) -> Iterator[BaseException]:
    """A ToolError is the tool's own verdict, whatever led to it."""
    if error is None or isinstance(error, ToolError) or not depth:
        return
    yield error
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__ or error.__context__]:
        yield from _with_causes(inner, depth - 1)


async def _render(value: Any) -> list[Prepared]:
    is_mixed = isinstance(value, list) and any(isinstance(item, Attachment) for item in value)
    parts: list[Prepared] = []
    files = 0
    for item in value if is_mixed else [value]:
        try:
            if isinstance(item, Iterator):
                parts.append(as_json(list(islice(item, _MOST_YIELDED))))
                parts += [f"[Only the first {_MOST_YIELDED:,} items were read.]" for _ in islice(item, 1)]
            elif isinstance(item, Attachment) and (files := files + 1) > _MOST_FILES:
                parts += [f"[Only the first {_MOST_FILES} files are shown.]"] * (files == _MOST_FILES + 1)
            elif isinstance(item, Attachment):
                parts += await asyncio.to_thread(prepare, item)
            elif item is not None:
                parts.append(item if isinstance(item, str) else as_json(item))
        except Exception as error:  # the call has succeeded all the same
            parts.append(f"[Cannot show this {'file' if isinstance(item, Attachment) else 'result'}: {error}]")
    return parts


def as_json(value: Any) -> str:
    from pydantic_core import to_json

    try:
        return to_json(value, fallback=str).decode()
    except ValueError:
        with suppress(RecursionError):
            return repr(value)
        return reprlib.repr(value)
