"""Whether an item is worth a model's attention at all. The best of a search is often not."""

from math import log

from reinlog.memory.arrays import Flags, Floats
from reinlog.memory.search.query import Query
from reinlog.memory.search.ranking import Scored

# From a logistic regression on related and unrelated messages.
_THRESHOLD, _PER_LOG_SIZE, _FOR_FEW_WORDS = 0.1, 0.11, 0.57
_SIZES = (8, 200)  # the more items, the better the best match by chance; beyond these it was not measured
_MEANING, _MEANING_OF_UNKNOWN_WORDS, _CIRCUMSTANCE = 0.57, 1.07, 1.8
_WITHOUT_MEANING, _LEAST_BY_WORDS = 0.39, 0.17
_BESIDE_THE_BEST = 0.5


def is_relevant(
    scored: Scored, circumstance: Floats, query: Query, unknown: float, size: int, *, has_meaning: bool
) -> Flags:
    """`unknown` is how much of the query no item has words for, as when it is in another language."""
    needed = (
        _THRESHOLD + _PER_LOG_SIZE * log(min(max(size, _SIZES[0]), _SIZES[1])) + _FOR_FEW_WORDS / (query.substance + 1)
    )
    evidence = scored.words + _CIRCUMSTANCE * circumstance
    if has_meaning and not query.lacks_diacritics:
        evidence += scored.meaning * (_MEANING + _MEANING_OF_UNKNOWN_WORDS * unknown)
    else:
        needed = max(needed - _WITHOUT_MEANING, _LEAST_BY_WORDS)
    passes: Flags = evidence > needed
    if passes.any():  # the message is about something here, so what scores nearly as well is taken too
        passes = scored.scores >= scored.scores[passes].max() * _BESIDE_THE_BEST
    return passes
