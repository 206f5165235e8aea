"""What memory needs from an embedder, and what an embedder needs from a budget."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from reinlog.budget.meter import Meter
from reinlog.budget.prices import FREE, Tariff
from reinlog.memory.arrays import Floats

_MOST_CACHED = 1_000
_UNRELATED = [
    "The bridge was closed for repairs.",
    "Cho thêm muối vào nồi canh.",
    "他每天早上弹钢琴。",
    "How do I rotate a log file?",
    "Lãi suất năm nay giảm.",
    "Owls hunt at night.",
]


class Embedder(ABC):
    name: str
    tariff = Tariff(FREE)

    def __init__(self) -> None:
        self._queries: dict[str, Floats] = {}
        self.floor: float | None = None

    @abstractmethod
    async def embed(self, texts: Sequence[str], meter: Meter) -> Floats:
        """Vectors of length 1. Raises EmbeddingError."""

    async def embed_queries(self, texts: Sequence[str], meter: Meter) -> list[Floats]:
        """The first call also finds this model's cosine for unrelated texts, which is 0 for some and 0.7 for others."""
        known = {text: vector for text in texts if (vector := self._queries.get(text)) is not None}
        if missing := [text for text in texts if text not in known]:
            vectors = await self.embed(missing + _UNRELATED * (self.floor is None), meter)
            if len(probes := vectors[len(missing) :]):
                cosines = [float(one @ other) for place, one in enumerate(probes) for other in probes[:place]]
                self.floor = min(max(sum(cosines) / len(cosines), 0), 0.9)
            known |= zip(missing, vectors, strict=False)
            if len(self._queries) >= _MOST_CACHED:
                self._queries.clear()
            self._queries |= known
        return [known[text] for text in texts]

    def recently_made(self, text: str) -> Floats | None:
        return self._queries.get(text)

    def warm_up(self) -> None:
        """Start to get ready, without waiting."""
        return

    async def prepare(self) -> None:
        """Get ready, or raise ConfigError."""
        return

    async def close(self) -> None:
        return
