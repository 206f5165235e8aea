"""Making text fit to be stored and sent."""

import json
import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal
from urllib.parse import unquote

CREDENTIAL_NAME = re.compile(r"auth|key|token|secret|cookie|passw|signature|credential", re.I)
_MARK = re.compile("[\u0300-\u036f]")
_MANY_MARKS = re.compile(r"([^\w\x00-\x7f](?:[^\w\x00-\x7f]|[\uff9e\uff9f]){200})")
# A shorter "secret" is a placeholder such as "none", and replacing it would mangle ordinary words.
_SHORTEST_SECRET = 8


def well_formed(text: str) -> str:
    """Replace lone surrogates, which neither UTF-8 nor any provider accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def normalized(form: Literal["NFC", "NFD", "NFKC"], text: str) -> str:
    """Sorting marks takes quadratic time, so a run of hundreds, which no language has, is done in pieces."""
    if len(text) < 2_000:
        return unicodedata.normalize(form, text)
    return "".join([unicodedata.normalize(form, piece) for piece in _MANY_MARKS.split(text)])


def composed(text: str) -> str:
    """Vietnamese is typed and saved both composed and decomposed. Text that is compared must be one of them."""
    return text if text.isascii() else normalized("NFC", well_formed(text))


def plain(text: str) -> str:
    """Without diacritics. A stroked d is a letter of its own to Unicode, and is often typed as an eth."""
    bare = text if text.isascii() else _MARK.sub("", normalized("NFD", text))
    return bare.replace("đ", "d").replace("ð", "d")


def head_and_tail(text: str, limit: int, note: str = "") -> str:
    """Keep `limit` characters from the two ends, and say what was left out between them."""
    if len(text) <= limit:
        return text
    head = limit * 2 // 3
    gap = f"\n[... {len(text) - limit:,} characters left out.{note and ' ' + note}]\n"
    return text[:head] + gap + text[len(text) - limit + head :]


def one_line(text: str, width: int) -> str:
    flat = " ".join(text[: width * 4].split())
    return flat if len(flat) <= width else flat[: width - 1] + "…"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def url_secrets(text: str) -> list[str]:
    """The password and the keys in the query of a URL, as written and decoded."""
    found = re.findall(r"://[^/:@\s]*:([^/\s]+)@", text)
    found += [value for name, value in re.findall(r"[?&]([^=&\s]+)=([^&#\s]+)", text) if CREDENTIAL_NAME.search(name)]
    return [*found, *map(unquote, found)]


class Redactor:
    """Cleans text from outside before it enters the journal: well formed, and without known secrets."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        secrets = [form for secret in secrets for form in (secret, json.dumps(secret, ensure_ascii=False)[1:-1])]
        # Longest first, so that a secret which contains another is replaced whole.
        self._secrets = sorted({s for s in secrets if len(s) >= _SHORTEST_SECRET}, key=len, reverse=True)

    def __or__(self, other: "Redactor") -> "Redactor":
        return Redactor([*self._secrets, *other._secrets])

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return well_formed(text)
