"""Reading and writing sessions as they are stored, many at a time, for a move to another store."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from reinlog.journal import sql_rows
from reinlog.journal.backend import IN_LIST, Connection, listed
from reinlog.journal.schema import INSERT_SPEND, SEQ_BITS
from reinlog.journal.sql import SqlStore
from reinlog.journal.store import Erasure, SpendKey, Spent


class Head(NamedTuple):
    """A session without its content."""

    id: str
    user: str | None
    agent: str | None
    created_at: int
    updated_at: int
    status: str
    title: str
    words: str
    turns: int
    cost_usd: str | None
    expires_at: int | None
    parent: str | None


class Copy(NamedTuple):
    head: Head
    events: list[bytes]
    mail: list[bytes]
    links: list[Erasure]
    digests: list[str]  # of its blobs, which are large, and so go one by one


class Summary(NamedTuple):
    id: str
    updated_at: int
    turns: int


class Copier(Protocol):
    async def summaries(self) -> list[Summary]:
        """Of children too, the oldest first."""

    async def read(self, ids: Sequence[str]) -> list[Copy]:
        """They are neighbours in that order."""

    async def write(self, copies: Sequence[Copy]) -> None:
        """Each is all or nothing. One that exists is left as it is."""

    async def write_blob(self, session_id: str, data: bytes) -> None: ...

    async def write_spend(self, spend: Sequence[tuple[SpendKey, Spent]]) -> None:
        """Totals that exist are left as they are."""


_COLUMNS = ", ".join(Head._fields[:-1])
_HEADS = f"""SELECT key, {_COLUMNS}, (SELECT id FROM sessions AS above WHERE above.key = sessions.parent)
    FROM sessions WHERE id {IN_LIST} ORDER BY key"""


def _keys(db: Connection, ids: Sequence[str]) -> dict[str, int]:
    return dict(db.execute(f"SELECT id, key FROM sessions WHERE id {IN_LIST}", [listed(ids)]).fetchall())


def _by_session(db: Connection, query: str, first: int, end: int) -> defaultdict[int, list[Any]]:
    found = defaultdict(list)
    for row in db.execute(query, (first, end)):
        found[row[0]].append(row)
    return found


class SqlCopier:
    def __init__(self, store: SqlStore) -> None:
        self._store, self._backend = store, store.backend

    async def summaries(self) -> list[Summary]:
        rows = await self._backend.rows("SELECT id, updated_at, turns FROM sessions ORDER BY key", ())
        return [*map(Summary._make, rows)]

    async def read(self, ids: Sequence[str]) -> list[Copy]:
        def read(db: Connection) -> list[Copy]:
            heads = db.execute(_HEADS, [listed(ids)]).fetchall()
            first, end = (heads[0][0], heads[-1][0] + 1) if heads else (0, 0)
            query = f"SELECT id >> {SEQ_BITS}, body FROM events WHERE id >= ? AND id < ? ORDER BY id"
            events = _by_session(db, query, first << SEQ_BITS, end << SEQ_BITS)
            mail, links, blobs = (
                _by_session(db, f"SELECT session, {what} WHERE session >= ? AND session < ? ORDER BY 1, 2", first, end)
                for what in ("id, body FROM inbox", "origin, store FROM memory_links", "hash FROM blob_uses")
            )
            return [
                Copy(
                    Head(*head),
                    [body.encode() for _, body in events[key]],
                    [body.encode() for _, _, body in mail[key]],
                    sorted(Erasure(origin, self._store.absolute(store)) for _, origin, store in links[key]),
                    [digest for _, digest in blobs[key]],
                )
                for key, *head in heads
            ]

        return await (await self._backend.connect())[0].read(read)

    async def write(self, copies: Sequence[Copy]) -> None:
        def write(db: Connection) -> None:
            known = _keys(db, [copy.head.id for copy in copies])
            heads = [copy.head for copy in copies if copy.head.id not in known]
            slots = ", ".join("?" for _ in Head._fields[:-1])
            db.executemany(f"INSERT INTO sessions ({_COLUMNS}) VALUES ({slots})", [head[:-1] for head in heads])
            keys = _keys(db, [name for head in heads for name in (head.id, head.parent) if name])
            new = [(keys[copy.head.id], copy) for copy in copies if copy.head.id not in known]
            parents = [(keys[head.parent], keys[head.id]) for head in heads if head.parent]
            db.executemany("UPDATE sessions SET parent = ? WHERE key = ?", parents)
            db.executemany(
                sql_rows.ADD_EVENT,
                [(key << SEQ_BITS | seq, body.decode()) for key, one in new for seq, body in enumerate(one.events, 1)],
            )
            db.executemany(sql_rows.ADD_MAIL, [(key, body.decode()) for key, one in new for body in one.mail])
            links = [(origin, self._store.relative(store), key) for key, one in new for origin, store in one.links]
            db.executemany(sql_rows.ADD_LINK, links)

        await (await self._backend.connect())[0].write(write, bulk=True, repeatable=True)

    async def write_blob(self, session_id: str, data: bytes) -> None:
        def write(db: Connection) -> None:
            sql_rows.insert_blob(db, _keys(db, [session_id])[session_id], data)

        await (await self._backend.connect())[0].write(write, bulk=True, repeatable=True)

    async def write_spend(self, spend: Sequence[tuple[SpendKey, Spent]]) -> None:
        query, rows = f"{INSERT_SPEND} ON CONFLICT DO NOTHING", [key + spent for key, spent in spend]
        await (await self._backend.connect())[0].write(lambda db: db.executemany(query, rows), flush=True)
