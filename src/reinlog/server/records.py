"""What the server keeps beside the journals. These classes are part of the stored format."""

import os
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from decimal import Decimal
from hashlib import sha256
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Struct

from reinlog.events import Bill, Json, encode
from reinlog.journal.resources import Query, Resources, Row
from reinlog.server.limits import MAX_RECORD_BYTES
from reinlog.server.problems import Refused

_NEVER = 1 << 62
_ROWS_PER_READ, _IDS_PER_READ = 25, 500


def now_ms() -> int:
    return int(time.time() * 1000)


def new_id(prefix: str, *seed: object) -> str:
    """With a seed, the same id each time, so that work which is repeated after a crash makes no second record."""
    return f"{prefix}_{sha256(repr(seed).encode()).hexdigest()[:24] if seed else os.urandom(12).hex()}"


class Record(Struct, kw_only=True, omit_defaults=True):
    KIND: ClassVar[str]
    PASSING: ClassVar[Sequence[str]] = ()  # states that few are in, however many have been
    id: str
    created_at: int = msgspec.field(default_factory=now_ms)
    updated_at: int = msgspec.field(default_factory=now_ms)
    archived_at: int | None = None
    metadata: dict[str, str] = {}

    def columns(self) -> Json:
        return {"state": "archived" if self.archived_at else "active"}


class AgentRecord(Record, kw_only=True):
    KIND = "agent"
    spec: Json  # in the API's shape
    version: int = 1
    is_from_file: bool = False


class EarlierVersion(Record, kw_only=True):
    KIND = "agent version"
    agent: AgentRecord


class Environment(Record, kw_only=True):
    KIND = "environment"
    name: str
    config: Json
    description: str | None = None
    key_hash: str = ""

    @property
    def is_self_hosted(self) -> bool:
        return bool(self.config["type"] == "self_hosted")


class Served(Record, kw_only=True):
    """A session, as far as its journal does not describe it."""

    KIND = "session"
    PASSING = ("running",)
    agent_id: str
    agent_version: int
    environment_id: str
    user: str | None = None
    spec: Json | None = None  # where it differs from the agent's
    deployment_id: str | None = None
    title: str | None = None
    budget_usd: Decimal | None = None
    is_running: bool = False  # or queued, or waiting for a worker
    wakes: int = 0  # so that the end of a run can tell that input has just come
    is_stalled: bool = False  # its run could not start, so only new input or a restart tries again
    has_workspace: bool = False  # its tools may have written there
    bill: Bill = Bill()  # as of its last run
    active_ms: int = 0
    notified: int = 0  # the last ending that a webhook was queued for

    @property
    def status(self) -> str:
        return "terminated" if self.archived_at else "running" if self.is_running else "idle"

    def columns(self) -> Json:
        indexed = {"parent": self.agent_id, "tag": self.deployment_id or "", "number": self.agent_version}
        return indexed | {"state": self.status, "session": self.id}


class Cron(Struct, frozen=True):
    expression: str
    timezone: str


class Deployment(Record, kw_only=True):
    KIND = "deployment"
    name: str
    agent_id: str
    agent_version: int
    environment_id: str
    initial_events: list[Json]
    description: str | None = None
    budget_usd: Decimal | None = None
    cron: Cron | None = None
    paused_by: str | None = None  # "manual", or the type of an error
    next_at: int | None = None
    last_run_at: int | None = None
    is_from_file: bool = False

    def columns(self) -> Json:
        return {
            "parent": self.agent_id,
            "number": self.next_at or _NEVER,
            "state": "archived" if self.archived_at else "paused" if self.paused_by else "active",
        }


class DeploymentRun(Record, kw_only=True):
    KIND = "deployment run"
    deployment_id: str
    agent_id: str
    agent_version: int
    scheduled_at: int | None = None
    session_id: str | None = None
    error: tuple[str, str] | None = None  # its type and message

    def columns(self) -> Json:
        trigger = "manual" if self.scheduled_at is None else "schedule"
        return {"parent": self.deployment_id, "tag": trigger, "state": "failed" if self.error else "started"}


class Work(Record, kw_only=True):
    """One worker's turn at a session."""

    KIND = "work item"
    PASSING = ("queued", "starting", "active", "stopping")
    environment_id: str
    session_id: str
    state: Literal["queued", "starting", "active", "stopping", "stopped"] = "queued"
    token_hash: str = ""
    ttl_seconds: int = 30
    delivered_at: int | None = None
    acknowledged_at: int | None = None
    started_at: int | None = None
    heartbeat_at: int | None = None
    stop_requested_at: int | None = None
    stopped_at: int | None = None
    saw_up_to: int | None = None  # once it has stopped: the last event that its worker can have read

    def columns(self) -> Json:
        return {"parent": self.environment_id, "tag": self.session_id, "state": self.state, "session": self.session_id}


class Notification(Record, kw_only=True):
    KIND = "webhook"
    data: Json
    attempts: int = 0
    due_at: int = 0

    def columns(self) -> Json:
        return {"number": self.due_at}


class Credential(Record, kw_only=True):
    """The server's generated key, or a login to the console."""

    KIND = "credential"
    key_hash: str


R = TypeVar("R", bound=Record)


def _row(record: Record, revision: int = 0) -> Row:
    return Row(
        record.id, record.KIND, record.created_at, encode(record).decode(), revision=revision, **record.columns()
    )


def check_size(record: R) -> R:
    if len(encode(record)) > MAX_RECORD_BYTES:
        raise Refused(413, f"The {record.KIND} would have over {MAX_RECORD_BYTES >> 20} MB.")
    return record


class Records:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.remove = resources.remove

    async def _row(self, kind: type[Record], record_id: str) -> Row | None:
        row = await self._resources.get(record_id) if record_id.isprintable() else None
        return row if row and row.kind == kind.KIND else None

    async def get(self, kind: type[R], record_id: str) -> R | None:
        row = await self._row(kind, record_id)
        return msgspec.json.decode(row.body, type=kind) if row else None

    async def get_many(self, kind: type[R], ids: Sequence[str]) -> dict[str, R]:
        found: dict[str, R] = {}
        for at in range(0, len(ids), _IDS_PER_READ):
            rows = await self._resources.get_many(ids[at : at + _IDS_PER_READ])
            found |= {row.id: msgspec.json.decode(row.body, type=kind) for row in rows if row.kind == kind.KIND}
        return found

    async def need(self, kind: type[R], record_id: str) -> R:
        if (record := await self.get(kind, record_id)) is None:
            raise _missing(kind, record_id)
        return record

    async def add(self, record: Record) -> bool:
        """False if it is there already."""
        return await self._resources.add(_row(record))

    async def add_alone(self, record: Record) -> bool:
        """False if another is in the same state under the same tag."""
        return await self._resources.add_alone(_row(record))

    async def change(self, kind: type[R], record_id: str, edit: Callable[[R], object]) -> R:
        """`edit` is called again if another writer came first. It may raise, and then nothing changes."""
        while row := await self._row(kind, record_id):
            edit(record := msgspec.json.decode(row.body, type=kind))
            if encode(record).decode() == row.body:
                return record
            record.updated_at = now_ms()
            if await self._resources.replace(_row(record, row.revision)):
                return record
        raise _missing(kind, record_id)

    async def set(self, kind: type[R], record_id: str, /, **values: Any) -> R:
        def edit(record: R) -> None:
            for name, value in values.items():
                setattr(record, name, value)

        return await self.change(kind, record_id, edit)

    async def find(self, kind: type[R], **query: Any) -> list[R]:
        return [msgspec.json.decode(row.body, type=kind) for row in await self._resources.find(_query(kind, query))]

    async def scan(self, kind: type[R], **query: Any) -> AsyncGenerator[tuple[int, R], None]:
        """With their positions. Few are in memory at once."""
        wanted = _query(kind, query)._replace(limit=_ROWS_PER_READ)
        while True:
            for row in (rows := await self._resources.find(wanted)):
                yield row.position, msgspec.json.decode(row.body, type=kind)
            if len(rows) < _ROWS_PER_READ:
                return
            wanted = wanted._replace(after=rows[-1].position)


def _query(kind: type[Record], given: Json) -> Query:
    states = set(given.get("states") or ())
    return Query(kind.KIND, states_are_rare=bool(states) and states.issubset(kind.PASSING), **given)


def _missing(kind: type[Record], record_id: str) -> Refused:
    return Refused(404, f"There is no {kind.KIND} {record_id!r:.80}.")


def require_active(record: R) -> R:
    if record.archived_at:
        raise Refused(400, f"The {record.KIND} {record.id} is archived.")
    return record
