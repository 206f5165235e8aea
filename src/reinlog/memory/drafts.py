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
from reinlog.memory.search.cues import traits_of
from reinlog.memory.search.words import encode_words
from reinlog.memory.shelf import Draft
from reinlog.text import composed

MAX_CHARACTERS = 100_000
_KINDS = get_args(Kind)
_encode = msgspec.json.Encoder(order="sorted").encode


def digest_of(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


def draft_all(
    items: Iterable[Mapping[str, Any]],
    origin: str | None = None,
    edition: int | None = None,
    redact: Callable[[str], str] | None = None,
) -> list[Draft]:
    if isinstance(items, (str, Mapping)) or not isinstance(items, Iterable):
        raise ConfigError('Items must be a list, such as [{"text": "..."}].')
    drafts: list[Draft] = []
    given: dict[int, Any] = {}
    now, repeats = int(time.time() * 1000), Counter[str]()
    for item in items:
        try:
            if not isinstance(item, (dict, Mapping)):
                raise ValueError('it must be a dict, such as {"text": "..."}')
            fields = dict(item)
            if redact and isinstance(fields.get("text"), str):
                fields["text"] = redact(fields["text"])
            if (vector := fields.pop("vector", None)) is not None:
                given[len(drafts)] = vector
            drafts.append(draft := _draft(fields, now, origin, edition, repeats))
            draft.digest = digest_of(draft.text) if vector is None else None
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ConfigError(f"Item {len(drafts) + 1}: {str(error).rstrip('.')}. Nothing was added.") from None
    _attach_vectors(drafts, given)
    return drafts


def _attach_vectors(drafts: list[Draft], given: dict[int, Any]) -> None:
    positions, size = list(given), None
    for start in range(0, len(positions), 1000):
        batch = positions[start : start + 1000]
        vectors = to_unit_vector([given[position] for position in batch], axes=2)
        if (size := size or vectors.shape[1]) != vectors.shape[1]:
            raise ConfigError("The vectors are not all of one length. Nothing was added.")
        for position, vector in zip(batch, packed(vectors), strict=True):
            drafts[position].vector = vector


def _draft(fields: Json, now: int, origin: str | None, edition: int | None, repeats: Counter[str]) -> Draft:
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
        raise ValueError(f"its kind must be fact, turn, document or lesson, not {kind!r}. Put yours in metadata")
    encoded = composed(_encode(metadata).decode()) if metadata else "{}"
    if len(encoded) > MAX_CHARACTERS:
        raise ValueError(f"its metadata has over {MAX_CHARACTERS:,} characters")
    if item_id is None:  # by content, so that adding the same again changes nothing
        content = f"{kind} {replaces} {encoded} {text}"
        repeats[content] += kind == "turn"  # people do say the same thing twice
        item_id = blake2b(f"{repeats[content]} {content}".encode(), digest_size=8).hexdigest()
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
    if not 0 < len(name := composed(str(value))) <= 1000 or not name.isprintable():
        raise ValueError(f"its {key} must be 1 to 1,000 printable characters")
    return name


def _moment(value: object, *, is_required: bool) -> datetime | None:
    """A `time` among the user's own metadata need not be a date."""
    try:
        return None if value is None else datetime.fromisoformat(str(value))
    except ValueError:
        if is_required:
            raise ValueError(f"its time must be like 2027-01-02T09:00, not {value!r:.60}") from None
        return None
