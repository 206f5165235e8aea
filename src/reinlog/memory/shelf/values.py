"""What goes onto the shelf and comes off it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from reinlog.errors import ConfigError
from reinlog.journal.schema import MEMORY_SEQ_BITS

SHARED = ""  # the owner of shared knowledge
EMBEDDED = "sqlite"  # vectors are searched in this process
PGVECTOR = "pgvector"  # or in the store's own Postgres database
EDITION_DIGITS = 14


def owner_of(user: str | None) -> str:
    """No user's name can make them the owner of shared knowledge, or of what belongs to runs without a user."""
    return f"user:{user or ''}"


def user_of(owner: str) -> str | None:
    return owner.removeprefix("user:") or None


class Space(NamedTuple):
    namespace: str
    owner: str


class Recorded(NamedTuple):
    """How a store's vectors are made and where they are searched."""

    id: str
    embedder: str
    generation: int  # a vector from an earlier one was made by another embedder, and is never used
    dimensions: int
    vectors: str


class Head(NamedTuple):
    recorded: Recorded
    key: int
    epoch: int
    last_seq: int

    def row(self, seq: int) -> int:
        return self.key << MEMORY_SEQ_BITS | seq


class Draft(Struct, gc=False):
    id: str
    kind: str
    at: int
    origin: str | None  # the session or file that it is derived from
    edition: int | None  # which prompt of that session, or which content of that file
    metadata: str
    words: bytes
    text: str
    replaces: str | None
    digest: int | None = None  # of the text, when the vector is our embedder's
    thread: int = 0
    speaker: str = ""
    day: int = 0
    traits: int = 0
    vector: bytes | None = None


class Batch(NamedTuple):
    """What is written in one transaction."""

    namespace: str
    drafts: Mapping[str, Sequence[Draft]]  # by owner
    # Of the items from these origins, only those whose ids start with these digits stay.
    editions: Mapping[str, str] = {}

    def all_drafts(self) -> list[Draft]:
        return [draft for drafts in self.drafts.values() for draft in drafts]


class Stored(NamedTuple):
    row: int
    id: str
    text: str
    kind: Any
    metadata: str
    replaced_at: int | None
    lineage: int | None  # the first row among the versions of a fact
    at: int
    key: int  # of its space


def other_embedder(recorded: str, wanted: str) -> ConfigError:
    return ConfigError(
        f"This store's memory is embedded with {recorded}, and cannot be mixed with {wanted}. "
        f"Set embedder={recorded!r}, or switch with: reinlog memory reembed --embedder {wanted}"
    )


def check_dimensions(recorded: Recorded, size: int) -> None:
    if size != recorded.dimensions:
        raise ConfigError(f"This store's vectors have {recorded.dimensions} numbers, and this one has {size}.")
