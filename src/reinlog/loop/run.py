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
from reinlog.errors import SessionError, StoreError
from reinlog.loop import notices
from reinlog.loop.calls import RESULT_CHARACTERS, Dispatcher
from reinlog.loop.children import Children, RunChild
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.inbox import Mailbox
from reinlog.loop.intake import Intake
from reinlog.loop.recall import Recollection
from reinlog.loop.routing import Router
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.loop.turns import Step, Turns
from reinlog.loop.verdict import failure, judge
from reinlog.models.faults import ModelFault
from reinlog.tools.attachments import Prepared

ENDINGS_THAT_MAIL_PUTS_OFF = ("success", "requires_action")


class Restart(Exception):
    """The run has stopped between two steps, as it was asked to. A resume goes on with nothing lost."""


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
        self._intake = Intake(session, setup, mailbox, self._hooks, self._calls)

    async def run(
        self, message: list[Prepared] | None, user: str | None, then: Sequence[ev.JournalEvent] = ()
    ) -> ev.RunEnded:
        """Without a message, go on with the unfinished prompt. `then` is recorded after a message."""
        session, state, started = self._session, self._state, time.monotonic()
        if not message and await self._intake.has_nothing_to_do():
            if not state.prompt.ending:
                raise SessionError(f"Session {session.id!r} has no prompt to resume. Give it one.")
            return state.prompt.ending
        try:
            if not state.seq:
                session.record(ev.SessionStarted(os.urandom(16).hex(), user, self._setup.settings.name))
            if self._memory:
                await self._memory.link()
            await self._intake.open(message)
            for event in then:
                session.record(event)
            ending = await self._drive()
            ending.result = (state.prompt.findings or None) if ending.result is None else ending.result
            if self._memory and ending.subtype != "requires_action":
                await self._memory.index(ending)
            ending.duration_ms = round((time.monotonic() - started) * 1000)
            session.record(ending)
            await session.commit()
        except StoreError as error:
            ending = ev.RunEnded("error_during_execution", state.prompt.findings or None, (str(error),), outage=True)
        except (asyncio.CancelledError, Restart):
            # Like a crash, except that there is time to save what is known.
            with suppress(StoreError):
                await session.commit()
            raise
        finally:
            await self.close()
        return ending

    async def run_approved(self) -> None:
        """Run the calls that a person has approved, and stop with no ending."""
        try:
            await self._intake.open(None)
            await self._calls.run_approved()
        finally:
            with suppress(StoreError):
                await self._session.commit()
            await self.close()

    async def close(self) -> None:
        await self._calls.scratch.remove()

    async def _drive(self) -> ev.RunEnded:
        while True:
            async with self._mailbox.interrupted_by_cancel():
                while True:
                    if self._mailbox.has_rung:
                        await self._intake.take_mail()
                    wants_restart = self._intake.wants_restart or await self._mailbox.root_wants_restart()
                    if wants_restart and not self._state.prompt.cancelled:
                        raise Restart
                    self._children.were_stopped = False
                    step = await self.step()
                    if isinstance(step, ev.Notice):
                        self._session.record(step)
                    elif self._children.were_stopped:
                        continue  # to restart as they have, with no ending
                    # A message or a decision that came at the last moment still belongs to this run.
                    elif step and not (step.subtype in ENDINGS_THAT_MAIL_PUTS_OFF and await self._intake.take_mail()):
                        return step
            await self._intake.take_mail()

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
