"""Writing and deleting a session's rows, inside a transaction that the caller has begun."""

import hashlib
import time
from collections.abc import Iterable, Sequence

from reinlog.events import JournalEvent, Mail, encode
from reinlog.journal.backend import IN_LIST, Connection, listed
from reinlog.journal.schema import SEQ_BITS
from reinlog.journal.store import Tally, searchable

ADD_EVENT = "INSERT INTO events VALUES (?, ?) ON CONFLICT DO NOTHING"
ADD_MAIL = "INSERT INTO inbox (session, body) VALUES (?, ?)"
ADD_LINK = "INSERT INTO memory_links VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


def insert_session(
    db: Connection, session_id: str, user: str | None, agent: str | None, parent: int | None, status: str
) -> bool:
    # Postgres would use up a key for each conflict.
    query = """INSERT INTO sessions (id, user, agent, parent, status, created_at, updated_at)
        SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?6 WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE id = ?1)
        ON CONFLICT DO NOTHING"""
    return bool(db.execute(query, (session_id, user, agent, parent, status, int(time.time() * 1000))).rowcount)


def insert_blob(db: Connection, key: int, data: bytes) -> str:
    digest = hashlib.sha256(data).hexdigest()
    db.lock("blobs")
    db.execute("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", (digest, data))
    db.execute("INSERT INTO blob_uses VALUES (?, ?) ON CONFLICT DO NOTHING", (key, digest))
    return digest


def insert_mail(db: Connection, key: int, mail: Sequence[Mail], blobs: Sequence[bytes]) -> None:
    for data in blobs:
        insert_blob(db, key, data)
    db.executemany(ADD_MAIL, [(key, encode(one).decode()) for one in mail])


def insert_events(db: Connection, key: int, events: Sequence[JournalEvent]) -> int:
    return db.executemany(ADD_EVENT, [(key << SEQ_BITS | one.seq, encode(one).decode()) for one in events]).rowcount


def set_totals(db: Connection, key: int, at: int, tally: Tally) -> None:
    status, title, turns, cost, _, expires_at, _ = tally
    db.execute(
        "UPDATE sessions SET updated_at = ?, status = ?, title = ?, turns = ?, cost_usd = ?, expires_at = ?,"
        " words = ? WHERE key = ?",
        (at, status, title, turns, None if cost is None else str(cost), expires_at, searchable(title), key),
    )


def children(db: Connection, keys: Iterable[int]) -> list[int]:
    return [key for (key,) in db.execute(f"SELECT key FROM sessions WHERE parent {IN_LIST}", [listed(keys)])]


def delete_sessions(db: Connection, keys: list[int]) -> None:
    """With their children, a generation at a time."""
    while keys:
        these = [listed(keys)]
        known = set(keys)  # neighbours' events are one range
        starts, ends = (sorted(key for key in keys if key + step not in known) for step in (-1, 1))
        spans = [(first << SEQ_BITS, last + 1 << SEQ_BITS) for first, last in zip(starts, ends, strict=True)]
        db.executemany("DELETE FROM events WHERE id >= ? AND id < ?", spans)
        db.execute(f"DELETE FROM inbox WHERE session {IN_LIST}", these)
        if used := db.execute(f"DELETE FROM blob_uses WHERE session {IN_LIST} RETURNING hash", these).fetchall():
            db.lock("blobs")
            unused = "NOT EXISTS (SELECT 1 FROM blob_uses WHERE blob_uses.hash = blobs.hash)"
            db.execute(f"DELETE FROM blobs WHERE hash {IN_LIST} AND {unused}", [listed(row[0] for row in used)])
        db.execute(f"UPDATE memory_links SET session = NULL WHERE session {IN_LIST}", these)
        ids = db.execute(f"DELETE FROM sessions WHERE key {IN_LIST} RETURNING id", these).fetchall()
        db.execute(f"DELETE FROM resources WHERE session {IN_LIST}", [listed(row[0] for row in ids)])
        keys = children(db, keys)
