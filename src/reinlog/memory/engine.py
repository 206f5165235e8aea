"""What all views of one Memory share: its store, its embedder and its indexes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import chain, zip_longest
from typing import NamedTuple

import msgspec

from reinlog.budget.account import Account
from reinlog.budget.given import unknown_price
from reinlog.budget.ledger import Caps, Ledger
from reinlog.budget.meter import Meter
from reinlog.budget.spend import spent_on_embedding
from reinlog.errors import ConfigError, EmbeddingError, VectorsError
from reinlog.events import EmbeddingCharged
from reinlog.journal import open_backend
from reinlog.memory.arrays import Floats, packed
from reinlog.memory.drafts import digest_of
from reinlog.memory.embedding.base import Embedder
from reinlog.memory.hit import Hit
from reinlog.memory.options import AUTO, DEFAULT_EMBEDDER, NO_EMBEDDER, Options
from reinlog.memory.search.cache import Cache
from reinlog.memory.search.cues import main_points
from reinlog.memory.search.filters import Filter
from reinlog.memory.search.query import Query
from reinlog.memory.search.searcher import Meaning, Ranked, Scope, Search
from reinlog.memory.shelf import SHARED, Draft, Head, Recorded, Shelf, Space, Stored
from reinlog.memory.shelf.values import check_dimensions, other_embedder
from reinlog.memory.vectors.mirror import Mirror

Progress = Callable[[int], object]
_READY_BATCH, _EMBEDDED_BATCH = 5_000, 96


class Question(NamedTuple):
    text: str
    vector: Floats | None
    limit: int
    where: Filter | None
    only_relevant: bool
    hidden: tuple[str, int] | None = None  # an origin, from an edition on


def hit_of(stored: Stored, space: Space, score: float = 0) -> Hit:
    metadata, is_private = msgspec.json.decode(stored.metadata), space.owner != SHARED
    return Hit(stored.id, stored.text, stored.kind, metadata, is_private, stored.replaced_at, score)


class Engine:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.shelf = Shelf(open_backend(options.location))
        self.mirror, self._cache = Mirror(self.shelf), Cache(self.shelf)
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

        return Meter(Account(ledger, Caps(self._options.cap)), record)

    def embedder(self, name: str) -> Embedder | None:
        if name != NO_EMBEDDER and name not in self._embedders:
            self._embedders[name] = self._options.make_embedder(name)
        return self._embedders.get(name)

    def unpriced_embedder(self) -> str | None:
        embedder = self.embedder(self._options.embedder) if self._options.embedder != AUTO else None
        return embedder.name if embedder and embedder.tariff.now() is None else None

    def _agree(self, recorded: Recorded | None) -> tuple[str, str]:
        """The embedder and the place of vectors: as they were set, which must be as the store has them."""
        embedder, vectors = self._options.embedder, self._options.vectors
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
        if embedder := self.embedder(self._agree(await self.shelf.recorded())[0]):
            await embedder.prepare()

    async def write(
        self,
        space: Space,
        drafts: Sequence[Draft],
        meter: Meter,
        outdated: Sequence[str] = (),
        *,
        may_defer: bool = False,
    ) -> None:
        """In one transaction. With `may_defer`, what cannot be embedded now is found by its words for a while."""
        name, vectors = self._agree(await self.shelf.recorded())
        with suppress(*(EmbeddingError, TimeoutError) if may_defer else ()):
            async with asyncio.timeout(self._options.patience if may_defer else None):
                await self._embed_drafts(space, [draft for draft in drafts if not draft.vector], name, meter)
        await self.shelf.put(space, drafts, name, vectors, outdated)
        with suppress(*(VectorsError,) if may_defer else ()):
            await self.send_vectors()
        if may_defer and all(draft.vector for draft in drafts):  # the embedder works, so make up for when it did not
            with suppress(EmbeddingError, TimeoutError):
                async with asyncio.timeout(self._options.patience):
                    await self.fill_in(space, meter)

    async def write_all(self, space: Space, drafts: Sequence[Draft], meter: Meter, *, may_defer: bool = False) -> None:
        size = (
            _READY_BATCH
            if all(draft.vector for draft in drafts) or self._options.embedder == NO_EMBEDDER
            else _EMBEDDED_BATCH
        )
        for start in range(0, len(drafts), size):
            await self.write(space, drafts[start : start + size], meter, may_defer=may_defer)

    async def send_vectors(self) -> None:
        try:
            await self.mirror.send()
        except VectorsError as error:
            raise VectorsError(
                f"{error}\nThe change is saved, and is sent on with the next one or the next search."
            ) from None

    async def _embed_drafts(self, space: Space, drafts: Sequence[Draft], name: str, meter: Meter) -> None:
        if drafts and (embedder := self.embedder(name)):
            made = await self._vectors_of(
                {draft.text for draft in drafts}, await self.shelf.head(space), embedder, meter
            )
            for draft in drafts:
                draft.vector = made[draft.text]

    async def _vectors_of(
        self, texts: set[str], head: Head | None, embedder: Embedder, meter: Meter
    ) -> dict[str, bytes]:
        """A text that the space holds already, or that was just searched for, is not embedded again."""
        made = await self.shelf.known_vectors(head, list(map(digest_of, texts))) if head else {}
        made |= {
            text: packed(vector[None])[0] for text in texts if (vector := embedder.recently_made(text)) is not None
        }
        if missing := sorted(texts - made.keys()):
            made |= zip(missing, packed(await embedder.embed(missing, meter)), strict=True)
        return made

    async def fill_in(self, space: Space, meter: Meter, progress: Progress | None = None) -> int:
        """Embed a batch of items that have no vector; with `progress` all, and those with another embedder's too."""
        done = after = 0
        while (head := await self.shelf.head(space)) and (embedder := self.embedder(head.recorded.embedder)):
            if not (rows := await self.shelf.unembedded(head, after, _EMBEDDED_BATCH, retired_too=bool(progress))):
                break
            made = await self._vectors_of({text for _, text in rows}, head, embedder, meter)
            await self.shelf.set_vectors(
                head, head.recorded.embedder, [(row, digest_of(text), made[text]) for row, text in rows]
            )
            done, after = done + len(rows), rows[-1][0]
            if not progress:
                break
            progress(done)
        return done

    async def reembed(self, meter: Meter, progress: Progress) -> int:
        if old := await self.shelf.recorded():
            name = old.embedder if self._options.embedder == AUTO else self._options.embedder
            vectors = old.vectors if self._options.vectors == AUTO else self._options.vectors
            self._agree(old._replace(embedder=name, vectors=vectors))
            if name != old.embedder and (embedder := self.embedder(name)):
                await embedder.embed(["A wrong name or key must show before the old vectors are given up."], meter)
        new = await self.shelf.record(*(name, vectors) if old else self._agree(None))
        done = 0
        for space in await self.shelf.spaces():
            done += await self.fill_in(space, meter, lambda more: progress(done + more))  # noqa: B023 - called at once
        await self.send_vectors()
        if old and (old.generation, old.vectors) != (new.generation, new.vectors):
            await self.mirror.drop(old)
        return done

    async def search(
        self,
        spaces: Sequence[Space],
        question: Question,
        meter: Callable[[], Meter] | None,
        patience: float | None = None,
    ) -> list[Hit]:
        """With no meter, by words alone. `patience` is in seconds, for what depends on other services."""
        while True:
            heads = {space: head for space in spaces if (head := await self.shelf.head(space))}
            self._agree(recorded := next(iter(heads.values())).recorded if heads else await self.shelf.recorded())
            if recorded and question.vector is not None and recorded.dimensions:
                check_dimensions(recorded, len(question.vector))
            if recorded and heads and meter and question.vector is None:
                self._warm_up(recorded.embedder)
            scopes = {space: await self._scope(space, head, question) for space, head in heads.items()}
            if not (scopes := {space: scope for space, scope in scopes.items() if scope.allowed.any()}):
                return []
            assert recorded
            async with asyncio.timeout(patience) if patience else nullcontext():
                ranked = await self._rank(list(scopes.values()), recorded, question, meter)
            found, names = await self.shelf.items([one.row for one in ranked]), list(scopes)
            # Otherwise one was deleted or replaced in the meantime.
            if len(found) == len(ranked) and all(head.recorded == recorded for head in heads.values()):
                return [hit_of(found[one.row], names[one.scope], one.score) for one in ranked]

    def _warm_up(self, name: str) -> None:
        """A model loads while the index does."""
        if embedder := self.embedder(name):
            embedder.warm_up()

    async def _rank(
        self, scopes: list[Scope], recorded: Recorded, question: Question, meter: Callable[[], Meter] | None
    ) -> list[Ranked]:
        """For relevance, each point of a message is also searched by itself, and they take turns in the result."""
        texts = [
            question.text,
            *(main_points(question.text) if question.only_relevant and question.vector is None else ()),
        ]
        meanings: Sequence[Meaning | None] = [None] * len(texts)
        if meter and recorded.dimensions and question.vector is not None:
            meanings = [Meaning(question.vector, 0)]
        elif meter and recorded.dimensions and (embedder := self.embedder(recorded.embedder)):
            vectors = await embedder.embed_queries(texts, meter())
            check_dimensions(recorded, len(vectors[0]))
            meanings = [Meaning(vector, embedder.floor or 0) for vector in vectors]
        rankings = []
        for text, meaning in zip(texts, meanings, strict=True):
            search = Search(self.shelf, self.mirror.nearest, Query(text) if text else None, meaning, question.limit)
            rankings.append(await search.run(scopes, only_relevant=question.only_relevant))
        taken: dict[int, Ranked] = {}
        for one in filter(None, chain(*zip_longest(*rankings))):
            taken.setdefault(one.row, one)
        return list(taken.values())[: question.limit]

    async def _scope(self, space: Space, head: Head, question: Question) -> Scope:
        cached = await self._cache.get(space, head)
        index, allowed = cached.index, cached.index.alive
        if question.where:
            allowed = allowed & question.where.passes(await self._cache.columns(cached, question.where.keys))
        if question.hidden and space.owner != SHARED:
            allowed = allowed.copy()
            allowed[index.places(await self.shelf.rows_from(head, *question.hidden))] = False
        return Scope(index, allowed)

    async def release(self) -> None:
        """When an agent closes. Others may be using this memory, so its store stays open until it is collected."""
        for embedder in self._embedders.values():
            await embedder.close()

    async def close(self) -> None:
        await self.release()
        await self.mirror.close()
        await self.shelf.close()
        self._cache = Cache(self.shelf)
