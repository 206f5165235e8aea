"""`reinlog analyze`."""

from pathlib import Path
from typing import TYPE_CHECKING

from reinlog.budget.money import format_dollars
from reinlog.cli.sessions import StoreFlag
from reinlog.cli.sources import PricesFlag, own_prices, read_traces
from reinlog.cli.tables import print_table, print_tree
from reinlog.cli.terminal import print_json, say
from reinlog.errors import ConfigError
from reinlog.text import one_line

if TYPE_CHECKING:
    from reinlog.insight.analysis import Analysis, StepRow

_MOST_FINDINGS, _MOST_ROWS = 10, 60


def analyze(
    source: str,
    /,
    *,
    json: bool = False,
    html: Path | None = None,
    full: bool = False,
    model: str | None = None,
    prices: PricesFlag = None,
    store: StoreFlag = None,
) -> None:
    """Show where a run's money went, and what was wasted.

    Args:
        source: A session, or a file or folder of Claude Code transcripts, recorder files or exported sessions.
        json: Print the whole report as JSON.
        html: Write the report to this file, as one page with charts.
        full: List every step and finding.
        model: The model of a recorder file.
        prices: A TOML file with a [prices] table, such as an agent file.
    """
    from reinlog.insight import analysis
    from reinlog.insight.trace import Reading

    reading = Reading(model, own_prices(prices), detailed=True)
    report = analysis.analyze(read_traces(source, store, reading), reading)
    if html:
        from reinlog.insight.page import render_page

        if html.exists() and Path(source).exists() and html.samefile(source):
            raise ConfigError(f"--html would overwrite {source}. Name another file.")
        html.write_text(render_page(report), encoding="utf-8")
    if json:
        print_json(report)
    elif html:
        say(f"{_headline(report)}\nWrote {html}.")
    else:
        _print_report(report, full)


def _headline(report: "Analysis") -> str:
    total, count = report.priced_cost_usd, len(report.sessions)
    subject = f"Session {report.sessions[0].session_id}" if count == 1 else f"{count:,} sessions"
    subject = f"Session {report.tree[0].session_id} and its children" if report.tree else subject
    share = f" ({report.wasted_usd / total:.0%})" if total else ""
    facts = [subject, f"{len(report.steps):,} model calls", format_dollars(report.total_cost_usd)]
    facts += [f"{format_dollars(report.wasted_usd)} wasted{share}"] * bool(total)
    facts += [f"up to {format_dollars(report.unconfirmed_cost_usd)} unconfirmed"] * bool(report.unconfirmed_cost_usd)
    return " · ".join(facts)


def print_caveats(unpriced: list[str], skipped: dict[str, int]) -> None:
    if unpriced:
        say(f"No price is known for {', '.join(unpriced)}. Give it with --prices.", "yellow")
    for what, count in skipped.items():
        say(f"Skipped {what}: {count:,}.", "yellow")


def _print_report(report: "Analysis", full: bool) -> None:
    from reinlog.insight.analysis import step_ranges

    is_many = len(report.sessions) > 1
    say(_headline(report), "bold")
    print_caveats(report.unpriced_models, report.skipped)
    say("")
    if report.tree:
        print_tree(report.tree)
    elif is_many:
        rows = [
            (
                one.session_id,
                str(one.steps),
                format_dollars(one.cost_usd),
                format_dollars(one.wasted_usd),
                one_line(one.title, 50),
            )
            for one in report.sessions[: None if full else _MOST_FINDINGS]
        ]
        print_table([("SESSION", "CALLS", "COST", "WASTED", "PROMPT"), *rows], (0, 4))
    elif steps := report.steps:
        is_cut, half = len(steps) > _MOST_ROWS and not full, _MOST_ROWS // 2
        lines = [_line(step) for step in (steps[:half] + steps[-half:] if is_cut else steps)]
        if is_cut:
            lines.insert(half, ("…", *[""] * 8, f"{len(steps) - _MOST_ROWS:,} more with --full"))
        print_table(
            [("STEP", "INPUT", "CACHED", "WRITTEN", "OUTPUT", "COST", "TIME", "FIRST", "STOP", "TOOLS"), *lines], (8, 9)
        )
    if report.dearest_steps:
        dearest = (
            f"{f'{s.session_id[:8]} ' * is_many}{s.step} ({format_dollars(s.cost_usd)})" for s in report.dearest_steps
        )
        say(f"\nDearest steps: {', '.join(dearest)}")
    say("\nFindings" if report.findings else "\nNo waste was found.", "bold")
    for finding in report.findings[: None if full else _MOST_FINDINGS]:
        where = step_ranges(finding.steps) + f" of {finding.session_id}" * is_many
        say(f"{format_dollars(finding.cost_usd):>9}  {finding.kind.replace('_', ' ')}, {where}", "yellow")
        say(f"{'':11}{one_line(finding.title, 300)}")
        say(f"{'':11}Fix: {finding.fix}", "dim")
    if len(report.findings) > _MOST_FINDINGS and not full:
        say(f"{len(report.findings) - _MOST_FINDINGS:,} smaller findings with --full.", "dim")


def _line(step: "StepRow") -> tuple[str, ...]:
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
    times = ("-" if ms is None else f"{ms / 1000:.1f}s" for ms in (step.latency_ms, step.ttft_ms))
    last = one_line(step.error or ", ".join(step.tools), 60) + f" [{step.thread}]" * bool(step.thread)
    tokens = (f"{step.usage[name]:,}" for name in names)
    return (
        str(step.step),
        *tokens,
        format_dollars(step.cost_usd),
        *times,
        "failed" if step.error else step.stop_reason,
        last,
    )
