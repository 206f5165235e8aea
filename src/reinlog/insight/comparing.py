"""A session that stores nothing, and checks each event against a recording."""

from hashlib import sha256
from typing import Any, cast

from reinlog import events as ev
from reinlog.insight.export import Recording
from reinlog.insight.tape import INCIDENTAL, Difference, RunWasCut, Tape, describe, name_call, pretty, subject_of
from reinlog.journal import Lease
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.loop.state import State


class Comparing(Session):
    def __init__(self, recording: Recording, setup: Setup, tape: Tape, run_tools: bool) -> None:
        super().__init__(cast(Any, None), Lease(recording.session_id, 0, 0, lambda: None), State(), setup.redact, None)
        self._blobs, self._tape = dict(recording.blobs), tape
        decisions = [event for event in recording.events if isinstance(event, ev.PolicyDecided)]
        self._inputs = {event.call_id: event.input for event in decisions if event.input is not None}
        # Of these, only what a hook made of the output was recorded.
        masked = (e.call_id for e in decisions if e.stage == "PostToolUse" and e.decision in ("change", "deny"))
        self._masked, self._hooks = set(() if run_tools else masked), setup.hooks

    async def commit(self, *, flush: bool = False) -> None:
        pass

    async def put_blob(self, data: bytes) -> str:
        self._blobs[digest := sha256(data).hexdigest()] = data
        return digest

    async def get_blob(self, digest: str) -> bytes:
        return self._blobs[digest]

    def accept(self, event: ev.JournalEvent) -> None:
        self._tape.take(event)
        # Today's policy decides, and a start whose result has been matched is past.
        is_past = isinstance(event, ev.ToolStarted) and event.call_id not in self.state.open
        if not is_past and not isinstance(event, ev.PolicyDecided):
            self.state.apply(event)

    def differ(self, recorded: ev.JournalEvent | None, now: ev.JournalEvent | str) -> Difference:
        is_about_next = isinstance(now, (ev.GenerationStarted, ev.UserMessage, str)) or not self._tape.steps
        said = (
            now if isinstance(now, str) else self._describe(now) + "".join(f"\n{e}" for e in getattr(now, "errors", ()))
        )
        return Difference(self._tape.steps + is_about_next, self._describe(recorded), said)

    def _describe(self, event: ev.JournalEvent | None) -> str:
        return describe(event, self.state.calls, self._blobs.__getitem__)

    def record(self, event: ev.JournalEvent) -> None:
        tape = self._tape
        if isinstance(event, ev.ToolStarted):
            self._check_input(event.call_id)
            if event.external and not tape.find(ev.ToolStarted, lambda one: one.call_id == event.call_id):
                raise RunWasCut if tape.is_cut_here() else self.differ(tape.next_of_note(), "the call is handed out")
        if isinstance(event, ev.EmbeddingCharged):  # by a tool that runs for real
            return None
        if isinstance(event, INCIDENTAL):
            event.seq = self.state.seq
            return self.state.apply(event)
        subject = subject_of(event)
        nearby = [one for one in tape.nearby() if not isinstance(one, INCIDENTAL)]
        rivals = [one for one in nearby if (subject_of(one) == subject if subject else type(one) is type(event))]
        recorded = next((one for one in rivals if self._is_same(one, event)), None)
        if recorded is None and not rivals and tape.is_cut_here() and (subject or len(nearby) <= 1):
            raise RunWasCut
        if recorded is None or (not subject and not isinstance(event, ev.Notice) and recorded is not nearby[0]):
            if isinstance(event, ev.GenerationStarted) and event.definition and not rivals:
                raise self.differ(ev.GenerationStarted("start", self.state.history.definition), event)
            raise self.differ(next(iter(rivals if recorded is None and rivals else nearby), None), event)
        while not subject and isinstance(skipped := tape.peek(), INCIDENTAL):
            tape.take(skipped)
        if isinstance(recorded, ev.ToolFinished) and isinstance(event, ev.ToolFinished):
            recorded.polling = event.polling  # what the loop guard goes by is today's code
        return self.accept(recorded)

    def _is_same(self, recorded: ev.JournalEvent, now: ev.JournalEvent) -> bool:
        if isinstance(recorded, ev.ToolFinished) and isinstance(now, ev.ToolFinished) and now.call_id in self._masked:
            if not self._hooks.apply_to("PostToolUse", (call := self.state.calls[now.call_id]).name):
                told = (f"{name_call(call)}\n{who} hook checks its output" for who in ("a", "no"))
                raise Difference(self._tape.steps, *told)
            return recorded.status == now.status
        return self._describe(recorded) == self._describe(now)

    def _check_input(self, call_id: str) -> None:
        open_call = self.state.open[call_id]
        if (recorded := self._inputs.get(call_id, open_call.call.input)) != open_call.input:
            told = (
                f"{name_call(open_call.call)}\nruns with:\n{pretty(given)}" for given in (recorded, open_call.input)
            )
            raise Difference(self._tape.steps, *told)
