"""The loop: fold the journal into state, decide the next step, record the intent, act, record the outcome.

Nothing here knows whether it is starting or resuming. A crash leaves a journal, and the same decisions follow
from it.
"""

import asyncio
import os
import time
from contextlib import suppress
from typing import Any

from reinlog import events as ev
from reinlog.budget.money import to_dollars
from reinlog.errors import SessionError, StoreError
from reinlog.journal import Store
from reinlog.loop import notices
from reinlog.loop.calls import RESULT_CHARACTERS, Dispatcher
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.inbox import Mailbox
from reinlog.loop.recall import Recollection
from reinlog.loop.report import build_result
from reinlog.loop.session import Listener, Session
from reinlog.loop.setup import Setup
from reinlog.loop.state import State
from reinlog.loop.turns import Step, Turns
from reinlog.loop.verdict import failure, judge
from reinlog.memory.erasure import erase_orphans
from reinlog.models.faults import ModelFault
from reinlog.result import Result
from reinlog.tools.attachments import Prepared

ENDINGS_THAT_MAIL_PUTS_OFF = ("success", "requires_action")


async def run_session(
    setup: Setup,
    store: Store,
    session_id: str,
    message: list[Prepared] | None,
    *,
    user: str | None,
    deps: Any,
    listener: Listener | None,
    asked_ns: int,
) -> Result:
    """Own the session for one run. Without a message, go on with its unfinished prompt."""
    settings, mailbox = setup.settings, Mailbox(store, session_id, asked_ns)
    lease = await store.claim(
        session_id,
        user=user,
        agent=settings.name,
        create=bool(message),
        wait=settings.busy_timeout,
        on_mail=mailbox.ring,
    )
    try:
        with suppress(StoreError):  # the claim may have deleted expired sessions; a later run tries again
            await erase_orphans(store)
        session = Session(store, lease, State(await store.events(session_id)), setup.redact, listener)
        session.ttl_ms = setup.ttl_ms
        return await Run(session, setup, mailbox, deps).run(message, user)
    finally:
        mailbox.close()
        with suppress(StoreError):  # the lease then ends with this process
            await store.release(lease)


class Run:
    def __init__(self, session: Session, setup: Setup, mailbox: Mailbox, deps: Any) -> None:
        self._session, self._state, self._setup, self._mailbox = session, session.state, setup, mailbox
        self._hooks = HookPoints(session, setup.hooks)
        self._memory = Recollection(session, setup, setup.settings.memory) if setup.settings.memory else None
        self._calls = Dispatcher(session, setup, self._hooks, self._memory, deps)
        self._turns = Turns(session, setup, self._hooks)

    async def run(self, message: list[Prepared] | None, user: str | None) -> Result:
        session, state, started = self._session, self._state, time.monotonic()
        if not message and state.is_finished and not await self._mailbox.holds_a_message():
            if not state.prompt.ending:
                raise SessionError(f"Session {session.id!r} has no prompt to resume. Give it one.")
            return build_result(session.id, state, state.prompt.ending, self._setup.output)
        try:
            if not state.seq:
                session.record(ev.SessionStarted(os.urandom(16).hex(), user, self._setup.settings.name))
            if self._memory:
                await self._memory.link()
            if refusal := await self._open(message):
                await session.commit()
                return build_result(session.id, State(), failure(refusal), None)
            ending = await self._drive()
            ending.result = (state.prompt.findings or None) if ending.result is None else ending.result
            if self._memory and ending.subtype != "requires_action":
                await self._memory.index(ending)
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
        finally:
            await self.close()
        return build_result(session.id, state, ending, self._setup.output)

    async def close(self) -> None:
        await self._calls.scratch.remove()

    def _begin(self) -> None:
        session, state, setup = self._session, self._state, self._setup
        if request := state.ledger.open:
            message, worst = "The process ended before the reply was saved.", request.reserved_usd or ev.ZERO
            session.record(ev.ModelFailed("crash", message, lost=True, unconfirmed_usd=worst))
        cap, session_cap = (None if pico is None else to_dollars(pico) for pico in setup.caps)
        session.record(
            ev.RunStarted(cap, session_cap, setup.settings.max_turns, setup.model.tariff.window, setup.origin)
        )

    async def _open(self, message: list[Prepared] | None) -> str | None:
        """Start a prompt or resume one. If a hook blocks the message, do neither and say why."""
        session, is_resume = self._session, not message and not self._state.is_finished
        own = await self._hooks.submit(ev.UserMessage(*await session.keep(message))) if message else []
        if isinstance(own, str):
            return own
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
        self._begin()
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

    def _record(self, events: list[ev.JournalEvent]) -> None:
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
        state, prompt, settings = self._state, self._state.prompt, self._setup.settings
        if prompt.cancelled:
            self._calls.close_all("the run was cancelled")
            return failure("The run was cancelled.")
        if prompt.halted:
            self._calls.close_all("a hook ended the run")
            return failure(f"The run was ended by {prompt.halted}", final=True)
        if state.open:
            self._calls.result_limit = min(RESULT_CHARACTERS, self._turns.context_limit)
            return None if await self._calls.run_next() else ev.RunEnded("requires_action")
        if reply := prompt.unjudged:
            if reply.stop_reason == "model_context_window_exceeded":
                step = self._turns.note_overflow(ModelFault("overflow", "The reply ran past the context window."))
            else:
                step = judge(reply, prompt, self._setup.output)
            if isinstance(step, ev.RunEnded) and step.subtype == "success":
                return await self._hooks.before_stop(step)
            if reply.stop_reason == "refusal":
                self._turns.refusals.withhold_unseen()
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
        if self._memory and prompt.unrecalled and self._setup.recalls:
            self._session.record(await self._memory.recall())
        return await self._turns.ask()
