"""Running today's agent against a recorded session.

The real loop takes each step from the recorded state. Every event that it writes is compared with the recorded one,
which then takes its place, so that one small difference cannot grow into many.
"""

import copy
from dataclasses import fields
from typing import Any, NamedTuple, cast

from reinlog import events as ev
from reinlog.budget.account import Account
from reinlog.budget.ledger import Caps
from reinlog.budget.money import to_pico
from reinlog.errors import ConfigError
from reinlog.insight.comparing import Comparing
from reinlog.insight.export import Recording
from reinlog.insight.stand_ins import CallWasLost, RecordedAccount, RecordedModel, stand_in_for_servers
from reinlog.insight.tape import INCIDENTAL, Difference, RunWasCut, Tape, name_call
from reinlog.loop.children import Assignment, Children
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.ownership import opening
from reinlog.loop.run import ENDINGS_THAT_MAIL_PUTS_OFF, Run
from reinlog.loop.setup import Setup
from reinlog.loop.state import State
from reinlog.settings import CAPS, Settings
from reinlog.tools.attachments import Prepared
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import AnyTool
from reinlog.tools.outcome import Outcome

_FROM_OUTSIDE = (
    ev.SessionStarted,
    ev.Forked,
    ev.RunStarted,
    ev.ApprovalDecided,
    ev.CancelRequested,
    ev.ModelFailed,
    ev.Recalled,
    ev.Inherited,
)


async def replay(
    recording: Recording, setup: Setup, *, run_tools: bool = False, ignore_prompt: bool = False, deps: Any = None
) -> Difference | None:
    """The first difference, if there is one. Unless `run_tools` is set, only hooks and validators are run."""
    _check_whole(recording)
    setup.read_limits()
    if run_tools:
        await setup.start_tools()
    try:
        await _Replay(recording, setup, _Options(run_tools, ignore_prompt, deps, dict(recording.children))).play()
    except Difference as difference:
        return difference
    return None


def _check_whole(recording: Recording) -> None:
    if recording.skipped:
        raise ConfigError(f"The recording is incomplete: {recording.skipped} of its lines are missing or damaged.")
    for one in (recording, *recording.children.values()):
        state = State()
        try:
            for event in one.events:
                state.apply(event)
        except (LookupError, AssertionError):
            raise ConfigError(f"The recording is damaged: event {state.seq} does not follow from the last.") from None


class _Options(NamedTuple):
    run_tools: bool
    ignore_prompt: bool
    deps: Any
    children: dict[str, Recording]  # those that are yet to be replayed


class _Replay:
    def __init__(self, recording: Recording, real: Setup, options: _Options) -> None:
        self._tape, self._options, run_tools = Tape(list(map(copy.copy, recording.events))), options, options.run_tools
        self._assignment: tuple[list[Prepared], list[ev.JournalEvent]] | None = None
        self._run: Run | None = None
        self._setup = setup = copy.copy(real)
        setup.settings = Settings(**{field.name: getattr(real.settings, field.name) for field in fields(Settings)})
        setup.settings.retry_timeout, setup.recalls = 0, False
        setup.models = real.models.each(lambda model: RecordedModel(model, self._tape, recording))
        self._session = Comparing(recording, setup, self._tape, run_tools)
        runs = [event for event in recording.events if isinstance(event, ev.RunStarted)]
        # Limits that were raised between runs are replayed as they were, unless they have been changed since.
        self._keeps_limits = bool(runs) and (setup.caps, setup.max_turns) == _limits(runs[-1])
        if not run_tools:
            setup.run_tool = self._recorded_outcome
            stand_in_for_servers(setup, recording, options.children.values())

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
                await self._submit(event)
            elif isinstance(event, INCIDENTAL) and self._is_followed_from_outside():
                session.accept(event)
            else:
                self._run = self._run or self._new_run()
                await self._step(self._run)

    async def _submit(self, recorded: ev.UserMessage) -> None:
        session, message, then = self._session, copy.copy(recorded), list[ev.JournalEvent]()
        if self._assignment:  # a child's message is written by today's parent
            (parts, then), self._assignment = self._assignment, None
            message = ev.UserMessage(*await session.keep(parts))
        if isinstance(events := await HookPoints(session, self._setup.hooks).submit(message), str):
            raise session.differ(recorded, events)
        for event in (*events, *then):
            if not isinstance(event, ev.Inherited):
                session.record(event)

    def _new_run(self) -> Run:
        session, setup = self._session, self._setup
        account = Account(session.state.ledger, setup.caps, setup.max_turns)
        if session.as_child or setup.caps.daily is not None:
            account = RecordedAccount(account, self._tape)
        return Run(session, setup, account, cast(Any, None), self._options.deps, self._run_child)

    async def _run_child(self, children: Children, start: ev.ChildStarted, assignment: Assignment) -> ev.ChildEnded:
        """All of a child's runs are replayed at its first. Its parent then gets each recorded report in turn."""
        session = self._session
        if recording := self._options.children.pop(start.child, None):
            child = _Replay(recording, assignment.setup, self._options)
            child._session.work_for(session.root_id, start)
            child._assignment = assignment.message, opening(session.state, start, assignment)
            try:
                await child.play()
            except Difference as difference:
                difference.within += f" of {start.role} {start.name!r}"
                raise
        if (report := self._tape.find(ev.ChildEnded, lambda event: event.child == start.child)) is None:
            return ev.ChildEnded(start.child, ev.Bill())  # the recorded run was cut off here
        session.accept(report)
        return report

    def _is_from_outside(self, event: ev.JournalEvent) -> bool:
        if isinstance(event, ev.GenerationStarted):
            return event.reason == "history" or (self._options.ignore_prompt and event.definition is not None)
        if isinstance(event, (ev.ChildStarted, ev.ChildEnded, ev.StepChanged)):  # after a crash, or cut off by a halt
            return bool(self._session.state.prompt.halted) or (isinstance(event, ev.ChildEnded) and not event.ending)
        if handed_out := [call.call.id for call in self._session.state.handed_out()]:
            is_answer = isinstance(event, ev.ToolFinished) and event.call_id in handed_out
            if is_answer or (isinstance(event, ev.Notice) and event.kind == "hook"):
                return True
        return isinstance(event, _FROM_OUTSIDE)

    def _is_followed_from_outside(self) -> bool:
        following = self._tape.next_of_note()
        return following is None or isinstance(following, ev.UserMessage) or self._is_from_outside(following)

    def _accept(self, event: ev.JournalEvent) -> None:
        setup = self._setup
        if isinstance(event, ev.RunStarted) and self._keeps_limits:
            setup.caps, setup.max_turns = _limits(event)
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
                and isinstance(tape.next_of_note(), ev.Input)
            )
            if step and not is_overtaken:
                session.record(step)
        except CallWasLost:
            pass
        except RunWasCut:
            for event in tape.nearby():
                if not isinstance(event, ev.RunStarted | ev.CancelRequested):
                    session.accept(event)


def _limits(run: ev.RunStarted) -> tuple[Caps, int | None]:
    caps = (None if (dollars := getattr(run, name)) is None else to_pico(dollars) for name in CAPS)
    return Caps(*caps), run.max_turns
