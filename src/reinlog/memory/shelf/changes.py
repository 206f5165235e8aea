"""The inside of a write to memory."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from reinlog.errors import ConfigError
from reinlog.journal.backend import IN_LIST, Connection, listed
from reinlog.journal.schema import MEMORY_SEQ_BITS
from reinlog.memory.shelf.values import EMBEDDED, Draft, Recorded, check_dimensions, other_embedder

_MOST_REMOVALS_KEPT = 5_000
_ROWS_PER_INSERT = 200
_COLUMNS = "id, kind, at, origin, edition, digest, thread, speaker, day, traits, metadata, words, vector, text"
_MEMORIES = f"memories (row, space, lineage, generation, {_COLUMNS})"
_FORGET_REMOVALS = "DELETE FROM memory_removals WHERE row > ? AND row < ?"
_columns = attrgetter(*_COLUMNS.split(", "))


def read_settings(db: Connection, embedder: str = "", vectors: str = "") -> Recorded:
    """The first write decides."""
    first = "INSERT INTO memory_settings VALUES (?, ?, 1, 0, ?) RETURNING *"
    row = db.execute("SELECT * FROM memory_settings").fetchone()
    return Recorded(*row or db.execute(first, (os.urandom(8).hex(), embedder, vectors)).fetchone())


def accept_vectors(db: Connection, recorded: Recorded, embedder: str, vectors: Iterable[bytes | None]) -> Recorded:
    if recorded.embedder != embedder:
        raise other_embedder(recorded.embedder, embedder)
    for size in {len(vector) // 2 for vector in vectors if vector}:
        if not recorded.dimensions:
            db.execute("UPDATE memory_settings SET dimensions = ?", (size,))
            recorded = recorded._replace(dimensions=size)
        check_dimensions(recorded, size)
    return recorded


def insert_all(db: Connection, into: str, rows: Sequence[Sequence[object]], ending: str = "") -> None:
    for start in range(0, len(rows), _ROWS_PER_INSERT):
        part = rows[start : start + _ROWS_PER_INSERT]
        slots = ", ".join([f"({', '.join('?' * len(part[0]))})"] * len(part))
        inserted = db.execute(f"INSERT INTO {into} VALUES {slots} {ending}", list(chain.from_iterable(part)))
        if start:  # this sends it: Postgres drops a transaction that is silent for long
            inserted.fetchall()


def queue_vectors(db: Connection, recorded: Recorded, rows: Iterable[int]) -> None:
    if recorded.vectors != EMBEDDED and recorded.dimensions:
        insert_all(db, "memory_outbox (row)", [(row,) for row in rows])


def _span(key: int) -> tuple[int, int]:
    return key << MEMORY_SEQ_BITS, key + 1 << MEMORY_SEQ_BITS


class _Held(NamedTuple):
    """The latest version of an id."""

    row: int
    lineage: int | None
    replaced_at: int | None
    id: str
    kind: str
    metadata: str
    text: str
    origin: str | None
    vector: bytes | None

    def is_like(self, draft: Draft) -> bool:
        if draft.digest is None and not self.replaced_at and draft.vector != self.vector:
            return False
        # A file takes over its passages from an import, and those that record its edition must be its last.
        if draft.kind == "document" and draft.origin and (draft.origin != self.origin or draft.edition is not None):
            return False
        return (self.kind, self.metadata, self.text) == (draft.kind, draft.metadata, draft.text)


_compared = attrgetter(*_Held._fields[3:])


class Changes:
    """In one transaction. Each takes its space's next position, which is how other processes find it.

    However many items and spaces there are, it waits for the database only a few times.
    """

    def __init__(self, db: Connection, recorded: Recorded) -> None:
        self._db, self._recorded = db, recorded
        self._last: dict[int, int] = {}  # position, by the key of a space
        self._removed: list[int] = []

    def __enter__(self) -> "Changes":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if not failure:
            self._log_removed()
            self._db.executemany("UPDATE memory_spaces SET last_seq = ?2 WHERE key = ?1", self._last.items())

    def _next_row(self, key: int) -> int:
        self._last[key] += 1
        return key << MEMORY_SEQ_BITS | self._last[key]

    def keys(self, namespace: str, owners: Collection[str]) -> dict[str, int]:
        """A space is made by its first write."""
        query = f"SELECT owner, key, last_seq FROM memory_spaces WHERE namespace = ? AND owner {IN_LIST}"
        found = self._db.execute(query, (namespace, listed(owners))).fetchall()
        if missing := set(owners).difference(owner for owner, _, _ in found):
            insert_all(self._db, "memory_spaces (namespace, owner)", [(namespace, o) for o in owners if o in missing])
            return self.keys(namespace, owners)
        self._last = {key: last for _, key, last in found} | self._last
        return {owner: key for owner, key, _ in found}

    def add(self, drafts: Mapping[int, Sequence[Draft]]) -> None:
        """By the keys of their spaces."""
        query = f"SELECT {', '.join(_Held._fields)} FROM memories WHERE space = ? AND id {IN_LIST}"
        asked = {
            key: self._db.execute(query, (key, listed({name for d in some for name in (d.id, d.replaces) if name})))
            for key, some in drafts.items()
        }
        new: list[tuple[int, int, int | None, Draft]] = []
        overwritten: list[int] = []
        retired: list[_Held] = []
        for key, found in asked.items():
            held = {row[3]: _Held(*row) for row in sorted(found.fetchall())}
            for draft in drafts[key]:
                if (same_id := held.get(draft.id)) and same_id.is_like(draft):
                    continue
                lineage = None
                if same_id and not same_id.replaced_at and draft.id != draft.replaces:
                    overwritten.append(same_id.row)
                    lineage = same_id.lineage
                if draft.replaces:
                    retired.append(old := _retired(draft.replaces, held.get(draft.replaces)))
                    held[old.id], lineage = old, old.lineage
                new.append((row := self._next_row(key), key, lineage, draft))
                held[draft.id] = _Held(row, lineage, None, *_compared(draft))
        generation = self._recorded.generation
        insert_all(self._db, _MEMORIES, [(*place, generation, *_columns(draft)) for *place, draft in new])
        queue_vectors(self._db, self._recorded, [row for row, _, _, draft in new if draft.vector])
        retire = "UPDATE memories SET lineage = ?2, replaced_at = ?3, vector = ?4, digest = NULL WHERE row = ?1"
        self._db.executemany(retire, [(old.row, old.lineage, old.replaced_at, b"") for old in retired])
        if overwritten:
            self._db.execute(f"DELETE FROM memories WHERE row {IN_LIST}", (listed(overwritten),))
        self._removed += overwritten + [old.row for old in retired]

    def delete(self, where: str, *values: object) -> int:
        """An item's earlier versions go with it."""
        current_lineage = "CASE WHEN replaced_at IS NULL THEN lineage END"
        gone = self._db.execute(
            f"DELETE FROM memories WHERE {where} RETURNING row, {current_lineage}", values
        ).fetchall()
        if lineages := [lineage for _, lineage in gone if lineage]:
            gone += self._db.execute(
                f"DELETE FROM memories WHERE lineage {IN_LIST} RETURNING row, NULL", (listed(lineages),)
            )
        self._removed += [row for row, _ in gone]
        return len(gone)

    def delete_spaces(self, keys: Sequence[int]) -> int:
        self._db.execute(f"DELETE FROM memory_spaces WHERE key {IN_LIST}", (listed(keys),))
        self._db.executemany(_FORGET_REMOVALS, map(_span, keys))
        return self.delete(f"space {IN_LIST}", listed(keys))

    def _log_removed(self) -> None:
        """Where there are too many to keep, a new epoch makes other processes read the space again."""
        if not self._removed:
            return
        db, by_space = self._db, defaultdict(list)
        queue_vectors(db, self._recorded, self._removed)
        for row in self._removed:
            by_space[row >> MEMORY_SEQ_BITS].append(row)
        inside = f"row > key << {MEMORY_SEQ_BITS} AND row < (key + 1) << {MEMORY_SEQ_BITS}"
        query = f"SELECT key, last_seq, (SELECT count(*) FROM memory_removals WHERE {inside}) FROM memory_spaces"
        logged = []
        for key, last, kept in db.execute(f"{query} WHERE key {IN_LIST}", (listed(by_space),)).fetchall():
            self._last.setdefault(key, last)
            if kept + len(by_space[key]) <= _MOST_REMOVALS_KEPT:
                logged += [(self._next_row(key), row) for row in by_space[key]]
            else:
                db.execute(_FORGET_REMOVALS, _span(key))
                db.execute("UPDATE memory_spaces SET epoch = epoch + 1 WHERE key = ?", (key,))
        insert_all(db, "memory_removals", logged)


def _retired(item_id: str, old: _Held | None) -> _Held:
    if old is None or old.replaced_at:
        problem = "has been replaced already" if old else "is not in this memory"
        raise ConfigError(f"Cannot replace {item_id!r}: it {problem}. Search for the current one.")
    return old._replace(lineage=old.lineage or old.row, replaced_at=int(time.time() * 1000))
