"""Which items hold which words, as sorted arrays.

A posting is 64 bits: a word or a pair of words (38), the item's place in its block (16), the word's diacritics (6)
and a count (4). So a word in all its spellings is one range.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from reinlog.memory.arrays import Ints
from reinlog.memory.search.words import ACCENT_BITS

Keys = Any  # an array of uint64, which numpy's stubs take for signed after a shift
_COUNT_BITS, _PLACE_BITS = 4, 16
_BLOCK, _MOST = 1 << _PLACE_BITS, (1 << _COUNT_BITS) - 1
_PLACE_SHIFT = _COUNT_BITS + ACCENT_BITS
_TERM_SHIFT = _PLACE_SHIFT + _PLACE_BITS
_ACCENTS = (1 << ACCENT_BITS) - 1
_PART = 1_024
ANY_SPELLING = -1


def term_keys(words: Keys) -> Keys:
    return words >> _TERM_SHIFT << _TERM_SHIFT


def accents_of(words: Keys) -> Keys:
    return words & _ACCENTS


def pair_keys(words: Keys) -> Keys:
    stems = words >> ACCENT_BITS
    return term_keys(stems[:-1] * 0x9E3779B97F4A7C15 + stems[1:] * 0xC2B2AE3D27D4EB4F)


class Matches(NamedTuple):
    """One entry for each item that holds one of a query's terms."""

    terms: Ints
    items: Ints
    counts: Ints


class _Segment(NamedTuple):
    block: int
    keys: Keys


class Postings:
    """Never changed, so a search can go on in a thread while a newer one is made."""

    def __init__(self, segments: Sequence[_Segment] = ()) -> None:
        self._segments = segments
        self.nbytes = sum(segment.keys.nbytes for segment in segments)

    def extended(self, first: int, texts: Sequence[bytes]) -> "Postings":
        segments = list(self._segments)
        while texts:
            block, place = divmod(first, _BLOCK)
            keys, texts, first = (
                _postings(place, texts[: _BLOCK - place]),
                texts[_BLOCK - place :],
                (block + 1) * _BLOCK,
            )
            # Like a binary counter: an addition mostly touches small arrays, and a search has few to look in.
            while segments and segments[-1].block == block and len(segments[-1].keys) <= 2 * len(keys):
                keys = np.concatenate([segments.pop().keys, keys])
                keys.sort()
            segments.append(_Segment(block, keys))
        return Postings(segments)

    def without(self, items: Ints) -> "Postings":
        segments = []
        for block, keys in self._segments:
            stays = np.ones(_BLOCK, bool)
            stays[items[items // _BLOCK == block] % _BLOCK] = False
            segments.append(_Segment(block, keys if stays.all() else keys[stays[_places(keys)]]))
        return Postings(segments)

    def find(self, terms: Keys, spellings: Ints) -> Matches:
        found = [_find(segment, terms, spellings) for segment in self._segments]
        return found[0] if len(found) == 1 else Matches(*map(np.concatenate, zip(*found, strict=True)))


def _find(segment: _Segment, wanted: Keys, spellings: Ints) -> Matches:
    keys = segment.keys
    starts, ends = keys.searchsorted(wanted), keys.searchsorted(wanted | (1 << _TERM_SHIFT) - 1, "right")
    taken = np.concatenate([keys[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])
    taken, terms = taken.view(np.int64), np.arange(len(wanted)).repeat(ends - starts)
    spelling = spellings[terms]
    fits = (spelling == ANY_SPELLING) | (spelling == accents_of(taken >> _COUNT_BITS))
    taken, terms = taken[fits], terms[fits]
    places = _places(taken)
    firsts = _run_starts(terms << _PLACE_BITS | places)  # an item may have a word in several spellings
    return Matches(terms[firsts], places[firsts] + segment.block * _BLOCK, np.add.reduceat(taken & _MOST, firsts))


def _places(keys: Keys) -> Ints:
    places: Ints = keys.view(np.int64) >> _PLACE_SHIFT & _BLOCK - 1
    return places


def _run_starts(ordered: Keys) -> Ints:
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return is_first.nonzero()[0]


def _postings(first: int, texts: Sequence[bytes]) -> Keys:
    """A few texts at a time, because making them takes several times the room that they do."""
    parts = [_part(first + start, texts[start : start + _PART]) for start in range(0, len(texts), _PART)]
    keys = np.concatenate(parts)
    keys.sort()
    return keys


def _part(first: int, texts: Sequence[bytes]) -> Keys:
    words = np.frombuffer(b"".join(texts), "<u8")
    lengths = np.fromiter(map(len, texts), np.int64, len(texts)) // 8
    places = (np.arange(first, first + len(texts), dtype=np.uint64) << _PLACE_SHIFT).repeat(lengths)
    pairs = (pair_keys(words) | places[1:])[places[1:] == places[:-1]]
    keys = np.concatenate([term_keys(words) | places | accents_of(words) << _COUNT_BITS, pairs])
    keys.sort()
    starts = _run_starts(keys)
    return keys[starts] | np.minimum(np.diff(starts, append=len(keys)), _MOST).astype(np.uint64)
