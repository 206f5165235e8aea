"""Taking turns at a session, and watching the inboxes of those that this process runs. Every store does it alike."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from reinlog.errors import SessionBusyError, SessionError, StaleOwnerError, StoreError
from reinlog.events import Mail, UserMessage
from reinlog.journal.store import Lease

MOST_MAIL = 1_000
MOST_MAIL_CHARACTERS = 30_000_000
_MAIL_POLL_SECONDS = 0.1
_CLAIM_POLL_SECONDS = 0.02
_RELEASE_RETRY_SECONDS = 0.5


class Claim(NamedTuple):
    lease: Lease  # its key and epoch are set once it is granted
    user: str | None
    agent: str | None
    create: bool
    parent: Lease | None


def taken_over(session_id: str) -> StaleOwnerError:
    return StaleOwnerError(f"Another run has taken over session {session_id!r}.")


def no_session(session_id: str, store: object) -> SessionError:
    return SessionError(f"There is no session {session_id!r:.300} in {store}.")


def only_with_parent(session_id: str, parent: str | None, what: str) -> SessionError:
    return SessionError(f"Session {session_id!r} is a child of {parent!r}, and {what} only with it.")


def of_another_user(session_id: str) -> SessionError:
    return SessionError(f"Session {session_id!r} belongs to another user. Pass the user that started it.")


def still_running(session_id: str) -> SessionBusyError:
    return SessionBusyError(f"Session {session_id!r} is running. Cancel it first.")


def no_content(session_id: str, digest: str) -> StoreError:
    return StoreError(f"Session {session_id!r} has no stored content {digest[:12]}.")


def _check_room(session_id: str, waiting: Sequence[Mail], mail: Sequence[Mail]) -> None:
    """Each kind is counted apart, so that messages never keep out a cancel or a decision."""
    everything = [*waiting, *mail]
    characters = sum(len(one.text) for one in everything if isinstance(one, UserMessage))
    for kind in set(map(type, mail)):
        is_too_long = kind is UserMessage and characters > MOST_MAIL_CHARACTERS
        if is_too_long or sum(type(one) is kind for one in everything) > MOST_MAIL:
            raise SessionBusyError(
                f"The inbox of session {session_id!r} is full ({MOST_MAIL:,} messages or "
                f"{MOST_MAIL_CHARACTERS:,} characters), so this was not recorded. Let a run read what is waiting."
            )


class Leases(ABC):
    def __init__(self) -> None:
        self._leases: dict[str, tuple[Lease, asyncio.AbstractEventLoop]] = {}
        self._queues: dict[str, list[Lease]] = {}
        self._watchers: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}
        self._unreleased: set[Lease] = set()  # while the store was down. Other processes take them for running.
        self._releasing: asyncio.Task[None] | None = None

    @abstractmethod
    async def _take(self, claim: Claim) -> bool:
        """False if another process that is alive owns it."""

    @abstractmethod
    async def _give_up(self, lease: Lease) -> None: ...

    @abstractmethod
    async def with_mail(self) -> list[str]: ...

    @abstractmethod
    async def inbox(self, session_id: str) -> list[tuple[int, Mail]]: ...

    @abstractmethod
    async def _post(self, session_id: str, mail: Sequence[Mail], blobs: Sequence[bytes]) -> None: ...

    async def post(self, session_id: str, *mail: Mail, blobs: Sequence[bytes] = ()) -> None:
        _check_room(session_id, [one for _, one in await self.inbox(session_id)], mail)
        await self._post(session_id, mail, blobs)
        self._announce_mail(session_id)

    def _runs_here(self, session_id: str) -> bool:
        return session_id in self._leases or any(lease.epoch for lease in self._queues.get(session_id, ())[:1])

    async def claim(
        self,
        session_id: str,
        *,
        user: str | None,
        agent: str | None,
        create: bool,
        wait: float,
        on_mail: Callable[[], object],
        parent: Lease | None = None,
    ) -> Lease:
        loop, lease = asyncio.get_running_loop(), Lease(session_id, 0, 0, on_mail)
        # Runs in this process take their turns in the order in which they came.
        queue, claim = self._queues.setdefault(session_id, []), Claim(lease, user, agent, create, parent)
        queue.append(lease)
        self._release_later()  # the event loop that was trying may have ended
        try:
            deadline = loop.time() + wait
            while queue[0] is not lease or not await self._take(claim):
                if loop.time() >= deadline:
                    raise SessionBusyError(
                        f"Session {session_id!r} was still busy with another run after {wait:g} seconds, so this "
                        "prompt was not recorded. Try again, raise busy_timeout, or use send() to reach that run."
                    )
                await asyncio.sleep(_CLAIM_POLL_SECONDS)
            self._leases[session_id] = lease, loop
        except asyncio.CancelledError:
            if lease.epoch:
                with suppress(StoreError):
                    await self._give_up(lease)
            raise
        finally:
            queue.remove(lease)
            if not queue:
                self._queues.pop(session_id, None)
        if loop not in self._watchers:
            self._watchers[loop] = loop.create_task(self._watch_inbox())
        return lease

    async def release(self, lease: Lease) -> None:
        try:
            await self._give_up(lease)
        except StoreError:
            self._unreleased.add(lease)
            self._release_later()
            raise
        finally:
            _, loop = self._leases.pop(lease.session_id)
            if not any(other is loop for _, other in list(self._leases.values())):
                self._watchers.pop(loop).cancel()

    def _release_later(self) -> None:
        async def keep_trying() -> None:
            while self._unreleased:
                with suppress(StoreError):
                    await self._give_up(lease := next(iter(self._unreleased)))
                    self._unreleased.discard(lease)
                    continue
                await asyncio.sleep(_RELEASE_RETRY_SECONDS)

        if self._unreleased and (self._releasing is None or self._releasing.done()):
            self._releasing = asyncio.create_task(keep_trying())

    async def close(self) -> None:
        self._unreleased.clear()  # they end with the connection

    async def _watch_inbox(self) -> None:
        """Notice mail from other processes, with one query for all the sessions that run here."""
        while True:
            await asyncio.sleep(_MAIL_POLL_SECONDS)
            with suppress(StoreError):  # the runs themselves report a failing store
                for session_id in await self.with_mail():
                    self._announce_mail(session_id)

    def _announce_mail(self, session_id: str) -> None:
        if held := self._leases.get(session_id):
            lease, loop = held
            loop.call_soon_threadsafe(lease.on_mail)
