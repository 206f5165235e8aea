"""Sessions in SQL: one SQLite file for the processes of one machine, or Postgres for many machines."""

import asyncio
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from reinlog.errors import SessionError, StoreError
from reinlog.events import JournalEvent, Mail, decode_mail
from reinlog.journal import daily, sql_rows
from reinlog.journal.backend import FOR_UPDATE, IN_LIST, Backend, Connection, Owners, listed
from reinlog.journal.leases import (
    Claim,
    Leases,
    no_content,
    no_session,
    of_another_user,
    only_with_parent,
    still_running,
    taken_over,
)
from reinlog.journal.schema import ADD_SPEND, SEQ_BITS
from reinlog.journal.store import (
    DailyUse,
    Erasure,
    Lease,
    SessionInfo,
    SpendKey,
    Spent,
    Tally,
    read_events,
    searchable,
)

_EVENTS_PER_READ = 500
_DELETIONS_PER_COMMIT = 200
_DROP_MAIL = "DELETE FROM inbox WHERE session = ? AND id <= ?"
_FENCE = f"SELECT 1 FROM sessions WHERE key = ? AND epoch = ? {FOR_UPDATE}"
_INFO = """SELECT id, user, agent, created_at, updated_at, status, title, turns, cost_usd, owner,
    (SELECT id FROM sessions AS above WHERE above.key = sessions.parent) FROM sessions"""


class SqlStore(Leases):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.backend, self.location = backend, backend.location
        self._open = backend.connect
        leases, queues = self._leases, self._queues
        backend.is_in_use = lambda: bool(leases or queues)

    async def open(self) -> None:
        await self._open(create=True)

    async def close(self) -> None:
        await super().close()
        await self.backend.close()

    async def create(
        self, session_id: str, *, user: str | None, agent: str | None, mail: Sequence[Mail], blobs: Sequence[bytes]
    ) -> None:
        def insert(db: Connection) -> None:
            if sql_rows.insert_session(db, session_id, user, agent, None, "new"):
                sql_rows.insert_mail(db, self._key(db, session_id), mail, blobs)

        database, _ = await self._open(create=True)
        await database.write(insert, bulk=bool(blobs), flush=bool(mail))

    async def _take(self, claim: Claim) -> bool:
        lease, user, agent, create, parent = claim
        session_id = lease.session_id

        def take(db: Connection) -> bool:
            lease.epoch = 0
            if parent and not db.execute(_FENCE, (parent.key, parent.epoch)).fetchone():
                raise taken_over(parent.session_id)
            # Each run clears away its own session, if that has expired, and a few others.
            expired, now = "status != 'requires_action' AND expires_at < ?", int(time.time() * 1000)
            self._delete_idle(db, presence, f"{expired} AND id = ?", now, session_id)
            self._delete_idle(db, presence, f"{expired} LIMIT 5", now)
            if create:
                sql_rows.insert_session(db, session_id, user, agent, parent.key if parent else None, "running")
            select = "SELECT key, epoch, owner, user, parent FROM sessions"
            key, epoch, owner, belongs_to, under = self._row(db, session_id, select, FOR_UPDATE)
            if under != (parent and parent.key):
                raise only_with_parent(session_id, self._row(db, session_id, _INFO)[-1], "runs")
            if belongs_to != user:
                raise of_another_user(session_id)
            if self._is_owned(db, presence, session_id, owner) or session_id in self._leases:
                return False
            db.execute("UPDATE sessions SET epoch = ?, owner = ? WHERE key = ?", (epoch + 1, presence.token, key))
            lease.key, lease.epoch = key, epoch + 1
            return True

        database, presence = await self._open(create=create)
        return await database.write(take, repeatable=True)

    def _is_owned(self, db: Connection, presence: Owners, session_id: str, owner: str | None) -> bool:
        if owner == presence.token:
            return self._runs_here(session_id)
        return owner is not None and presence.is_alive(owner, db)

    async def _give_up(self, lease: Lease) -> None:
        database, _ = await self._open()
        query = "UPDATE sessions SET owner = NULL WHERE key = ? AND epoch = ?"
        await database.write(lambda db: db.execute(query, (lease.key, lease.epoch)), repeatable=True)

    async def evict(self, session_id: str) -> None:
        def evict(db: Connection) -> None:
            keys = [self._key(db, session_id)]
            for key in keys:  # a parent first, so that it can claim no further child
                db.execute("UPDATE sessions SET epoch = epoch + 1, owner = NULL WHERE key = ?", (key,))
                keys += sql_rows.children(db, [key])

        database, _ = await self._open()
        await database.write(evict, repeatable=True)

    async def append(
        self, lease: Lease, events: Sequence[JournalEvent], tally: Tally, *, mail_upto: int = 0, flush: bool = False
    ) -> None:
        if events[-1].seq >> SEQ_BITS:
            raise StoreError(f"Session {lease.session_id!r} is full ({1 << SEQ_BITS:,} events). Start a new one.")

        def insert(db: Connection) -> None:
            fence, added = db.execute(_FENCE, (lease.key, lease.epoch)), sql_rows.insert_events(db, lease.key, events)
            if not fence.fetchall():
                raise taken_over(lease.session_id)
            if added:  # or else a later commit came first, whose totals stand
                sql_rows.set_totals(db, lease.key, events[-1].at, tally)
                spent = [key + amounts for seq, key, amounts in tally.spent if seq > events[-1].seq - added]
                db.executemany(ADD_SPEND, spent)
                if tally.ends_hold:
                    db.execute("DELETE FROM holds WHERE session = ?", (lease.key,))
            if mail_upto:
                db.execute(_DROP_MAIL, (lease.key, mail_upto))

        database, _ = await self._open()
        await database.write(insert, flush=flush, repeatable=True)

    async def events(self, session_id: str, *, after: int = 0, limit: int = 1 << 60) -> list[JournalEvent]:
        events: list[JournalEvent] = []

        def page(db: Connection) -> list[tuple[bytes]]:
            start = self._key(db, session_id) << SEQ_BITS
            return db.execute(
                "SELECT CAST(body AS BLOB) FROM events WHERE id > ? AND id < ? ORDER BY id LIMIT ?",
                (start + after + len(events), start + (1 << SEQ_BITS), min(_EVENTS_PER_READ, limit - len(events))),
            ).fetchall()

        database, _ = await self._open()
        while True:
            rows = await database.read(page)
            events += read_events(self.location, session_id, [body for (body,) in rows])
            if len(rows) < _EVENTS_PER_READ:
                return events
            await asyncio.sleep(0)  # a long journal must not hold up other sessions

    async def _post(self, session_id: str, mail: Sequence[Mail], blobs: Sequence[bytes]) -> None:
        def post(db: Connection) -> None:
            key = self._row(db, session_id, "SELECT key FROM sessions", FOR_UPDATE)[0]  # so ids are in commit order
            sql_rows.insert_mail(db, key, mail, blobs)
            # Or else the claim that comes to read the mail could find the session expired, and delete both.
            renewal = "UPDATE sessions SET expires_at = expires_at - updated_at + ?1, updated_at = ?1 WHERE key = ?2"
            db.execute(renewal, (int(time.time() * 1000), key))

        database, _ = await self._open()
        await database.write(post, bulk=bool(blobs), flush=True)

    async def drop_mail(self, lease: Lease, upto: int) -> None:
        database, _ = await self._open()
        query = f"{_DROP_MAIL} AND EXISTS ({_FENCE})"
        await database.write(lambda db: db.execute(query, (lease.key, upto, lease.key, lease.epoch)), repeatable=True)

    async def with_mail(self) -> list[str]:
        query = "SELECT id FROM sessions WHERE key IN (SELECT session FROM inbox)"
        return [session_id for (session_id,) in await self.backend.rows(query, ())]

    async def inbox(self, session_id: str) -> list[tuple[int, Mail]]:
        query = "SELECT inbox.id, body FROM inbox JOIN sessions ON key = session WHERE sessions.id = ? ORDER BY 1"
        return [(number, decode_mail(body)) for number, body in await self.backend.rows(query, [session_id])]

    async def put_blob(self, lease: Lease, data: bytes) -> str:
        database, _ = await self._open()
        return await database.write(
            lambda db: sql_rows.insert_blob(db, lease.key, data), bulk=len(data) > 1 << 16, repeatable=True
        )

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
            raise no_content(session_id, digest)
        return bytes(row[0])

    async def session(self, session_id: str) -> SessionInfo:
        database, presence = await self._open()
        return await database.read(lambda db: self._info(db, presence, self._row(db, session_id, _INFO)))

    async def existing(self, ids: Sequence[str]) -> list[str]:
        return [row[0] for row in await self.backend.rows(f"SELECT id FROM sessions WHERE id {IN_LIST}", [listed(ids)])]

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
            "search": "(instr(words, :words) > 0 OR :search IN (id, user, agent))",
            "status": "instr(status, :status) = 1",
            "before": "key < (SELECT key FROM sessions WHERE id = :before)",
        }
        where = " AND ".join(["parent IS NULL", *(test for name, test in tests.items() if given[name])])
        query, values = f"{_INFO} WHERE {where} ORDER BY key DESC LIMIT :limit", {"limit": limit, **given}
        values["words"] = searchable(search)
        return await database.read(
            lambda db: [self._info(db, presence, row) for row in db.execute(query, values).fetchall()], bulk=True
        )

    async def spend(self, *, since: str = "") -> list[tuple[SpendKey, Spent]]:
        rows = await self.backend.rows("SELECT * FROM spend WHERE day >= ?", [since], may_be_slow=True)
        return [(SpendKey(*row[:5]), Spent(*row[5:])) for row in rows]

    async def daily_use(self, lease: Lease, agent: str) -> DailyUse:
        database, presence = await self._open()
        return await database.read(lambda db: daily.use(db, presence, lease, agent))

    async def hold(self, lease: Lease, lineage: str, amount: int, caps: Mapping[str, int]) -> bool:
        database, presence = await self._open()
        return await database.write(lambda db: daily.hold(db, presence, lease, lineage, amount, caps), repeatable=True)

    async def share_blobs(self, lease: Lease, source_id: str, digests: Iterable[str]) -> None:
        def share(db: Connection) -> None:
            source = self._key(db, source_id)
            db.lock("blobs")
            db.executemany(
                "INSERT INTO blob_uses SELECT ?, hash FROM blob_uses WHERE session = ? AND hash = ?"
                " ON CONFLICT DO NOTHING",
                [(lease.key, source, digest) for digest in digests],
            )

        database, _ = await self._open()
        await database.write(share)

    async def delete(self, session_id: str) -> None:
        def remove(db: Connection) -> None:
            if parent := self._row(db, session_id, _INFO)[-1]:
                raise only_with_parent(session_id, parent, "is deleted")
            if not self._delete_idle(db, presence, "key = ?", self._key(db, session_id)):
                raise still_running(session_id)

        database, presence = await self._open()
        await database.write(remove, bulk=True)
        await database.tidy(shrink=False)

    async def prune(self, before: int) -> int:
        database, presence = await self._open()
        [(first, last)] = await self.backend.rows("SELECT (SELECT min(key) FROM sessions), max(key) FROM sessions", ())
        where, deleted = "key > ?1 AND key <= ?1 + ?2 AND updated_at < ?3 AND status != 'requires_action'", 0
        for start in range((first or 1) - 1, last or 0, _DELETIONS_PER_COMMIT):  # between running agents' commits
            batch = (start, _DELETIONS_PER_COMMIT, before)
            deleted += await database.write(lambda db: self._delete_idle(db, presence, where, *batch))  # noqa: B023
            await asyncio.sleep(0)
        await database.tidy(shrink=presence.is_alone())
        return deleted

    async def delete_user(self, user: str) -> int:
        def remove(db: Connection) -> int:
            deleted = self._delete_idle(db, presence, "user = ?", user)
            if left := db.execute("SELECT id FROM sessions WHERE user = ? AND parent IS NULL", (user,)).fetchone():
                raise still_running(left[0])
            return deleted

        database, presence = await self._open()
        deleted = await database.write(remove, bulk=True)
        await database.tidy(shrink=False)
        return deleted

    async def link_memory(self, lease: Lease, origin: str, store: str) -> None:
        database, _ = await self._open()
        await database.write(
            lambda db: db.execute(sql_rows.ADD_LINK, (origin, self.relative(store), lease.key)), repeatable=True
        )

    def relative(self, store: str) -> str:
        """So that a project's folder can be moved, and a database renamed."""
        if store == str(self.location):
            return ""
        is_beside = isinstance(self.location, Path) and "://" not in store
        return os.path.relpath(store, os.path.dirname(str(self.location))) if is_beside else store

    def absolute(self, store: str) -> str:
        if store and isinstance(self.location, Path) and "://" not in store:
            return os.path.normpath(self.location.parent / store)
        return store or str(self.location)

    async def erasures(self) -> list[Erasure]:
        rows = await self.backend.rows("SELECT origin, store FROM memory_links WHERE session IS NULL", ())
        return sorted(Erasure(origin, self.absolute(store)) for origin, store in rows)

    async def erased(self, done: Sequence[Erasure]) -> None:
        database, _ = await self._open()
        query = "DELETE FROM memory_links WHERE origin = ? AND session IS NULL"
        await database.write(lambda db: db.executemany(query, [(one.origin,) for one in done]))
        await database.tidy(shrink=False)

    def _delete_idle(self, db: Connection, presence: Owners, where: str, *values: object) -> int:
        query = f"SELECT key, id, owner FROM sessions WHERE parent IS NULL AND {where} {FOR_UPDATE}"
        found = db.execute(query, values).fetchall()
        keys = [key for key, session_id, owner in found if not self._is_owned(db, presence, session_id, owner)]
        sql_rows.delete_sessions(db, keys)
        return len(keys)

    def _info(self, db: Connection, presence: Owners, row: Any) -> SessionInfo:
        session_id, user, agent, created_at, updated_at, status, title, turns, cost, owner, parent = row
        if status == "running" and not self._is_owned(db, presence, session_id, owner):
            status = "interrupted"
        cost_usd = None if cost is None else Decimal(cost)
        return SessionInfo(session_id, user, agent, created_at, updated_at, status, title, turns, cost_usd, parent)

    def _key(self, db: Connection, session_id: str) -> int:
        return int(self._row(db, session_id, "SELECT key FROM sessions")[0])

    def _row(self, db: Connection, session_id: str, select: str, locking: str = "") -> Any:
        row = db.execute(f"{select} WHERE id = ? {locking}", (session_id,)).fetchone()
        if row is None:
            raise no_session(session_id, self.location)
        return row
