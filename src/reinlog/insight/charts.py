"""The geometry of the report's charts."""

from collections.abc import Callable, Sequence
from math import ceil, floor, log10
from typing import Any, NamedTuple, TypeVar

R = TypeVar("R")

WIDTH, HEIGHT, LEFT, TOP = 1000, 190, 64, 10
_MOST_BARS = 300


class Bar(NamedTuple):
    x: float
    width: float
    parts: list[tuple[float, float]]  # the top and the height of each series
    row: Any


class Chart(NamedTuple):
    bars: list[Bar]
    y_ticks: list[tuple[float, float]]  # position and value
    x_ticks: list[tuple[float, object]]
    steps_per_bar: int


def _round_step(rough: float) -> float:
    unit: float = 10 ** floor(log10(rough))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)


def stacked(rows: Sequence[R], series: Callable[[R], Sequence[float]], label: Callable[[R], object]) -> Chart:
    """A bar for each step. In a long session a bar is the highest of several steps, so that no peak is lost."""
    per_bar = ceil(len(rows) / _MOST_BARS) or 1
    shown = [
        max(rows[start : start + per_bar], key=lambda row: sum(series(row))) for start in range(0, len(rows), per_bar)
    ]
    highest = max((sum(series(row)) for row in shown), default=0) or 1
    tick = _round_step(highest / 4)
    ticks = ceil(highest / tick)
    scale, slot = HEIGHT / (tick * ticks), (WIDTH - LEFT) / max(len(shown), 12)
    bars = []
    for index, row in enumerate(shown):
        top, parts = float(TOP + HEIGHT), []
        for value in series(row):
            top -= value * scale
            parts.append((round(top, 1), round(value * scale, 1)))
        bars.append(Bar(round(LEFT + (index + 0.1) * slot, 1), round(slot * 0.8, 1), parts, row))
    every = int(_round_step(max(len(shown) / 20, 1)))
    x_ticks: list[tuple[float, object]] = [
        (bar.x + bar.width / 2, label(rows[index * per_bar])) for index, bar in enumerate(bars) if index % every == 0
    ]
    return Chart(bars, [(TOP + HEIGHT - n * tick * scale, n * tick) for n in range(ticks + 1)], x_ticks, per_bar)
