"""Memories in SQLite or Postgres."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from reinlog.errors import SessionError
from reinlog.journal import SpendKey, Spent
from reinlog.journal.backend import IN_LIST, Backend, Connection, Work, listed
from reinlog.journal.schema import ADD_SPEND
from reinlog.memory.shelf.changes import Changes, accept_vectors, queue_vectors, read_settings
from reinlog.memory.shelf.values import EDITION_DIGITS, EMBEDDED, PGVECTOR, Batch, Head, Recorded, Space, Stored

T = TypeVar("T")
_SMALL = 64  # so many rows are handled on the event loop
_PAGE = 2_000
_ITEM = "SELECT row, id, text, kind, metadata, replaced_at, lineage, at, space FROM memories"


class Shelf:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.own_vectors = EMBEDDED if isinstance(backend.location, Path) else PGVECTOR
        self.folder = backend.folder  # as of now, in case the working folder changes

    async def open(self) -> None:
        await self.backend.connect(create=True)

    async def close(self) -> None:
        await self.backend.close()

    async def _read(self, query: str, *values: object, bulk: bool = False) -> list[Any]:
        try:
            return await self.backend.rows(query, values, may_be_slow=bulk)
        except SessionError:  # there is no store yet
            return []

    async def _write(self, work: Work[T], *, bulk: bool = False) -> T:
        def alone(db: Connection) -> T:
            db.lock("memory")  # positions must be given out in the order of the commits
            return work(db)

        database, _ = await self.backend.connect(create=True)
        return await database.write(alone, bulk=bulk)

    async def recorded(self) -> Recorded | None:
        return next((Recorded(*row) for row in await self._read("SELECT * FROM memory_settings")), None)

    async def record(self, embedder: str, vectors: str, *, resend: bool = False) -> Recorded:
        """A new embedder retires every vector at once. A new place for them is sent all that there are."""

        def write(db: Connection) -> Recorded:
            old = read_settings(db, embedder, vectors)
            new = old._replace(vectors=vectors)
            if embedder != old.embedder:
                new = new._replace(embedder=embedder, generation=old.generation + 1, dimensions=0)
            db.execute("UPDATE memory_settings SET embedder = ?, generation = ?, dimensions = ?, vectors = ?", new[1:])
            if resend or vectors != old.vectors:
                db.execute("DELETE FROM memory_outbox")
                db.execute("INSERT INTO memory_outbox (row) SELECT row FROM memories WHERE ? != ?", (vectors, EMBEDDED))
            return new

        return await self._write(write, bulk=True)

    async def head(self, space: Space) -> Head | None:
        return (await self.heads(*space)).get(space)

    async def heads(self, namespace: str | None = None, owner: str | None = None) -> dict[Space, Head]:
        """In the order of their keys."""
        given = {name: value for name, value in (("namespace", namespace), ("owner", owner)) if value is not None}
        query = "SELECT namespace, owner, key, epoch, last_seq, memory_settings.* FROM memory_settings, memory_spaces"
        where = " AND ".join(["TRUE", *(f"{name} = ?" for name in given)])
        rows = await self._read(f"{query} WHERE {where} ORDER BY key", *given.values(), bulk=owner is None)
        return {Space(*row[:2]): Head(Recorded(*row[5:]), *row[2:5]) for row in rows}

    async def put(self, batch: Batch, embedder: str, vectors: str) -> None:
        """All or nothing."""

        def write(db: Connection) -> None:
            made = (draft.vector for draft in batch.all_drafts())
            with Changes(db, accept_vectors(db, read_settings(db, embedder, vectors), embedder, made)) as changes:
                keys = changes.keys(batch.namespace, batch.drafts)
                if batch.editions:
                    # The plus keeps SQLite from scanning the whole space.
                    changes.delete(
                        f"origin {IN_LIST} AND +space {IN_LIST} AND NOT substr(id, 1, {EDITION_DIGITS}) {IN_LIST}",
                        *map(listed, (batch.editions, keys.values(), batch.editions.values())),
                    )
                changes.add({keys[owner]: drafts for owner, drafts in batch.drafts.items()})

        await self._write(write, bulk=len(batch.all_drafts()) > _SMALL or bool(batch.editions))

    async def set_vectors(self, head: Head, made: Sequence[tuple[int, int, bytes]]) -> None:
        """Each is a row, its text's digest and its vector."""

        def write(db: Connection) -> None:
            recorded = accept_vectors(db, read_settings(db), head.recorded.embedder, (vector for _, _, vector in made))
            db.executemany(
                f"UPDATE memories SET generation = {recorded.generation}, digest = ?2, vector = ?3"
                " WHERE row = ?1 AND replaced_at IS NULL",
                made,
            )
            db.execute("UPDATE memory_spaces SET epoch = epoch + 1 WHERE key = ?", (head.key,))
            queue_vectors(db, recorded, [row for row, _, _ in made])

        await self._write(write, bulk=True)

    async def delete_rows(self, rows: Sequence[int]) -> int:
        return await self._change(lambda changes: changes.delete(f"row {IN_LIST}", listed(rows)))

    async def forget(self, keys: Sequence[int], ids: Sequence[str]) -> int:
        """A fact goes with the exchanges in which its versions were noted, or those would be recalled instead."""
        rows = f"""WITH named AS (SELECT row, lineage FROM memories WHERE space {IN_LIST} AND id {IN_LIST}),
            versions AS (SELECT row FROM named UNION SELECT memories.row FROM named JOIN memories USING (lineage))
            SELECT row FROM named UNION
            SELECT turn.row FROM versions JOIN memories AS fact USING (row)
            JOIN memories AS turn USING (origin, space, edition) WHERE fact.kind = 'fact' AND turn.kind = 'turn' """
        return await self._change(lambda changes: changes.delete(f"row IN ({rows})", listed(keys), listed(ids)))

    async def erase_origins(self, origins: Sequence[str]) -> None:
        if await self._read(f"SELECT 1 FROM memories WHERE origin {IN_LIST} LIMIT 1", listed(origins)):
            await self._change(lambda changes: changes.delete(f"origin {IN_LIST}", listed(origins)))

    async def erase_spaces(self, keys: Sequence[int]) -> int:
        return await self._change(lambda changes: changes.delete_spaces(keys)) if keys else 0

    async def _change(self, work: Callable[[Changes], int]) -> int:
        def write(db: Connection) -> int:
            with Changes(db, read_settings(db)) as changes:
                return work(changes)

        return await self._write(write, bulk=True)

    async def scrub(self) -> None:
        """The log still holds what was deleted."""
        with suppress(SessionError):
            await (await self.backend.connect())[0].tidy(shrink=False)

    async def for_index(self, head: Head, after: int, limit: int) -> list[Any]:
        vector = "vector" if head.recorded.vectors == EMBEDDED else "substr(vector, 1, 1)"  # enough to know of it
        query = (
            f"SELECT row, words, thread, speaker, day, traits, CASE WHEN generation = ? THEN {vector} END FROM memories"
            " WHERE row > ? AND row <= ? AND replaced_at IS NULL ORDER BY row LIMIT ?"
        )
        span, is_long = (head.row(after), head.row(head.last_seq)), head.last_seq - after > _SMALL
        return await self._read(query, head.recorded.generation, *span, limit, bulk=is_long)

    async def removals(self, head: Head, after: int) -> list[int] | None:
        """None if they are no longer all on record."""
        query = (
            "SELECT removed FROM memory_spaces LEFT JOIN memory_removals ON row > ? AND row <= ?"
            " WHERE key = ? AND epoch = ?"
        )
        found = await self._read(query, head.row(after), head.row(head.last_seq), head.key, head.epoch)
        return [row for (row,) in found if row] if found else None

    async def labels(self, first: int, last: int) -> list[tuple[int, str, str]]:
        """The kind and metadata of rows."""
        query = "SELECT row, kind, metadata FROM memories WHERE row >= ? AND row <= ?"
        return await self._read(query, first, last, bulk=last - first > _SMALL)

    async def vectors(self, recorded: Recorded, rows: Sequence[int]) -> dict[int, bytes]:
        query = f"SELECT row, vector FROM memories WHERE row {IN_LIST} AND generation = ? AND length(vector) > 0"
        return dict(await self._read(query, listed(rows), recorded.generation, bulk=len(rows) > 1000))

    async def known_vectors(self, heads: Sequence[Head], digests: Sequence[int]) -> dict[str, bytes]:
        query = (
            f"SELECT text, vector FROM memories INDEXED BY memories_by_digest WHERE space {IN_LIST}"
            f" AND digest {IN_LIST} AND digest NOTNULL AND generation = ? AND length(vector) > 0"
        )
        values = (listed(head.key for head in heads), listed(digests), heads[0].recorded.generation)
        return dict(await self._read(query, *values, bulk=len(digests) > _SMALL))

    async def unembedded(self, head: Head, after: int, limit: int, *, retired_too: bool) -> list[tuple[int, str]]:
        lacking = f"(vector IS NULL OR generation != {head.recorded.generation})" if retired_too else "vector IS NULL"
        table = "memories NOT INDEXED" if retired_too else "memories INDEXED BY memories_without_vector"
        query = f"SELECT row, text FROM {table} WHERE space = ? AND row > ? AND row <= ? AND {lacking}"
        span = (max(after, head.row(0)), head.row(head.last_seq))
        return await self._read(
            f"{query} AND replaced_at IS NULL ORDER BY row LIMIT ?", head.key, *span, limit, bulk=retired_too
        )

    async def items(self, rows: Sequence[int]) -> dict[int, Stored]:
        found = await self._read(f"{_ITEM} WHERE row {IN_LIST} AND replaced_at IS NULL", listed(rows))
        return {row[0]: Stored(*row) for row in found}

    async def pages(self, heads: Sequence[Head]) -> AsyncIterator[list[Stored]]:
        """Every version of every item. The heads are in the order of their keys."""
        query = f"{_ITEM} WHERE row > ? AND row <= ? AND +space {IN_LIST} ORDER BY row LIMIT {_PAGE}"
        for start in range(0, len(heads), _PAGE):
            some = heads[start : start + _PAGE]
            after, last, keys = some[0].row(0), some[-1].row(some[-1].last_seq), listed(head.key for head in some)
            while rows := await self._read(query, after, last, keys, bulk=True):
                yield [Stored(*row) for row in rows]
                after = rows[-1][0]

    async def versions(self, head: Head, item_id: str) -> list[Stored]:
        named = "FROM memories WHERE space = ?1 AND id = ?2"
        query = f"{_ITEM} WHERE row IN (SELECT row {named}) OR lineage IN (SELECT lineage {named}) ORDER BY row"
        return [Stored(*row) for row in await self._read(query, head.key, item_id)]

    async def rows_from(self, head: Head, origin: str, edition: int) -> list[int]:
        query = "SELECT row FROM memories WHERE origin = ? AND space = ? AND edition >= ?"
        return [row for (row,) in await self._read(query, origin, head.key, edition)]

    async def editions(self, head: Head, prefix: str) -> dict[str, int | None]:
        """As the last item from each origin has it."""
        last = "SELECT max(row) FROM memories WHERE origin >= ? AND origin < ? AND +space = ? GROUP BY origin"
        query = f"SELECT origin, edition FROM memories WHERE row IN ({last})"
        return dict(await self._read(query, prefix, prefix + "\U0010ffff", head.key, bulk=True))

    async def outbox(self, limit: int) -> list[tuple[int, int]]:
        return await self._read("SELECT id, row FROM memory_outbox ORDER BY id LIMIT ?", limit)

    async def sent(self, last: int, put: Sequence[int]) -> None:
        """A row that was deleted while its vector was on its way is queued again, to be removed."""

        def write(db: Connection) -> None:
            db.execute("DELETE FROM memory_outbox WHERE id <= ?", (last,))
            kept = db.execute(f"SELECT row FROM memories WHERE row {IN_LIST} AND replaced_at IS NULL", (listed(put),))
            db.executemany("INSERT INTO memory_outbox (row) VALUES (?)", {(row,) for row in put} - set(kept))

        await self._write(write)

    async def add_spend(self, key: SpendKey, spent: Spent) -> None:
        await self._write(lambda db: db.execute(ADD_SPEND, key + spent))
