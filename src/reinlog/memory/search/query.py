"""A question, taken apart."""

import re
from datetime import date
from functools import cached_property
from itertools import pairwise, repeat

import numpy as np

from reinlog.memory.arrays import Floats, Ints
from reinlog.memory.search import postings, words
from reinlog.memory.search.cues import asks_when
from reinlog.memory.search.dates import Span, spans_in
from reinlog.text import plain

_PAIR, _SPELLING, _BARE_SPELLING = 0.4, 1, 0.25
# In a small memory, counting cannot tell that these say little.
_LIGHT_WORDS = """à ạ ai anh ấy bạn bao bị các cái cảm chào chị cho chưa có của cũng đã đang đâu đây để đến đi đó được
    em gì giúp hay hả hỏi khi không ko là lại làm mà mình một muốn nào này nhé nhỉ nhiêu như những nữa ơi ơn ở rất rồi
    sao sẽ ta thế thì tôi trong từ và vào vậy về với xin
    的 了 是 在 我 你 他 她 们 吗 呢 吧 啊 什 么 哪 谁 这 那 个 有 和 请"""
_LIGHT = 0.3
_LIGHT_CODES = {words.code_of(word) for word in _LIGHT_WORDS.split()}
_BARE_LIGHT_CODES = {words.code_of(plain(word)) for word in _LIGHT_WORDS.split()}
_AMBIGUOUS_CODES = set(map(words.code_of, words.AMBIGUOUS_FILLERS))
_SYLLABLE = re.compile(
    r"(ngh?|[cgknpt]h|gi|qu|tr|[bcdghklmnprstvx])?(?!ee|oo|ea|ou)[aeiouy]{1,3}(ng|nh|ch|[cmnpt])?|ko|dc"
)


class Query:
    def __init__(self, text: str) -> None:
        self.text, self._words = text, words.split(text)
        codes = np.frombuffer(words.encode_words(text), "<u8")
        self._codes = set(codes.tolist())
        letters = [word for word in self._words if word.isalpha()]
        self._is_bare = all(word.isascii() for word in letters)
        letters = [word for word in letters if word not in words.AMBIGUOUS_FILLERS]
        syllables = sum(bool(_SYLLABLE.fullmatch(word)) for word in letters)
        is_english = self._is_bare and not words.ENGLISH_FILLERS.isdisjoint(letters) and syllables < 0.75 * len(letters)
        # An embedder reads all such text as much the same.
        self.lacks_diacritics = self._is_bare and not is_english and len(letters) > 1 and syllables > 0.6 * len(letters)
        light = _BARE_LIGHT_CODES if self.lacks_diacritics else _LIGHT_CODES
        fillers = (
            _AMBIGUOUS_CODES if self._is_bare and not self.lacks_diacritics and self._codes - _AMBIGUOUS_CODES else ()
        )
        shares = [0 if code in fillers else _LIGHT if code in light else 1 for code in codes.tolist()]

        pair_shares = [max(one, other) * bool(one * other) for one, other in pairwise(shares)]
        singles, pairs = postings.term_keys(codes).tolist(), postings.pair_keys(codes).tolist()
        terms: dict[tuple[int, int], float] = {}
        for keys, spellings, weight, each in (
            (singles, repeat(postings.ANY_SPELLING), 1, shares),
            (pairs, repeat(postings.ANY_SPELLING), _PAIR, pair_shares),
            (singles, postings.accents_of(codes).tolist(), _BARE_SPELLING if self._is_bare else _SPELLING, shares),
        ):
            terms |= {
                (key, spelling): weight * share
                for key, spelling, share in zip(keys, spellings, each, strict=False)
                if share
            }
        self.terms = np.array([key for key, _ in terms], np.uint64)
        self.spellings = np.array([spelling for _, spelling in terms], np.int64)
        self._weights = np.array(list(terms.values()))
        self.substance = float(sum(shares))  # about how many words in it say something

    def weigh(self, holders: Ints, items: int) -> Floats:
        """Each term's share of the query, by how few items hold it."""
        weights: Floats = self._weights * np.log1p((items - holders + 0.5) / (holders + 0.5))
        return np.asarray(weights / weights.sum())

    def names(self, speaker: str) -> bool:
        """By the whole name, or the part that people are called by: the first in English, the last in Vietnamese."""
        parts = np.frombuffer(words.encode_words(plain(speaker) if self._is_bare else speaker), "<u8").tolist()
        if not speaker.isascii() and plain(speaker) == speaker:  # Chinese, where each character is a word
            return speaker in self.text
        return bool(parts) and not self._codes.isdisjoint({parts[0], parts[-1]} - _AMBIGUOUS_CODES or parts)

    @cached_property
    def asks_when(self) -> bool:
        return asks_when(self.text)

    def days(self, years: list[int]) -> list[Span]:
        return spans_in(self.text, years, date.today())
