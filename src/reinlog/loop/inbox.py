"""Input from outside a run: messages, decisions and cancels, which reach the owner through the store."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from reinlog.errors import SessionError, StoreError
from reinlog.events import ApprovalDecided, CancelRequested, Mail, RestartRequested, UserMessage
from reinlog.journal import Store
from reinlog.loop.reports import child_state


class Mailbox:
    """The owner's end of the inbox."""

    def __init__(self, store: Store, session_id: str, asked_ns: int) -> None:
        self._store, self._session_id, self._asked_ns = store, session_id, asked_ns
        self.taken = 0  # the last inbox id that the run has dealt with
        self._scope: asyncio.Timeout | None = None
        self._peeking: asyncio.Task[None] | None = None
        self.has_rung = False
        self.root: Mailbox | None = None  # for a child session

    def ring(self) -> None:
        self.has_rung = True
        if self._scope and (self._peeking is None or self._peeking.done()):
            self._peeking = asyncio.create_task(self._interrupt_on_cancel())

    async def collect(self, *, has_work: bool, everything: bool = False) -> list[tuple[int, Mail]]:
        """Up to a cancel that has work to end. What was sent after that is for the next run."""
        self.has_rung = False
        mail = await self._uncollected()
        for count, (_, item) in enumerate(() if everything else mail, 1):
            has_work |= isinstance(item, UserMessage)
            if has_work and isinstance(item, CancelRequested) and not self.is_stale(item):
                return mail[:count]
        return mail

    def is_stale(self, item: Mail) -> bool:
        """A cancel from before this run was asked for was meant for another."""
        return isinstance(item, CancelRequested) and item.sent_ns < self._asked_ns

    async def root_wants_restart(self) -> bool:
        """The root cannot read its mail until its children have stopped, so they look for it."""
        mail = await self.root._uncollected() if self.root and self.root.has_rung else ()
        return any(isinstance(item, RestartRequested) for _, item in mail)

    async def _uncollected(self) -> list[tuple[int, Mail]]:
        return [entry for entry in await self._store.inbox(self._session_id) if entry[0] > self.taken]

    async def _interrupt_on_cancel(self) -> None:
        with suppress(StoreError):
            is_cancelled = any(
                isinstance(item, CancelRequested) and not self.is_stale(item) for _, item in await self._uncollected()
            )
            if is_cancelled and self._scope and not self._scope.expired():
                self._scope.reschedule(0)

    @asynccontextmanager
    async def interrupted_by_cancel(self) -> AsyncIterator[None]:
        """A cancel in the inbox ends the block early. A timeout is asyncio's way to cancel only a block."""
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if not (self._scope and self._scope.expired()):
                raise
        finally:
            self._scope = None

    def close(self) -> None:
        if self._peeking:
            self._peeking.cancel()


async def cancel(store: Store, session_id: str) -> None:
    await store.post(session_id, CancelRequested(time.time_ns()))


async def decide(store: Store, session_id: str, call_id: str | None, *, approved: bool, reason: str = "") -> str:
    """Post a person's decision on a waiting call, or on one with an unknown outcome. Returns the call's id."""
    call_id, below = await find_question(store, session_id, call_id)
    for target, known_as in (below | {session_id: call_id}).items():
        await store.post(target, ApprovalDecided(known_as, approved, reason))
    return call_id


async def find_question(store: Store, session_id: str, call_id: str | None) -> tuple[str, dict[str, str]]:
    """The call's id, and its id in each child that must be told, the deepest first.

    The session itself is told last, so that a run which is under way goes back to that child.
    """
    is_running = (await store.session(session_id)).status == "running"
    questions = [question async for question in _questions(store, session_id, "", is_running=is_running)]
    by_name = {question.name: question for question in questions}  # a child's own account of its call comes last
    likely = [name for name, question in by_name.items() if question.is_waiting] or list(by_name)
    if call_id is None and len(likely) == 1:
        call_id = likely[0]
    if call_id is None or call_id not in by_name:
        choices = f"These do: {', '.join(by_name)}." if by_name else "No call does."
        problem = f"Call {call_id!r} needs no decision" if call_id else "Name the call that needs a decision"
        raise SessionError(f"{problem} in session {session_id!r}. {choices}")
    below = (question for question in reversed(questions) if question.session_id != session_id)
    return call_id, {question.session_id: question.call_id for question in below if question.name == call_id}


class _Question(NamedTuple):
    name: str  # as a person gives it
    session_id: str
    call_id: str
    is_waiting: bool


async def _questions(store: Store, session_id: str, prefix: str, *, is_running: bool) -> AsyncIterator[_Question]:
    state = await child_state(store, session_id)
    for _, item in await store.inbox(session_id):
        if isinstance(item, ApprovalDecided):
            state.apply(item)
    waiting = [call.call.id for call in state.waiting()]
    cut = [] if is_running else [call.call.id for call in state.open.values() if call.may_have_acted]
    for key in [*waiting, *state.unresolved.values(), *cut]:
        yield _Question(prefix + key if key in state.calls else key, session_id, key, key in waiting)
    for child in state.awaited_children():
        async for question in _questions(store, child.start.child, f"{child.start.child}/", is_running=is_running):
            yield question
