"""The loop: fold the journal into state, decide the next step, record the intent, act, record the outcome.

Nothing here knows whether it is starting or resuming. A crash leaves a journal, and the same decisions follow
from it.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeGuard

from reinlog import events as ev
from reinlog.budget.account import Account
from reinlog.budget.money import to_dollars
from reinlog.errors import SessionError, StoreError
from reinlog.loop import notices
from reinlog.loop.calls import RESULT_CHARACTERS, Dispatcher
from reinlog.loop.children import Children, RunChild
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.inbox import Mailbox
from reinlog.loop.recall import Recollection
from reinlog.loop.reports import lost_call, missing_reports
from reinlog.loop.routing import Router
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.loop.turns import Step, Turns
from reinlog.loop.verdict import failure, judge
from reinlog.models.faults import ModelFault
from reinlog.tools.attachments import Prepared

ENDINGS_THAT_MAIL_PUTS_OFF = ("success", "requires_action")


class Blocked(Exception):
    """A hook has refused the message, so no prompt was started."""


class Run:
    def __init__(
        self, session: Session, setup: Setup, account: Account, mailbox: Mailbox, deps: Any, run_child: RunChild
    ) -> None:
        self._session, self._state, self._setup, self._mailbox = session, session.state, setup, mailbox
        self._account, self._router = account, Router(session, setup)
        self._hooks = HookPoints(session, setup.hooks)
        self._memory = Recollection(session, account, setup.memory) if setup.memory else None
        self._children = Children(session, setup, account, self._router, deps, run_child)
        self._calls = Dispatcher(self._children, self._hooks, self._memory)
        self._turns = Turns(session, setup, self._hooks, account, self._router)

    async def run(
        self, message: list[Prepared] | None, user: str | None, then: Sequence[ev.JournalEvent] = ()
    ) -> ev.RunEnded:
        """Without a message, go on with the unfinished prompt. `then` is recorded after a message."""
        session, state, started = self._session, self._state, time.monotonic()
        if not message and state.is_finished and not await self._mailbox.holds_a_message():
            if not state.prompt.ending:
                raise SessionError(f"Session {session.id!r} has no prompt to resume. Give it one.")
            return state.prompt.ending
        try:
            if not state.seq:
                session.record(ev.SessionStarted(os.urandom(16).hex(), user, self._setup.settings.name))
            if self._memory:
                await self._memory.link()
            if refusal := await self._open(message):
                await session.commit()
                raise Blocked(refusal)
            self._record(then)
            ending = await self._drive()
            ending.result = (state.prompt.findings or None) if ending.result is None else ending.result
            if self._memory and ending.subtype != "requires_action":
                await self._memory.index(ending)
            ending.duration_ms = round((time.monotonic() - started) * 1000)
            session.record(ending)
            await session.commit()
        except StoreError as error:
            ending = ev.RunEnded("error_during_execution", state.prompt.findings or None, (str(error),), outage=True)
        except asyncio.CancelledError:
            # Like a crash, except that there is time to save what is known.
            with suppress(StoreError):
                await session.commit()
            raise
        finally:
            await self.close()
        return ending

    async def close(self) -> None:
        await self._calls.scratch.remove()

    def _begin(self, reports: list[ev.ChildEnded]) -> None:
        setup = self._setup
        self._record(lost_call(self._state))
        prompt, session, daily = (None if pico is None else to_dollars(pico) for pico in setup.caps)
        window = setup.models.cascade[0].tariff.window
        self._record([ev.RunStarted(prompt, session, daily, setup.max_turns, window, setup.origin), *reports])

    async def _open(self, message: list[Prepared] | None) -> str | None:
        """Start a prompt or resume one. If a hook blocks the message, do neither and say why."""
        session, is_resume = self._session, not message and not self._state.is_finished
        own = await self._hooks.submit(ev.UserMessage(*await session.keep(message))) if message else []
        if isinstance(own, str):
            return own
        reports = await missing_reports(session.store, self._state)
        events = await self._read_mail() + own
        if not is_resume:
            # Decisions are about the prompt that this one ends, and a cancel is about this one.
            events.sort(key=lambda event: isinstance(event, ev.CancelRequested) - isinstance(event, ev.ApprovalDecided))
            messages = [event for event in events if isinstance(event, ev.UserMessage)]
            if not messages:
                self._record([event for event in events if isinstance(event, ev.ApprovalDecided)])
                return "The waiting message was blocked by a hook."
            for position, one in enumerate(messages):
                one.mid_run = position > 0
        self._begin(reports)
        self._record(events)
        return None

    async def _read_mail(self) -> list[ev.JournalEvent]:
        """The caller must record these with nothing in between: the next commit takes them out of the inbox."""
        mail, events = await self._mailbox.collect(), list[ev.JournalEvent]()
        for _, item in mail:
            if isinstance(item, ev.UserMessage):
                events += [] if isinstance(passed := await self._hooks.submit(item), str) else passed
            elif not self._mailbox.is_stale(item):
                events.append(item)
        if mail:
            self._session.mail_taken = self._mailbox.taken = mail[-1][0]
        return events

    def _record(self, events: Sequence[ev.JournalEvent]) -> None:
        for event in events:
            self._session.record(event)

    async def _drive(self) -> ev.RunEnded:
        while True:
            async with self._mailbox.interrupted_by_cancel():
                while True:
                    if self._mailbox.has_rung:
                        self._record(await self._read_mail())
                    step = await self.step()
                    if isinstance(step, ev.Notice):
                        self._session.record(step)
                    elif step and not await self._has_more_to_do(step):
                        return step
            self._record(await self._read_mail())

    async def _has_more_to_do(self, ending: ev.RunEnded) -> bool:
        """A message or a decision that came at the last moment still belongs to this run."""
        if ending.subtype not in ENDINGS_THAT_MAIL_PUTS_OFF:
            return False
        self._record(events := await self._read_mail())
        return bool(events)

    async def step(self) -> Step:
        state, prompt = self._state, self._state.prompt
        if prompt.cancelled:
            self._calls.close_all("the run was cancelled")
            return failure("The run was cancelled.")
        if prompt.halted:
            self._calls.close_all("a hook ended the run")
            return failure(f"The run was ended by {prompt.halted}", final=True)
        if state.open:
            self._calls.result_limit = min(RESULT_CHARACTERS, self._turns.context_limit)
            return await self._calls.run_next()
        if prompt.unjudged and (step := await self._judge(prompt.unjudged)):
            return step
        if prompt.guard.warning and self._router.move_up(
            f"the model was going round in circles: {prompt.guard.warning}"
        ):
            return None
        if prompt.guard.stuck:
            return ev.RunEnded(
                "error_loop_detected", errors=(f"The model was stuck: {prompt.guard.stuck}.",), final=True
            )
        if prompt.guard.warning:
            return notices.notice("loop", prompt.guard.warning)
        if ending := self._account.out_of_turns():
            return ending
        if self._memory and prompt.unrecalled and self._setup.recalls:
            self._session.record(await self._memory.recall())
        if await self._router.decide():
            return None
        if isinstance(step := await self._turns.ask(), ev.Notice):
            self._router.weigh(step)
        return step

    async def _judge(self, reply: ev.ModelReplied) -> Step:
        """What follows a reply that called no tools."""
        if reply.stop_reason == "model_context_window_exceeded":
            return self._turns.note_overflow(ModelFault("overflow", "The reply ran past the context window."))
        if reply.stop_reason == "refusal":
            if self._router.move_up("the model refused"):
                return None
            self._turns.refusals.withhold_unseen()
        step = judge(reply, self._state.prompt, self._setup.output)
        if self._setup.reviewer and _is_success(step):
            step = await self._setup.reviewer(self._children, step)
        if _is_success(step):
            return await self._hooks.before_stop(step)
        if isinstance(step, ev.Notice):
            self._router.weigh(step)
        return step


def _is_success(step: Step) -> TypeGuard[ev.RunEnded]:
    return isinstance(step, ev.RunEnded) and step.subtype == "success"
