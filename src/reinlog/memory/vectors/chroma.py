"""Chroma, as a server or in a folder."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import chromadb
from chromadb.errors import NotFoundError

from reinlog.events import Json
from reinlog.memory.vectors.protocol import Place

_PAGE = 1_000


class Chroma:
    def __init__(self, place: Place, key: str | None) -> None:
        settings = chromadb.Settings(anonymized_telemetry=False)
        if place.is_url:
            headers = {"x-chroma-token": key, "authorization": f"Bearer {key}"} if key else None
            self._client = chromadb.HttpClient(place.address, headers=headers, settings=settings)
        else:
            self._client = chromadb.PersistentClient(place.address, settings)

    def _collection(self, name: str) -> Any:
        return self._client.get_collection(name, embedding_function=None)

    def put(self, collection: str, rows: Sequence[int], spaces: Sequence[int], vectors: list[list[float]]) -> None:
        made = self._client.get_or_create_collection(
            collection, configuration={"hnsw": {"space": "cosine"}}, embedding_function=None
        )
        for part in self._parts(len(rows)):
            made.upsert(list(map(str, rows[part])), vectors[part], [{"space": space} for space in spaces[part]])

    def _parts(self, count: int) -> Iterator[slice]:
        most = self._client.get_max_batch_size()
        return (slice(start, start + most) for start in range(0, count, most))

    def remove(self, collection: str, rows: Sequence[int]) -> None:
        with suppress(NotFoundError):
            for part in self._parts(len(rows)):
                self._collection(collection).delete(list(map(str, rows[part])))

    def nearest(self, collection: str, space: int, vector: list[float], count: int) -> list[int]:
        with suppress(NotFoundError):
            found = self._collection(collection).query([vector], n_results=count, where={"space": space}, include=[])
            return list(map(int, found["ids"][0]))
        return []

    def drop(self, collection: str) -> None:
        with suppress(NotFoundError):
            self._client.delete_collection(collection)

    def close(self) -> None:
        # Chroma's own close leaves its connections to a server open.
        for client in (self._client, getattr(self._client, "_admin_client", None)):
            if connections := getattr(getattr(client, "_server", None), "_session", None):
                connections.close()
        self._client.close()

    def read(self, collection: str, *, with_vectors: bool) -> Iterator[list[Json]]:
        """Another program's collection, as pages of items."""
        source, fields = self._collection(collection), ["documents", "metadatas", *["embeddings"] * with_vectors]
        for offset in range(0, source.count(), _PAGE):
            page = source.get(limit=_PAGE, offset=offset, include=fields)
            vectors = page["embeddings"] if with_vectors else [None] * len(page["ids"])
            records = zip(page["ids"], page["documents"], page["metadatas"], vectors, strict=True)
            yield [dict(zip(("id", "text", "metadata", "vector"), record, strict=True)) for record in records]
