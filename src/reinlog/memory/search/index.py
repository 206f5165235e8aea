"""One space's items as arrays, by the order in which they were added."""

import copy
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from reinlog.memory.arrays import Flags, Floats, Ints, highest, unpacked
from reinlog.memory.search.postings import Postings
from reinlog.memory.shelf import EMBEDDED, Head

EXACT_UP_TO = 1 << 23  # numbers: 21,845 vectors of 384
_FACTS = [("row", "i8"), ("thread", "i8"), ("length", "f4"), ("speaker", "i4"), ("day", "i4"), ("traits", "u1")]


class Index:
    """Never changed, so a search can go on in a thread while a newer one is made."""

    def __init__(self, head: Head) -> None:
        self.head = head._replace(last_seq=0)
        self.postings = Postings()
        self.rows, self.threads, self.lengths, self.speakers, self.days, self.traits = (
            np.empty(0, kind) for _, kind in _FACTS
        )
        self.names: dict[str, int] = {}  # of speakers
        self.alive: Flags = np.empty(0, bool)
        self.embedded: Flags = np.empty(0, bool)
        is_exact = head.recorded.vectors == EMBEDDED
        self.vectors: Floats | None = np.empty((0, head.recorded.dimensions), np.float32) if is_exact else None
        # A large space keeps one bit of each number: whether it is above the average.
        self._codes: Any = None
        self._centre: Floats = np.empty(0)

    def _copy(self) -> "Index":
        other = copy.copy(self)
        for name, value in vars(Index).items():
            if isinstance(value, cached_property):
                vars(other).pop(name, None)
        return other

    def extended(self, entries: Sequence[Any]) -> "Index":
        rows, texts, threads, speakers, days, traits, vectors = zip(*entries, strict=True)
        new = self._copy()
        new.postings, new.names = self.postings.extended(len(self.rows), texts), dict(self.names)
        for name, values in (
            ("rows", rows),
            ("threads", threads),
            ("lengths", [len(text) // 8 for text in texts]),
            ("speakers", [new.names.setdefault(speaker, len(new.names)) for speaker in speakers]),
            ("days", days),
            ("traits", traits),
            ("alive", [True] * len(rows)),
            ("embedded", list(map(bool, vectors))),
        ):
            old = getattr(self, name)
            setattr(new, name, np.concatenate([old, np.array(values, old.dtype)]))
        if self.head.recorded.vectors == EMBEDDED:
            new._add_vectors(unpacked(vectors, self.head.recorded.dimensions))
        return new

    def _add_vectors(self, added: Floats) -> None:
        if self.vectors is None:
            self._codes = np.concatenate([self._codes, self._signs(added)], axis=1)
            return
        self.vectors = np.concatenate([self.vectors, added]) if len(self.vectors) else added
        if self.vectors.size > EXACT_UP_TO:
            self._centre = self.vectors.sum(axis=0) / max(1, int(self.embedded.sum()))
            self._codes, self.vectors = self._signs(self.vectors), None

    def _signs(self, vectors: Floats) -> Any:
        bits = np.packbits(vectors > self._centre, axis=1)
        return np.pad(bits, ((0, 0), (0, -bits.shape[1] % 8))).view(np.uint64).T.copy()

    def without(self, rows: Sequence[int]) -> "Index":
        new, gone = self._copy(), self.places(rows)
        new.postings, new.alive = self.postings.without(gone), self.alive.copy()
        new.alive[gone] = False
        return new

    def at(self, head: Head) -> "Index":
        new = copy.copy(self)
        new.head = head
        return new

    def places(self, rows: Sequence[int]) -> Ints:
        """Of those rows that are here."""
        wanted = np.array(rows if len(self.rows) else (), np.int64)
        places = np.minimum(self.rows.searchsorted(wanted), len(self.rows) - 1)
        found: Ints = places[self.rows[places] == wanted]
        return found

    def nearest_by_signs(self, vector: Floats, allowed: Flags, count: int) -> Ints:
        usable = allowed & self.embedded
        few = np.flatnonzero(usable) if np.count_nonzero(usable) < len(usable) // 4 else slice(None)
        agreement = usable[few].astype(np.uint16)
        for codes, own in zip(self._codes, ~self._signs(vector[None])[:, 0], strict=True):
            agreement += np.bitwise_count(codes[few] ^ own)
        agreement *= usable[few]
        # With so few distinct values, a count of each finds the cut-off faster than a partition does.
        above = np.bincount(agreement[::16])[::-1].cumsum() * 16
        close = np.flatnonzero(agreement >= max(1, len(above) - 1 - above.searchsorted(4 * count)))
        best = close[highest(agreement[close], count)] if len(close) >= count else highest(agreement, count)
        return best if isinstance(few, slice) else few[best]

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.alive))

    @cached_property
    def nbytes(self) -> int:
        return self.postings.nbytes + sum(
            value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray)
        )

    @cached_property
    def is_turn(self) -> Flags:
        turns: Flags = (self.threads != 0) & self.alive
        return turns

    @cached_property
    def has_turns(self) -> bool:
        return bool(self.is_turn.any())

    @cached_property
    def relative_lengths(self) -> Floats:
        """Against the average of their own sort: a turn is not short for being beside documents."""
        relative = np.ones(len(self.rows), np.float32)
        for sort in (self.is_turn, self.alive & ~self.is_turn):
            if total := self.lengths[sort].sum():
                relative[sort] = self.lengths[sort] * (np.count_nonzero(sort) / total)
        return relative

    @cached_property
    def years(self) -> list[int]:
        """Those that have items. One that is dated in the year 1 must not bring in all since."""
        days = np.unique(self.days[self.alive & (self.days > 0)])
        return sorted({date.fromordinal(day).year for day in days.tolist()})

    @cached_property
    def _conversations(self) -> tuple[Ints, Ints]:
        """The turns with each conversation's together, and where in that order each item is."""
        turns = np.flatnonzero(self.is_turn)
        order = turns[self.threads[turns].argsort(kind="stable")]
        where = np.zeros(len(self.rows), np.int64)
        where[order] = np.arange(len(order))
        return order, where

    def around(self, turns: Ints, offsets: Ints) -> Ints:
        """For each turn, those so many turns from it in its conversation; -1 where there is none."""
        order, where = self._conversations
        places = where[turns][:, None] + offsets
        others = order.take(places, mode="clip")
        exists = (places >= 0) & (places < len(order)) & (self.threads[others] == self.threads[turns][:, None])
        return np.where(exists, others, -1)
