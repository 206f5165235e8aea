"""Running today's agent against a recorded session.

The real loop takes each step from the recorded state. Every event that it writes is compared with the recorded one,
which then takes its place, so that one small difference cannot grow into many.
"""

import copy
import time
from dataclasses import fields
from hashlib import sha256
from typing import Any, cast

from reinlog import events as ev
from reinlog.agent import Agent
from reinlog.budget.ledger import Caps
from reinlog.budget.money import to_pico
from reinlog.budget.prices import Tariff
from reinlog.errors import ConfigError
from reinlog.insight.export import Recording
from reinlog.insight.tape import INCIDENTAL, Difference, RunWasCut, Tape, describe, name_call, pretty
from reinlog.journal import Lease
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.run import ENDINGS_THAT_MAIL_PUTS_OFF, Run
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.loop.state import State
from reinlog.models.base import Attempt, Model, Reply, Request
from reinlog.models.faults import fault_from_error
from reinlog.settings import Settings
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import AnyTool, Tool
from reinlog.tools.outcome import Outcome

_FROM_OUTSIDE = (
    ev.SessionStarted,
    ev.Forked,
    ev.RunStarted,
    ev.ApprovalDecided,
    ev.CancelRequested,
    ev.ModelFailed,
    ev.Recalled,
)


async def replay(
    recording: Recording, agent: Agent, *, run_tools: bool = False, ignore_prompt: bool = False, deps: Any = None
) -> Difference | None:
    """The first difference, if there is one. Unless `run_tools` is set, only hooks and validators are run."""
    if recording.skipped:
        raise ConfigError(f"The recording is incomplete: {recording.skipped} of its lines are missing or damaged.")
    if run_tools:
        await agent.setup.start_tools()
    try:
        await _Replay(recording, agent.setup, run_tools, ignore_prompt, deps).play()
    except Difference as difference:
        return difference
    return None


class _Comparing(Session):
    """A session that stores nothing, and checks each event against the tape."""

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
        if isinstance(event, ev.EmbeddingCharged):  # by a tool that runs for real
            return None
        if isinstance(event, INCIDENTAL):
            event.seq = self.state.seq
            return self.state.apply(event)
        call_id = getattr(event, "call_id", None)
        # Waiting for a person or getting a result is what became of a call, whichever was recorded.
        kinds = (ev.ToolFinished, ev.ApprovalRequested) if call_id else type(event)
        nearby = [one for one in tape.nearby() if not isinstance(one, INCIDENTAL)]
        rivals = [one for one in nearby if isinstance(one, kinds) and getattr(one, "call_id", None) == call_id]
        recorded = next((one for one in rivals if self._is_same(one, event)), None)
        if recorded is None and not rivals and tape.is_cut_here() and (call_id or len(nearby) <= 1):
            raise RunWasCut
        if recorded is None or (not call_id and not isinstance(event, ev.Notice) and recorded is not nearby[0]):
            if isinstance(event, ev.GenerationStarted) and event.definition and not rivals:
                raise self.differ(ev.GenerationStarted("start", self.state.history.definition), event)
            raise self.differ(next(iter(rivals if recorded is None and rivals else nearby), None), event)
        while not call_id and isinstance(skipped := tape.peek(), INCIDENTAL):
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


class _CallWasLost(Exception):
    """For no reason of the agent's, so the failure is taken from the tape as it is."""


class _RecordedModel(Model):
    def __init__(self, real: Model, tape: Tape, recording: Recording) -> None:
        self.id, self.name, self.wire, self._tape = real.id, real.name, real.wire, tape
        self.output_limit, self.least_output = real.output_limit, real.least_output
        runs = [event for event in recording.events if isinstance(event, ev.RunStarted)]
        price = real.tariff.at(runs[0].at / 1000 if runs else time.time())  # as it was then
        self.tariff = Tariff(price, real.tariff.window or (runs[-1].window if runs else None))

    async def complete(self, attempt: Attempt) -> Reply:
        match outcome := self._tape.peek():
            case ev.ModelReplied():
                return Reply(copy.deepcopy(outcome.content), outcome.stop_reason, outcome.usage)
            case ev.ModelFailed(retry_in=None) if outcome.kind not in ("interrupted", "crash"):
                fault = fault_from_error(outcome.message, outcome.status or 400)
                fault.kind = cast(Any, outcome.kind)
                raise fault
        raise _CallWasLost

    async def count_tokens(self, request: Request) -> int | None:
        """Only the count of the request that was sent is recorded. Any other request did not fit."""
        recorded = self._tape.find(ev.ModelRequested)
        bound, counted = (recorded and recorded.counted) or (0, None)
        return counted if bound == request.size.bound else None


class _Replay:
    def __init__(self, recording: Recording, real: Setup, run_tools: bool, ignore_prompt: bool, deps: Any) -> None:
        self._tape, self._deps, self._ignore_prompt = Tape(list(map(copy.copy, recording.events))), deps, ignore_prompt
        self._run: Run | None = None
        self._setup = setup = copy.copy(real)
        setup.settings = Settings(**{field.name: getattr(real.settings, field.name) for field in fields(Settings)})
        setup.settings.retry_timeout, setup.caps, setup.recalls = 0, real.check_caps(), False
        setup.model = _RecordedModel(real.model, self._tape, recording)
        self._session = _Comparing(recording, setup, self._tape, run_tools)
        runs = [event for event in recording.events if isinstance(event, ev.RunStarted)]
        # Limits that were raised between runs are replayed as they were, unless they have been changed since.
        self._keeps_limits = bool(runs) and (setup.caps, setup.settings.max_turns) == _limits(runs[-1])
        if not run_tools:
            setup.run_tool = self._recorded_outcome
            self._stand_in_for_servers(recording)

    def _stand_in_for_servers(self, recording: Recording) -> None:
        """MCP servers are not started, so their tools are taken to be as they were."""
        setup = self._setup
        definitions = [e.definition for e in recording.events if isinstance(e, ev.GenerationStarted) and e.definition]
        if setup.toolbox.servers and definitions:
            setup.toolbox = toolbox = copy.copy(setup.toolbox)
            toolbox.by_name = dict(toolbox.by_name)
            for spec in definitions[-1].tools:
                if spec.get("name", "").startswith("mcp__"):
                    stand_in = Tool(
                        _never_called, name=spec["name"], description=spec["description"], schema=spec["input_schema"]
                    )
                    toolbox.by_name.setdefault(spec["name"], stand_in)
            setup.definition = ev.Definition(setup.definition.model, setup.definition.system, toolbox.specs)

    async def _recorded_outcome(
        self, tool: AnyTool, arguments: ev.Json, effect: ev.Effect, context: AnyContext
    ) -> Outcome:
        session, call_id = self._session, context.call_id
        result = self._tape.find(ev.ToolFinished, lambda event: event.call_id == call_id)
        question = self._tape.find(ev.ApprovalRequested, lambda event: event.call_id == call_id)
        if not result and not question and self._tape.is_cut_here():
            raise RunWasCut
        if not result or result.status in ("denied", "invalid"):
            difference = session.differ(
                result or question or self._tape.peek(), f"{name_call(session.state.calls[call_id])}\nruns"
            )
            difference.step = self._tape.steps
            raise difference
        text = (await session.get_blob(result.blob)).decode() if result.blob else result.content
        return Outcome(result.status, [text, *[(media, await session.get_blob(media.blob)) for media in result.media]])

    async def play(self) -> None:
        try:
            await self._play()
        finally:
            await self._end_run()

    async def _end_run(self) -> None:
        run, self._run = self._run, None
        if run:
            await run.close()

    async def _play(self) -> None:
        tape, session = self._tape, self._session
        while (event := tape.peek()) is not None:
            if charge := tape.find(ev.EmbeddingCharged):  # it bears only on the next reservation
                session.accept(charge)
            elif self._is_from_outside(event):
                if isinstance(event, ev.RunStarted):
                    await self._end_run()
                self._accept(event)
            elif isinstance(event, ev.UserMessage):
                if isinstance(events := await HookPoints(session, self._setup.hooks).submit(copy.copy(event)), str):
                    raise session.differ(event, events)
                for one in events:
                    session.record(one)
            elif isinstance(event, INCIDENTAL) and self._is_followed_from_outside():
                session.accept(event)
            else:
                self._run = self._run or Run(session, self._setup, cast(Any, None), self._deps)
                await self._step(self._run)

    def _is_from_outside(self, event: ev.JournalEvent) -> bool:
        if isinstance(event, ev.GenerationStarted):
            return event.reason == "history" or (self._ignore_prompt and event.definition is not None)
        return isinstance(event, _FROM_OUTSIDE)

    def _is_followed_from_outside(self) -> bool:
        following = self._tape.next_of_note()
        return following is None or isinstance(following, ev.UserMessage) or self._is_from_outside(following)

    def _accept(self, event: ev.JournalEvent) -> None:
        setup = self._setup
        if isinstance(event, ev.RunStarted) and self._keeps_limits:
            setup.caps, setup.settings.max_turns = _limits(event)
        elif isinstance(event, ev.GenerationStarted) and event.definition:
            setup.definition = event.definition
        self._session.accept(event)

    async def _step(self, run: Run) -> None:
        tape, session = self._tape, self._session
        try:
            step = await run.step()
            # A message or a decision that came at the last moment kept the recorded run going.
            is_overtaken = (
                isinstance(step, ev.RunEnded)
                and step.subtype in ENDINGS_THAT_MAIL_PUTS_OFF
                and isinstance(tape.next_of_note(), ev.Mail)
            )
            if step and not is_overtaken:
                session.record(step)
        except _CallWasLost:
            pass
        except RunWasCut:
            for event in tape.nearby():
                if not isinstance(event, ev.RunStarted | ev.CancelRequested):
                    session.accept(event)


def _limits(run: ev.RunStarted) -> tuple[Caps, int | None]:
    caps = (None if dollars is None else to_pico(dollars) for dollars in (run.max_budget_usd, run.max_session_usd))
    return Caps(*caps), run.max_turns


def _never_called(**arguments: Any) -> None:
    raise AssertionError("a replay answers from the recording")
