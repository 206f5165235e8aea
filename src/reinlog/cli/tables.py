"""Columns of text."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from reinlog.budget.money import format_dollars
from reinlog.cli.terminal import say
from reinlog.text import one_line

if TYPE_CHECKING:
    from reinlog.insight.analysis import TreeRow


def print_table(rows: Sequence[Sequence[str]], left: Collection[int]) -> None:
    """The first row is the header. Columns are aligned right, except those numbered in `left`."""
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in rows
    ]
    say(lines[0], "bold")
    if lines[1:]:
        say("\n".join(lines[1:]))


def print_tree(tree: Sequence["TreeRow"]) -> None:
    """A session's cost includes its children's."""
    rows = [("TREE", "SESSION", "STATE", "CALLS", "COST", "TASK")]
    for row in tree:
        branch = "│ " * (row.depth - 1) + "├ " * bool(row.depth) + one_line(row.label, 40)
        rows.append(
            (branch, row.session_id, row.state, str(row.steps), format_dollars(row.cost_usd), one_line(row.title, 50))
        )
    print_table(rows, (0, 1, 2, 5))
