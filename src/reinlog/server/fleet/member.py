"""A server that keeps no state: it posts mail, and tells Temporal that the session has some."""

import asyncio
import logging
from datetime import timedelta

from temporalio.client import Client
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from reinlog.errors import ConfigError
from reinlog.journal.postgres import Postgres
from reinlog.server.fleet.relay import Relay
from reinlog.server.fleet.workflows import CHORES, SILENCE, SessionWorkflow
from reinlog.server.services import Services
from reinlog.text import one_line

log = logging.getLogger("reinlog.server")
_PATIENCE = timedelta(seconds=3)
_OPEN = "WorkflowType = 'reinlog-session' AND ExecutionStatus = 'Running'"


class TemporalQueue:
    client: Client
    is_draining = False

    async def connect(self, address: str, key: str | None) -> None:
        host, _, namespace = address.removeprefix("tls://").partition("/")
        # Temporal's core would write its warnings to stdout, and stop for good if that is a pipe which nobody reads.
        logs = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio.core")))
        runtime = Runtime(telemetry=TelemetryConfig(logging=logs))
        try:
            is_secure = bool(key) or address.startswith("tls://")
            self.client = await Client.connect(
                host, namespace=namespace or "default", api_key=key or None, tls=is_secure, runtime=runtime
            )
            await self.client.count_workflows(_OPEN, rpc_timeout=10 * _PATIENCE)
        except (RuntimeError, ValueError, RPCError) as error:
            raise ConfigError(f"Cannot use Temporal at {address}: {one_line(str(error), 300)}") from None

    async def wake(self, session_id: str) -> None:
        try:
            await self.client.start_workflow(
                SessionWorkflow.run,
                session_id,
                id=session_id,
                task_queue=CHORES,
                start_signal="wake",
                task_timeout=SILENCE,
                rpc_timeout=_PATIENCE,
            )
        except RPCError as error:  # the mail is in the store, where a chore finds it
            log.warning("Session %s waits until Temporal is back: %s", session_id, error)

    async def unknown(self, ids: list[str]) -> list[str]:
        known = {one.id async for one in self.client.list_workflows(_OPEN)} if ids else set()
        return [one for one in ids if one not in known]

    async def drain(self, seconds: float) -> None:
        self.is_draining = True


class Member(Services):
    hub: Relay
    queue: TemporalQueue

    def _make_hub(self) -> Relay:
        if not isinstance(self.backend, Postgres):
            raise ConfigError("--temporal needs a postgresql:// store, or a redis:// one with such --records.")
        if self.options.records and "://" not in str(self.store.location):
            raise ConfigError("--temporal needs a store that every machine can reach, and this one is a file.")
        return Relay(self.store, self.backend)

    def _make_queue(self) -> TemporalQueue:
        return TemporalQueue()

    async def open(self) -> None:
        await self.queue.connect(self.options.temporal or "", self.options.temporal_key)
        await super().open()

    async def start(self) -> None:
        self._chores = [asyncio.create_task(self.hub.listen())]

    async def aclose(self) -> None:
        await self.hub.flush()
        await super().aclose()
