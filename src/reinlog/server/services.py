"""The server's parts, and the chores that keep them going."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from reinlog.errors import ConfigError, ReinlogError
from reinlog.journal import open_backend, open_store
from reinlog.journal.location import locate
from reinlog.journal.resources import Resources
from reinlog.journal.sql import SqlStore
from reinlog.server.agents import Agents
from reinlog.server.api.transcripts import Transcripts
from reinlog.server.catalogue import Catalogue
from reinlog.server.conductor import advance
from reinlog.server.hub import Hub
from reinlog.server.keys import Keys
from reinlog.server.limits import MAX_LARGE_BODIES
from reinlog.server.metrics import Metrics
from reinlog.server.options import Options
from reinlog.server.queue import Queue, RunQueue
from reinlog.server.records import Environment, Records, Served
from reinlog.server.schedules import DEFAULT_ENVIRONMENT, Schedules
from reinlog.server.sessions import Sessions
from reinlog.server.webhooks import Webhooks
from reinlog.server.work import WorkQueue
from reinlog.server.workspaces import Workspaces

log = logging.getLogger("reinlog.server")
CLOUD = {"type": "cloud", "networking": {"type": "unrestricted"}}


class Services:
    serves_clients = True

    def __init__(self, options: Options) -> None:
        self.options, self.store = options, open_store(options.store)
        if isinstance(self.store, SqlStore) and not options.records:
            self.backend = self.store.backend
        else:
            self.backend = open_backend(locate(options.records or options.store))
        self.resources, self.metrics = Resources(self.backend), Metrics()
        self.records, self.hub = Records(self.resources), self._make_hub()
        self.webhooks = Webhooks(self.records, options.webhook_url, options.webhook_secret)
        self.keys, self.agents = Keys(self.records), Agents(self.records)
        folder = (options.workspaces or self.backend.folder / "workspaces").resolve()
        self.workspaces, self.transcripts = Workspaces(folder, self.backend.location), Transcripts(self.store)
        self.catalogue = Catalogue(options, self.workspaces)
        self.sessions, self.work, self.schedules = Sessions(self), WorkQueue(self), Schedules(self)
        self.queue = self._make_queue()
        self.metrics.gauge("streams_open", "Event streams.", lambda: self.hub.count)
        self._chores: list[asyncio.Task[None]] = []
        self.large_bodies = asyncio.Semaphore(MAX_LARGE_BODIES)
        self.should_stop, self.has_failed = asyncio.Event(), False

    def _make_hub(self) -> Hub:
        return Hub(self.store)

    def _make_queue(self) -> Queue:
        queue = RunQueue(partial(advance, self), self.store, self.options.max_runs)
        self.metrics.gauge("runs_active", "Runs under way.", lambda: len(queue.running))
        self.metrics.gauge("runs_queued", "Runs that wait for their turn.", lambda: len(queue.waiting))
        return queue

    async def open(self) -> None:
        """Raises for whatever is wrong with the store or the agent files."""
        await self.store.open()
        await self.backend.connect(create=True)
        try:
            self.workspaces.prepare()
        except OSError as error:
            raise ConfigError(f"Cannot use {self.workspaces.root} for workspaces: {error.strerror}.") from None
        await self.records.add(Environment(id=DEFAULT_ENVIRONMENT, name="default", config=CLOUD))
        files = {}
        for agent_id in self.catalogue.files:
            async with self.catalogue.agent(agent_id, {}, CLOUD) as files[agent_id]:
                await files[agent_id].prepare()
        await self.agents.register(files)
        await self.schedules.register_files()

    async def start(self) -> None:
        await self.wake_unfinished()
        chores = [self.notice_mail, self.work.reclaim, self.schedules.fire_due, self.webhooks.send_due]
        self._chores = [asyncio.create_task(_repeat(chore, 0.5)) for chore in chores]
        self._chores.append(asyncio.create_task(_repeat(self.sessions.sweep, 3600)))

    async def wake_unfinished(self) -> None:
        """Go on with whatever the last process left."""
        unfinished = [one.id for one in await self.records.find(Served, states=["running"], newest_first=False)]
        with_mail = await self.records.get_many(Served, await self.store.with_mail())
        for session_id in await self.queue.unknown([*dict.fromkeys([*unfinished, *with_mail])]):
            await self.queue.wake(session_id)

    async def notice_mail(self) -> None:
        """Such as from `reinlog approve`."""
        served = await self.records.get_many(Served, await self.store.with_mail())
        ready = [one.id for one in served.values() if not one.is_stalled and not one.archived_at]
        for session_id in await self.queue.unknown(ready):
            await self.queue.wake(session_id)

    async def drain(self) -> None:
        await self.queue.drain(self.options.drain_seconds)
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        self.hub.close()

    async def aclose(self) -> None:
        await self.catalogue.close()
        await self.store.close()
        await self.backend.close()


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds + (0 if await attempt(chore) else 5))


async def attempt(chore: Callable[[], Awaitable[None]]) -> bool:
    try:
        await chore()
    except Exception as error:
        log.error("%s failed: %s", chore.__name__, error, exc_info=not isinstance(error, ReinlogError))
        return False
    return True
