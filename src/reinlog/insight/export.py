"""A session as one file: a header, its events and its stored content, one JSON object a line.

Its children follow in the same form.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise
from os import PathLike
from typing import Any

import msgspec

from reinlog.errors import ConfigError, SessionError
from reinlog.events import Call, ChildStarted, Event, Forked, JournalEvent, ModelReplied, Usage, encode
from reinlog.insight.trace import LATEST_MS, MAX_TOKENS
from reinlog.journal import Store
from reinlog.journal.schema import FORMAT_VERSION
from reinlog.loop.fork import blobs_in
from reinlog.models.frames import UNREADABLE

MAX_LINE_BYTES = 256 << 20  # holds the longest stored result, in any language, in base64
_LONGEST_HEADER = 4096
_SUMMED_DOLLARS = ("cost_usd", "unconfirmed_usd", "saved_usd")  # a cap may be far larger


class _Header(msgspec.Struct, tag="reinlog_session"):
    format: int
    session_id: str
    events: int
    children: int = 0


class _Blob(msgspec.Struct, tag="blob"):
    hash: str
    data: bytes


_decode = msgspec.json.Decoder(_Header | _Blob | JournalEvent).decode


@dataclass
class Recording:
    session_id: str
    events: list[JournalEvent]
    blobs: dict[str, bytes]
    skipped: int = 0  # lines that are missing or cannot be read
    children: dict[str, "Recording"] = field(default_factory=dict)  # at any depth

    def lines(self) -> Iterator[bytes]:
        for one in (self, *self.children.values()):
            header = _Header(FORMAT_VERSION, one.session_id, len(one.events), len(one.children))
            for record in (header, *one.events, *(_Blob(*blob) for blob in one.blobs.items())):
                yield encode(record) + b"\n"


def children_in(events: list[JournalEvent]) -> dict[str, ChildStarted]:
    """Those from before a fork are the original's."""
    found: dict[str, ChildStarted] = {}
    for event in events:
        if isinstance(event, ChildStarted):
            found.setdefault(event.child, event)
        elif isinstance(event, Forked):
            found.clear()
    return found


async def from_store(store: Store, session_id: str, *, with_content: bool = True) -> Recording:
    events = await store.events(session_id)
    digests = dict.fromkeys(blobs_in(events) if with_content else ())
    recording = Recording(session_id, events, {digest: await store.get_blob(session_id, digest) for digest in digests})
    for child_id in children_in(events):
        with suppress(SessionError):  # the process ended before the child's session was made
            child = await from_store(store, child_id, with_content=with_content)
            recording.children |= {child_id: child} | child.children
            child.children = {}
    return recording


def from_file(path: str | PathLike[str]) -> Recording:
    records: list[Any] = []
    unreadable = 0
    try:
        with open(path, "rb") as file:
            while line := file.readline(MAX_LINE_BYTES if records else _LONGEST_HEADER):
                if len(line) == MAX_LINE_BYTES:
                    raise ConfigError(f"{path} has a line of over {MAX_LINE_BYTES >> 20} MB.")
                if line.isspace():
                    continue
                try:
                    records.append(_read(line))
                except UNREADABLE:
                    unreadable += 1
                if not records:
                    break
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if not records or not isinstance(header := records[0], _Header):
        raise ConfigError(f"{path} is not a session from `reinlog export`.")
    if header.format > FORMAT_VERSION:
        raise ConfigError(f"{path} has format version {header.format}. Upgrade reinlog to read it.")
    starts = [position for position, record in enumerate(records) if isinstance(record, _Header)]
    recording, *children = (_recording(records[start:end]) for start, end in pairwise([*starts, len(records)]))
    missing = recording.skipped + sum(child.skipped for child in children) + header.children - len(children)
    recording.children, recording.skipped = {child.session_id: child for child in children}, max(missing, unreadable)
    return recording


def _read(line: bytes) -> Any:
    record = _decode(line.removeprefix(b"\xef\xbb\xbf"))
    if isinstance(record, ModelReplied):  # its blocks are untyped, so check what is read from them
        msgspec.convert((record.text, [*map(msgspec.structs.asdict, record.calls)]), tuple[str, list[Call]])
    if isinstance(record, Event) and not _is_plausible(record):
        raise ValueError
    return record


def _is_plausible(event: Event) -> bool:
    """A file may have been edited, to hold numbers that no sum or date can."""
    parts = [event, *filter(None, [getattr(event, "bill", None)])]
    fields = [field for part in parts for field in msgspec.structs.asdict(part).items()]
    counts = [count for _, value in fields if isinstance(value, Usage) for count in msgspec.structs.astuple(value)]
    counts += [value for name, value in fields if name in ("tokens", "duration_ms", "ttft_ms")]
    return (
        0 <= event.at < LATEST_MS
        and all(0 <= count <= MAX_TOKENS for count in counts)
        and all(value.is_finite() and value.adjusted() < 15 for _, value in fields if isinstance(value, Decimal))
        and all(value.adjusted() < 9 for name, value in fields if name in _SUMMED_DOLLARS and value)
        and (getattr(event, "cost_usd", None) or 0) >= 0
        and all(0 <= value < 1e15 for name, value in fields if name in ("overrun", "surcharge"))
    )


def _recording(records: list[Any]) -> Recording:
    events = [record for record in records[1:] if not isinstance(record, _Blob)]
    blobs = {record.hash: record.data for record in records if isinstance(record, _Blob)}
    missing = abs(records[0].events - len(events)) + len(set(blobs_in(events)) - blobs.keys())
    return Recording(records[0].session_id, events, blobs, missing)
