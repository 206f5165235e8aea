"""Embedding items and putting them on the shelf."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from reinlog.budget.meter import Meter
from reinlog.errors import EmbeddingError, VectorsError
from reinlog.memory.arrays import packed
from reinlog.memory.drafts import digest_of
from reinlog.memory.embedding.base import Embedder
from reinlog.memory.engine import Engine
from reinlog.memory.options import AUTO, NO_EMBEDDER
from reinlog.memory.shelf import Batch, Draft, Head, Space

Progress = Callable[[int], object]
_READY_BATCH, _EMBEDDED_BATCH = 5_000, 96


class Writer:
    def __init__(self, engine: Engine, meter: Meter, *, is_in_run: bool = False) -> None:
        """A run does not wait long for other services. What it cannot embed is found by its words for a while."""
        self._engine, self._shelf, self._meter, self._is_in_run = engine, engine.shelf, meter, is_in_run

    @asynccontextmanager
    async def _patiently(self) -> AsyncIterator[None]:
        with suppress(*(EmbeddingError, VectorsError, TimeoutError) if self._is_in_run else ()):
            async with asyncio.timeout(self._engine.options.patience if self._is_in_run else None):
                yield

    async def batch_size(self, *, has_vectors: bool = False) -> int:
        """Little enough that not much of what was paid for is lost when a batch fails."""
        is_ready = has_vectors or self._engine.agree(await self._shelf.recorded())[0] == NO_EMBEDDER
        return _READY_BATCH if is_ready else _EMBEDDED_BATCH

    async def write_all(
        self, namespace: str, drafts: Mapping[str, Sequence[Draft]], progress: Progress | None = None
    ) -> None:
        """By their owners."""
        owned = [(owner, draft) for owner, some in drafts.items() for draft in some]
        has_vectors = all(draft.vector for _, draft in owned)
        size = await self.batch_size(has_vectors=has_vectors or len(owned) <= _EMBEDDED_BATCH)
        for start in range(0, len(owned), size):
            batch = defaultdict(list)
            for owner, draft in owned[start : start + size]:
                batch[owner].append(draft)
            await self.write(Batch(namespace, batch))
            if progress:
                progress(min(start + size, len(owned)))
        await self.finish()

    async def write(self, batch: Batch) -> None:
        """Call `finish` after the last."""
        name, vectors = self._engine.agree(await self._shelf.recorded())
        spaces, drafts = [Space(batch.namespace, owner) for owner in batch.drafts], batch.all_drafts()
        if (embedder := self._engine.embedder(name)) and (lacking := [one for one in drafts if not one.vector]):
            async with self._patiently():
                heads = [head for space in spaces if (head := await self._shelf.head(space))]
                made = await self._vectors_of({draft.text for draft in lacking}, heads, embedder)
                for draft in lacking:
                    draft.vector = made[draft.text]
        await self._shelf.put(batch, name, vectors)
        if self._is_in_run and all(draft.vector for draft in drafts):  # make up for when the embedder did not work
            async with self._patiently():
                await self._fill_in(spaces[0])
        async with self._patiently():
            await self._engine.send_vectors()

    async def finish(self) -> None:
        if not self._is_in_run:
            await self._engine.mirror.build()

    async def _vectors_of(self, texts: set[str], heads: Sequence[Head], embedder: Embedder) -> dict[str, bytes]:
        """A text that these spaces hold already, or that was just searched for, is not embedded again."""
        made = await self._shelf.known_vectors(heads, list(map(digest_of, texts))) if heads else {}
        made |= {
            text: packed(vector[None])[0] for text in texts if (vector := embedder.recently_made(text)) is not None
        }
        if missing := sorted(texts - made.keys()):
            made |= zip(missing, packed(await embedder.embed(missing, self._meter)), strict=True)
        return made

    async def _fill_in(self, space: Space, progress: Progress | None = None) -> int:
        """Embed a batch of items that have no vector; with `progress` all, and those with another embedder's too."""
        shelf, done, after = self._shelf, 0, 0
        while (head := await shelf.head(space)) and (embedder := self._engine.embedder(head.recorded.embedder)):
            if not (rows := await shelf.unembedded(head, after, _EMBEDDED_BATCH, retired_too=bool(progress))):
                break
            made = await self._vectors_of({text for _, text in rows}, [head], embedder)
            await shelf.set_vectors(head, [(row, digest_of(text), made[text]) for row, text in rows])
            done, after = done + len(rows), rows[-1][0]
            if not progress:
                break
            progress(done)
        return done

    async def reembed(self, progress: Progress) -> int:
        engine, options = self._engine, self._engine.options
        if old := await self._shelf.recorded():
            name = old.embedder if options.embedder == AUTO else options.embedder
            vectors = old.vectors if options.vectors == AUTO else options.vectors
            engine.agree(old._replace(embedder=name, vectors=vectors))
            if name != old.embedder and (embedder := engine.embedder(name)):
                await embedder.embed(
                    ["A wrong name or key must show before the old vectors are given up."], self._meter
                )
        new = await self._shelf.record(*(name, vectors) if old else engine.agree(None))
        if old and (old.generation, old.vectors) != (new.generation, new.vectors):
            await engine.mirror.drop(old)  # now, because a second attempt would not know of it
        done = 0
        for space in await self._shelf.heads():
            done += await self._fill_in(space, lambda more: progress(done + more))  # noqa: B023 - called at once
        await engine.send_vectors()
        await self.finish()
        return done
