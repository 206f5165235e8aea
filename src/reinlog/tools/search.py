"""The `Glob` and `Grep` tools."""

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Annotated, Any, Literal

from pydantic import Field

from reinlog.errors import ToolError
from reinlog.policy.globs import compile_glob
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import tool
from reinlog.tools.lines import BinaryFile, decode, line_runs
from reinlog.tools.patterns import compile_regex

_MOST_FILES = 1000
_LINE_BYTES = 2000


@tool(name="Glob", read_only=True)
def glob(context: AnyContext, pattern: str, path: str = ".") -> str:
    """List the files that match a pattern.

    Args:
        pattern: Such as *, *.log or logs/**/*.json.
        path: The folder to look in, relative to the workspace.
    """
    found = list(islice(_matching_files(context, path, pattern), _MOST_FILES + 1))
    if len(found) > _MOST_FILES:
        found[-1] = "[More files match. Narrow the pattern.]"
    return "\n".join(found) or f"No file matches {pattern}. Patterns are relative to the workspace; * lists all files."


def _matching_files(context: AnyContext, path: str, pattern: str | None) -> Iterator[str]:
    workspace = context.workspace
    top = workspace.resolve(path)
    matches = compile_glob(pattern.removeprefix(f"{workspace.root}/")) if pattern else None
    below = len(os.path.join(top, ""))
    for file in takewhile(lambda _: not context.abandoned, workspace.files(top)):
        name = workspace.relative(file)
        if matches is None or matches(file[below:] or name) or ("/" in (pattern or "") and matches(name)):
            yield name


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
    regex = compile_regex(pattern, ignore_case=ignore_case)
    is_one_file = not tool_context.workspace.resolve(path).is_dir()
    skipped: list[str] = []

    def report() -> Iterator[str]:
        for name in _matching_files(tool_context, path, glob):
            runs = line_runs(tool_context, name)
            try:
                if output_mode == "content":
                    yield from _matching_lines(name, runs, regex, context)
                elif output_mode == "count":
                    if total := sum(1 for run in runs for _ in _matches(run, regex)):
                        yield f"{name}:{total}"
                elif any(next(_matches(run, regex), None) for run in runs):
                    yield name
            except ToolError as error:
                if is_one_file:
                    raise
                skipped.append(name if isinstance(error, BinaryFile) else str(error))

    lines = list(islice(report(), limit + 1))
    if len(lines) > limit:
        lines[-1] = "[More lines match. Narrow the search, raise limit, or use output_mode count.]"
    note = f"\n[{len(skipped)} files are unreadable or not UTF-8 text: {', '.join(skipped[:5])}]" if skipped else ""
    return ("\n".join(lines) or f"No line matches {pattern}.") + note


def _matches(run: bytes, regex: Any) -> Iterator[tuple[int, int]]:
    """The first match in each line: where it starts, and where its line ends."""
    position, last = 0, len(run) - 1
    while position <= last and (match := regex.search(run, position, last)):
        start = match.start()
        position = run.index(b"\n", start) + 1
        yield start, position - 1


def _matching_lines(name: str, runs: Iterator[bytes], regex: Any, around: int) -> Iterator[str]:
    first = 1  # the number of the run's first line
    shown = due = 0  # the last line shown, and the last that is due as context
    before: deque[bytes] = deque(maxlen=around)
    for run in runs:
        columns: dict[int, int] = {}
        number, counted = first, 0
        for start, _ in _matches(run, regex):
            number += run.count(b"\n", counted, start)
            counted = start
            columns[number] = start - run.rfind(b"\n", 0, start) - 1
        if columns or due >= first:
            lines, base = [*before, *run.split(b"\n")[:-1]], first - len(before)
            wanted = {*range(first, due + 1)}
            for number in columns:
                wanted.update(range(number - around, number + around + 1))
                due = number + around
            for number in sorted(n for n in wanted if shown < n < base + len(lines)):
                if around and shown and number > shown + 1:
                    yield "--"
                mark, shown = ":" if number in columns else "-", number
                yield f"{name}{mark}{number}{mark}{_excerpt(lines[number - base], columns.get(number, 0))}"
        if around:
            before.extend(run[:-1].rsplit(b"\n", around)[-around:])
        first += run.count(b"\n")


def _excerpt(line: bytes, column: int) -> str:
    if len(line) <= _LINE_BYTES:
        return decode(line)
    start = max(0, column - _LINE_BYTES // 2)
    return f"[...]{decode(line[start : start + _LINE_BYTES])}[...]"
