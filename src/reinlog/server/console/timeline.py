"""A journal as entries for a person to step through."""

from decimal import Decimal
from typing import NamedTuple

from reinlog import events as ev
from reinlog.budget.ledger import Ledger


class Entry(NamedTuple):
    event: ev.JournalEvent
    step: int
    cost_so_far: Decimal | None
    tool: str


_SHOWN = (
    *(ev.UserMessage, ev.ModelReplied, ev.ModelFailed, ev.ToolFinished, ev.Notice, ev.ApprovalRequested),
    *(ev.ApprovalDecided, ev.RunEnded, ev.Routed, ev.Checked, ev.StepChanged, ev.ChildStarted),
)


class Timeline:
    def __init__(self) -> None:
        self._ledger, self._steps = Ledger(), 0
        self._tools: dict[str, str] = {}

    def add(self, event: ev.JournalEvent) -> list[Entry]:
        self._ledger.apply(event)
        if isinstance(event, ev.ModelReplied):
            self._steps += 1
            self._tools = {call.id: call.name for call in event.calls}
        is_shown = (
            isinstance(event, _SHOWN)
            or (isinstance(event, ev.Recalled) and event.text)
            or (isinstance(event, ev.PolicyDecided) and event.stage != "call")
            or (isinstance(event, ev.GenerationStarted) and event.reason != "start")
        )
        tool = self._tools.get(getattr(event, "call_id", ""), "")
        return [Entry(event, self._steps, self._ledger.session.cost_usd, tool)] if is_shown else []
