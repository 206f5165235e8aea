"""A session as one file: a header, its events and its stored content, one JSON object a line."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

import msgspec

from reinlog.errors import ConfigError
from reinlog.events import JournalEvent, encode
from reinlog.journal import Store
from reinlog.journal.schema import FORMAT_VERSION
from reinlog.loop.fork import blobs_in


class _Header(msgspec.Struct, tag="reinlog_session"):
    format: int
    session_id: str
    events: int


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

    def lines(self) -> Iterator[bytes]:
        header = _Header(FORMAT_VERSION, self.session_id, len(self.events))
        for record in (header, *self.events, *(_Blob(*blob) for blob in self.blobs.items())):
            yield encode(record) + b"\n"


async def from_store(store: Store, session_id: str) -> Recording:
    events = await store.events(session_id)
    blobs = {digest: await store.get_blob(session_id, digest) for digest in dict.fromkeys(blobs_in(events))}
    return Recording(session_id, events, blobs)


def from_file(path: str | PathLike[str]) -> Recording:
    records, unreadable = [], 0
    try:
        with open(path, "rb") as file:
            for line in filter(bytes.strip, file):
                try:
                    records.append(_decode(line.removeprefix(b"\xef\xbb\xbf")))
                except ValueError:
                    unreadable += 1
                if not records:
                    break
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if not records or not isinstance(header := records[0], _Header):
        raise ConfigError(f"{path} is not a session from `reinlog export`.")
    if header.format > FORMAT_VERSION:
        raise ConfigError(f"{path} has format version {header.format}. Upgrade reinlog to read it.")
    events = [record for record in records if not isinstance(record, (_Header, _Blob))]
    blobs = {record.hash: record.data for record in records if isinstance(record, _Blob)}
    missing = header.events - len(events) + len(set(blobs_in(events)) - blobs.keys())
    return Recording(header.session_id, events, blobs, max(missing, unreadable))
