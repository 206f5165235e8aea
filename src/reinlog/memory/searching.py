"""A question put to some spaces: what may be found in each, the vectors of the query, and the hits."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import msgspec

from reinlog.budget.meter import Meter
from reinlog.memory.arrays import Floats
from reinlog.memory.engine import Engine
from reinlog.memory.hit import Hit
from reinlog.memory.search.cues import main_points
from reinlog.memory.search.filters import Filter
from reinlog.memory.search.query import Query
from reinlog.memory.search.searcher import Meaning, Ranked, Scope, Search
from reinlog.memory.shelf import SHARED, Head, Recorded, Space, Stored
from reinlog.memory.shelf.values import check_dimensions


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


async def search(
    engine: Engine,
    spaces: Sequence[Space],
    question: Question,
    meter: Callable[[], Meter] | None,
    patience: float | None = None,
) -> list[Hit]:
    """With no meter, by words alone. `patience` is in seconds, for what depends on other services."""
    while True:
        heads = {space: head for space in spaces if (head := await engine.shelf.head(space))}
        engine.agree(recorded := next(iter(heads.values())).recorded if heads else await engine.shelf.recorded())
        if recorded and question.vector is not None and recorded.dimensions:
            check_dimensions(recorded, len(question.vector))
        if recorded and heads and meter and question.vector is None and (model := engine.embedder(recorded.embedder)):
            model.warm_up()  # it loads while the index does
        scopes = {space: await _scope(engine, space, head, question) for space, head in heads.items()}
        if not (scopes := {space: scope for space, scope in scopes.items() if scope.allowed.any()}):
            return []
        assert recorded
        async with asyncio.timeout(patience):
            ranked = await _rank(engine, list(scopes.values()), recorded, question, meter)
        found, names = await engine.shelf.items([one.row for one in ranked]), list(scopes)
        # Otherwise one was deleted or replaced in the meantime.
        if len(found) == len(ranked) and all(head.recorded == recorded for head in heads.values()):
            return [hit_of(found[one.row], names[one.scope], one.score) for one in ranked]


async def _rank(
    engine: Engine, scopes: list[Scope], recorded: Recorded, question: Question, meter: Callable[[], Meter] | None
) -> list[Ranked]:
    """For relevance, each point of a message is also searched by itself, and they take turns in the result."""
    texts = [
        question.text,
        *(main_points(question.text) if question.only_relevant and question.vector is None else ()),
    ]
    meanings: Sequence[Meaning | None] = [None] * len(texts)
    if meter and recorded.dimensions and question.vector is not None:
        meanings = [Meaning(question.vector, 0)]
    elif meter and recorded.dimensions and (embedder := engine.embedder(recorded.embedder)):
        vectors = await embedder.embed_queries(texts, meter())
        check_dimensions(recorded, len(vectors[0]))
        meanings = [Meaning(vector, embedder.floor or 0) for vector in vectors]
    rankings = []
    for text, meaning in zip(texts, meanings, strict=True):
        search = Search(engine.shelf, engine.mirror.nearest, Query(text) if text else None, meaning, question.limit)
        rankings.append(await search.run(scopes, only_relevant=question.only_relevant))
    taken: dict[int, Ranked] = {}
    for one in filter(None, chain(*zip_longest(*rankings))):
        taken.setdefault(one.row, one)
    return list(taken.values())[: question.limit]


async def _scope(engine: Engine, space: Space, head: Head, question: Question) -> Scope:
    cached = await engine.cache.get(space, head)
    index, allowed = cached.index, cached.index.alive
    if question.where:
        allowed = allowed & question.where.passes(await engine.cache.columns(cached, question.where.keys))
    if question.hidden and space.owner != SHARED:
        allowed = allowed.copy()
        allowed[index.places(await engine.shelf.rows_from(head, *question.hidden))] = False
    return Scope(index, allowed)
