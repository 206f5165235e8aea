"""A recorded journal, read in step with a run that should write the same one."""

import difflib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from reinlog import events as ev

E = TypeVar("E", bound=ev.Event)
# Parallel calls finish in any order, so between two of these the order does not count.
_BOUNDARIES = (
    ev.ModelRequested,
    ev.RunEnded,
    ev.RunStarted,
    ev.CancelRequested,
    ev.UserMessage,
    ev.ApprovalDecided,
    ev.GenerationStarted,
)
# These say how something was decided. What was decided shows in the other events.
INCIDENTAL = (ev.PolicyDecided, ev.ToolStarted)


@dataclass
class Difference(Exception):
    step: int
    recorded: str
    now: str
    within: str = ""  # a child session

    def __str__(self) -> str:
        lines = difflib.unified_diff(self.recorded.splitlines(), self.now.splitlines(), "recorded", "now", lineterm="")
        return "\n".join([f"Step {self.step}{self.within} differs.", *(line[:500] for line in lines)])


class RunWasCut(Exception):
    """The recorded run crashed, or was cancelled, at this point."""


class Tape:
    def __init__(self, events: list[ev.JournalEvent]) -> None:
        self._left = events[::-1]
        self.steps = 0

    def peek(self, offset: int = 0) -> ev.JournalEvent | None:
        return self._left[-1 - offset] if offset < len(self._left) else None

    def take(self, event: ev.JournalEvent) -> ev.JournalEvent:
        del self._left[next(i for i in range(len(self._left) - 1, -1, -1) if self._left[i] is event)]
        self.steps += isinstance(event, ev.ModelReplied)
        return event

    def nearby(self) -> list[ev.JournalEvent]:
        """The events up to and including the next boundary."""
        found: list[ev.JournalEvent] = []
        while (event := self.peek(len(found))) is not None:
            found.append(event)
            if isinstance(event, _BOUNDARIES):
                break
        return found

    def find(self, kind: type[E], matches: Callable[[E], bool] = lambda _: True) -> E | None:
        return next((event for event in self.nearby() if isinstance(event, kind) and matches(event)), None)

    def next_of_note(self) -> ev.JournalEvent | None:
        return next((event for event in self.nearby() if not isinstance(event, INCIDENTAL)), None)

    def is_cut_here(self) -> bool:
        """Whether the recorded run did nothing more of its own. Other mail may have come along with a cancel."""
        ahead = (self._left[index] for index in range(len(self._left) - 1, -1, -1))
        boundaries = (event for event in ahead if isinstance(event, _BOUNDARIES))
        following = next((e for e in boundaries if not isinstance(e, (ev.UserMessage, ev.ApprovalDecided))), None)
        return following is None or isinstance(following, (ev.RunStarted, ev.CancelRequested))


def subject_of(event: ev.JournalEvent) -> object:
    """For the events that come in any order: what tells one from its neighbours."""
    match event:
        case ev.ToolFinished() | ev.ApprovalRequested():  # either is what became of a call
            return "call", event.call_id
        case ev.ChildStarted():
            return "child", event.child
        case ev.StepChanged():
            return "step", event.step, event.state == "in_progress"
        case ev.Planned():
            return "plan", event.call_id
    return None


def describe(event: ev.JournalEvent | None, calls: dict[str, ev.Call], whole: Callable[[str], bytes]) -> str:
    """What matters about an event, as lines to compare."""
    match event:
        case ev.GenerationStarted(definition=ev.Definition() as definition):
            return f"model: {definition.model}\nsystem prompt:\n{definition.system}\ntools:\n{pretty(definition.tools)}"
        case ev.GenerationStarted():
            return f"the context is rebuilt ({event.reason})"
        case ev.ModelRequested():
            return "the model is called" + f" ({event.purpose})" * (event.purpose != "turn")
        case ev.ToolFinished():
            media = "".join(f"\n[{one.media_type} {one.blob[:12]}]" for one in event.media)
            text = whole(event.blob).decode() if event.blob else event.content
            return f"{name_call(calls[event.call_id])}\nstatus: {event.status}\n{text}{media}"
        case ev.ApprovalRequested():
            return f"{name_call(calls[event.call_id])}\nwaits for a person"
        case ev.Notice() | ev.UserMessage():
            return f"the model is told:\n{event.text}"
        case ev.RunEnded():
            return f"the run ends: {event.subtype}"
        case ev.ResultsClipped():
            return "the last results are shortened"
    return _describe_delegation(event)


def _describe_delegation(event: ev.JournalEvent | None) -> str:
    match event:
        case ev.Routed():
            return f"routing: {event.kind}, model {event.rung + 1} of the cascade, fallback {event.fallback}"
        case ev.Checked():
            return "the check passes" if event.passed else f"the check fails:\n{event.reason}"
        case ev.ChildStarted():
            return f"{event.role} {event.name} starts"
        case ev.StepChanged():
            return f"step {event.step} is {event.state}\n{event.text}"
    return event.type if event else "the recording ends"


def name_call(call: ev.Call) -> str:
    return f"call: {call.name} {ev.encode(call.input).decode()}"


def pretty(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=1, ensure_ascii=False, sort_keys=True)
