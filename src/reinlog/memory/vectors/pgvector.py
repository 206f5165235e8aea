"""pgvector, in the store's own database."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from reinlog.errors import StoreError, VectorsError
from reinlog.journal.backend import IN_LIST, Backend, Connection, listed
from reinlog.memory.shelf.changes import insert_all

T = TypeVar("T")
_EXACT_UP_TO = 20_000
_MOST_INDEXED_DIMENSIONS, _WIDEST_SEARCH = 4_000, 1_000  # pgvector's limits
_MOST_BUILD_MB = 1_024


class Pgvector:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def _exists(self, collection: str) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = 'reinlog' AND tablename = ?"
        return bool(self._db.execute(query, (collection,)).fetchone())

    def put(self, collection: str, rows: Sequence[int], spaces: Sequence[int], vectors: list[list[float]]) -> None:
        db, table, size = self._db, f'"{collection}"', len(vectors[0])
        values = list(zip(rows, spaces, map(_as_text, vectors), strict=True))
        db.lock("vectors")
        if not self._exists(collection):
            db.execute("CREATE EXTENSION IF NOT EXISTS vector")
            db.execute(f"CREATE TABLE {table} (row BIGINT PRIMARY KEY, space BIGINT, embedding halfvec({size}))")
            db.execute(f"CREATE INDEX ON {table} (space)")
        insert_all(db, table, values, "ON CONFLICT DO NOTHING")

    def build(self, collection: str, spaces: Collection[int], dimensions: int) -> None:
        """A large space gets a graph of its own. Made at once, that takes a fraction of what it does row by row."""
        query = f"""SELECT space, (SELECT count(*) FROM "{collection}" AS own WHERE own.space = grown.space)
            FROM unnest(?::bigint[]) AS grown (space) WHERE NOT EXISTS (SELECT 1 FROM pg_index
                WHERE indexrelid = to_regclass('"{collection}-' || space || '"') AND indisvalid)"""
        for space, count in self._db.execute(query, (listed(spaces),)).fetchall():
            if count >= _EXACT_UP_TO and dimensions <= _MOST_INDEXED_DIMENSIONS:
                self._build(collection, space, min(_MOST_BUILD_MB, 64 + (count * (2 * dimensions + 1_000) >> 20)))

    def _build(self, collection: str, space: int, megabytes: int) -> None:
        """Outside a transaction, so that writes go on. What an interrupted attempt left is dropped first."""
        name = f'"{collection}-{space}"'
        if not self._db.execute("SELECT pg_try_advisory_lock(hashtext('reinlog'), hashtext(?))", (name,)).fetchone()[0]:
            return
        try:
            for statement in (
                # Workers would need shared memory, of which a container has little.
                f"SET maintenance_work_mem = '{megabytes}MB'",
                "SET max_parallel_maintenance_workers = 0",
                f"DROP INDEX CONCURRENTLY IF EXISTS {name}",
                f'CREATE INDEX CONCURRENTLY {name} ON "{collection}" USING hnsw (embedding halfvec_ip_ops)'
                f" WHERE space = {space}",
                f'ANALYZE "{collection}"',
            ):
                self._db.execute(statement).fetchall()
        finally:
            self._db.execute("SELECT pg_advisory_unlock(hashtext('reinlog'), hashtext(?))", (name,)).fetchall()

    def remove(self, collection: str, rows: Sequence[int]) -> None:
        if self._exists(collection):
            self._db.execute(f'DELETE FROM "{collection}" WHERE row {IN_LIST}', (listed(rows),))

    def nearest(self, collection: str, space: int, vector: list[float], count: int) -> list[int]:
        if not self._exists(collection):
            return []
        self._db.execute("SET LOCAL hnsw.iterative_scan = relaxed_order")
        self._db.execute(f"SET LOCAL hnsw.ef_search = {min(count, _WIDEST_SEARCH)}")
        query = f'SELECT row FROM "{collection}" WHERE space = ? ORDER BY embedding <#> ? LIMIT ?'
        found = self._db.execute(query, (space, _as_text(vector), count))
        return [row for (row,) in found]

    def drop(self, collection: str) -> None:
        self._db.execute(f'DROP TABLE IF EXISTS "{collection}"')


def _as_text(vector: list[float]) -> str:
    return msgspec.json.encode(vector).decode()


class InStore:
    """Called as a vector database's client is."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def call(self, work: Callable[[Any], T]) -> T:
        with _as_vectors_error():
            database, _ = await self._backend.connect()
            return await database.write(lambda db: work(Pgvector(db)), repeatable=True)

    async def build(self, collection: str, spaces: Collection[int], dimensions: int) -> None:
        with _as_vectors_error():
            database, _ = await self._backend.connect()
            await database.read(lambda db: Pgvector(db).build(collection, spaces, dimensions))


@contextmanager
def _as_vectors_error() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        advice = " Install pgvector 0.8 or newer, and run as a superuser: CREATE EXTENSION vector"
        raise VectorsError(f"{error}{advice * ('extension' in str(error))}") from None
