"""Checking items as users give them, and working out what is stored beside their text."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from hashlib import blake2b
from typing import Any, get_args

import msgspec

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.memory.arrays import packed, to_unit_vector
from reinlog.memory.hit import Kind
from reinlog.memory.json_values import normalised
from reinlog.memory.search.cues import traits_of
from reinlog.memory.search.words import encode_words
from reinlog.memory.shelf import Draft
from reinlog.text import composed

MAX_CHARACTERS = 100_000
MAX_ID_BYTES = 1_000  # an index of Postgres takes 2,700
_KINDS = get_args(Kind)
_encode = msgspec.json.Encoder(order="sorted").encode


def digest_of(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


class Drafter:
    def __init__(
        self, origin: str | None = None, edition: int | None = None, redact: Callable[[str], str] | None = None
    ) -> None:
        self._origin, self._edition, self._redact = origin, edition, redact
        self._now, self._repeats = int(time.time() * 1000), Counter[bytes]()
        self._given: list[tuple[Draft, Any]] = []  # vectors are converted many at a time
        self._dimensions = 0

    def draft(self, item: object, name: str, outcome: str = "Nothing was added.") -> Draft:
        """`name` and `outcome` are for an error. It has its vector after `finish`."""
        try:
            if not isinstance(item, (dict, Mapping)):
                raise ValueError('it must be a dict, such as {"text": "..."}')
            fields = dict(item)
            if self._redact and isinstance(fields.get("text"), str):
                fields["text"] = self._redact(fields["text"])
            vector = fields.pop("vector", None)
            draft = _draft(fields, self._now, self._origin, self._edition, self._repeats)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ConfigError(f"{name}: {str(error).rstrip('.')}. {outcome}") from None
        if vector is None:
            draft.digest = digest_of(draft.text)
        else:
            self._given.append((draft, vector))
            if len(self._given) == 1_000:
                self.finish()
        return draft

    def finish(self) -> None:
        if self._given:
            vectors = to_unit_vector([vector for _, vector in self._given], axes=2)
            self._dimensions = self._dimensions or vectors.shape[1]
            if self._dimensions != vectors.shape[1]:
                raise ConfigError("The vectors are not all of one length. Nothing was added.")
            for (draft, _), vector in zip(self._given, packed(vectors), strict=True):
                draft.vector = vector
            self._given.clear()

    def draft_all(self, items: Iterable[Mapping[str, Any]]) -> list[Draft]:
        if isinstance(items, (str, Mapping)) or not isinstance(items, Iterable):
            raise ConfigError('Items must be a list, such as [{"text": "..."}].')
        drafts = [self.draft(item, f"Item {number}") for number, item in enumerate(items, 1)]
        self.finish()
        return drafts


def _draft(fields: Json, now: int, origin: str | None, edition: int | None, repeats: Counter[bytes]) -> Draft:
    text, item_id, replaces = fields.pop("text", None), _name(fields, "id"), _name(fields, "replaces")
    if not isinstance(text, str) or not text or text.isspace():
        raise ValueError("its text is missing or blank")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"its text has over {MAX_CHARACTERS:,} characters. Use add_files, which splits it")
    kind, text, metadata = fields.pop("kind", None), composed(text), fields.pop("metadata", None) or {}
    if not isinstance(metadata, Mapping):
        raise ValueError("its metadata must be a dict")
    metadata = {**metadata, **{key: value for key, value in fields.items() if value is not None}}
    session, speaker = metadata.get("session"), metadata.get("speaker")
    if (kind := kind or ("fact" if session is None and speaker is None else "turn")) not in _KINDS:
        raise ValueError(f"its kind must be fact, turn, document or lesson, not {kind!r:.60}. Put yours in metadata")
    encoded = _encode(normalised(metadata, "its metadata")).decode() if metadata else "{}"
    if len(encoded) > MAX_CHARACTERS:
        raise ValueError(f"its metadata has over {MAX_CHARACTERS:,} characters")
    if item_id is None:  # by content, so that adding the same again changes nothing
        content, count = f"{kind} {replaces} {encoded} {text}".encode(), 0
        if kind == "turn":  # people do say the same thing twice
            repeats[key := blake2b(content, digest_size=16).digest()] += 1
            count = repeats[key]
        item_id = blake2b(b"%d %b" % (count, content), digest_size=8).hexdigest()
    draft = Draft(item_id, kind, now, origin, edition, encoded, encode_words(text), text, replaces)
    if moment := _moment(metadata.get("time"), is_required="time" in fields):
        draft.at, draft.day = int(moment.timestamp() * 1000), moment.toordinal()
    if kind == "turn":
        draft.thread = digest_of(composed(f"{origin} {metadata.get('source')} {session}")) or 1
        draft.speaker, draft.traits = composed(str(speaker or "")), traits_of(text)
    return draft


def _name(fields: Json, key: str) -> str | None:
    if (value := fields.pop(key, None)) is None:
        return None
    if not 0 < len((name := composed(str(value))).encode()) <= MAX_ID_BYTES or not name.isprintable():
        raise ValueError(f"its {key} must be printable text of 1 to {MAX_ID_BYTES:,} bytes")
    return name


def _moment(value: object, *, is_required: bool) -> datetime | None:
    """A `time` among the user's own metadata need not be a date."""
    try:
        return None if value is None else datetime.fromisoformat(str(value))
    except ValueError:
        if is_required:
            raise ValueError(f"its time must be like 2027-01-02T09:00, not {value!r:.60}") from None
        return None
