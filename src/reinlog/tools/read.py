"""The `Read` tool."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from reinlog.tools.attachments import MAX_FILE_BYTES, Attachment
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import tool
from reinlog.tools.lines import count_lines, decode, line_runs

_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".pdf")


@tool(name="Read", read_only=True)
def read(
    context: AnyContext, file_path: str, offset: int = 1, limit: Annotated[int, Field(ge=1)] = 2000
) -> str | Attachment:
    """Read a text file, an image or a PDF.

    Args:
        file_path: Relative to the workspace.
        offset: The first line. A negative one counts from the end.
        limit: The most lines.
    """
    if file_path.lower().endswith(_MEDIA_SUFFIXES):
        with context.workspace.open(file_path) as file:
            return Attachment(file.read(MAX_FILE_BYTES + 1), file_path)
    if offset < 0:
        offset += _length(context, file_path) + 1
    shown: list[str] = []
    room = context.result_limit - 100
    for number, line in _lines_from(context, file_path, max(offset, 1)):
        text = f"{number}\t{decode(line)}"
        room -= len(text) + 1
        if shown and (len(shown) == limit or room < 0):
            shown.append(f"[More lines follow. Continue with offset={number}.]")
            break
        shown.append(text)
    return "\n".join(shown) or f"({file_path} has {_length(context, file_path)} lines)"


def _length(context: AnyContext, path: str) -> int:
    return sum(count_lines(run) for run in line_runs(context, path))


def _lines_from(context: AnyContext, path: str, first: int) -> Iterator[tuple[int, bytearray]]:
    number = 1
    for run in line_runs(context, path):
        lines = count_lines(run)
        if number + lines > first:
            skip = max(first - number, 0)
            yield from enumerate(run.split(b"\n")[skip:-1], number + skip)
        number += lines
