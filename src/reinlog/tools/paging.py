"""The tool with which the model reads back a result that was too long, or too old, to keep in its context."""

import asyncio
from typing import Annotated

from pydantic import Field

from reinlog.tools.context import AnyContext
from reinlog.tools.definition import tool

_AROUND_BYTES = 200


@tool(name="ReadResult", read_only=True)
async def read_result(
    context: AnyContext, call_id: str, offset: Annotated[int, Field(ge=0)] = 0, pattern: str = ""
) -> str:
    """Read on in a shortened tool result, from a character offset, or search it with a regular expression."""
    text = await context.read_result(call_id)
    room = context.result_limit - 200
    if pattern:
        return await asyncio.to_thread(_search, text, pattern, offset, room)
    end = min(offset + room, len(text))
    more = f" Continue with offset={end}." if end < len(text) else ""
    return f"{text[offset:end]}\n[Characters {min(offset, end)} to {end} of {len(text)}.{more}]"


def _search(text: str, pattern: str, offset: int, room: int) -> str:
    from reinlog.tools.patterns import LinePattern

    regex = LinePattern(pattern, ignore_case=True)
    data = text[offset:].encode()
    found: list[str] = []
    counted = position = 0
    while position < len(data) and (match := regex.search(data, position)):
        nearest = max(counted, match.start() - _AROUND_BYTES)
        start = max(nearest, data.rfind(b"\n", nearest, match.start()) + 1)
        while start > counted and data[start] & 0xC0 == 0x80:  # back to the start of a character
            start -= 1
        excerpt = data[start : min(match.end(), match.start() + 2 * _AROUND_BYTES) + _AROUND_BYTES].partition(b"\n")[0]
        offset += len(data[counted:start].decode())
        counted, position = start, max(start + len(excerpt), match.end()) + 1
        line = f"offset {offset}: {excerpt.decode(errors='ignore')}"
        if (room := room - len(line) - 1) < 0:
            found.append(f"[More matches follow. Continue with offset={offset}.]")
            break
        found.append(line)
    return "\n".join(found) or f"Nothing matches {pattern}."
