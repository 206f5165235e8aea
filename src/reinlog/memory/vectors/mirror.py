"""Keeping a vector database in step with the store, through an outbox that is written with each change."""

from typing import TYPE_CHECKING

from reinlog.errors import VectorsError
from reinlog.journal.schema import MEMORY_SEQ_BITS
from reinlog.memory.shelf import EMBEDDED, Head, Recorded, Shelf
from reinlog.memory.shelf.values import PGVECTOR
from reinlog.memory.vectors.client import Client
from reinlog.memory.vectors.pgvector import InStore
from reinlog.memory.vectors.protocol import read_place

if TYPE_CHECKING:
    from reinlog.memory.arrays import Floats

_BATCH = 1_000
_MOST_NUMBERS = 500_000  # in a request. As JSON that is 11 MB, and Qdrant takes 32.


def _collection(recorded: Recorded) -> str:
    return f"reinlog-{recorded.id}-{recorded.generation}"


class Mirror:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._clients: dict[str, Client] = {}
        self._grown: set[int] = set()  # spaces, since pgvector last looked at their size

    def _client(self, recorded: Recorded) -> Client | InStore:
        if recorded.vectors == PGVECTOR:
            return InStore(self._shelf.backend)
        if recorded.vectors not in self._clients:
            self._clients[recorded.vectors] = Client.share(read_place(recorded.vectors))
        return self._clients[recorded.vectors]

    async def send(self) -> None:
        while (queued := await self._shelf.outbox(_BATCH)) and (recorded := await self._shelf.recorded()):
            queued = queued[: _MOST_NUMBERS // (recorded.dimensions or 1)]
            rows = list({row for _, row in queued})
            found = await self._shelf.vectors(recorded, rows)
            await self._apply(recorded, found, [row for row in rows if row not in found])
            await self._shelf.sent(queued[-1][0], list(found))

    async def build(self) -> None:
        """This takes as long as pgvector needs to index the spaces that have become large."""
        if self._grown and (recorded := await self._shelf.recorded()):
            grown, self._grown = self._grown, set()
            await InStore(self._shelf.backend).build(_collection(recorded), grown, recorded.dimensions)

    async def _apply(self, recorded: Recorded, found: dict[int, bytes], gone: list[int]) -> None:
        from reinlog.memory.arrays import unpacked

        client, name, rows = self._client(recorded), _collection(recorded), list(found)
        if gone:
            await client.call(lambda vectors: vectors.remove(name, gone))
        if found:
            spaces = [row >> MEMORY_SEQ_BITS for row in rows]
            numbers = unpacked(list(found.values()), recorded.dimensions)
            await client.call(lambda vectors: vectors.put(name, rows, spaces, numbers.tolist()))
            self._grown.update(spaces if recorded.vectors == PGVECTOR else ())

    async def nearest(self, head: Head, vector: "Floats", count: int) -> list[int]:
        await self.send()
        name, client = _collection(head.recorded), self._client(head.recorded)
        return list(await client.call(lambda vectors: vectors.nearest(name, head.key, vector.tolist(), count)))

    async def drop(self, recorded: Recorded) -> None:
        if recorded.vectors != EMBEDDED:
            try:
                await self._client(recorded).call(lambda vectors: vectors.drop(_collection(recorded)))
            except VectorsError as error:
                raise VectorsError(
                    f"{error}\nDelete its collection {_collection(recorded)} yourself, and run this again."
                ) from None

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].release()
