"""The `Notes` tool."""

from typing import Annotated

from pydantic import Field

from reinlog.tools.context import AnyContext
from reinlog.tools.definition import tool


@tool(name="Notes", idempotent=True)
async def notes(
    context: AnyContext,
    key: str = "",
    value: str | None = None,
    ttl_seconds: Annotated[int, Field(gt=0, le=10**9)] | None = None,
) -> dict[str, str]:
    """Keep short notes for this conversation. They stay when older messages are removed. Returns all notes.

    Args:
        value: The note's new text. Empty text deletes it. Leave it out to only read.
        ttl_seconds: After this long the note is gone.
    """
    if value is not None:
        context.notes.set(key, value, ttl_seconds)
    return dict(context.notes)
