"""Where a run's money was wasted.

Each step's cost can be claimed only once. Loops claim first. Cache misses come next, since the step after a
needless one would have paid for the miss anyway; then other needless steps; and last what large results added.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import median
from typing import Literal

from msgspec import Struct

from reinlog.budget.prices import Rates
from reinlog.insight.repeats import find_loops
from reinlog.insight.trace import EMBEDDING, Reading, Step, Trace

Kind = Literal["loop", "validation_retry", "repeated_read", "failed_call", "cache_miss", "large_result", "slow_step"]

_SMALLEST_CACHED = 1_024
_LARGE_TOKENS = 2_000
_CACHE_MS, _LONG_CACHE_MS = 300_000, 3_600_000
_NEVER_CACHED, _EXPIRED = "prompt caching is not used", "the cache expired between calls"
_UNKNOWN_CHANGE = "something before the newest message changed"
_FIXES: dict[str, str] = {
    "loop": "Have the tool say plainly that trying again cannot help, and what to do instead. Let a value that may "
    "be missing be empty. Stop repeats with a loop guard, and mark only real polling as such.",
    "validation_retry": "Describe the fields, give an example, or loosen the schema, so that the first try fits.",
    "repeated_read": "Tell the model to reuse what it has read, or return what it needs in one result.",
    "model": "Honour retry-after, send fewer requests at once, or raise the provider's limits.",
    "tool": "Fix the tool, or say in its description when it fails.",
    _NEVER_CACHED: "Put a cache_control mark on the last message.",
    _EXPIRED: "Shorten the pauses between calls, or use the one-hour cache.",
    "cache_miss": "Keep the system prompt, tools and earlier messages fixed; put what varies in the last message.",
    "large_result": "Return less (filter, page or summarise in the tool), or drop old results from the context.",
    "slow_step": "Look at the provider's status at that time, and at how much these steps had to write.",
}


class Finding(Struct):
    kind: Kind
    title: str
    steps: list[int]
    cost: int | None  # picodollars
    fix: str
    unconfirmed: int = 0


class Waste:
    def __init__(self, trace: Trace, reading: Reading) -> None:
        self._trace, self._reading = trace, reading
        self._left = {id(step): step.cost or 0 for step in trace.steps}
        self._whole: set[int] = set()  # steps that a finding has claimed entirely
        self._missed: set[int] = set()
        threads = defaultdict(list)
        for step in trace.steps:
            if not step.error and step.thread != EMBEDDING:
                threads[step.thread].append(step)
        self._threads = list(threads.values())
        searches = [self._loops, self._cache_misses, self._retries, self._repeated_reads, self._failures]
        self.findings = [found for search in (*searches, self._large_results, self._slow_steps) for found in search()]

    def wasted(self, step: Step) -> int:
        return (step.cost or 0) - self._left[id(step)]

    def _claim(self, step: Step, amount: int | None = None) -> int:
        if amount is None:
            self._whole.add(id(step))
        taken = self._left[id(step)] if amount is None else min(amount, self._left[id(step)])
        self._left[id(step)] -= taken
        return taken

    def _unclaimed(self) -> Iterator[Step]:
        return (step for step in self._trace.steps if id(step) not in self._whole)

    def _finding(self, kind: Kind, title: str, steps: list[Step], cost: int, fix: str = "") -> Finding:
        is_priced = all(step.cost is not None for step in steps)
        numbers = sorted({step.number for step in steps})
        return Finding(kind, title, numbers, cost if is_priced else None, _FIXES.get(fix) or _FIXES[kind])

    def _rates(self, step: Step) -> Rates | None:
        """List rates, scaled to what the step really cost."""
        price = self._reading.price(step.model, step.at)
        if not price or not step.cost or not (listed := price.cost(step.usage)):
            return None
        rates = price.rates(step.usage.prompt)
        return rates if listed == step.cost else Rates(*(rate * step.cost // listed for rate in rates))

    def _loops(self) -> Iterator[Finding]:
        for thread in self._threads:
            for _, steps in groupby(thread, lambda step: step.prompt):
                for loop in find_loops(list(steps), has_details=self._trace.has_details):
                    use, wasted = loop.use, sum(map(self._claim, loop.wasted))
                    self._whole.update(map(id, loop.steps))
                    if use.status is None:
                        detail = f"with arguments of about one size {use.preview}"
                    else:
                        detail = (
                            f"and failed each time: {use.error}"
                            if use.error
                            else f"with the same result: {use.preview}"
                        )
                    yield self._finding(
                        "loop", f"{use.name} was called {loop.times} times {detail}", loop.steps, wasted
                    )

    def _retries(self) -> Iterator[Finding]:
        causes = defaultdict(list)
        for step in self._unclaimed():
            if invalid := [use for use in step.tools if use.status == "invalid"]:
                causes[f"{invalid[0].name} got invalid arguments"].append((step, len(invalid), invalid[0].error))
            elif step.rejected:
                causes["A reply was sent back"].append((step, 0, "it was cut off, or did not fit its schema"))
        for title, cases in causes.items():
            cost = sum(self._claim_share(step, calls) for step, calls, _ in cases)
            yield self._finding("validation_retry", f"{title}: {cases[0][2]}", [case[0] for case in cases], cost)

    def _claim_share(self, step: Step, calls: int) -> int:
        """The part of a step that went on so many of its calls."""
        return self._claim(step, None if calls >= len(step.tools) else self._left[id(step)] * calls // len(step.tools))

    def _repeated_reads(self) -> Iterator[Finding]:
        repeats = defaultdict(list)
        for thread in self._threads:
            seen: set[tuple[str, int, int]] = set()
            for step in thread:
                if step.compacted:
                    seen.clear()  # the first result may be gone
                reads = [use for use in step.tools if use.only_reads and use.status == "ok"]
                for use in reads if id(step) not in self._whole else ():
                    if (use.name, use.identity, use.outcome) in seen:
                        repeats[use.name, use.preview].append(step)
                seen.update((use.name, use.identity, use.outcome) for use in reads)
        for (name, preview), steps in repeats.items():
            cost = sum(self._claim_share(step, 1) for step in steps)
            yield self._finding("repeated_read", f"{name} read again what it had already: {preview}", steps, cost)

    def _failures(self) -> Iterator[Finding]:
        if failed := [step for step in self._trace.steps if step.error]:
            title = f"{_count(len(failed), 'model call')} failed: {failed[0].error[:200]}"
            finding = self._finding("failed_call", title, failed, sum(map(self._claim, failed)), "model")
            finding.unconfirmed = sum(step.unconfirmed for step in failed)
            yield finding
        by_tool = defaultdict(list)
        for step in self._unclaimed():
            for use in step.tools:
                if use.status in ("error", "denied", "unknown"):
                    by_tool[use.name].append((step, use.error))
        for name, cases in by_tool.items():
            steps = [step for step, _ in cases]
            title = f"{name} failed {_count(len(cases), 'time')}: {cases[0][1]}"
            yield self._finding("failed_call", title, steps, sum(self._claim_share(step, 1) for step in steps), "tool")

    def _cache_misses(self) -> Iterator[Finding]:
        causes: defaultdict[str, list[tuple[Step, int, str]]] = defaultdict(list)
        for thread in self._threads if self._trace.has_details else ():
            is_used = any(step.usage.prompt > step.usage.input for step in thread)
            for earlier, step in pairwise(thread):
                usage = step.usage
                missed = earlier.usage.prompt - usage.cache_read
                is_shorter = step.compacted or (usage.prompt < earlier.usage.prompt and not step.change)
                if (
                    is_shorter
                    or missed < max(_SMALLEST_CACHED, earlier.usage.prompt // 10)
                    or not (rates := self._rates(step))
                ):
                    continue
                # It costs what the tokens that should have been read cost instead, less the read.
                extra = 0
                for tokens, rate in (
                    (usage.cache_write_1h, rates.cache_write_1h),
                    (usage.cache_write, rates.cache_write),
                    (usage.input, rates.input),
                ):
                    extra += min(missed, tokens) * (rate - rates.cache_read)
                    missed -= min(missed, tokens)
                if not is_used:  # the new tokens would have had to be written
                    extra -= max(0, usage.prompt - earlier.usage.prompt) * (rates.cache_write - rates.input)
                if extra > 0 and (taken := self._claim(step, extra)):
                    self._missed.add(id(step))
                    cause = _why_missed(earlier, step) if is_used else _NEVER_CACHED
                    causes[cause.partition(":")[0]].append((step, taken, cause))
        for kind, cases in causes.items():
            title = f"The cache missed {_count(len(cases), 'time')}, because {cases[0][2]}"
            yield self._finding("cache_miss", title, [case[0] for case in cases], sum(case[1] for case in cases), kind)

    def _large_results(self) -> Iterator[Finding]:
        by_tool: defaultdict[str, list[tuple[Step, int, int, int]]] = defaultdict(list)
        for thread in self._threads:
            for stretch in _stretches(thread):
                for name, *case in self._carried(stretch):
                    by_tool[name].append(tuple(case))  # type: ignore[arg-type]
        for name, cases in by_tool.items():
            tokens, later = max(case[1] for case in cases), max(case[2] for case in cases)
            count = f"{len(cases)} large results, of up to" if len(cases) > 1 else "a result of about"
            title = f"{name} gave {count} {tokens:,} tokens, paid for again in up to {_count(later, 'call')}"
            yield self._finding("large_result", title, [case[0] for case in cases], sum(case[3] for case in cases))

    def _carried(self, steps: list[Step]) -> Iterator[tuple[str, Step, int, int, int]]:
        """Each large result with its step, its tokens, how many calls carried it after the first, and their cost."""
        large = [list(self._large_in(step, following)) for step, following in pairwise(steps)]
        paid, carried = [0], 0  # for one token, up to each step
        for index, step in enumerate(steps):
            carried += sum(tokens for _, tokens in large[index - 2]) if index >= 2 else 0
            rate = 0
            if carried and (rates := self._rates(step)):
                # What a miss added is in that finding.
                listed = (
                    rates.cache_read if step.usage.cache_read >= carried or id(step) in self._missed else rates.input
                )
                rate = min(listed, self._left[id(step)] // carried)
                self._claim(step, rate * carried)
            paid.append(paid[-1] + rate)
        for index, results in enumerate(large):
            for name, tokens in results:
                if cost := tokens * (paid[-1] - paid[index + 2]):
                    yield name, steps[index], tokens, len(steps) - index - 2, cost

    def _large_in(self, step: Step, following: Step) -> Iterator[tuple[str, int]]:
        """The context's growth, shared among the step's results by their size."""
        growth = following.usage.prompt - step.usage.prompt - step.usage.output
        if growth >= _LARGE_TOKENS:
            total = sum(use.result_bytes or 1 for use in step.tools)
            for use in step.tools:
                tokens = growth * (use.result_bytes or 1) // total
                if (
                    tokens := min(tokens, use.result_bytes // 2) if self._trace.has_details else tokens
                ) >= _LARGE_TOKENS:
                    yield use.name, tokens

    def _slow_steps(self) -> Iterator[Finding]:
        timed = [
            (step.latency_ms, step) for step in self._trace.steps if step.latency_ms is not None and not step.error
        ]
        if len(timed) >= 4:
            usual = median(latency for latency, _ in timed)
            if slow := [(latency, step) for latency, step in timed if latency > max(4 * usual, usual + 2_000)]:
                worst = max(latency for latency, _ in slow)
                title = f"{_count(len(slow), 'step')} took up to {worst / 1000:.1f} s; usual is {usual / 1000:.1f} s"
                yield self._finding("slow_step", title, [step for _, step in slow], 0)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _why_missed(earlier: Step, step: Step) -> str:
    if step.change:
        return step.change
    if step.model != earlier.model:
        return f"the model changed: to {step.model}"
    lifetime = _LONG_CACHE_MS if earlier.usage.cache_write_1h else _CACHE_MS
    return _EXPIRED if step.at - earlier.at > lifetime else _UNKNOWN_CHANGE


def _stretches(steps: list[Step]) -> Iterator[list[Step]]:
    """Runs of steps in which the context only grew."""
    start = 0
    for index, (earlier, step) in enumerate(pairwise(steps), 1):
        if step.compacted or step.usage.prompt < earlier.usage.prompt * 0.9:
            yield steps[start:index]
            start = index
    yield steps[start:]
