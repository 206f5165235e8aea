"""Plans, checks and routing, for a person to read."""

from collections.abc import Iterable

import msgspec

from reinlog import events as ev
from reinlog.cli.terminal import as_json
from reinlog.text import one_line

_MARKS = {"pending": "○", "in_progress": "▶", "completed": "✓", "failed": "✗", "blocked": "⊘"}


def describe_plan(steps: Iterable[ev.PlanStep], width: int = 10**9) -> str:
    lines = ["Plan:"]
    for step in steps:
        facts = [
            f"{what} {', '.join(names)}" for what, names in (("after", step.depends_on), ("with", step.tools)) if names
        ]
        lines.append(
            f"  ○ {one_line(step.id, 60)}: {one_line(step.description, width)}"
            + f"  ({'; '.join(facts)})" * bool(facts)
        )
    return "\n".join(lines)


def describe_waiting(call: ev.PendingCall) -> str:
    """A plan that waits for approval is shown as one."""
    try:
        steps = msgspec.convert(call.input["steps"], list[ev.PlanStep]) if call.name == "Plan" else None
    except (KeyError, ValueError):
        steps = None
    return describe_plan(steps) if steps else f"{call.name} {as_json(call.input)}"


def describe_progress(event: ev.LiveEvent) -> tuple[str, str] | None:
    """With its style."""
    match event:
        case ev.Planned():
            return describe_plan(event.steps, 120), "bold"
        case ev.StepChanged():
            is_bad = event.state in ("failed", "blocked")
            said = f"{_MARKS[event.state]} {event.step} {event.state.replace('_', ' ')}"
            return said + f": {one_line(event.text, 120)}" * bool(event.text), "yellow" if is_bad else "bold"
        case ev.Checked():
            return (
                ("[check passed]", "dim")
                if event.passed
                else (f"[check failed] {one_line(event.reason, 200)}", "yellow")
            )
        case ev.Routed():
            return f"[routing: {event.kind}, {event.model}] {one_line(event.reason, 200)}", "dim"
    return None
