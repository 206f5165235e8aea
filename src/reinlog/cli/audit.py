"""Every permission decision in a session."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from reinlog import events as ev
from reinlog.cli.terminal import as_json, say
from reinlog.insight.export import Recording, children_in

_STYLES = {"deny": "red", "halt": "red", "ask": "yellow"}


class Decision(Struct):
    at: int
    decision: str
    by: str  # "policy" for the verdict on a call, a hook's event, or "person"
    reason: str
    call_id: str | None = None
    tool: str | None = None
    input: ev.Json | None = None
    child: str | None = None  # the session in which it was made, if not the one asked for


def all_decisions(recording: Recording) -> list[Decision]:
    below = [
        replace(decision, child=child_id)
        for child_id, child in recording.children.items()
        for decision in _decisions(child.events)
    ]
    return sorted([*_decisions(recording.events), *below], key=lambda decision: decision.at)


def _decisions(events: list[ev.JournalEvent]) -> Iterator[Decision]:
    calls: dict[str, ev.Call] = {}
    children = children_in(events)  # each has the decisions on its own calls
    verdicts: dict[str, ev.PolicyDecided] = {}

    def about(call_id: str, at: int, decision: str, by: str, reason: str) -> Decision:
        if (call := calls.get(call_id)) is None:
            return Decision(at, decision, by, reason)
        changed = verdicts[call_id].input if call_id in verdicts else None
        return Decision(at, decision, by, reason, call_id, call.name, call.input if changed is None else changed)

    for event in events:
        match event:
            case ev.ModelReplied():
                calls |= {call.id: call for call in event.calls}
            case ev.PolicyDecided():
                if event.stage == "call":
                    verdicts[event.call_id] = event
                by = "policy" if event.stage == "call" else event.stage
                yield about(event.call_id, event.at, event.decision, by, event.reason or "no rule applies")
            case ev.ToolStarted() if event.call_id not in verdicts:
                yield about(event.call_id, event.at, "allow", "policy", "no rule applies")
            case ev.ApprovalDecided() if event.call_id in calls or event.call_id.partition("/")[0] not in children:
                yield about(event.call_id, event.at, "allow" if event.approved else "deny", "person", event.reason)
            case ev.ToolFinished(status="denied") if event.content.startswith("The call did not run"):
                yield about(event.call_id, event.at, "deny", "policy", event.content)


def print_audit(listed: list[Decision]) -> None:
    for one in listed:
        subject = f"{one.tool} {as_json(one.input)}" if one.tool else "-"
        when = f"{datetime.fromtimestamp(one.at / 1000):%Y-%m-%d %H:%M:%S}"
        say(
            f"{when}  {one.decision:<6} {subject}" + f"  (in {one.child})" * bool(one.child),
            _STYLES.get(one.decision, ""),
        )
        # On one line, so that a reason cannot pass for another entry.
        say(f"{'':28}{one.by}{': ' * bool(one.reason)}{' '.join(one.reason.split())}", "dim")
    if not listed:
        say("No call was made in this session.")
