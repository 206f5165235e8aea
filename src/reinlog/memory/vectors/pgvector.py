"""pgvector, in the store's own database."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from reinlog.errors import StoreError, VectorsError
from reinlog.journal.backend import IN_LIST, Backend, Connection, listed

T = TypeVar("T")
_EXACT_UP_TO = 20_000
_MOST_INDEXED_DIMENSIONS, _WIDEST_SEARCH = 4_000, 1_000  # pgvector's limits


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
            if size <= _MOST_INDEXED_DIMENSIONS:
                db.execute(f"CREATE INDEX ON {table} USING hnsw (embedding halfvec_ip_ops)")
        db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?) ON CONFLICT DO NOTHING", values)

    def remove(self, collection: str, rows: Sequence[int]) -> None:
        if self._exists(collection):
            self._db.execute(f'DELETE FROM "{collection}" WHERE row {IN_LIST}', (listed(rows),))

    def nearest(self, collection: str, space: int, vector: list[float], count: int) -> list[int]:
        if not self._exists(collection):
            return []
        inside = f'FROM "{collection}" WHERE space = ?'
        size = self._db.execute(f"SELECT count(*) FROM (SELECT 1 {inside} LIMIT ?) AS some_", (space, _EXACT_UP_TO))
        # The graph is shared by all spaces and loses a small one among the rest. Adding 0 keeps the planner off it.
        distance = "embedding <#> ?" if size.fetchone()[0] == _EXACT_UP_TO else "(embedding <#> ?) + 0"
        self._db.execute("SET LOCAL hnsw.iterative_scan = relaxed_order")
        self._db.execute(f"SET LOCAL hnsw.ef_search = {min(count, _WIDEST_SEARCH)}")
        found = self._db.execute(f"SELECT row {inside} ORDER BY {distance} LIMIT ?", (space, _as_text(vector), count))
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
        try:
            database, _ = await self._backend.connect()
            return await database.write(lambda db: work(Pgvector(db)), repeatable=True)
        except StoreError as error:
            advice = " Install pgvector 0.8 or newer, and run as a superuser: CREATE EXTENSION vector"
            raise VectorsError(f"{error}{advice * ('extension' in str(error))}") from None
