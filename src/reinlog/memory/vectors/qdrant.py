"""Qdrant, as a server or in a folder."""

from collections.abc import Sequence

from qdrant_client import QdrantClient, models

from reinlog.memory.vectors.protocol import Place

_REPLY_SECONDS = 60  # the client's own 5 are too few for a batch on a busy server


class Qdrant:
    def __init__(self, place: Place, key: str | None) -> None:
        self._is_server = place.is_url
        where = {"url": place.address, "api_key": key, "check_compatibility": False, "timeout": _REPLY_SECONDS}
        self._client = QdrantClient(**where if place.is_url else {"path": place.address})

    def put(self, collection: str, rows: Sequence[int], spaces: Sequence[int], vectors: list[list[float]]) -> None:
        if not self._client.collection_exists(collection):
            shape = models.VectorParams(size=len(vectors[0]), distance=models.Distance.COSINE)
            self._client.create_collection(collection, shape)
            if self._is_server:
                self._client.create_payload_index(collection, "space", models.PayloadSchemaType.INTEGER)
        batch = models.Batch(ids=list(rows), vectors=vectors, payloads=[{"space": space} for space in spaces])
        self._client.upsert(collection, batch)

    def remove(self, collection: str, rows: Sequence[int]) -> None:
        if self._client.collection_exists(collection):
            self._client.delete(collection, list(rows))

    def nearest(self, collection: str, space: int, vector: list[float], count: int) -> list[int]:
        if not self._client.collection_exists(collection):
            return []
        inside = models.Filter(must=[models.FieldCondition(key="space", match=models.MatchValue(value=space))])
        found = self._client.query_points(collection, vector, query_filter=inside, limit=count, with_payload=False)
        return [int(point.id) for point in found.points]

    def drop(self, collection: str) -> None:
        self._client.delete_collection(collection)

    def close(self) -> None:
        self._client.close()
