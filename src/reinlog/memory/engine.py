"""What all views of one Memory share: its store, its embedder and its indexes."""

import time

from reinlog.budget.account import Account
from reinlog.budget.given import unknown_price
from reinlog.budget.ledger import Caps, Ledger
from reinlog.budget.meter import Meter
from reinlog.budget.spend import spent_on_embedding
from reinlog.errors import ConfigError, VectorsError
from reinlog.events import EmbeddingCharged
from reinlog.journal import open_backend
from reinlog.memory.embedding.base import Embedder
from reinlog.memory.options import AUTO, DEFAULT_EMBEDDER, NO_EMBEDDER, Options
from reinlog.memory.search.cache import Cache
from reinlog.memory.shelf import Recorded, Shelf
from reinlog.memory.shelf.values import other_embedder
from reinlog.memory.vectors.mirror import Mirror


class Engine:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.shelf = Shelf(open_backend(options.location))
        self.mirror, self.cache = Mirror(self.shelf), Cache(self.shelf)
        self._embedders: dict[str, Embedder] = {}
        if options.is_users_cap and (unpriced := self.unpriced_embedder()):
            raise unknown_price(unpriced)

    def own_meter(self) -> Meter:
        """For one call outside a run. It shows in `reinlog cost`."""
        ledger = Ledger()

        async def record(event: EmbeddingCharged) -> None:
            event.at = int(time.time() * 1000)
            ledger.charge(event)
            await self.shelf.add_spend(*spent_on_embedding(event, "memory"))

        return Meter(Account(ledger, Caps(self.options.cap)), record)

    def embedder(self, name: str) -> Embedder | None:
        if name != NO_EMBEDDER and name not in self._embedders:
            self._embedders[name] = self.options.make_embedder(name)
        return self._embedders.get(name)

    def unpriced_embedder(self) -> str | None:
        embedder = self.embedder(self.options.embedder) if self.options.embedder != AUTO else None
        return embedder.name if embedder and embedder.tariff.now() is None else None

    def agree(self, recorded: Recorded | None) -> tuple[str, str]:
        """The embedder and the place of vectors: as they were set, which must be as the store has them."""
        embedder, vectors = self.options.embedder, self.options.vectors
        if recorded is None:
            return (
                DEFAULT_EMBEDDER if embedder == AUTO else embedder,
                self.shelf.own_vectors if vectors == AUTO else vectors,
            )
        # Text is sent to an endpoint only when asked for by name.
        if embedder != recorded.embedder and (embedder != AUTO or recorded.embedder.startswith("openai:")):
            raise other_embedder(recorded.embedder, DEFAULT_EMBEDDER if embedder == AUTO else embedder)
        if vectors not in (AUTO, recorded.vectors):
            raise ConfigError(
                f"This store's vectors are in {recorded.vectors}. "
                f"Move them with: reinlog memory reembed --vectors {vectors}"
            )
        return recorded.embedder, recorded.vectors

    async def prepare(self) -> None:
        await self.shelf.open()
        if embedder := self.embedder(self.agree(await self.shelf.recorded())[0]):
            await embedder.prepare()

    async def send_vectors(self) -> None:
        try:
            await self.mirror.send()
        except VectorsError as error:
            raise VectorsError(
                f"{error}\nThe change is saved, and is sent on with the next one or the next search."
            ) from None

    async def release(self) -> None:
        """When an agent closes. Others may be using this memory, so its store stays open until it is collected."""
        for embedder in self._embedders.values():
            await embedder.close()

    async def close(self) -> None:
        await self.release()
        await self.mirror.close()
        await self.shelf.close()
        self.cache = Cache(self.shelf)
