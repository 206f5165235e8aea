"""Sessions in SQL: one SQLite file for the processes of one machine, or Postgres for many machines."""

import asyncio
import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from reinlog.errors import SessionError, StoreError
from reinlog.events import JournalEvent, Mail, decode_mail, encode
from reinlog.journal import daily
from reinlog.journal.backend import FOR_UPDATE, Backend, Connection, Owners
from reinlog.journal.leases import (
    Claim,
    Leases,
    no_content,
    of_another_user,
    only_with_parent,
    still_running,
    taken_over,
)
from reinlog.journal.schema import ADD_SPEND, INSERT_SPEND, SEQ_BITS
from reinlog.journal.store import (
    Copy,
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
_LINK = "INSERT INTO memory_links VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_INFO = """SELECT id, user, agent, created_at, updated_at, status, title, turns, cost_usd, owner,
    (SELECT id FROM sessions AS above WHERE above.key = sessions.parent) FROM sessions"""


def _insert_session(
    db: Connection, session_id: str, user: str | None, agent: str | None, parent: int | None, status: str
) -> bool:
    # Postgres would use up a key for each conflict.
    query = """INSERT INTO sessions (id, user, agent, parent, status, created_at, updated_at)
        SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?6 WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE id = ?1)
        ON CONFLICT DO NOTHING"""
    return bool(db.execute(query, (session_id, user, agent, parent, status, int(time.time() * 1000))).rowcount)


def _insert_blob(db: Connection, key: int, data: bytes) -> str:
    digest = hashlib.sha256(data).hexdigest()
    db.lock("blobs")
    db.execute("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", (digest, data))
    db.execute("INSERT INTO blob_uses VALUES (?, ?) ON CONFLICT DO NOTHING", (key, digest))
    return digest


def _insert_events(db: Connection, key: int, events: Sequence[JournalEvent]) -> int:
    rows = [(key << SEQ_BITS | event.seq, encode(event).decode()) for event in events]
    return db.executemany("INSERT INTO events VALUES (?, ?) ON CONFLICT DO NOTHING", rows).rowcount


def _set_totals(db: Connection, key: int, at: int, tally: Tally) -> None:
    status, title, turns, cost, _, expires_at, _ = tally
    db.execute(
        "UPDATE sessions SET updated_at = ?, status = ?, title = ?, turns = ?, cost_usd = ?, expires_at = ?,"
        " words = ? WHERE key = ?",
        (at, status, title, turns, None if cost is None else str(cost), expires_at, searchable(title), key),
    )


def _children(db: Connection, key: int) -> list[int]:
    return [child for (child,) in db.execute("SELECT key FROM sessions WHERE parent = ?", (key,))]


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
            if _insert_session(db, session_id, user, agent, None, "new"):
                self._post(db, session_id, mail, blobs)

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
            for which in ("id = ?2 AND expires_at < ?1", "expires_at < ?1 AND ?2 NOTNULL LIMIT 5"):
                now = int(time.time() * 1000)
                self._delete_idle(db, presence, f"status != 'requires_action' AND {which}", now, session_id)
            if create:
                _insert_session(db, session_id, user, agent, parent.key if parent else None, "running")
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
                keys += _children(db, key)

        database, _ = await self._open()
        await database.write(evict, repeatable=True)

    async def append(
        self, lease: Lease, events: Sequence[JournalEvent], tally: Tally, *, mail_upto: int = 0, flush: bool = False
    ) -> None:
        if events[-1].seq >> SEQ_BITS:
            raise StoreError(f"Session {lease.session_id!r} is full ({1 << SEQ_BITS:,} events). Start a new one.")

        def insert(db: Connection) -> None:
            fence, added = db.execute(_FENCE, (lease.key, lease.epoch)), _insert_events(db, lease.key, events)
            if not fence.fetchall():
                raise taken_over(lease.session_id)
            if added:  # or else a later commit came first, whose totals stand
                _set_totals(db, lease.key, events[-1].at, tally)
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

    async def post(self, session_id: str, *mail: Mail, blobs: Sequence[bytes] = ()) -> None:
        database, _ = await self._open()
        await database.write(lambda db: self._post(db, session_id, mail, blobs), bulk=bool(blobs), flush=True)
        self._announce_mail(session_id)

    def _post(self, db: Connection, session_id: str, mail: Sequence[Mail], blobs: Sequence[bytes]) -> None:
        key = self._row(db, session_id, "SELECT key FROM sessions", FOR_UPDATE)[0]  # so ids are in commit order
        for data in blobs:
            _insert_blob(db, key, data)
        db.executemany("INSERT INTO inbox (session, body) VALUES (?, ?)", [(key, encode(m).decode()) for m in mail])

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
        return await database.write(lambda db: _insert_blob(db, lease.key, data), bulk=True, repeatable=True)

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
        await database.write(lambda db: db.execute(_LINK, (origin, self._relative(store), lease.key)), repeatable=True)

    def _relative(self, store: str) -> str:
        """So that a project's folder can be moved, and a database renamed."""
        if store == str(self.location):
            return ""
        is_beside = isinstance(self.location, Path) and "://" not in store
        return os.path.relpath(store, os.path.dirname(str(self.location))) if is_beside else store

    def _absolute(self, store: str) -> str:
        if store and isinstance(self.location, Path) and "://" not in store:
            return os.path.normpath(self.location.parent / store)
        return store or str(self.location)

    async def _links(self, where: str, *values: object) -> list[Erasure]:
        rows = await self.backend.rows(f"SELECT origin, store FROM memory_links WHERE {where}", values)
        return sorted(Erasure(origin, self._absolute(store)) for origin, store in rows)

    async def erasures(self) -> list[Erasure]:
        return await self._links("session IS NULL")

    async def erased(self, done: Sequence[Erasure]) -> None:
        database, _ = await self._open()
        query = "DELETE FROM memory_links WHERE origin = ? AND session IS NULL"
        await database.write(lambda db: db.executemany(query, [(one.origin,) for one in done]))
        await database.tidy(shrink=False)

    async def session_ids(self) -> list[str]:
        return [
            found for (found,) in await self.backend.rows("SELECT id FROM sessions ORDER BY key", (), may_be_slow=True)
        ]

    async def copy_out(self, session_id: str) -> Copy:
        info = await self.session(session_id)
        [(key, expires_at)] = await self.backend.rows("SELECT key, expires_at FROM sessions WHERE id = ?", [session_id])
        query = "SELECT hash, data FROM blob_uses JOIN blobs USING (hash) WHERE session = ?"
        blobs, mail = dict(await self.backend.rows(query, [key])), [one for _, one in await self.inbox(session_id)]
        return Copy(info, expires_at, await self.events(session_id), mail, blobs, await self._links("session = ?", key))

    async def copy_in(self, copy: Copy) -> None:
        def insert(db: Connection) -> None:
            info = copy.info
            above = self._key(db, info.parent) if info.parent else None
            if _insert_session(db, info.session_id, info.user, info.agent, above, info.status):
                key = self._key(db, info.session_id)
                db.execute("UPDATE sessions SET created_at = ? WHERE key = ?", (info.created_at, key))
                _set_totals(db, key, info.updated_at, copy.tally)
                _insert_events(db, key, copy.events)
                self._post(db, info.session_id, copy.mail, list(copy.blobs.values()))
                db.executemany(_LINK, [(origin, self._relative(store), key) for origin, store in copy.links])

        database, _ = await self._open()
        await database.write(insert, repeatable=True)

    async def copy_spend_in(self, spend: Sequence[tuple[SpendKey, Spent]]) -> None:
        database, _ = await self._open()
        rows = [key + spent for key, spent in spend]
        await database.write(lambda db: db.executemany(f"{INSERT_SPEND} ON CONFLICT DO NOTHING", rows), flush=True)

    def _delete_idle(self, db: Connection, presence: Owners, where: str, *values: object) -> int:
        query = f"SELECT key, id, owner FROM sessions WHERE parent IS NULL AND {where} {FOR_UPDATE}"
        found = db.execute(query, values).fetchall()
        keys = [key for key, session_id, owner in found if not self._is_owned(db, presence, session_id, owner)]
        deleted = len(keys)
        for key in keys:
            keys += _children(db, key)
            db.execute("DELETE FROM events WHERE id >= ? AND id < ?", (key << SEQ_BITS, key + 1 << SEQ_BITS))
            db.execute("DELETE FROM inbox WHERE session = ?", (key,))
            used = db.execute("DELETE FROM blob_uses WHERE session = ? RETURNING hash", (key,)).fetchall()
            if used:
                db.lock("blobs")
            db.executemany(
                "DELETE FROM blobs WHERE hash = ?1 AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE hash = ?1)", used
            )
            db.execute("UPDATE memory_links SET session = NULL WHERE session = ?", (key,))
            db.execute("DELETE FROM resources WHERE session = (SELECT id FROM sessions WHERE key = ?)", (key,))
            db.execute("DELETE FROM sessions WHERE key = ?", (key,))
        return deleted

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
            raise SessionError(f"There is no session {session_id!r} in {self.location}.")
        return row
