"""Starting deployments' sessions, on request and by cron.

A tick's run and session have ids that follow from the tick, so it fires once however often it is tried.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from itertools import islice
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct

from reinlog.agent_file import naming, read_table
from reinlog.budget.given import read_cap
from reinlog.budget.money import to_dollars
from reinlog.checks import convert_setting
from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.server.api.content import first_delivery
from reinlog.server.problems import Overlap, Refused
from reinlog.server.records import AgentRecord, Cron, Deployment, DeploymentRun, Environment, Served, new_id, now_ms

if TYPE_CHECKING:
    from reinlog.server.services import Services

log = logging.getLogger("reinlog.server")
DEFAULT_ENVIRONMENT = "env_default"
_FULL_LOOK_MS = 600_000
_MOST_CRON_CHARACTERS = 256


class _InAFile(Struct, forbid_unknown_fields=True):
    cron: str
    timezone: str
    prompt: str
    name: str | None = None
    user: str | None = None
    environment: str = DEFAULT_ENVIRONMENT
    max_session_usd: float | None = None


def ticks(cron: Cron, after_ms: int) -> Iterator[int]:
    for tick in CronSim(cron.expression, datetime.fromtimestamp(after_ms // 1000, ZoneInfo(cron.timezone))):
        if (at := int(tick.timestamp() * 1000)) > after_ms:  # not the first 01:30 again, in an hour that comes twice
            yield at


def next_tick(cron: Cron | None, after_ms: int) -> int | None:
    return next(ticks(cron, after_ms), None) if cron else None


def upcoming(deployment: Deployment) -> list[int]:
    is_on = not deployment.paused_by and not deployment.archived_at
    return list(islice(ticks(deployment.cron, now_ms()), 5)) if deployment.cron and is_on else []


def checked(cron: Cron) -> Cron:
    try:
        ZoneInfo(cron.timezone)
    except (KeyError, ValueError, OSError):
        raise ConfigError(f"schedule: {cron.timezone!r:.80} is not a time zone such as Asia/Ho_Chi_Minh.") from None
    try:
        if len(cron.expression) > _MOST_CRON_CHARACTERS:
            raise CronSimError(f"It can have {_MOST_CRON_CHARACTERS} characters")
        if len(cron.expression.split()) != 5 or next_tick(cron, now_ms()) is None:
            raise CronSimError("It needs five fields, and must come round some day")
    except CronSimError as error:
        raise ConfigError(f"schedule: {cron.expression!r:.80} is not a cron expression. {error}.") from None
    return cron


def set_cron(deployment: Deployment, cron: Cron | None) -> None:
    """An unchanged schedule keeps a tick that is due."""
    if cron != deployment.cron:
        deployment.cron = checked(cron) if cron else None
        deployment.next_at = next_tick(cron, now_ms())


def _mind_the_clock(deployment: Deployment) -> None:
    """After it was set back. Ticks that have fired stay fired."""
    if deployment.updated_at > (now := now_ms()):
        deployment.next_at = next_tick(deployment.cron, now)


class Schedules:
    def __init__(self, services: "Services") -> None:
        self._services, self._records = services, services.records
        self._last_look = self._last_full_look = 0

    async def register_files(self) -> None:
        served = set()
        for agent_id, (path, _, _) in self._services.catalogue.files.items():
            with naming(path):
                agent = await self._records.need(AgentRecord, agent_id)
                for number, entry in enumerate(
                    convert_setting("schedules", read_table(path).get("schedules", []), list[_InAFile]), 1
                ):
                    name = entry.name or f"{agent.spec['name']} {number}"
                    if (deployment_id := new_id("depl", agent_id, name)) in served:
                        raise ConfigError(f"schedules: two are named {name!r}.")
                    served.add(deployment_id)
                    await self._register(deployment_id, name, agent, entry)
        async for _, known in self._records.scan(Deployment, states=["active", "paused"]):
            if known.is_from_file and known.id not in served:
                await self._records.set(Deployment, known.id, archived_at=now_ms(), cron=None, next_at=None)

    async def _register(self, deployment_id: str, name: str, agent: AgentRecord, entry: _InAFile) -> None:
        if await self._records.get(Environment, entry.environment) is None:
            raise ConfigError(f"schedules: there is no environment {entry.environment!r}.")
        events = [{"type": "user.message", "content": [{"type": "text", "text": entry.prompt}]}]
        await first_delivery(events)
        cap, cron = read_cap("max_session_usd", entry.max_session_usd), checked(Cron(entry.cron, entry.timezone))
        budget: Decimal | None = None if cap is None else to_dollars(cap)
        given: Json = {"agent_version": agent.version, "environment_id": entry.environment, "initial_events": events}

        def update(deployment: Deployment) -> None:
            set_cron(deployment, cron)
            for key, value in given.items():
                setattr(deployment, key, value)
            deployment.budget_usd, deployment.archived_at = budget, None
            deployment.metadata = {"user": entry.user} if entry.user else {}

        await self._records.add(Deployment(id=deployment_id, name=name, agent_id=agent.id, is_from_file=True, **given))
        await self._records.change(Deployment, deployment_id, update)

    async def pause(self, deployment_id: str, by: str = "manual") -> Deployment:
        return await self._records.set(Deployment, deployment_id, paused_by=by)

    async def unpause(self, deployment_id: str) -> Deployment:
        def unpause(deployment: Deployment) -> None:
            if deployment.paused_by:  # ticks during a pause were not missed
                deployment.paused_by, deployment.next_at = None, next_tick(deployment.cron, now_ms())

        return await self._records.change(Deployment, deployment_id, unpause)

    async def fire_due(self) -> None:
        now = now_ms()
        # Those that are not due matter only if a clock was set back, here or on another machine.
        is_full = now < self._last_look or now > self._last_full_look + _FULL_LOOK_MS
        self._last_look, self._last_full_look = now, now if is_full else self._last_full_look
        async for _, one in self._records.scan(Deployment, states=["active"], number_up_to=None if is_full else now):
            if one.next_at is not None and one.next_at <= now:
                with suppress(Overlap):  # the tick stays due
                    await self._start(one, one.next_at)
                    await self._move_on(one.id, one.next_at)
            elif one.next_at is not None and one.updated_at > now:
                await self._records.change(Deployment, one.id, _mind_the_clock)

    async def _move_on(self, deployment_id: str, due: int) -> None:
        """From now, so that one run stands for all the ticks that were missed."""

        def move_on(deployment: Deployment) -> None:
            if deployment.next_at == due:
                deployment.last_run_at, deployment.next_at = now_ms(), next_tick(deployment.cron, max(now_ms(), due))

        await self._records.change(Deployment, deployment_id, move_on)

    async def run_now(self, deployment: Deployment) -> DeploymentRun:
        return await self._start(deployment, None)

    async def _start(self, deployment: Deployment, tick: int | None) -> DeploymentRun:
        """Raises Overlap."""
        run_id = new_id("drun") if tick is None else new_id("drun", deployment.id, tick)
        if known := await self._records.get(DeploymentRun, run_id):
            return known
        running, session_id = (
            await self._records.find(Served, tag=deployment.id, states=["running"]),
            new_id("sesn", run_id),
        )
        if any(one.id != session_id for one in running):
            raise Overlap
        agent: Json = {"agent_id": deployment.agent_id, "agent_version": deployment.agent_version}
        run = DeploymentRun(id=run_id, deployment_id=deployment.id, scheduled_at=tick, **agent)
        run.error = await self._obstacle(deployment)
        if run.error and tick is not None:
            await self.pause(deployment.id, run.error[0])
        elif not run.error:
            try:
                run.session_id = await self._start_session(deployment, session_id)
            except Overlap:
                raise
            except (ConfigError, Refused) as error:
                run.error = "session_creation_rejected_error", str(error)
        if run.error:
            log.warning("The deployment %s did not start: %s", deployment.id, run.error[1])
            await self._services.webhooks.add(
                {"type": "deployment_run.failed", "id": run_id, "deployment_run_id": run_id}
            )
        await self._records.add(run)
        return run

    async def _obstacle(self, deployment: Deployment) -> tuple[str, str] | None:
        if (environment := await self._records.get(Environment, deployment.environment_id)) is None:
            return "environment_not_found_error", "Its environment has been deleted."
        if environment.archived_at:
            return "environment_archived_error", "Its environment is archived."
        if (await self._records.need(AgentRecord, deployment.agent_id)).archived_at:
            return "agent_archived_error", "Its agent is archived."
        return None

    async def _start_session(self, deployment: Deployment, session_id: str) -> str:
        session = session_of(deployment, session_id)
        await self._services.sessions.create(session, await first_delivery(deployment.initial_events))
        return session_id


def session_of(deployment: Deployment, session_id: str) -> Served:
    return Served(
        id=session_id,
        agent_id=deployment.agent_id,
        agent_version=deployment.agent_version,
        environment_id=deployment.environment_id,
        deployment_id=deployment.id,
        title=deployment.name,
        metadata=deployment.metadata,
        budget_usd=deployment.budget_usd,
    )
