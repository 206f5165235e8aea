"""Showing a run to a person as it happens."""

import os
import sys
from contextlib import suppress
from decimal import Decimal

from reinlog import events as ev
from reinlog.budget.money import format_dollars
from reinlog.cli.plans import describe_progress, describe_waiting
from reinlog.cli.terminal import as_json, command_line, describe_call, say
from reinlog.result import Result
from reinlog.text import one_line

_GENERATIONS = {
    "definition": "the agent has changed; rebuilding the context",
    "compaction": "compacting the context",
    "overflow": "the context overflowed; compacting it",
    "signature": "the provider refused earlier thinking; going on without it",
    "refused": "the provider refused some content; going on without it",
}


class LiveView:
    """Progress goes to standard error, so that standard output holds the answer alone."""

    def __init__(self, store: object, *, quiet: bool = False) -> None:
        self._store, self._quiet = store, quiet
        self._is_one_screen = False
        with suppress(OSError, ValueError):
            self._is_one_screen = os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()) and not quiet
        self._mid_line = False
        self._last_text = ""
        self._cost: Decimal | None = ev.ZERO
        self._calls: dict[tuple[str, str], ev.Call] = {}  # by session and id
        self._within = ""

    def _note(self, text: str, style: str = "dim") -> None:
        say("\n" * self._mid_line + self._within + text, style, to=sys.stderr)
        self._mid_line = False

    def show(self, event: ev.LiveEvent) -> None:
        session, self._within = "", ""
        while isinstance(event, ev.FromChild):
            session, self._within, event = event.child, f"{self._within}  {one_line(event.name, 30)} │ ", event.event
        if not self._quiet:
            self._show(event, session)
        self._within = ""

    def _show(self, event: ev.LiveEvent, session: str) -> None:
        match event:
            case ev.TextDelta(text) if not session:  # those of children would run into each other
                say(text, to=sys.stderr, end="")
                self._mid_line = not text.endswith("\n")
            case ev.TextRetracted() if not session:
                self._note("[the text above was dropped]", "yellow")
            case ev.ModelReplied():
                self._cost = None if self._cost is None or event.cost_usd is None else self._cost + event.cost_usd
                self._last_text = "" if session else event.text
                self._calls |= {(session, call.id): call for call in event.calls}
            case ev.ToolStarted() if call := self._calls.pop((session, event.call_id), None):
                self._note(f"→ {describe_call(call)}  [{format_dollars(self._cost)}]", "cyan")
            case ev.ToolFinished() if event.status != "ok":
                if call := self._calls.pop((session, event.call_id), None):  # it never started
                    self._note(f"✗ {describe_call(call)}", "yellow")
                self._note(f"  {event.status}: {one_line(event.content, 200)}", "yellow")
            case _ if progress := describe_progress(event):
                self._note(
                    progress[0] + f"  [{format_dollars(self._cost)}]" * isinstance(event, ev.StepChanged), progress[1]
                )
            case ev.ModelFailed() if event.retry_in is not None:
                self._note(f"{event.message} Retrying in {event.retry_in:.1f} s.", "yellow")
            case ev.PolicyDecided(decision="note"):
                self._note(event.reason, "yellow")
            case ev.Recalled() if event.keys or event.problem:
                self._note(f"[items recalled from memory: {len(event.keys)}] {event.problem}".strip())
            case ev.Notice() if event.kind not in ("brief", "retry", "escalated"):
                self._note(one_line(event.text, 160), "yellow")
            case ev.GenerationStarted() if event.reason in _GENERATIONS:
                self._note(f"[{_GENERATIONS[event.reason]}]")

    def finish(self, result: Result) -> None:
        if self._mid_line:
            self._note("")
        answer = (result.result or "") if result.structured_output is None else as_json(result.structured_output)
        if answer and not (self._is_one_screen and self._last_text and self._last_text in (result.result or "")):
            say(answer)
        for error in result.errors:
            self._note(error, "red")
        session = result.session_id
        for call in result.tool_calls:
            if call.status == "unknown":
                self._note(f"The outcome of {call.name} ({call.call_id}) is unknown.", "yellow")
        for waiting in result.pending:
            self._note(f"Waiting: {describe_waiting(waiting)}\n{waiting.reason}", "yellow")
            self._note(f"  {command_line('approve', session, waiting.call_id, store=self._store)}   (or deny)")
            self._note(f"  {command_line('run', '--resume', session, store=self._store)}")
        if not self._quiet:
            self._note(_summary(result))


def _summary(result: Result) -> str:
    cost = format_dollars(result.total_cost_usd) + " (estimated)" * result.cost_is_estimate
    if result.unconfirmed_cost_usd:
        cost += f" + up to {format_dollars(result.unconfirmed_cost_usd)} unconfirmed"
    turns = f"{result.num_turns} turn{'s' * (result.num_turns != 1)}"
    return f"{result.subtype} · {turns} · {cost} · {result.duration_ms / 1000:.1f} s · session {result.session_id}"
