"""Text as a sequence of hashed words, in which spellings with and without diacritics meet.

Each word is 64 bits: a hash of its stem without diacritics, and in the low bits which diacritics it had. These are
stored, so a change to them needs a migration.
"""

import re
import threading
from functools import lru_cache
from hashlib import blake2b

from Stemmer import Stemmer

from reinlog.text import normalized, plain

ACCENT_BITS = 6
# Scripts that have no spaces: Thai, kana and Han. Each character counts as a word, and pairs of words are indexed.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+")
_MARK = re.compile("[\u0300-\u036f]")
_INVISIBLE = re.compile("[\u00ad\u200c\u200d\u2060\ufeff]|(?<=\\w)['’](s|d|m|t|ll|re|ve)\\b")
# Vietnamese has five tones and three vowel marks. Where in a syllable the tone stands is a matter of style.
_ACCENTS = {"\u0300": 1, "\u0301": 2, "\u0303": 3, "\u0309": 4, "\u0323": 5, "\u0302": 8, "\u0306": 16, "\u031b": 24}
_BARRED_D, _OTHER_ACCENT = 32, 6
_MOST_CACHED, _LONGEST_CACHED = 300_000, 40

ENGLISH_FILLERS = frozenset(
    """about after also and any are aren as been before being both but by could couldn did didn does doesn doing during
    each for from had has hasn have haven having her hers him his how if into is isn its just of or other our ours over
    she should some such that their theirs them then there these they this those too up us very was wasn we were weren
    what when where which while who whom whose why will with would wouldn you your yours""".split()
)
# These are also Vietnamese words without their diacritics, so they are indexed, and left out of English queries.
AMBIGUOUS_FILLERS = frozenset("a am an at be can do don he i in it me my no not on so than the to".split())

# A question asks "when did she buy", and the answer says "bought". A stemmer does not join those.
_IRREGULAR = """
    become became; begin began begun; break broke broken; bring brought; build built; buy bought; catch caught;
    child children; choose chose chosen; come came; draw drew drawn; drink drank; drive drove driven; eat ate eaten;
    fall fell fallen; feel felt; find found; fly flew flown; forget forgot forgotten; get got gotten; give gave given;
    go went gone goes; grow grew grown; hear heard; hold held; keep kept; know knew known; lose lost; make made;
    meet met; pay paid; ride rode; run ran; say said; see saw seen; sell sold; send sent; sleep slept; speak spoke;
    spend spent; steal stole stolen; take took taken; teach taught; tell told; think thought; throw threw; wear wore;
    win won; write wrote written"""
_BASE_FORMS = {form: forms[0] for forms in map(str.split, _IRREGULAR.split(";")) for form in forms}

_stemmer, _stemming = Stemmer("english", 0), threading.Lock()


def split(text: str) -> list[str]:
    return _WORD.findall(_INVISIBLE.sub("", normalized("NFKC", text).casefold()))


def code_of(word: str) -> int:
    accents = _BARRED_D * ("đ" in word or "ð" in word)
    for mark in set(_MARK.findall(normalized("NFD", word))):
        accents |= _ACCENTS.get(mark, _OTHER_ACCENT)
    bare = plain(word)
    with _stemming:
        stem = _stemmer.stemWord(_BASE_FORMS.get(bare, bare))
    return int.from_bytes(blake2b(stem.encode(), digest_size=8).digest()) >> ACCENT_BITS << ACCENT_BITS | accents


@lru_cache(maxsize=1 << 16)
def _code(word: str) -> bytes:
    return b"" if word in ENGLISH_FILLERS else code_of(word).to_bytes(8, "little")


class _Codes(dict[str, bytes]):
    """By what stands between two spaces, so that a known word costs one look-up and no regular expression."""

    def __missing__(self, token: str) -> bytes:
        words = split(token)
        codes = _code(token) if words == [token] else b"".join(map(_code, words))
        if len(self) > _MOST_CACHED:
            self.clear()
        if len(token) <= _LONGEST_CACHED:
            self[token] = codes
        return codes


_codes = _Codes()


def encode_words(text: str) -> bytes:
    return b"".join(map(_codes.__getitem__, text.split()))
