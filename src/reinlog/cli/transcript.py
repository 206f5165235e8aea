"""A stored session, for a person to read."""

from collections.abc import Iterator
from datetime import datetime
from textwrap import indent

from reinlog import events as ev
from reinlog.budget.money import format_dollars, to_dollars
from reinlog.cli.plans import describe_progress, describe_waiting
from reinlog.cli.tables import print_tree
from reinlog.cli.terminal import describe_call, say
from reinlog.insight.export import Recording
from reinlog.journal import Store
from reinlog.loop.state import State
from reinlog.text import one_line

_WIDTH = 160


async def print_transcript(store: Store, recording: Recording, *, full: bool) -> None:
    session_id, events = recording.session_id, recording.events
    info, state = await store.session(session_id), State()
    started = f"{datetime.fromtimestamp(info.created_at / 1000):%Y-%m-%d %H:%M:%S}"
    facts = (f"Session {session_id}", info.agent and f"agent {info.agent}", info.user and f"user {info.user}", started)
    say(" · ".join(filter(None, (*facts, info.parent and f"child of {info.parent}"))), "bold")
    for event in events:
        state.apply(event)
        if full and isinstance(event, ev.ToolFinished) and event.blob:
            event.content = (await store.get_blob(session_id, event.blob)).decode()
        for text, style in _lines(event, state, full):
            say(text, style)
    for waiting in state.pending():
        say(f"Waiting: {describe_waiting(waiting)} ({waiting.call_id})", "yellow")
    if recording.children:
        from reinlog.insight import analysis, readers, trace

        say("")
        print_tree(analysis.analyze(readers.journal.traces_of(recording), trace.Reading(detailed=False)).tree)
    spend = state.ledger.session
    lost = f" + up to {format_dollars(to_dollars(spend.unconfirmed))} unconfirmed" if spend.unconfirmed else ""
    say(f"\n{info.status} · {spend.turns} model calls · {format_dollars(spend.cost_usd)}{lost}", "bold")


def _lines(event: ev.JournalEvent, state: State, full: bool) -> Iterator[tuple[str, str]]:  # noqa: C901 - a flat list
    def block(text: str) -> str:
        return indent(text if full else one_line(text, _WIDTH), "    ")

    match event:
        case ev.UserMessage():
            attached = "".join(f" [{media.name}]" for media in event.media)
            yield f"\n> {event.text if full else one_line(event.text, 2000)}{attached}", "bold"
        case ev.Forked():
            yield f"[forked from {event.source} at step {event.step}]", "bold"
        case ev.GenerationStarted():
            yield f"[context: {event.reason}{', ' + event.definition.model if event.definition else ''}]", "dim"
        case ev.ModelReplied():
            yield _step_header(event, state.steps), "dim"
            if event.text.strip():
                yield indent(event.text.strip(), "  "), ""
            for call in event.calls:
                yield f"  → {describe_call(call, 10**9 if full else _WIDTH)}", "cyan"
        case ev.ToolFinished():
            label = f"  ← {state.calls[event.call_id].name} {event.status}, {event.duration_ms} ms"
            yield f"{label}\n{block(event.content)}", "dim" if event.status == "ok" else "yellow"
        case ev.ModelFailed():
            lost = f" Up to {format_dollars(event.unconfirmed_usd)} unconfirmed." if event.unconfirmed_usd else ""
            yield f"[failed call] {event.message}{lost}", "yellow"
        case ev.Recalled() if event.keys or event.problem:
            yield f"[items recalled from memory: {len(event.keys)}] {event.problem}".strip(), "dim"
            yield from ((block(line), "dim") for line in event.text.split("\n")[1:])
        case ev.Notice():
            yield event.text, "yellow"
        case ev.PolicyDecided() if event.stage != "call":
            yield f"  [{event.stage}: {event.decision}] {event.reason}", "yellow"
        case ev.ApprovalRequested():
            yield f"[{event.call_id} waits] {event.reason}", "yellow"
        case ev.ApprovalDecided():
            yield f"[{event.call_id} {'approved' if event.approved else 'denied'}] {event.reason}".strip(), "yellow"
        case ev.ChildStarted():
            yield f"  [{event.role} {event.name}: session {event.child}]", "dim"
        case _ if progress := describe_progress(event):
            yield progress
        case ev.RunEnded():
            yield " ".join([f"[{event.subtype}]", *event.errors]), "red" if event.errors else "dim"


def _step_header(reply: ev.ModelReplied, step: int) -> str:
    usage = reply.usage
    facts = (
        f"step {step}" + f" ({reply.purpose})" * (reply.purpose != "turn"),
        f"{usage.prompt:,} in" + f" ({usage.cache_read:,} cached)" * bool(usage.cache_read),
        f"{usage.output:,} out",
        format_dollars(reply.cost_usd) + " (estimated)" * reply.estimated,
        f"first token {reply.ttft_ms} ms of {reply.duration_ms}",
        reply.stop_reason,
    )
    return " · ".join(facts)
