"""What every store provides."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec import DecodeError, Struct

from reinlog.errors import StoreError
from reinlog.events import JournalEvent, Mail, decode_event
from reinlog.journal.location import Url
from reinlog.text import plain

LINEAGE = " > "  # spend is kept under a subagent's name after those of the agents above it


@dataclass(slots=True, eq=False)
class Lease:
    """The right to append to one session, until another run claims it."""

    session_id: str
    key: int
    epoch: int
    on_mail: Callable[[], object]


class SpendKey(NamedTuple):
    day: str  # in UTC
    agent: str
    model: str
    tools: str  # those that the call asked for, sorted and joined by commas
    band: int  # the prompt is at most this long, which is all that repricing needs to know


class Spent(NamedTuple):
    """Model calls, with money in picodollars."""

    calls: int = 0
    cost: int = 0
    unconfirmed: int = 0
    unpriced: int = 0  # calls
    saved: int = 0  # by a cascade, on prompts that its cheaper models finished
    wasted: int = 0  # by a cascade, on models that it had to leave
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    web_searches: int = 0

    def plus(self, other: "Spent") -> "Spent":
        return Spent(*map(operator.add, self, other))


class Tally(NamedTuple):
    """A session's totals, kept beside its events so that lists and reports read no journal."""

    status: str
    title: str
    turns: int
    cost_usd: Decimal | None
    spent: Sequence[tuple[int, SpendKey, Spent]] = ()  # by the position of each new event that settles a call
    expires_at: int | None = None
    ends_hold: bool = False  # these events settle what the session holds of a daily cap


class DailyUse(NamedTuple):
    """Picodollars that an agent has spent today, or that its sessions hold."""

    used: int
    is_settling: bool  # a run that is alive holds some of it


@lru_cache(maxsize=4096)
def searchable(text: str) -> str:
    return plain(text.casefold())


class SessionInfo(Struct, frozen=True):
    session_id: str
    user: str | None
    agent: str | None
    created_at: int  # Unix time in milliseconds
    updated_at: int
    status: str  # "new", "running", "interrupted", or the subtype of the last result
    title: str
    turns: int
    cost_usd: Decimal | None
    parent: str | None = None


def read_events(store: object, session_id: str, bodies: Iterable[bytes]) -> list[JournalEvent]:
    try:
        return list(map(decode_event, bodies))
    except DecodeError as error:
        raise StoreError(f"Session {session_id!r} in {store} has a damaged event: {error}.") from error


class Erasure(NamedTuple):
    """Memories whose session has been deleted."""

    origin: str
    store: str


class Store(Protocol):
    @property
    def location(self) -> Path | Url: ...

    async def open(self) -> None:
        """Create or check the store now, and not at its first use."""

    async def create(
        self, session_id: str, *, user: str | None, agent: str | None, mail: Sequence[Mail], blobs: Sequence[bytes]
    ) -> None:
        """Make a session that no run has had yet, with its first mail. If it exists, do nothing."""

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
        """Become the session's owner, waiting up to `wait` seconds for a living one to finish.

        `on_mail` is called on the claimer's event loop, perhaps more than once, when the inbox has something.
        A child session can be claimed only by the owner of its parent, and is deleted only with it.
        """

    async def release(self, lease: Lease) -> None: ...

    async def evict(self, session_id: str) -> None:
        """Fence off the owner of a session and of its children, even if it is alive."""

    async def append(
        self, lease: Lease, events: Sequence[JournalEvent], tally: Tally, *, mail_upto: int = 0, flush: bool = False
    ) -> None:
        """Add events and drop the inbox up to id `mail_upto`, all or nothing.

        Events that this lease has already added are skipped, so an interrupted append can be repeated.
        `flush` also waits for the disk.
        """

    async def events(self, session_id: str, *, after: int = 0, limit: int = 1 << 60) -> list[JournalEvent]: ...

    async def post(self, session_id: str, *mail: Mail, blobs: Sequence[bytes] = ()) -> None:
        """All or nothing, with the content that it refers to. It counts as a use of the session.

        Raises SessionBusyError if the inbox is full.
        """

    async def drop_mail(self, lease: Lease, upto: int) -> None: ...

    async def with_mail(self) -> list[str]:
        """The sessions whose inbox is not empty."""

    async def inbox(self, session_id: str) -> list[tuple[int, Mail]]: ...

    async def put_blob(self, lease: Lease, data: bytes) -> str:
        """Store content once, however many sessions use it, and return its hash."""

    async def get_blob(self, session_id: str, digest: str) -> bytes:
        """Read content that this session stored."""

    async def session(self, session_id: str) -> SessionInfo: ...

    async def existing(self, ids: Sequence[str]) -> list[str]:
        """Those of these sessions that are in the store."""

    async def sessions(
        self, *, limit: int, user: str | None = None, search: str = "", status: str = "", before: str = ""
    ) -> list[SessionInfo]:
        """The newest first, from below the session `before`, without children.

        `search` is an id, a user, an agent, or a part of the first prompt with or without its diacritics.
        """

    async def spend(self, *, since: str = "") -> list[tuple[SpendKey, Spent]]: ...

    async def daily_use(self, lease: Lease, agent: str) -> DailyUse:
        """With its subagents', and without what this session holds."""

    async def hold(self, lease: Lease, lineage: str, amount: int, caps: Mapping[str, int]) -> bool:
        """Hold an amount, in place of this session's last, if it fits the daily cap of each of these agents."""

    async def share_blobs(self, lease: Lease, source_id: str, digests: Iterable[str]) -> None:
        """Let this session read content that another has stored, and keep it for as long as either exists."""

    async def delete(self, session_id: str) -> None:
        """Remove a session that is not running, with the content that no other session uses."""

    async def prune(self, before: int) -> int:
        """Delete sessions last used before this time, except those that run or wait for a person. Says how many."""

    async def delete_user(self, user: str) -> int:
        """Delete all of a user's sessions, or none if one is running. Says how many."""

    async def link_memory(self, lease: Lease, origin: str, store: str) -> None:
        """Note that this session is about to write memories, so that deleting it leaves an erasure."""

    async def erasures(self) -> list[Erasure]: ...

    async def erased(self, done: Sequence[Erasure]) -> None: ...

    async def close(self) -> None: ...
