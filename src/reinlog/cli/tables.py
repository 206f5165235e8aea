"""Columns of text."""

from collections.abc import Collection, Sequence

from reinlog.cli.terminal import say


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
