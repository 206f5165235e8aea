"""Copying one store into another, and checking the copy by reading both back."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from reinlog.errors import ConfigError, SessionBusyError, StoreError
from reinlog.journal import Erasure, Store
from reinlog.journal.backend import Backend, Connection, without_nul
from reinlog.journal.copying import Copier, Copy, SqlCopier, Summary
from reinlog.journal.location import Url
from reinlog.journal.sql import SqlStore
from reinlog.memory.erasure import erase_orphans
from reinlog.memory.shelf import Shelf
from reinlog.memory.vectors.mirror import Mirror

# What lies beside the sessions in SQL, with the column that orders it.
_TABLES = {"resources": "position", "memory_spaces": "key", "memories": "row", "memory_removals": "row"}
_NUMBERED = ("resources", "memory_spaces")
_PAGE = 1_000
_TURNS_PER_BATCH, _TURNS_OF_A_START = 3_000, 5  # a batch is in memory at once


@dataclass
class Copied:
    sessions: int = 0
    events: int = 0
    records: int = 0
    memories: int = 0
    left: int = 0  # records and memories, which Redis does not hold


async def migrate(source: Store, target: Store, progress: Callable[[int, int], object]) -> Copied:
    """If it is interrupted, run it again."""
    if str(source.location) == str(target.location):
        raise ConfigError("FROM and TO are the same store.")
    old, new, copied = _copier(source), _copier(target), Copied()
    summaries = await old.summaries()
    await erase_orphans(source)
    await target.open()
    if foreign := {one.id for one in await new.summaries()}.difference(one.id for one in summaries):
        raise ConfigError(
            f"{target.location} already has other sessions, such as {min(foreign)!r}. Use an empty store."
        )
    moves_memory = isinstance(source, SqlStore) and isinstance(target, SqlStore)
    moved = {str(source.location): str(target.location)} if moves_memory else {}
    if isinstance(source, SqlStore):
        await _copy_tables(source.backend, target.backend if isinstance(target, SqlStore) else None, copied)
    for ids in _batches(summaries):
        copies = [_relinked(copy, moved) for copy in await old.read(ids)]
        for head in (copy.head for copy in copies if copy.head.status == "running"):
            if (await source.session(head.id)).status == "running":
                raise SessionBusyError(f"Session {head.id!r} is running. Stop everything that uses the store first.")
        await new.write(copies)
        for session_id, digest in ((copy.head.id, digest) for copy in copies for digest in copy.digests):
            await new.write_blob(session_id, data := await source.get_blob(session_id, digest))
            _verify(f"session {session_id!r}", data, await target.get_blob(session_id, digest))
        written = {copy.head.id: copy for copy in await new.read(ids)}
        for copy in copies:
            _verify(f"session {copy.head.id!r}", _comparable_copy(copy), _comparable_copy(written[copy.head.id]))
            copied.sessions, copied.events = copied.sessions + 1, copied.events + len(copy.events)
        progress(copied.sessions, len(summaries))
        await asyncio.sleep(0)  # for Ctrl-C
    await new.write_spend(await source.spend())
    # Sessions may have expired meanwhile, but none may have come or changed.
    _verify("the list of sessions", set(), set(await old.summaries()).difference(await new.summaries()))
    _verify("the spend", sorted(await source.spend()), sorted(await target.spend()))
    if isinstance(target, SqlStore) and isinstance(target.location, Url):
        # Until autovacuum comes round, Postgres would plan as for empty tables.
        await target.backend.rows(f"ANALYZE sessions, events, blob_uses, {', '.join(_TABLES)}", ())
    return copied


def _copier(store: Store) -> Copier:
    if isinstance(store, SqlStore):
        return SqlCopier(store)
    from reinlog.journal.redis import RedisStore
    from reinlog.journal.redis_copying import RedisCopier

    assert isinstance(store, RedisStore)
    return RedisCopier(store)


def _batches(summaries: list[Summary]) -> Iterator[list[str]]:
    ids, turns = list[str](), 0
    for one in summaries:
        ids.append(one.id)
        if (turns := turns + one.turns + _TURNS_OF_A_START) >= _TURNS_PER_BATCH or one is summaries[-1]:
            yield ids
            ids, turns = [], 0


def _relinked(copy: Copy, moved: dict[str, str]) -> Copy:
    return copy._replace(links=sorted(Erasure(origin, moved.get(store, store)) for origin, store in copy.links))


def _comparable_copy(copy: Copy) -> tuple[object, ...]:
    return _comparable([copy.head]), *copy[1:]


def _verify(what: str, original: object, copy: object) -> None:
    if original != copy:
        raise StoreError(
            f"The copy of {what} differs from the original, so one of the stores has been in use. "
            "The original is intact. Stop what uses it, and copy it to an empty store."
        )


async def _pages(backend: Backend, table: str) -> AsyncIterator[list[Any]]:
    after, query = -1, f"SELECT * FROM {table} WHERE {_TABLES[table]} > ? ORDER BY 1 LIMIT {_PAGE}"
    while rows := await backend.rows(query, [after]):
        yield rows
        after = rows[-1][0]


async def _copy_tables(source: Backend, target: Backend | None, copied: Copied) -> None:
    counts = [(await source.rows(f"SELECT count(*) FROM {table}", ()))[0][0] for table in ("resources", "memories")]
    if target is None:
        copied.left = sum(counts)
        return
    copied.records, copied.memories = counts
    await _copy_memory_settings(source, target)
    for table in _TABLES:
        async for rows in _pages(source, table):
            await _insert(target, table, rows)
            query = f"SELECT * FROM {table} WHERE {_TABLES[table]} BETWEEN ? AND ? ORDER BY 1"
            _verify(table, _comparable(rows), _comparable(await target.rows(query, [rows[0][0], rows[-1][0]])))
        _verify(table, *[await backend.rows(f"SELECT count(*) FROM {table}", ()) for backend in (source, target)])
        if table in _NUMBERED and isinstance(target.location, Url):  # its sequence has not seen these rows
            column = _TABLES[table]
            await target.rows(
                f"SELECT setval(pg_get_serial_sequence(?, ?), max({column})) FROM {table}", [table, column]
            )
    await _move_vectors(source, target)


def _comparable(rows: list[Any]) -> list[list[Any]]:
    return [list(map(without_nul, row)) for row in rows]


async def _insert(backend: Backend, table: str, rows: list[Any]) -> None:
    def insert(db: Connection) -> None:
        db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))}) ON CONFLICT DO NOTHING", rows)

    await (await backend.connect())[0].write(insert, bulk=True, repeatable=True)


async def _copy_memory_settings(source: Backend, target: Backend) -> None:
    ours, theirs = [await backend.rows("SELECT * FROM memory_settings", ()) for backend in (source, target)]
    if theirs and (not ours or ours[0][0] != theirs[0][0]):
        raise ConfigError(f"{target.location} already has a memory of its own. Use an empty store.")
    if ours and not theirs:
        await _insert(target, "memory_settings", ours)


async def _move_vectors(source: Backend, target: Backend) -> None:
    """To the new store's own index, unless they are in a separate vector database."""
    old, new = Shelf(source), Shelf(target)
    if recorded := await old.recorded():
        mirror = Mirror(new)
        try:
            place = new.own_vectors if recorded.vectors == old.own_vectors else recorded.vectors
            await new.record(recorded.embedder, place, resend=True)
            await mirror.send()
        finally:
            await mirror.close()
