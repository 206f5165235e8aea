"""reinlog's own journals, the proxy's among them."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from reinlog import events as ev
from reinlog.budget.money import to_pico
from reinlog.insight.export import Recording, children_in, from_file
from reinlog.insight.trace import EMBEDDING, Reading, Step, ToolUse, Trace
from reinlog.loop import replies

_CHANGES = {
    "signature": "earlier thinking was dropped",
    "refused": "content that the provider refused was left out",
}


def traces_of(recording: Recording) -> Iterator[Trace]:
    """Each session before its children."""
    unread, waiting = dict(recording.children), [(recording, Trace(recording.session_id, ""))]
    while waiting:
        recording, trace = waiting.pop()
        reader = _Reader(trace)
        for event in recording.events:
            reader.add(event)
        yield trace
        for child_id, start in reversed(children_in(recording.events).items()):
            if child := unread.pop(child_id, None):
                label = start.role if start.role == "critic" else f"{start.role} {start.name}"
                waiting.append((child, Trace(child_id, "", depth=trace.depth + 1, label=label)))


def traces_in_file(path: Path, reading: Reading) -> Iterator[Trace]:
    recording = from_file(path)
    reading.skipped["unreadable lines"] += recording.skipped
    return traces_of(recording)


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._definition = ev.Definition("")
        self._replies = self._prompts = 0
        self._calls: dict[str, tuple[ToolUse, ev.Json]] = {}
        self._change, self._compacted = "", False
        self._on_trial: list[Step] = []  # this prompt's steps on a cascade's cheaper models
        self._holds: list[Step] = []
        self._polls: dict[tuple[str, int], list[ToolUse]] = {}

    def add(self, event: ev.JournalEvent) -> None:  # noqa: C901 - one flat case for each kind of event
        trace = self.trace
        match event:
            case ev.ModelReplied():
                self._replied(event)
            case ev.ToolStarted() if event.call_id in self._calls:
                self._calls[event.call_id][0].only_reads = event.effect == "none"
            case ev.ToolFinished() if event.call_id in self._calls:
                use, arguments = self._calls.pop(event.call_id)
                whole = (event.blob or event.content, event.media) if event.blob or event.media else None
                use.finish(event.status, event.content, arguments, whole)
                if event.polling and event.status == "ok":
                    self._polled(use)
            case ev.ModelFailed():
                self._step(event, self._replies + 1).error = event.message
            case ev.EmbeddingCharged():
                self._charged(event)
            case ev.UserMessage():
                self._prompts += 1
                self._on_trial = self._on_trial if event.mid_run else []
                trace.title = trace.title or (event.text.partition("\n")[0] if trace.depth else event.text)[:200]
            case ev.Notice(kind="repair" | "misfire") if trace.steps:
                trace.steps[-1].rejected = not trace.steps[-1].error
            case ev.GenerationStarted():
                self._compacted |= event.reason in ("compaction", "overflow")
                changed = (
                    event.definition and event.reason != "start" and _what_changed(self._definition, event.definition)
                )
                self._change = self._change or changed or event.change or _CHANGES.get(event.reason, "")
                self._definition = event.definition or self._definition
            case ev.SessionStarted():
                trace.agent = event.agent or ""
            case ev.RunStarted() | ev.RunEnded():
                trace.state = getattr(event, "subtype", "unfinished")
            case ev.Routed(kind="up"):
                for step in self._on_trial:
                    step.saved, step.is_abandoned = 0, True
            case ev.Forked():
                trace.steps.clear()  # they were paid for in the original

    def _charged(self, event: ev.EmbeddingCharged) -> None:
        """A hold and its settlement make one step, under the number of the model call that follows."""
        cost, held = None if event.cost_usd is None else to_pico(event.cost_usd), to_pico(event.unconfirmed_usd)
        if held > 0 or (cost == 0 and not held and not event.tokens):
            self._holds.append(
                step := Step(self._replies + 1, event.at, event.model, ev.Usage(), 0, held, thread=EMBEDDING)
            )
            self.trace.steps.append(step)
        elif found := [place for place, one in enumerate(self._holds) if one.unconfirmed == -held]:
            step = self._holds.pop(found[-1])
            step.usage, step.cost, step.unconfirmed, step.latency_ms = (
                ev.Usage(event.tokens),
                cost,
                0,
                event.at - step.at,
            )

    def _polled(self, use: ToolUse) -> None:
        """Polls that ended in a new answer were no repeats, so each gets an identity of its own."""
        earlier = self._polls.setdefault((use.name, use.identity), [])
        while earlier and earlier[0].outcome != use.outcome:
            waited = earlier.pop()
            waited.identity = id(waited)
        earlier.append(use)

    def _step(self, event: ev.ModelReplied | ev.ModelFailed, number: int) -> Step:
        cost = None if event.cost_usd is None else to_pico(event.cost_usd)
        model = self._definition.model.partition(":")[2]
        step = Step(
            number, event.at, model, event.usage or ev.Usage(), cost, to_pico(event.unconfirmed_usd), event.duration_ms
        )
        step.prompt = self._prompts
        self.trace.steps.append(step)
        return step

    def _replied(self, reply: ev.ModelReplied) -> None:
        self._replies += 1
        step = self._step(reply, self._replies)
        step.ttft_ms, step.stop_reason = reply.ttft_ms, reply.stop_reason
        if reply.saved_usd:
            step.saved = to_pico(reply.saved_usd)
            self._on_trial.append(step)
        if reply.purpose != "turn":
            step.thread = reply.purpose.replace("_", "-")  # neither can use the cache
            return
        step.change, step.compacted, self._change, self._compacted = self._change, self._compacted, "", False
        if not reply.calls and (replies.has_tool_use(reply) or reply.stop_reason == "model_context_window_exceeded"):
            step.rejected = True
        for call in reply.calls:
            step.tools.append(use := ToolUse.of(call.name, call.malformed or call.input))
            use.only_reads = True  # unless its start says otherwise; a proxy does not see that
            self._calls[call.id] = use, call.input


def _what_changed(old: ev.Definition, new: ev.Definition) -> str:
    if old.model != new.model:
        return f"the model changed to {new.model.partition(':')[2]}"
    if old.tools != new.tools:
        differing = [tool for tool in old.tools + new.tools if tool not in old.tools or tool not in new.tools]
        names = ", ".join(dict.fromkeys(str(tool.get("name")) for tool in differing))
        return f"the tools changed: {names or 'their order'}"
    if old.system == new.system:
        return ""
    same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(old.system, new.system, strict=False)))
    start = max(old.system.rfind("\n", 0, same) + 1, same - 30)
    before, after = (system[start : same + 20].partition("\n")[0] for system in (old.system, new.system))
    return f"the system prompt changed: {before!r} became {after!r}"
