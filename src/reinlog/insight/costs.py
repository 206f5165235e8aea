"""Spend by day, agent, model and tool."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from reinlog.budget.money import to_float
from reinlog.budget.prices import Price
from reinlog.budget.spend import one_call, spend_key, usage_of
from reinlog.insight.trace import Trace
from reinlog.journal import SpendKey, Spent

Dimension = Literal["day", "agent", "model", "tool"]
DIMENSIONS: tuple[Dimension, ...] = ("day", "agent", "model", "tool")
Row = dict[str, Any]
_NO_TOOL = "(no tool)"


def spend_in(traces: Iterable[Trace]) -> list[tuple[SpendKey, Spent]]:
    grouped = defaultdict(list)
    for trace in traces:
        for step in trace.steps:
            if step.usage.prompt or step.usage.output or step.unconfirmed:
                key = spend_key(step.at, trace.agent, step.model, [use.name for use in step.tools], step.usage.prompt)
                wasted = (step.cost or 0) * step.is_abandoned
                grouped[key].append(one_call(step.usage, step.cost, step.unconfirmed, step.saved, wasted))
    return [(key, Spent(*map(sum, zip(*calls, strict=True)))) for key, calls in grouped.items()]


def _by_tool(key: SpendKey, spent: Spent) -> Iterator[tuple[str, Spent]]:
    """A call's cost is shared evenly among the tools that it asked for."""
    names = key.tools.split(",")
    for index, name in enumerate(names):
        share = Spent(*((amount + index) // len(names) for amount in spent))
        yield name or _NO_TOOL, share._replace(unpriced=spent.unpriced)


def cascade_saving(spend: Sequence[tuple[SpendKey, Spent]]) -> Row | None:
    saved, wasted = sum(spent.saved for _, spent in spend), sum(spent.wasted for _, spent in spend)
    saving = {"saved_usd": to_float(saved), "wasted_usd": to_float(wasted), "net_usd": to_float(saved - wasted)}
    return saving if saved or wasted else None


def tabulate(spend: Sequence[tuple[SpendKey, Spent]], by: Sequence[Dimension], other: Price | None) -> list[Row]:
    """Days in order; anything else, the dearest first. With no dimension, the one row is the total."""
    sums: defaultdict[tuple[str, ...], Spent] = defaultdict(Spent, {} if by else {(): Spent()})
    elsewhere: defaultdict[tuple[str, ...], int] = defaultdict(int)
    for key, whole in spend:
        for tool, spent in _by_tool(key, whole) if "tool" in by else [("", whole)]:
            group = tuple(tool if name == "tool" else getattr(key, name) for name in by)
            sums[group] = sums[group].plus(spent)
            elsewhere[group] += other.cost(usage_of(spent), key.band) if other else 0
    rows = []
    for group, spent in sorted(
        sums.items(), key=lambda entry: (entry[0][by.index("day")] if "day" in by else "", -entry[1].cost)
    ):
        row: Row = dict(zip(by, group, strict=True))
        row |= {"calls": spent.calls, **usage_of(spent).as_anthropic()}
        row |= {"cost_usd": None if spent.unpriced else to_float(spent.cost), "priced_cost_usd": to_float(spent.cost)}
        row["unconfirmed_cost_usd"] = to_float(spent.unconfirmed)
        rows.append(row | {"compared_cost_usd": to_float(elsewhere[group])} if other else row)
    return rows
