"""What the API, the console and schedules do to sessions."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING

from reinlog import events as ev
from reinlog.agent import Agent, check_prompt
from reinlog.checks import check_id
from reinlog.errors import ConfigError, SessionBusyError, SessionError
from reinlog.journal.resources import Query
from reinlog.loop.inbox import find_question
from reinlog.memory.erasure import erase_orphans
from reinlog.server.catalogue import check_budget
from reinlog.server.limits import MAX_FILES
from reinlog.server.problems import Overlap, Refused
from reinlog.server.records import Environment, Served, now_ms, require_active
from reinlog.tools.attachments import Prepared

if TYPE_CHECKING:
    from reinlog.server.services import Services

_SWEPT_AT_ONCE = 500


@dataclass
class Delivery:
    """Mail for one session, which is posted all or nothing."""

    mail: list[ev.Mail] = field(default_factory=list)
    blobs: list[bytes] = field(default_factory=list)
    to_children: list[tuple[str, ev.Mail]] = field(default_factory=list)

    def keep(self, parts: Sequence[Prepared]) -> tuple[str, tuple[ev.Media, ...]]:
        files = [part for part in parts if not isinstance(part, str)]
        self.blobs += [data for _, data in files]
        if len(self.blobs) > MAX_FILES:
            raise ConfigError(f"A request can have {MAX_FILES} images and PDFs.")
        text = "\n\n".join(part for part in parts if isinstance(part, str))
        return text, tuple(media.stored_as(sha256(data).hexdigest()) for media, data in files)

    def add_message(self, parts: Sequence[Prepared], ref: str = "") -> None:
        text, media = self.keep(parts)
        self.mail.append(ev.UserMessage(check_prompt(text) if text or not media else "", media, ref=ref))

    def add_interrupt(self, ref: str = "") -> None:
        self.mail.append(ev.CancelRequested(time.time_ns(), ref=ref))


class Sessions:
    def __init__(self, services: "Services") -> None:
        self._services, self._store, self._records = services, services.store, services.records

    @asynccontextmanager
    async def agent_of(self, session: Served) -> AsyncIterator[tuple[Agent, Environment]]:
        services = self._services
        record = await services.agents.of(session)
        if (environment := await self._records.get(Environment, session.environment_id)) is None:
            raise ConfigError(f"The session's environment {session.environment_id} has been deleted.")
        file_id = record.id if record.is_from_file else None
        async with services.catalogue.agent(file_id, session.spec or record.spec, environment.config) as agent:
            yield agent, environment

    async def check(self, session: Served, delivery: Delivery | None = None) -> Agent:
        """Raises ConfigError now for what would stop a run later. Takes secrets out of the mail."""
        async with self.agent_of(session) as (agent, _):
            check_budget(agent, session.budget_usd)
            for mail in (*delivery.mail, *(mail for _, mail in delivery.to_children)) if delivery else ():
                for name in {"text", "reason", "content"}.intersection(mail.__struct_fields__):
                    setattr(mail, name, agent.setup.redact(getattr(mail, name)))
                if getattr(mail, "media", ()) and not agent.setup.models.cascade[0].sees_media:
                    raise Refused(400, "This agent's model reads only text, so it cannot take an image or a PDF.")
            return agent

    async def create(self, session: Served, delivery: Delivery) -> Served:
        """Repeating it with the same id finishes what a crash has left half done, and posts nothing twice."""
        session.user = check_id("metadata.user", session.metadata.get("user"))
        agent = await self.check(session, delivery)
        session.is_running = bool(delivery.mail)
        await self._store.create(
            session.id, user=session.user, agent=agent.name, mail=delivery.mail, blobs=delivery.blobs
        )
        if not session.deployment_id:
            await self._records.add(session)
        elif not await self._records.add_alone(session):  # another process was quicker
            await self._remove_journal(session.id)
            raise Overlap
        if delivery.mail:
            await self._services.queue.wake(session.id)
        return session

    async def add_decision(self, delivery: Delivery, session_id: str, decision: ev.ApprovalDecided) -> None:
        try:
            _, below = await find_question(self._store, session_id, decision.call_id)
        except SessionError:
            raise Refused(400, "That call is not waiting for a decision.") from None
        for child, call_id in below.items():
            delivery.to_children.append((child, ev.ApprovalDecided(call_id, decision.approved, decision.reason)))
        delivery.mail.append(decision)

    async def deliver(self, session_id: str, delivery: Delivery) -> None:
        """Also to a session that is not served, whose own process then has to go on with it."""
        if session := await self._records.get(Served, session_id):
            require_active(session)
            # A session whose agent no longer works must still be able to stop.
            if not all(isinstance(mail, ev.CancelRequested) for mail in delivery.mail):
                await self.check(session, delivery)
        for child, mail in delivery.to_children:
            await self._store.post(child, mail)
        await self._store.post(session_id, *delivery.mail, blobs=delivery.blobs)
        if session:
            await self.wake(session_id)

    async def wake(self, session_id: str) -> None:
        def wake(session: Served) -> None:
            session.is_running, session.is_stalled, session.wakes = True, False, session.wakes + 1

        await self._records.change(Served, session_id, wake)
        await self._services.queue.wake(session_id)

    async def archive(self, session_id: str) -> Served:
        def close(session: Served) -> None:
            _require_idle(session).archived_at = session.archived_at or now_ms()

        session = await self._records.change(Served, session_id, close)
        self._services.hub.end(session_id)
        return session

    async def delete(self, session_id: str) -> None:
        _require_idle(await self._records.need(Served, session_id))
        await self._remove_journal(session_id)
        await self._services.resources.remove_those_of(session_id)
        self._services.hub.end(session_id)
        await self._remove_workspace(session_id)
        await erase_orphans(self._store)

    async def sweep(self) -> None:
        """Sessions are also deleted by `reinlog prune`, and when their time to live is over."""
        if self._services.options.records:  # which the store cannot delete with a session
            await self._sweep_records()
        ids = await asyncio.to_thread(self._services.workspaces.sessions)
        for some in (ids[at : at + _SWEPT_AT_ONCE] for at in range(0, len(ids), _SWEPT_AT_ONCE)):
            for session_id in set(some).difference(await self._records.get_many(Served, some)):
                await self._remove_workspace(session_id)
            await asyncio.sleep(0)

    async def _sweep_records(self) -> None:
        after = None
        while page := await self._services.resources.find(Query(Served.KIND, limit=_SWEPT_AT_ONCE, after=after)):
            after, ids = page[-1].position, [row.id for row in page]
            for session_id in set(ids).difference(await self._store.existing(ids)):
                await self._services.resources.remove_those_of(session_id)
            await asyncio.sleep(0)

    async def _remove_journal(self, session_id: str) -> None:
        try:
            await self._store.delete(session_id)
        except SessionBusyError:
            raise
        except SessionError:
            pass  # it has expired, or was pruned

    async def _remove_workspace(self, session_id: str) -> None:
        await asyncio.to_thread(self._services.workspaces.remove, session_id)


def _require_idle(session: Served) -> Served:
    if session.is_running:
        raise Refused(409, f"The session {session.id} is running. Interrupt it, and wait until it is idle.")
    return session
