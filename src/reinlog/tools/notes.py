"""A session's notes: a few small values that outlast compaction."""

import time
from collections.abc import Iterator, Mapping, MutableMapping

from reinlog.checks import duration_ms
from reinlog.errors import ToolError
from reinlog.events import Note
from reinlog.text import Redactor, composed

MOST_CHARACTERS, _LONGEST_KEY = 8_000, 100


def current(notes: Mapping[str, Note], now: float) -> dict[str, str]:
    """At a time in Unix milliseconds."""
    return {key: text for key, note in notes.items() if (text := note.text) and (note.expires_at or now + 1) > now}


class Notes(MutableMapping[str, str]):
    """One call's view. Its changes are saved with its result, so after a crash there are both or neither."""

    def __init__(self, saved: Mapping[str, Note], redact: Redactor) -> None:
        self._saved, self._redact = saved, redact
        self.changes: dict[str, Note] = {}

    def _current(self) -> dict[str, str]:
        return current({**self._saved, **self.changes}, time.time() * 1000)

    def set(self, key: str, value: str, ttl: str | float | None = None) -> None:
        """`ttl` is in seconds, or like "10m"."""
        if not isinstance(key, str) or not isinstance(value, str) or not 0 < len(key) <= _LONGEST_KEY:
            raise ToolError(f"A note is text, under a key of 1 to {_LONGEST_KEY} characters.")
        key, value = composed(self._redact(key)), self._redact(value)
        if value and sum(len(name + text) for name, text in (self._current() | {key: value}).items()) > MOST_CHARACTERS:
            raise ToolError(f"All notes together can have {MOST_CHARACTERS:,} characters. Shorten or delete some.")
        self.changes[key] = Note(value, None if ttl is None else int(time.time() * 1000) + duration_ms("ttl", ttl))

    __setitem__ = set

    def __delitem__(self, key: str) -> None:
        self[key]
        self.set(key, "")

    def __getitem__(self, key: str) -> str:
        return self._current()[composed(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())
