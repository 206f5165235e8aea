"""The loop: fold the journal into state, decide the next step, record the intent, act, record the outcome.

Nothing here knows whether it is starting or resuming. A crash leaves a journal, and the same decisions follow
from it.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from reinlog import events as ev
from reinlog.budget.money import to_dollars
from reinlog.errors import SessionError, StoreError
from reinlog.journal import Store
from reinlog.loop import notices
from reinlog.loop.calls import RESULT_CHARACTERS, Dispatcher
from reinlog.loop.inbox import Mailbox
from reinlog.loop.report import build_result
from reinlog.loop.session import Listener, Session
from reinlog.loop.setup import Setup
from reinlog.loop.state import State
from reinlog.loop.turns import Step, Turns
from reinlog.loop.verdict import failure, judge
from reinlog.models.faults import ModelFault
from reinlog.result import Result
from reinlog.tools.attachments import Prepared


async def run_session(
    setup: Setup,
    store: Store,
    session_id: str,
    message: list[Prepared] | None,
    *,
    user: str | None,
    deps: Any,
    listener: Listener | None,
) -> Result:
    """Own the session for one run. Without a message, go on with its unfinished prompt."""
    settings, mailbox = setup.settings, Mailbox(store, session_id)
    lease = await store.claim(
        session_id,
        user=user,
        agent=settings.name,
        create=bool(message),
        wait=settings.busy_timeout,
        on_mail=mailbox.ring,
    )
    try:
        session = Session(store, lease, State(await store.events(session_id)), setup.redact, listener)
        return await Run(session, setup, mailbox, deps).run(message, user)
    finally:
        mailbox.close()
        with suppress(StoreError):  # the lease then ends with this process
            await store.release(lease)


class Run:
    def __init__(self, session: Session, setup: Setup, mailbox: Mailbox, deps: Any) -> None:
        self._session, self._state, self._setup, self._mailbox = session, session.state, setup, mailbox
        self._calls = Dispatcher(session, setup, deps)
        self._turns = Turns(session, setup)

    async def run(self, message: list[Prepared] | None, user: str | None) -> Result:
        session, state, started = self._session, self._state, time.monotonic()
        mail = await self._mailbox.collect()
        if not message and state.is_finished and not any(isinstance(item, ev.UserMessage) for _, item in mail):
            if not state.prompt.ending:
                raise SessionError(f"Session {session.id!r} has no prompt to resume. Give it one.")
            return build_result(session.id, state, state.prompt.ending, self._setup.output)
        try:
            self._begin(user)
            if message or state.is_finished:
                await self._start_prompt(mail, message)
            else:
                self._take(mail)
            ending = await self._drive()
            ending.result = (state.prompt.findings or None) if ending.result is None else ending.result
            ending.duration_ms = round((time.monotonic() - started) * 1000)
            session.record(ending)
            await session.commit()
        except StoreError as error:
            ending = ev.RunEnded("error_during_execution", state.prompt.findings or None, (str(error),))
        except asyncio.CancelledError:
            # Like a crash, except that there is time to save what is known.
            with suppress(StoreError):
                await session.commit()
            raise
        return build_result(session.id, state, ending, self._setup.output)

    def _begin(self, user: str | None) -> None:
        session, state, setup = self._session, self._state, self._setup
        if not state.seq:
            session.record(ev.SessionStarted(os.urandom(16).hex(), user, setup.settings.name))
        if request := state.ledger.open:
            message, worst = "The process ended before the reply was saved.", request.reserved_usd or ev.ZERO
            session.record(ev.ModelFailed("crash", message, lost=True, unconfirmed_usd=worst))
        cap = None if setup.caps.prompt is None else to_dollars(setup.caps.prompt)
        session.record(ev.RunStarted(cap, setup.origin))

    async def _start_prompt(self, mail: Sequence[tuple[int, ev.Mail]], message: list[Prepared] | None) -> None:
        """Close the last prompt's calls, then open a new one with the waiting messages and this one."""
        session = self._session
        for _, item in mail:
            if isinstance(item, ev.ApprovalDecided):
                session.record(item)
        await self._calls.settle()
        messages = [item for _, item in mail if isinstance(item, ev.UserMessage)]
        if message:
            messages.append(ev.UserMessage(*await session.keep(message)))
        for position, item in enumerate(messages):
            item.mid_run = position > 0
            session.record(item)
        session.mail_taken = mail[-1][0] if mail else 0

    def _take(self, mail: Sequence[tuple[int, ev.Mail]]) -> None:
        for number, item in mail:
            self._session.record(item)
            self._session.mail_taken = number

    async def _drive(self) -> ev.RunEnded:
        while True:
            async with self._mailbox.interrupted_by_cancel():
                while True:
                    if self._mailbox.has_rung:
                        self._take(await self._mailbox.collect())
                    step = await self._step()
                    if isinstance(step, ev.Notice):
                        self._session.record(step)
                    elif step and not await self._has_more_to_do(step):
                        return step
            self._take(await self._mailbox.collect())

    async def _has_more_to_do(self, ending: ev.RunEnded) -> bool:
        """A message or a decision that came at the last moment still belongs to this run."""
        if ending.subtype not in ("success", "requires_action"):
            return False
        self._take(mail := await self._mailbox.collect())
        return bool(mail)

    async def _step(self) -> Step:
        state, prompt, settings = self._state, self._state.prompt, self._setup.settings
        if prompt.cancelled:
            self._calls.close("the run was cancelled")
            return failure("The run was cancelled.")
        if state.open:
            self._calls.result_limit = min(RESULT_CHARACTERS, self._turns.context_limit)
            return None if await self._calls.run_next() else ev.RunEnded("requires_action")
        if reply := prompt.unjudged:
            if reply.stop_reason == "model_context_window_exceeded":
                step = self._turns.note_overflow(ModelFault("overflow", "The reply ran past the context window."))
            else:
                step = judge(reply, prompt, self._setup.output)
            if step:
                return step
        if prompt.guard.stuck:
            return ev.RunEnded(
                "error_loop_detected", errors=(f"The model was stuck: {prompt.guard.stuck}.",), final=True
            )
        if prompt.guard.warning:
            return notices.notice("loop", prompt.guard.warning)
        if settings.max_turns is not None and state.ledger.prompt.turns >= settings.max_turns:
            error = f"The prompt has used all of max_turns={settings.max_turns}. Raise it and resume to go on."
            return ev.RunEnded("error_max_turns", errors=(error,))
        return await self._turns.ask()
