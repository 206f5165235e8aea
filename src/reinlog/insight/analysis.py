"""What `analyze` reports, as plain values."""

from collections.abc import Iterable
from heapq import nlargest

from msgspec import Struct

from reinlog.budget.money import to_float
from reinlog.events import Usage
from reinlog.insight.findings import Kind, Waste
from reinlog.insight.trace import Reading, Step, Trace

_DEAREST = 5


class StepRow(Struct):
    session_id: str
    step: int
    at: int
    model: str
    thread: str
    usage: dict[str, int]
    cost_usd: float | None
    wasted_usd: float
    latency_ms: int | None
    ttft_ms: int | None
    stop_reason: str
    error: str
    tools: list[str]

    @property
    def context(self) -> int:
        return sum(self.usage.values()) - self.usage["output_tokens"]


class FindingRow(Struct):
    kind: Kind
    session_id: str
    steps: list[int]
    cost_usd: float | None
    unconfirmed_cost_usd: float
    title: str
    fix: str


class SessionRow(Struct):
    session_id: str
    agent: str
    title: str
    steps: int
    cost_usd: float | None
    wasted_usd: float


class TreeRow(Struct):
    session_id: str
    depth: int
    label: str
    state: str
    steps: int
    cost_usd: float | None  # with its children
    title: str


class Analysis(Struct):
    total_cost_usd: float | None  # None when some model has no known price
    priced_cost_usd: float
    unconfirmed_cost_usd: float
    wasted_usd: float
    usage: dict[str, int]
    unpriced_models: list[str]
    skipped: dict[str, int]
    findings: list[FindingRow]
    sessions: list[SessionRow]  # the dearest first
    tree: list[TreeRow]  # of a session that has children
    dearest_steps: list[StepRow]
    steps: list[StepRow]


def analyze(traces: Iterable[Trace], reading: Reading) -> Analysis:
    rows: list[StepRow] = []
    findings: list[FindingRow] = []
    sessions: list[SessionRow] = []
    usage, unpriced, cost, wasted, unconfirmed = Usage(), set[str](), 0, 0, 0
    tree: list[TreeRow] = []
    above: list[TreeRow] = []
    for trace in traces:
        waste, name = Waste(trace, reading), trace.session_id
        rows += [_row(name, step, waste.wasted(step)) for step in trace.steps]
        findings += [
            FindingRow(
                f.kind,
                name,
                f.steps,
                None if f.cost is None else to_float(f.cost),
                to_float(f.unconfirmed),
                f.title,
                f.fix,
            )
            for f in waste.findings
        ]
        own_cost, own_waste = sum(step.cost or 0 for step in trace.steps), sum(map(waste.wasted, trace.steps))
        own_unpriced = {step.model for step in trace.steps if step.cost is None}
        total, title = None if own_unpriced else to_float(own_cost), " ".join(trace.title.split())
        tree.append(TreeRow(name, trace.depth, trace.label or "session", trace.state, len(trace.steps), total, title))
        _count_in(above, tree[-1])
        if trace.steps or not sessions:
            sessions.append(SessionRow(name, trace.agent, title, len(trace.steps), total, to_float(own_waste)))
        usage = sum((step.usage for step in trace.steps), usage)
        unconfirmed += sum(step.unconfirmed for step in trace.steps)
        unpriced, cost, wasted = unpriced | own_unpriced, cost + own_cost, wasted + own_waste
    findings.sort(key=lambda finding: (-(finding.cost_usd or 0), -finding.unconfirmed_cost_usd, -len(finding.steps)))
    sessions.sort(key=lambda session: (-(session.cost_usd or 0), -session.steps))
    return Analysis(
        None if unpriced else to_float(cost),
        to_float(cost),
        to_float(unconfirmed),
        to_float(wasted),
        usage.as_anthropic(),
        sorted(unpriced),
        dict(+reading.skipped),
        findings,
        sessions,
        tree if len(tree) > 1 and all(row.depth for row in tree[1:]) else [],
        nlargest(_DEAREST, (row for row in rows if row.cost_usd), key=lambda row: row.cost_usd or 0),
        rows,
    )


def _count_in(above: list[TreeRow], row: TreeRow) -> None:
    """`above` leads from the top of the tree to the row before this one."""
    del above[row.depth :]
    for parent in above:
        is_priced = parent.cost_usd is not None and row.cost_usd is not None
        parent.cost_usd = round((parent.cost_usd or 0) + (row.cost_usd or 0), 12) if is_priced else None
    above.append(row)


def _row(session_id: str, step: Step, wasted: int) -> StepRow:
    return StepRow(
        session_id,
        step.number,
        step.at,
        step.model,
        step.thread,
        step.usage.as_anthropic(),
        None if step.cost is None else to_float(step.cost),
        to_float(wasted),
        step.latency_ms,
        step.ttft_ms,
        step.stop_reason,
        step.error,
        [use.name for use in step.tools],
    )


def step_ranges(numbers: list[int], most: int = 8) -> str:
    """Such as "steps 3-19, 22"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    listed = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs[:most])
    return f"step{'s' * (len(numbers) > 1)} {listed}{', …' * (len(runs) > most)}"
