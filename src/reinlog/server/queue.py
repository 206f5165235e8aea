"""Running sessions in this process: so many at once, and the rest in the order in which they came."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from reinlog.errors import ReinlogError
from reinlog.events import RestartRequested
from reinlog.journal import Store

log = logging.getLogger("reinlog.server")
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


class Queue(Protocol):
    is_draining: bool

    async def wake(self, session_id: str) -> None: ...

    async def unknown(self, ids: list[str]) -> list[str]:
        """Those that neither run nor wait to."""

    async def drain(self, seconds: float) -> None: ...


class RunQueue:
    def __init__(self, advance: Callable[[str], Awaitable[bool]], store: Store, most: int) -> None:
        self._advance, self._store, self._most = advance, store, most
        self.waiting: dict[str, None] = {}
        self.running: dict[str, asyncio.Task[None]] = {}
        self._woken: set[str] = set()  # while they ran
        self._pauses: dict[str, float] = {}
        self.is_draining = False

    async def wake(self, session_id: str) -> None:
        self._enqueue(session_id)

    def _enqueue(self, session_id: str) -> None:
        if session_id in self.running:
            self._woken.add(session_id)
        else:
            self.waiting[session_id] = None
            self._start_some()

    async def unknown(self, ids: list[str]) -> list[str]:
        return [one for one in ids if not (one in self.running or one in self.waiting or one in self._pauses)]

    def _start_some(self) -> None:
        while self.waiting and len(self.running) < self._most and not self.is_draining:
            del self.waiting[session_id := next(iter(self.waiting))]
            self.running[session_id] = asyncio.create_task(self._run(session_id))

    async def _run(self, session_id: str) -> None:
        has_more = False
        try:
            has_more = await self._advance(session_id)
            self._pauses.pop(session_id, None)
        except Exception as error:  # a full disk, say. What was accepted is still in the store.
            pause = self._pauses[session_id] = min(2 * self._pauses.get(session_id, _FIRST_PAUSE / 2), _LONGEST_PAUSE)
            is_a_bug = not isinstance(error, ReinlogError)
            log.error("Session %s is tried again in %g s: %s", session_id, pause, error, exc_info=is_a_bug)
            asyncio.get_running_loop().call_later(pause, self._enqueue, session_id)
        finally:
            del self.running[session_id]
            if has_more or session_id in self._woken:
                self._woken.discard(session_id)
                self.waiting[session_id] = None
            self._start_some()

    async def drain(self, seconds: float) -> None:
        self.is_draining = True
        await wind_down(self.running, self._store, seconds)


async def wind_down(running: Mapping[str, asyncio.Task[Any]], store: Store, seconds: float) -> None:
    """Runs get half the time to finish, and the rest to end their step. Another process goes on with them."""

    async def wait(timeout: float | None) -> None:
        if running:
            await asyncio.wait(running.values(), timeout=timeout)

    await wait(seconds / 2)
    for session_id in list(running):
        with suppress(ReinlogError):
            await store.post(session_id, RestartRequested())
    await wait(seconds / 2)
    for task in running.values():
        task.cancel()
    await wait(None)
