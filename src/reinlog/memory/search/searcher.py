"""A search: a cheap score for every item picks candidates, and the full ranking orders those."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reinlog.memory.arrays import Flags, Floats, Ints, highest, unpacked
from reinlog.memory.search import ranking
from reinlog.memory.search.cache import compute
from reinlog.memory.search.index import Index
from reinlog.memory.search.postings import Matches
from reinlog.memory.search.query import Query
from reinlog.memory.search.ranking import Scored
from reinlog.memory.search.relevance import is_relevant
from reinlog.memory.shelf import EMBEDDED, Head, Shelf

Nearest = Callable[[Head, Floats, int], Awaitable[list[int]]]
_SEEDS, _JUDGED = 60, 6
_SHORTLIST, _MOST_RESCORED = 200, 2_000
_BESIDE = np.arange(-1, 3)  # the answer to a turn that matches comes after it
_WITHOUT_DIACRITICS = 0.4
_NO_MATCHES = Matches(*np.empty((3, 0), np.int64))


@dataclass(slots=True)
class Scope:
    index: Index
    allowed: Flags


class Meaning(NamedTuple):
    vector: Floats
    floor: float  # the embedder's cosine for texts that have nothing in common


class Ranked(NamedTuple):
    score: float
    row: int
    scope: int


class Search:
    def __init__(
        self, shelf: Shelf, nearest: Nearest, query: Query | None, meaning: Meaning | None, limit: int
    ) -> None:
        self._shelf, self._nearest, self._query, self._meaning, self._limit = shelf, nearest, query, meaning, limit
        self._trust = _WITHOUT_DIACRITICS if query and query.lacks_diacritics else 1.0
        self._weights: Floats = np.empty(0)

    async def run(self, scopes: Sequence[Scope], *, only_relevant: bool) -> list[Ranked]:
        size = sum(scope.index.size for scope in scopes)
        matches = await compute(size * bool(self._query), self._match, scopes, size)
        ranked = []
        for number, (scope, found) in enumerate(zip(scopes, matches, strict=True)):
            scored, circumstance = await self._score(scope, found)
            best = np.lexsort((-scored.items, -scored.scores))[: max(self._limit, _JUDGED)]  # of equals, the newer
            scored = Scored._make(values[best] for values in scored)
            best = np.arange(len(best))
            if only_relevant and self._query:
                unknown = 1 - self._weights[np.unique(found.terms)].sum()
                facts = (circumstance[scored.items], self._query, unknown, scope.index.size)
                best = best[is_relevant(scored, *facts, has_meaning=self._meaning is not None)]
            rows = scope.index.rows[scored.items[best]].tolist()
            ranked += [
                Ranked(score, row, number) for score, row in zip(scored.scores[best].tolist(), rows, strict=True)
            ]
        return sorted(ranked, reverse=True)[: self._limit]

    def _match(self, scopes: Sequence[Scope], size: int) -> list[Matches]:
        """Words are weighed over all the scopes, so that a small one's scores compare with a large one's."""
        if not (query := self._query) or not len(query.terms):
            return [_NO_MATCHES] * len(scopes)
        matches = [scope.index.postings.find(query.terms, query.spellings) for scope in scopes]
        self._weights = query.weigh(
            np.sum([np.bincount(m.terms, minlength=len(query.terms)) for m in matches], 0), size
        )
        return matches

    async def _score(self, scope: Scope, matches: Matches) -> tuple[Scored, Floats]:
        index, allowed, size = scope.index, scope.allowed, len(scope.index.rows)
        is_heavy = self._query is not None or index.vectors is not None
        words, circumstance, meaning = await compute(size * is_heavy, self._estimate, index, matches)
        count, plain, is_known = max(_SEEDS * index.has_turns, self._limit, _JUDGED), words + circumstance, None
        eligible = allowed & ((plain > 0) | index.embedded if self._meaning else plain > 0)
        if self._meaning and index.vectors is None:
            is_known = np.zeros(size, bool)
            await self._rescore(index, await self._shortlist(scope, self._meaning.vector, plain), meaning, is_known)
            eligible &= is_known
        items = np.flatnonzero(eligible)
        items = items[highest(plain[items] + ranking.MEANING * meaning[items], count)]
        if not index.has_turns or not self._query:
            scores = plain[items] + ranking.MEANING * meaning[items]
            return Scored(items, scores, words[items], meaning[items]), circumstance

        turns, items = np.unique(index.around(items[index.is_turn[items]], _BESIDE)), items[~index.is_turn[items]]
        turns = turns[(turns >= 0) & allowed[turns]]
        around = index.around(turns, ranking.REACH)
        if is_known is not None:
            await self._rescore(index, around[around >= 0], meaning, is_known)
        arguments = (index, self._query, around, matches, self._weights, words, meaning)
        spoken = ranking.score_turns(turns, await compute(size, ranking.turn_features, *arguments))
        others = Scored(items, words[items] + ranking.MEANING * meaning[items], words[items], meaning[items])
        scored = Scored._make(map(np.concatenate, zip(spoken, others, strict=True)))
        return scored._replace(scores=scored.scores + circumstance[scored.items]), circumstance

    def _estimate(self, index: Index, matches: Matches) -> tuple[Floats, Floats, Floats]:
        """For every item. Its meaning is 0 for now, where the vectors are not at hand."""
        words, circumstance, meaning = np.zeros((3, len(index.rows)), np.float32)
        if self._query:
            words, circumstance = (
                ranking.by_words(index, matches, self._weights),
                ranking.by_circumstance(index, self._query),
            )
        if self._meaning and index.vectors is not None:
            meaning = self._likeness(index.vectors) * index.embedded
        return words, circumstance, meaning

    def _likeness(self, vectors: Floats) -> Floats:
        assert self._meaning
        vector, floor = self._meaning
        likeness: Floats = (np.vecdot(vectors, vector) - floor) * (self._trust / (1 - floor))  # `@` would start threads
        return likeness

    async def _shortlist(self, scope: Scope, vector: Floats, plain: Floats) -> Ints:
        index, allowed = scope.index, scope.allowed
        choices, count = int(np.count_nonzero(allowed)), max(_SHORTLIST, 4 * self._limit)
        is_embedded = index.head.recorded.vectors == EMBEDDED
        if choices <= count or (not is_embedded and choices <= min(_MOST_RESCORED, index.size // 4)):
            return np.flatnonzero(allowed)
        if is_embedded:
            nearest = await compute(choices // 10, index.nearest_by_signs, vector, allowed, count)
        else:  # it knows nothing of filters
            nearest = index.places(await self._nearest(index.head, vector, min(count * index.size // choices, 10_000)))
        matching = np.flatnonzero((plain > 0) & allowed)
        return np.concatenate([nearest[allowed[nearest]], matching[highest(plain[matching], max(_SEEDS, self._limit))]])

    async def _rescore(self, index: Index, items: Ints, meaning: Floats, is_known: Flags) -> None:
        recorded, items = index.head.recorded, np.unique(items[~is_known[items]])
        found = await self._shelf.vectors(recorded, index.rows[items].tolist())
        meaning[index.places(list(found))] = self._likeness(unpacked(list(found.values()), recorded.dimensions))
        is_known[items] = True
