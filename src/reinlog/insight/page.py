"""An analysis as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from reinlog.budget.money import format_dollars
from reinlog.insight import charts
from reinlog.insight.analysis import Analysis, StepRow, step_ranges

_MOST_SESSIONS, _MOST_FINDINGS, _MOST_ROWS = 10, 50, 2_000


def _number(row: StepRow) -> int:
    return row.step


def _cost(row: StepRow) -> tuple[float, float]:
    return max(0, (row.cost_usd or 0) - row.wasted_usd), row.wasted_usd


def _context(row: StepRow) -> tuple[int, int, int]:
    return row.usage["cache_read_input_tokens"], row.usage["cache_creation_input_tokens"], row.usage["input_tokens"]


def _short(tokens: float) -> str:
    return f"{tokens / 1e6:.3g}M" if tokens >= 999_500 else f"{tokens / 1e3:.3g}k" if tokens >= 1e3 else f"{tokens:g}"


@cache
def templates(*more_packages: str) -> Environment:
    loader = ChoiceLoader([PackageLoader(package, ".") for package in (*more_packages, "reinlog.insight")])
    environment = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"dollars": format_dollars, "ranges": step_ranges, "short": _short, "commas": "{:,}".format}
    environment.globals["charts"] = charts
    return environment


def render_page(analysis: Analysis) -> str:
    return templates().get_template("page.html").render(report_values(analysis))


def report_values(analysis: Analysis) -> dict[str, Any]:
    """For report.html."""
    steps = defaultdict(list)
    for row in analysis.steps:
        steps[row.session_id].append(row)
    detailed = [
        (session, rows[:_MOST_ROWS], charts.stacked(rows, _cost, _number), charts.stacked(rows, _context, _number))
        for session in analysis.sessions[:_MOST_SESSIONS]
        if (rows := steps[session.session_id])
    ]
    numbers = {session.session_id: number for number, (session, *_) in enumerate(detailed)}
    return {"a": analysis, "detailed": detailed, "numbers": numbers, "most_findings": _MOST_FINDINGS}
