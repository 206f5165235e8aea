"""How well an item answers a query. One ranking serves facts, documents and conversations.

An item's score is BM25, as a share of what the query could match, plus a part of its cosine. A turn says little by
itself, so the turns around it share in both.
"""

from typing import NamedTuple

import numpy as np

from reinlog.memory.arrays import Floats, Ints
from reinlog.memory.search import cues
from reinlog.memory.search.index import Index
from reinlog.memory.search.postings import Matches
from reinlog.memory.search.query import Query

_K1, _B = 0.5, 0.9
MEANING = 0.65
REACH = np.arange(-4, 5)
_SELF, _NEAR = 4, slice(2, 6)  # in REACH
# Fitted on conversations, and checked on ones that were left out. The scale is that of a whole match by words.
WEIGHTS = {
    "words": 0.22,
    "words nearby": 0.3,
    "words in reach": 0.48,
    "words of the question before": 0.13,
    "meaning": 0.36,
    "meaning of the question before": 0.17,
    "meaning in reach": 0.24,
    "opens its conversation": 0.07,
    "ends asking": -0.06,
    "tells when": 0.03,
    "tells when, as asked": 0.17,
    "is about the speaker": 0.03,
}
_NAMED_SPEAKER, _ON_THE_DAY, _NEAR_THE_DAY = 0.21, 0.2, 0.17
_FOR_A_TURN = -0.15  # it has nine chances to match where a fact has one


class Scored(NamedTuple):
    items: Ints
    scores: Floats
    words: Floats
    meaning: Floats


def _saturated(counts: Ints | Floats, relative_lengths: Floats) -> Floats:
    return counts * (_K1 + 1) / (counts + (_K1 * (1 - _B) + _K1 * _B * relative_lengths))


def by_words(index: Index, matches: Matches, weights: Floats) -> Floats:
    """For every item."""
    shares = weights[matches.terms] * _saturated(matches.counts, index.relative_lengths[matches.items])
    return np.bincount(matches.items, shares, len(index.rows)).astype(np.float32)


def by_circumstance(index: Index, query: Query) -> Floats:
    """For every item: whether the query names its speaker or its date. People tell of a day in the days after it."""
    scores = np.zeros(len(index.rows), np.float32)
    if index.has_turns:
        scores += _NAMED_SPEAKER * np.array([query.names(name) for name in index.names])[index.speakers]
    if index.years and (spans := query.days(index.years)):
        firsts, lasts = np.array(sorted(spans)).T
        lasts = np.maximum.accumulate(lasts)
        for weight, before, after in ((_ON_THE_DAY, 1, 3), (_NEAR_THE_DAY, 3, 10)):
            begun = firsts.searchsorted(index.days + before, "right")
            scores += weight * ((begun > 0) & (index.days <= lasts[begun - 1] + after))
    return scores


def turn_features(
    index: Index, query: Query, around: Ints, matches: Matches, weights: Floats, words: Floats, meaning: Floats
) -> dict[str, Floats]:
    """For the turns in the middle of `around`."""
    turns, before, exists = around[:, _SELF], around[:, _SELF - 1], around >= 0
    nearby, in_reach = _by_words_around(index, around, matches, weights)
    follows_question = exists[:, _SELF - 1] & (index.traits[before] & cues.ASKS > 0)
    traits = index.traits[turns]
    tells_when = traits & cues.TELLS_WHEN > 0
    return {
        "words": words[turns],
        "words nearby": nearby,
        "words in reach": in_reach,
        "words of the question before": words[before] * follows_question,
        "meaning": meaning[turns],
        "meaning of the question before": meaning[before] * follows_question,
        "meaning in reach": (meaning[around] * exists).max(axis=1),
        "opens its conversation": ~exists[:, _SELF - 1],
        "ends asking": traits & cues.ENDS_ASKING > 0,
        "tells when": tells_when,
        "tells when, as asked": tells_when & query.asks_when,
        "is about the speaker": traits & cues.ABOUT_SELF > 0,
    }


def _by_words_around(index: Index, around: Ints, matches: Matches, weights: Floats) -> list[Floats]:
    """BM25 of the near and the whole reach, each taken as one text."""
    involved = np.unique(around)
    slots = np.full(len(index.rows) + 1, len(involved))  # one slot more, for the matches that are out of reach
    slots[involved] = np.arange(len(involved))
    cells = slots[matches.items] * len(weights) + matches.terms
    counts = np.bincount(cells, matches.counts, (len(involved) + 1) * len(weights)).astype(np.float32)
    counts = counts.reshape(len(involved) + 1, len(weights))[slots[around.T]]
    lengths = (index.relative_lengths[around] * (around >= 0)).T
    return [
        np.vecdot(_saturated(counts[part].sum(axis=0), lengths[part].mean(axis=0)[:, None]), weights)
        for part in (_NEAR, slice(None))
    ]


def score_turns(turns: Ints, features: dict[str, Floats]) -> Scored:
    scores = sum(WEIGHTS[name] * values for name, values in features.items()) + _FOR_A_TURN
    words = np.maximum(features["words"], features["words of the question before"])
    return Scored(
        turns, np.asarray(scores), words, np.maximum(features["meaning"], features["meaning of the question before"])
    )
