"""Finding the steps in which a model went round in circles."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import groupby
from typing import NamedTuple

from reinlog.insight.trace import Step, ToolUse

_ROUNDS = 3
# Without arguments or results, calls that only look alike need to be more.
_ROUNDS_BY_SIZE, _ROUNDS_BY_NAME = 4, 10


class Loop(NamedTuple):
    steps: list[Step]
    wasted: list[Step]  # all but the first round
    use: ToolUse
    times: int


def _keys(use: ToolUse) -> list[Hashable]:
    if use.status == "invalid":
        return ["invalid"]
    if use.status in ("ok", None):
        return [(use.name, use.identity, use.outcome)]
    return [(use.name, "error", use.outcome), (use.name, "failing", use.identity)]


def find_loops(steps: list[Step], *, has_details: bool) -> Iterator[Loop]:
    """`steps` are the replies to one prompt in one thread. As for the loop guard, a new success ends a loop."""
    seen: set[Hashable] = set()
    stuck: list[Step] = []
    before: list[Step] = []
    found: list[Loop] = []
    for step in [*steps, None]:
        successes = {key for use in step.tools if use.status in ("ok", None) for key in _keys(use)} if step else set()
        is_cut_short = bool(step and has_details and any(use.status is None for use in step.tools))
        if step and step.tools and (successes <= seen or (is_cut_short and stuck and _repeats(step, stuck[-1]))):
            stuck.append(step)
            continue
        if stuck and (loop := _loop_in(before, stuck, _ROUNDS if has_details else _ROUNDS_BY_SIZE)):
            found.append(loop)
        before = [*([] if stuck else before[-7:]), step] if step else []
        seen |= successes
        stuck = []
    yield from found if has_details else _with_streaks(steps, found)


def _repeats(step: Step, other: Step) -> bool:
    return [(use.name, use.identity) for use in step.tools] == [(use.name, use.identity) for use in other.tools]


def _loop_in(before: list[Step], stuck: list[Step], rounds: int) -> Loop | None:
    def keys(step: Step) -> set[Hashable]:
        return {key for use in step.tools for key in _keys(use)}

    again = set().union(*map(keys, stuck))
    first_round: list[Step] = []
    for step in reversed(before):
        if not keys(step) & again:
            break
        first_round.insert(0, step)
    counts = Counter(key for step in first_round + stuck for key in keys(step))
    key, times = max(counts.items(), key=lambda entry: entry[1])
    if times < rounds:
        return None
    steps, wasted, met = list[Step](), list[Step](), set[Hashable]()
    for step in first_round + stuck:
        repeated = {one for one in keys(step) if counts[one] > 1}
        if repeated or (steps and _repeats(step, steps[-1])):
            steps.append(step)
            if not repeated or repeated & met:
                wasted.append(step)
            met |= repeated
    return Loop(steps, wasted, next(use for step in steps for use in step.tools if key in _keys(use)), times)


def _with_streaks(steps: list[Step], loops: list[Loop]) -> Iterator[Loop]:
    """One tool, step after step, with arguments of about one size."""
    covered: set[int] = set()
    for names, group in groupby(steps, lambda step: [use.name for use in step.tools]):
        if len(names) == 1 and len(streak := list(group)) >= _ROUNDS_BY_NAME:
            sizes = [step.tools[0].identity for step in streak]
            if max(sizes) <= min(sizes) * 1.25:
                covered.update(step.number for step in streak)
                yield Loop(streak, streak[1:], streak[0].tools[0], len(streak))
    yield from (loop for loop in loops if covered.isdisjoint(step.number for step in loop.wasted))
