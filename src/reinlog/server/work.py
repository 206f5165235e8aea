"""The queue from which self-hosted workers take sessions.

A worker runs every call that it finds unanswered. So before a session is offered again, the calls with effects that
its last worker can have seen are closed as unknown.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING

from reinlog import events as ev
from reinlog.loop.state import State
from reinlog.server.keys import hashed, new_key
from reinlog.server.problems import Refused
from reinlog.server.records import Served, Work, new_id, now_ms
from reinlog.server.toolset import WORKER_TOOLS
from reinlog.tools.outcome import unknown_outcome

if TYPE_CHECKING:
    from reinlog.server.services import Services

_TO_START_MS = 60_000
_POLL_SECONDS = 0.05


class _Taken(Exception):
    pass


class WorkQueue:
    def __init__(self, services: "Services") -> None:
        self._services, self._records, self._store = services, services.records, services.store
        self._up_since = now_ms()

    async def latest(self, session_id: str) -> Work | None:
        return next(iter(await self._records.find(Work, tag=session_id, limit=1)), None)

    async def offer(self, session: Served) -> None:
        if (last := await self.latest(session.id)) and last.state != "stopped":
            return
        if last and last.started_at and await self._close_calls_of(last):
            return  # they end a run, and then this is called again
        work_id = new_id("work", session.id, last and last.id)
        await self._records.add(Work(id=work_id, environment_id=session.environment_id, session_id=session.id))

    async def _close_calls_of(self, work: Work) -> bool:
        state = State(await self._store.events(work.session_id))
        if (seen := work.saw_up_to) is None:
            await self._records.set(Work, work.id, saw_up_to=(seen := state.seq))
        text = unknown_outcome("the worker that was given the call has gone")
        lost = [
            ev.ToolAnswered(call.call.id, text, "unknown")
            for call in state.handed_out()
            if call.call.name in WORKER_TOOLS
            and call.started
            and call.started.effect != "none"
            and call.started.seq <= seen
        ]
        if lost:  # a real result that came first still wins
            await self._store.post(work.session_id, *lost)
            await self._services.sessions.wake(work.session_id)
        return bool(lost)

    def _queued(self, environment_id: str) -> AsyncGenerator[tuple[int, Work], None]:
        return self._records.scan(Work, parent=environment_id, states=["queued"], newest_first=False)

    async def poll(self, environment_id: str, block_ms: int, reclaim_ms: int) -> tuple[Work, str] | None:
        """An item, with the token that its worker is to use."""
        deadline = asyncio.get_running_loop().time() + block_ms / 1000
        while True:
            async with aclosing(self._queued(environment_id)) as queued:
                async for _, work in queued:
                    with suppress(_Taken, Refused):
                        return await self._deliver(work, reclaim_ms)
            if asyncio.get_running_loop().time() + _POLL_SECONDS > deadline:
                return None
            await asyncio.sleep(_POLL_SECONDS)

    async def _deliver(self, found: Work, reclaim_ms: int) -> tuple[Work, str]:
        token = new_key(found.id)

        def deliver(work: Work) -> None:
            if work.state != "queued" or (work.delivered_at or 0) + reclaim_ms > now_ms():
                raise _Taken
            work.delivered_at, work.token_hash = now_ms(), hashed(token)

        deliver(found)
        return await self._records.change(Work, found.id, deliver), token

    async def acknowledge(self, work_id: str) -> Work:
        def acknowledge(work: Work) -> None:
            if work.state not in ("queued", "starting"):
                raise Refused(409, f"The work item is {work.state}.")
            work.state, work.acknowledged_at = "starting", now_ms()

        return await self._records.change(Work, work_id, acknowledge)

    async def beat(self, work_id: str, check: Callable[[Work], object], ttl: int | None) -> Work:
        def beat(work: Work) -> None:
            if work.state not in ("stopping", "stopped"):
                check(work)
                work.state, work.ttl_seconds = "active", ttl or work.ttl_seconds
                work.heartbeat_at = max(now_ms(), (work.heartbeat_at or 0) + 1)  # each is also a version
                work.started_at = work.started_at or work.heartbeat_at

        return await self._records.change(Work, work_id, beat)

    async def stop(self, work_id: str, *, force: bool, only_if_lapsed: bool = False) -> Work:
        def stop(work: Work) -> None:
            if work.state == "stopped" or (only_if_lapsed and not self._has_lapsed(work)):
                raise Refused(409, "The work item has already stopped.")
            work.stop_requested_at = work.stop_requested_at or now_ms()
            work.state = "stopped" if force or not work.started_at else "stopping"
            work.stopped_at = now_ms() if work.state == "stopped" else None

        work = await self._records.change(Work, work_id, stop)
        if work.state == "stopped":
            self._services.hub.announce(work.session_id)  # so that its stream finds out
            if (session := await self._records.get(Served, work.session_id)) and session.is_running:
                await self.offer(session)
            elif work.started_at:
                await self._close_calls_of(work)
        return work

    def _has_lapsed(self, work: Work) -> bool:
        last, allowed = (
            (work.heartbeat_at, work.ttl_seconds * 1000) if work.heartbeat_at else (work.acknowledged_at, _TO_START_MS)
        )
        return max(last or 0, self._up_since) + allowed < now_ms()  # a worker cannot reach a server that is down

    async def reclaim(self) -> None:
        for work in await self._records.find(Work, states=["starting", "active", "stopping"]):
            if self._has_lapsed(work):
                with suppress(Refused):
                    await self.stop(work.id, force=True, only_if_lapsed=True)
