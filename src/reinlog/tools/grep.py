"""The `Grep` tool."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, takewhile
from typing import Annotated, BinaryIO, Literal

from pydantic import Field

from reinlog.errors import ToolError
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import tool
from reinlog.tools.glob import matching_files
from reinlog.tools.lines import BinaryFile, count_lines, decode, line_runs
from reinlog.tools.patterns import LinePattern

_LINE_BYTES = 2000
_MOST_CHARACTERS = 20 << 20
_OWN_THREAD_BYTES = 4 << 20
_THREADS = min(4, os.cpu_count() or 1)


@tool(name="Grep", read_only=True)
def grep(
    tool_context: AnyContext,
    pattern: str,
    path: str = ".",
    glob: str | None = None,
    ignore_case: bool = False,
    context: Annotated[int, Field(ge=0, le=50)] = 0,
    output_mode: Literal["content", "files_with_matches", "count"] = "content",
    limit: Annotated[int, Field(ge=1, le=100_000)] = 200,
) -> str:
    """Search files for lines that match a regular expression.

    Args:
        path: A file or folder, relative to the workspace.
        glob: Only files like this, such as *.log.
        context: Lines to show around each match.
    """
    regex = LinePattern(pattern, ignore_case=ignore_case)
    is_one_file = not tool_context.workspace.resolve(path).is_dir()
    skipped: list[str] = []
    lines: list[str] = []
    room = _MOST_CHARACTERS

    def has_room(_: object = None) -> bool:
        return len(lines) <= limit and room > 0

    def search(name: str, file: BinaryIO | ToolError) -> list[str]:
        try:
            if isinstance(file, ToolError):
                raise file
            runs = takewhile(has_room, line_runs(tool_context, name, file))
            if output_mode == "content":
                return _within_room(islice(_matching_lines(name, runs, regex, context), limit + 1))
            if output_mode == "count":
                total = sum(1 for run in runs for _ in regex.lines(run))
                return [f"{name}:{total}"] if total else []
            return [name] if any(next(regex.lines(run), None) for run in runs) else []
        except ToolError as error:
            if is_one_file:
                raise
            skipped.append(name if isinstance(error, BinaryFile) else str(error))
            return []

    files = tool_context.workspace.open_each(takewhile(has_room, matching_files(tool_context, path, glob)))
    for found in _in_order(search, files):
        if has_room():
            lines += found
            room -= sum(map(len, found))
    if not has_room():
        lines[limit:] = ["[More lines match. Narrow the search, raise limit, or use output_mode count.]"]
    note = f"\n[{len(skipped)} files are unreadable or not UTF-8 text: {', '.join(skipped[:5])}]" if skipped else ""
    return ("\n".join(lines) or f"No line matches {pattern}.") + note


def _in_order(
    search: Callable[[str, BinaryIO | ToolError], list[str]], files: Iterator[tuple[str, BinaryIO | ToolError]]
) -> Iterator[list[str]]:
    """Large files are searched side by side. For small ones, threads would only wait for each other."""
    waiting: deque[Future[list[str]] | list[str]] = deque()
    with ThreadPoolExecutor(_THREADS) as threads:
        for name, file in files:
            if not isinstance(file, ToolError) and os.fstat(file.fileno()).st_size > _OWN_THREAD_BYTES:
                waiting.append(threads.submit(search, name, file))
            elif found := search(name, file):
                waiting.append(found)
            while waiting and (len(waiting) > 2 * _THREADS or isinstance(waiting[0], list) or waiting[0].done()):
                yield _result(waiting.popleft())
        yield from map(_result, waiting)


def _result(found: Future[list[str]] | list[str]) -> list[str]:
    return found if isinstance(found, list) else found.result()


def _within_room(lines: Iterator[str]) -> list[str]:
    kept, room = [], _MOST_CHARACTERS
    for line in lines:
        kept.append(line)
        if (room := room - len(line)) <= 0:
            break
    return kept


def _matching_lines(name: str, runs: Iterator[bytearray], regex: LinePattern, around: int) -> Iterator[str]:
    first = 1  # the number of the run's first line
    shown = due = 0  # the last line shown, and the last that is due as context
    before: deque[bytearray] = deque(maxlen=around)
    for run in runs:
        matches: dict[int, str] = {}
        number, counted = first, 0
        for start, end in regex.lines(run):
            number += count_lines(run[counted:start])
            counted, line_start = start, run.rfind(b"\n", 0, start) + 1
            matches[number] = f"{name}:{number}:{_excerpt(run[line_start:end], start - line_start)}"
        if not around:
            yield from matches.values()
        elif matches or due >= first:
            lines, base = [*before, *run.split(b"\n")[:-1]], first - len(before)
            wanted = {*range(first, due + 1)}
            for number in matches:
                wanted.update(range(max(number - around, due + 1), number + around + 1))
                due = number + around
            for number in sorted(n for n in wanted if shown < n < base + len(lines)):
                if shown and number > shown + 1:
                    yield "--"
                shown = number
                yield matches.get(number) or f"{name}-{number}-{_excerpt(lines[number - base], 0)}"
        if around:
            before.extend(line[: _LINE_BYTES + 1] for line in run[:-1].rsplit(b"\n", around)[-around:])
        first += count_lines(run)


def _excerpt(line: bytearray, column: int) -> str:
    if len(line) <= _LINE_BYTES:
        return decode(line)
    start = max(0, column - _LINE_BYTES // 2)
    return f"[...]{decode(line[start : start + _LINE_BYTES])}[...]"
