"""The `Glob` tool."""

import os
from collections.abc import Iterator
from itertools import islice, takewhile

from reinlog.policy.globs import compile_glob
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import tool

_MOST_FILES = 1000


@tool(name="Glob", read_only=True)
def glob(context: AnyContext, pattern: str, path: str = ".") -> str:
    """List the files that match a pattern.

    Args:
        pattern: Such as *, *.log or logs/**/*.json.
        path: The folder to look in, relative to the workspace.
    """
    found = list(islice(matching_files(context, path, pattern), _MOST_FILES + 1))
    if len(found) > _MOST_FILES:
        found[-1] = "[More files match. Narrow the pattern.]"
    return "\n".join(found) or f"No file matches {pattern}. Patterns are relative to the workspace; * lists all files."


def matching_files(context: AnyContext, path: str, pattern: str | None) -> Iterator[str]:
    workspace = context.workspace
    top = workspace.resolve(path)
    files = takewhile(lambda _: not context.abandoned, workspace.files(top))
    if not pattern:
        return map(workspace.relative, files)
    matches, below = compile_glob(pattern.removeprefix(f"{workspace.root}/")), len(os.path.join(top, ""))
    may_start_above = "/" in pattern and top != workspace.root

    def is_wanted(file: str) -> bool:
        return matches(file[below:] or workspace.relative(file)) or (
            may_start_above and matches(workspace.relative(file))
        )

    return map(workspace.relative, filter(is_wanted, files))
