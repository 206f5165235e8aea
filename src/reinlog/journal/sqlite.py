"""The embedded store: one SQLite file, shared safely by the processes of one machine."""

import asyncio
import hashlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from reinlog.errors import SessionBusyError, SessionError, StaleOwnerError, StoreError
from reinlog.events import JournalEvent, Mail, decode_event, decode_mail, encode
from reinlog.journal import daily
from reinlog.journal.file import SqliteFile
from reinlog.journal.presence import Presence
from reinlog.journal.resources import Resources
from reinlog.journal.schema import ADD_SPEND, SEQ_BITS
from reinlog.journal.store import DailyUse, Erasure, Lease, SessionInfo, SpendKey, Spent, Tally, searchable

_MAIL_POLL_SECONDS = 0.1
_CLAIM_POLL_SECONDS = 0.02
_EVENTS_PER_READ = 500
_DELETIONS_PER_COMMIT = 200
_DROP_MAIL = "DELETE FROM inbox WHERE session = ? AND id <= ?"
_INFO = """SELECT id, user, agent, created_at, updated_at, status, title, turns, cost_usd, owner,
    (SELECT id FROM sessions AS above WHERE above.key = sessions.parent) FROM sessions"""


def _insert_session(
    db: sqlite3.Connection, session_id: str, user: str | None, agent: str | None, parent: int | None, status: str
) -> bool:
    columns, now = "id, user, agent, parent, status, created_at, updated_at", int(time.time() * 1000)
    values = session_id, user, agent, parent, status, now, now
    return bool(db.execute(f"INSERT OR IGNORE INTO sessions ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?)", values).rowcount)


def _insert_blob(db: sqlite3.Connection, key: int, data: bytes) -> str:
    digest = hashlib.sha256(data).hexdigest()
    db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (digest, data))
    db.execute("INSERT OR IGNORE INTO blob_uses VALUES (?, ?)", (key, digest))
    return digest


class SqliteStore(SqliteFile):
    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.resources = Resources(self)
        self._leases: dict[str, tuple[Lease, asyncio.AbstractEventLoop]] = {}
        self._queues: dict[str, list[object]] = {}
        self._watchers: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}

    def _is_in_use(self) -> bool:
        return bool(self._leases or self._queues)

    async def create(
        self, session_id: str, *, user: str | None, agent: str | None, mail: Sequence[Mail], blobs: Sequence[bytes]
    ) -> None:
        def insert(db: sqlite3.Connection) -> None:
            if _insert_session(db, session_id, user, agent, None, "new"):
                self._post(db, session_id, mail, blobs)

        database, _ = await self._open(create=True)
        await database.write(insert, bulk=bool(blobs), flush=bool(mail))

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
        loop = asyncio.get_running_loop()

        def take(db: sqlite3.Connection) -> Lease | None:
            now = int(time.time() * 1000)
            # Each run clears away its own session, if that has expired, and a few others.
            for which in ("id = ?2 AND expires_at < ?1", "expires_at < ?1 AND ?2 NOTNULL LIMIT 5"):
                self._delete_idle(db, presence, f"status != 'requires_action' AND {which}", now, session_id)
            if create:
                _insert_session(db, session_id, user, agent, parent.key if parent else None, "running")
            key, epoch, owner, belongs_to, under = self._row(
                db, session_id, "SELECT key, epoch, owner, user, parent FROM sessions"
            )
            if under != (parent and parent.key):
                raise self._only_with_parent(db, session_id, "runs")
            if belongs_to != user:
                raise SessionError(f"Session {session_id!r} belongs to another user. Pass the user that started it.")
            if self._is_owned(presence, session_id, owner):
                return None
            db.execute("UPDATE sessions SET epoch = ?, owner = ? WHERE key = ?", (epoch + 1, presence.token, key))
            return Lease(session_id, key, epoch + 1, on_mail)

        # Runs in this process take their turns in the order in which they came.
        queue = self._queues.setdefault(session_id, [])
        queue.append(take)
        try:
            database, presence = await self._open(create=create)
            deadline = loop.time() + wait
            while queue[0] is not take or (lease := await database.write(take)) is None:
                if loop.time() >= deadline:
                    raise SessionBusyError(
                        f"Session {session_id!r} was still busy with another run after {wait:g} seconds, so this "
                        "prompt was not recorded. Try again, raise busy_timeout, or use send() to reach that run."
                    )
                await asyncio.sleep(_CLAIM_POLL_SECONDS)
            self._leases[session_id] = lease, loop
        finally:
            queue.remove(take)
            if not queue:
                self._queues.pop(session_id, None)
        if loop not in self._watchers:
            self._watchers[loop] = loop.create_task(self._watch_inbox())
        return lease

    def _only_with_parent(self, db: sqlite3.Connection, session_id: str, what: str) -> SessionError:
        parent = self._row(db, session_id, _INFO)[-1]
        return SessionError(f"Session {session_id!r} is a child of {parent!r}, and {what} only with it.")

    def _is_owned(self, presence: Presence, session_id: str, owner: str | None) -> bool:
        if owner == presence.token:
            return session_id in self._leases
        return owner is not None and presence.is_alive(owner)

    async def release(self, lease: Lease) -> None:
        try:
            database, _ = await self._open()
            await database.write(
                lambda db: db.execute(
                    "UPDATE sessions SET owner = NULL WHERE key = ? AND epoch = ?", (lease.key, lease.epoch)
                )
            )
        finally:
            _, loop = self._leases.pop(lease.session_id)
            if not any(other is loop for _, other in list(self._leases.values())):
                self._watchers.pop(loop).cancel()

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

    async def append(
        self, lease: Lease, events: Sequence[JournalEvent], tally: Tally, *, mail_upto: int = 0, flush: bool = False
    ) -> None:
        if events[-1].seq >> SEQ_BITS:
            raise StoreError(f"Session {lease.session_id!r} is full ({1 << SEQ_BITS:,} events). Start a new one.")
        rows = [(lease.key << SEQ_BITS | event.seq, encode(event).decode()) for event in events]
        status, title, turns, cost, spent, expires_at, ends_hold = tally

        def insert(db: sqlite3.Connection) -> None:
            totals = (events[-1].at, status, title, turns, None if cost is None else str(cost), expires_at)
            fence = db.execute(
                "UPDATE sessions SET updated_at = ?, status = ?, title = ?, turns = ?, cost_usd = ?, expires_at = ?,"
                " words = ? WHERE key = ? AND epoch = ?",
                (*totals, searchable(title), lease.key, lease.epoch),
            )
            if not fence.rowcount:
                raise StaleOwnerError(f"Another run has taken over session {lease.session_id!r}.")
            added = db.executemany("INSERT OR IGNORE INTO events VALUES (?, ?)", rows).rowcount
            for seq, key, amounts in spent:
                if seq > events[-1].seq - added:
                    db.execute(ADD_SPEND, key + amounts)
            if ends_hold:
                db.execute("DELETE FROM holds WHERE session = ?", (lease.key,))
            if mail_upto:
                db.execute(_DROP_MAIL, (lease.key, mail_upto))

        database, _ = await self._open()
        await database.write(insert, flush=flush)

    async def events(self, session_id: str, *, after: int = 0, limit: int = 1 << 60) -> list[JournalEvent]:
        events: list[JournalEvent] = []

        def page(db: sqlite3.Connection) -> list[tuple[bytes]]:
            start = self._key(db, session_id) << SEQ_BITS
            return db.execute(
                "SELECT CAST(body AS BLOB) FROM events WHERE id > ? AND id < ? ORDER BY id LIMIT ?",
                (start + after + len(events), start + (1 << SEQ_BITS), min(_EVENTS_PER_READ, limit - len(events))),
            ).fetchall()

        database, _ = await self._open()
        while True:
            rows = await database.read(page)
            try:
                events += [decode_event(body) for (body,) in rows]
            except msgspec.DecodeError as error:
                raise StoreError(f"Session {session_id!r} in {self.file} has a damaged event: {error}.") from error
            if len(rows) < _EVENTS_PER_READ:
                return events
            await asyncio.sleep(0)  # a long journal must not hold up other sessions

    async def post(self, session_id: str, *mail: Mail, blobs: Sequence[bytes] = ()) -> None:
        database, _ = await self._open()
        await database.write(lambda db: self._post(db, session_id, mail, blobs), bulk=bool(blobs), flush=True)
        self._announce_mail(session_id)

    def _post(self, db: sqlite3.Connection, session_id: str, mail: Sequence[Mail], blobs: Sequence[bytes]) -> None:
        key = self._key(db, session_id)
        for data in blobs:
            _insert_blob(db, key, data)
        db.executemany("INSERT INTO inbox (session, body) VALUES (?, ?)", [(key, encode(m).decode()) for m in mail])

    async def drop_mail(self, lease: Lease, upto: int) -> None:
        database, _ = await self._open()
        await database.write(lambda db: db.execute(_DROP_MAIL, (lease.key, upto)))

    async def with_mail(self) -> list[str]:
        database, _ = await self._open()
        query = "SELECT id FROM sessions WHERE key IN (SELECT session FROM inbox)"
        return [session_id for (session_id,) in await database.read(lambda db: db.execute(query).fetchall())]

    async def inbox(self, session_id: str) -> list[tuple[int, Mail]]:
        database, _ = await self._open()
        rows = await database.read(
            lambda db: db.execute(
                "SELECT inbox.id, body FROM inbox JOIN sessions ON key = session WHERE sessions.id = ? ORDER BY 1",
                (session_id,),
            ).fetchall()
        )
        return [(number, decode_mail(body)) for number, body in rows]

    async def put_blob(self, lease: Lease, data: bytes) -> str:
        database, _ = await self._open()
        return await database.write(lambda db: _insert_blob(db, lease.key, data), bulk=True)

    async def get_blob(self, session_id: str, digest: str) -> bytes:
        database, _ = await self._open()
        row = await database.read(
            lambda db: db.execute(
                "SELECT data FROM blob_uses JOIN blobs USING (hash) WHERE session = ? AND hash = ?",
                (self._key(db, session_id), digest),
            ).fetchone(),
            bulk=True,
        )
        if row is None:
            raise StoreError(f"Session {session_id!r} has no stored content {digest[:12]}.")
        return bytes(row[0])

    async def session(self, session_id: str) -> SessionInfo:
        database, presence = await self._open()
        return self._info(presence, await database.read(lambda db: self._row(db, session_id, _INFO)))

    async def sessions(
        self, *, limit: int, user: str | None = None, search: str = "", status: str = "", before: str = ""
    ) -> list[SessionInfo]:
        try:
            database, presence = await self._open()
        except SessionError:
            return []
        given = {"user": user, "search": search, "status": status, "before": before}
        tests = {
            "user": "user = :user",
            "search": "(instr(words, :words) OR :search IN (id, user, agent))",
            "status": "instr(status, :status) = 1",
            "before": "key < (SELECT key FROM sessions WHERE id = :before)",
        }
        where = " AND ".join(["parent IS NULL", *(test for name, test in tests.items() if given[name])])
        query, values = f"{_INFO} WHERE {where} ORDER BY key DESC LIMIT :limit", {"limit": limit, **given}
        values["words"] = searchable(search)
        rows = await database.read(lambda db: db.execute(query, values).fetchall(), bulk=True)
        return [self._info(presence, row) for row in rows]

    async def spend(self, *, since: str = "") -> list[tuple[SpendKey, Spent]]:
        database, _ = await self._open()
        rows = await database.read(
            lambda db: db.execute("SELECT * FROM spend WHERE day >= ?", (since,)).fetchall(), bulk=True
        )
        return [(SpendKey(*row[:5]), Spent(*row[5:])) for row in rows]

    async def daily_use(self, lease: Lease, agent: str) -> DailyUse:
        database, presence = await self._open()
        return await database.read(lambda db: daily.use(db, presence, lease, agent))

    async def hold(self, lease: Lease, lineage: str, amount: int, caps: Mapping[str, int]) -> bool:
        database, presence = await self._open()
        return await database.write(lambda db: daily.hold(db, presence, lease, lineage, amount, caps))

    async def share_blobs(self, lease: Lease, source_id: str, digests: Iterable[str]) -> None:
        def share(db: sqlite3.Connection) -> None:
            source = self._key(db, source_id)
            db.executemany(
                "INSERT OR IGNORE INTO blob_uses SELECT ?, hash FROM blob_uses WHERE session = ? AND hash = ?",
                [(lease.key, source, digest) for digest in digests],
            )

        database, _ = await self._open()
        await database.write(share)

    async def delete(self, session_id: str) -> None:
        def remove(db: sqlite3.Connection) -> None:
            if self._row(db, session_id, _INFO)[-1]:
                raise self._only_with_parent(db, session_id, "is deleted")
            if not self._delete_idle(db, presence, "key = ?", self._key(db, session_id)):
                raise SessionBusyError(f"Session {session_id!r} is running. Cancel it first.")

        database, presence = await self._open()
        await database.write(remove, bulk=True)
        await database.tidy(shrink=False)

    async def prune(self, before: int) -> int:
        database, presence = await self._open()
        last = await database.read(lambda db: db.execute("SELECT coalesce(max(key), 0) FROM sessions").fetchone()[0])
        where, deleted = "key > ?1 AND key <= ?1 + ?2 AND updated_at < ?3 AND status != 'requires_action'", 0
        for start in range(0, last, _DELETIONS_PER_COMMIT):  # in short transactions, between those of running agents
            batch = (start, _DELETIONS_PER_COMMIT, before)
            deleted += await database.write(lambda db: self._delete_idle(db, presence, where, *batch))  # noqa: B023
            await asyncio.sleep(0)
        await database.tidy(shrink=presence.is_alone())
        return deleted

    async def delete_user(self, user: str) -> int:
        def remove(db: sqlite3.Connection) -> int:
            deleted = self._delete_idle(db, presence, "user = ?", user)
            if left := db.execute("SELECT id FROM sessions WHERE user = ? AND parent IS NULL", (user,)).fetchone():
                raise SessionBusyError(f"Session {left[0]!r} is running. Cancel it first.")
            return deleted

        database, presence = await self._open()
        deleted = await database.write(remove, bulk=True)
        await database.tidy(shrink=False)
        return deleted

    async def link_memory(self, lease: Lease, origin: str, store: str) -> None:
        # Relative, so that a project's folder can be moved.
        link = (origin, os.path.relpath(store, self.file.parent) if store != str(self.file) else "", lease.key)
        database, _ = await self._open()
        await database.write(lambda db: db.execute("INSERT OR IGNORE INTO memory_links VALUES (?, ?, ?)", link))

    async def erasures(self) -> list[Erasure]:
        database, _ = await self._open()
        query = "SELECT origin, store FROM memory_links WHERE session IS NULL"
        rows = await database.read(lambda db: db.execute(query).fetchall())
        return [Erasure(origin, os.path.normpath(self.file.parent / (to or self.file))) for origin, to in rows]

    async def erased(self, done: Sequence[Erasure]) -> None:
        database, _ = await self._open()
        query = "DELETE FROM memory_links WHERE origin = ? AND session IS NULL"
        await database.write(lambda db: db.executemany(query, [(one.origin,) for one in done]))
        await database.tidy(shrink=False)

    def _delete_idle(self, db: sqlite3.Connection, presence: Presence, where: str, *values: object) -> int:
        found = db.execute(f"SELECT key, id, owner FROM sessions WHERE parent IS NULL AND {where}", values).fetchall()
        keys = [key for key, session_id, owner in found if not self._is_owned(presence, session_id, owner)]
        deleted = len(keys)
        for key in keys:
            keys += [child for (child,) in db.execute("SELECT key FROM sessions WHERE parent = ?", (key,))]
            db.execute("DELETE FROM events WHERE id >= ? AND id < ?", (key << SEQ_BITS, key + 1 << SEQ_BITS))
            db.execute("DELETE FROM inbox WHERE session = ?", (key,))
            used = db.execute("DELETE FROM blob_uses WHERE session = ? RETURNING hash", (key,)).fetchall()
            db.executemany(
                "DELETE FROM blobs WHERE hash = ?1 AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE hash = ?1)", used
            )
            db.execute("UPDATE memory_links SET session = NULL WHERE session = ?", (key,))
            db.execute("DELETE FROM resources WHERE session = (SELECT id FROM sessions WHERE key = ?)", (key,))
            db.execute("DELETE FROM sessions WHERE key = ?", (key,))
        return deleted

    def _info(self, presence: Presence, row: Any) -> SessionInfo:
        session_id, user, agent, created_at, updated_at, status, title, turns, cost, owner, parent = row
        if status == "running" and not self._is_owned(presence, session_id, owner):
            status = "interrupted"
        cost_usd = None if cost is None else Decimal(cost)
        return SessionInfo(session_id, user, agent, created_at, updated_at, status, title, turns, cost_usd, parent)

    def _key(self, db: sqlite3.Connection, session_id: str) -> int:
        return int(self._row(db, session_id, "SELECT key FROM sessions")[0])

    def _row(self, db: sqlite3.Connection, session_id: str, select: str) -> Any:
        row = db.execute(f"{select} WHERE id = ?", (session_id,)).fetchone()
        if row is None:
            raise SessionError(f"There is no session {session_id!r} in {self.file}.")
        return row
