"""Running one tool call, and saying truthfully what is known about how it ended."""

import asyncio
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from reinlog.errors import ConfigError, ToolError
from reinlog.events import CallStatus, Json
from reinlog.tools.attachments import Attachment, Prepared, prepare
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import AnyTool

# By name, so that the HTTP and database clients that tools use need not be imported.
_LOST = re.compile(r"Timeout|TimedOut|Connection|Disconnect|Protocol|IncompleteRead|(Read|Write|Network|Payload)Error")
_LOST_MESSAGE = re.compile(r"connection.{0,30}(lost|closed|reset)|(lost|closed the) connection|gone away", re.I)
_NEVER_SENT = re.compile(r"ConnectionRefusedError|gaierror|Connect(Timeout|Error)|ClientConnectorError|PoolTimeout")
_RETRY_PAUSE_SECONDS = 0.25


class Outcome(NamedTuple):
    status: CallStatus
    parts: list[Prepared]


def unknown_outcome(cause: str) -> str:
    return (
        f"The outcome is unknown: {cause}, so the call may or may not have taken effect. Do not assume either. Check "
        "with a read-only tool if you can, and tell the user. Further calls to this tool wait for a person."
    )


async def run_tool(tool: AnyTool, arguments: Json, context: AnyContext) -> Outcome:
    may_have_acted = False
    for attempt in range(tool.retries + 1):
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
            names = " ".join(_class_names(error))
            never_sent = not deadline.expired() and _NEVER_SENT.search(names)
            interrupted = isinstance(error, asyncio.CancelledError) or deadline.expired()
            if not (interrupted or never_sent or _LOST.search(names) or _is_lost_by_message(error)):
                break
            may_have_acted |= tool.effect != "none" and not never_sent
            if tool.effect == "none" and deadline.expired():
                break  # it has had its time; the model can ask for less
        else:
            return Outcome("ok", [value] if isinstance(value, str) else await _render(value))
    if may_have_acted:
        return Outcome("unknown", [unknown_outcome(problem)])
    return Outcome("error", [f"The call failed: {problem}." if deadline.expired() else problem])


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}".removesuffix(": ")


def _is_lost_by_message(error: BaseException) -> bool:
    return not isinstance(error, ToolError) and bool(_LOST_MESSAGE.search(str(error)[:1000]))


def _class_names(error: BaseException | None, depth: int = 10) -> Iterator[str]:
    """Of the error and its causes. A ToolError is the tool's own verdict, whatever led to it."""
    if error is None or isinstance(error, ToolError) or not depth:
        return
    yield from (base.__name__ for base in type(error).__mro__)
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__ or error.__context__]:
        yield from _class_names(inner, depth - 1)


async def _render(value: Any) -> list[Prepared]:
    is_mixed = isinstance(value, list) and any(isinstance(item, Attachment) for item in value)
    parts: list[Prepared] = []
    for item in value if is_mixed else [value]:
        if isinstance(item, Attachment):
            try:
                parts += await asyncio.to_thread(prepare, item)
            except ConfigError as error:
                parts.append(f"[Cannot show this file: {error}]")
        elif item is not None:
            parts.append(item if isinstance(item, str) else _as_json(item))
    return parts


def _as_json(value: Any) -> str:
    from pydantic_core import to_json

    try:
        return to_json(value, fallback=str).decode()
    except ValueError:  # the call did succeed, so its result must be shown somehow
        return repr(value)
