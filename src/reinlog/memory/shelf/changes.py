"""The inside of a write to memory."""

import os
import time
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from reinlog.errors import ConfigError
from reinlog.journal.backend import IN_LIST, Connection, listed
from reinlog.journal.schema import MEMORY_SEQ_BITS
from reinlog.memory.shelf.values import EMBEDDED, Draft, Recorded, check_dimensions, other_embedder

_MOST_REMOVALS_KEPT = 5_000
_COLUMNS = "id, kind, at, origin, edition, digest, thread, speaker, day, traits, metadata, words, vector, text"
_INSERT = f"INSERT INTO memories (row, space, generation, lineage, {_COLUMNS}) VALUES (?, ?, ?, ?{', ?' * 14})"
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


def queue_vectors(db: Connection, recorded: Recorded, rows: Iterable[int]) -> None:
    if recorded.vectors != EMBEDDED:
        db.executemany("INSERT INTO memory_outbox (row) VALUES (?)", zip(rows, strict=False))


class Changes:
    """To one space in one transaction. Each takes the next position, which is how other processes find it."""

    def __init__(self, db: Connection, key: int, recorded: Recorded) -> None:
        self._db, self._key, self._recorded = db, key, recorded
        self._first = key << MEMORY_SEQ_BITS
        self._span = (self._first, self._first + (1 << MEMORY_SEQ_BITS))
        found = db.execute("SELECT last_seq FROM memory_spaces WHERE key = ?", (key,)).fetchone()
        self._last = self._first + (found[0] if found else 0)

    def __enter__(self) -> "Changes":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if not failure:
            self._db.execute(
                "UPDATE memory_spaces SET last_seq = ? WHERE key = ?", (self._last - self._first, self._key)
            )

    def add(self, drafts: Sequence[Draft]) -> None:
        query = f"SELECT id FROM memories WHERE space = ? AND id {IN_LIST}"
        taken = {found for (found,) in self._db.execute(query, (self._key, listed(draft.id for draft in drafts)))}
        fresh: list[Draft] = []
        for draft in drafts:
            if draft.id in taken or draft.replaces:
                self._insert(fresh)
                fresh.clear()
                self._revise(draft)
            else:
                fresh.append(draft)
            taken.add(draft.id)
        self._insert(fresh)

    def _insert(self, drafts: Sequence[Draft], lineage: int | None = None) -> None:
        rows, shared = (
            range(self._last + 1, self._last + 1 + len(drafts)),
            (self._key, self._recorded.generation, lineage),
        )
        self._db.executemany(
            _INSERT, [(row, *shared, *_columns(draft)) for row, draft in zip(rows, drafts, strict=True)]
        )
        self._last += len(drafts)
        queue_vectors(self._db, self._recorded, rows)

    def _latest(self, item_id: str) -> Any:
        query = (
            "SELECT row, lineage, replaced_at, kind, metadata, text, vector FROM memories WHERE space = ? AND id = ?"
        )
        return self._db.execute(f"{query} ORDER BY row DESC", (self._key, item_id)).fetchone()

    def _revise(self, draft: Draft) -> None:
        lineage, same_id = None, self._latest(draft.id)
        has_same_vector = same_id and (draft.digest is not None or same_id[2] or draft.vector == same_id[6])
        if has_same_vector and same_id[3:6] == (draft.kind, draft.metadata, draft.text):
            return
        if same_id and not same_id[2] and draft.id != draft.replaces:
            self._db.execute("DELETE FROM memories WHERE row = ?", same_id[:1])
            self._log_removed(same_id[:1])
            lineage = same_id[1]
        if draft.replaces:
            if (old := self._latest(draft.replaces)) is None or old[2]:
                problem = "has been replaced already" if old else "is not in this memory"
                raise ConfigError(f"Cannot replace {draft.replaces!r}: it {problem}. Search for the current one.")
            lineage = old[1] or old[0]
            retire = "UPDATE memories SET replaced_at = ?, lineage = ?, vector = ?, digest = NULL WHERE row = ?"
            self._db.execute(retire, (int(time.time() * 1000), lineage, b"", old[0]))
            self._log_removed(old[:1])
        self._insert([draft], lineage)

    def delete(self, where: str, *values: object) -> int:
        """An item's earlier versions go with it."""
        # The plus keeps SQLite from scanning the whole space when `where` has an index of its own.
        inside = f"{'+' * where.startswith(('origin', 'row'))}space = {self._key}"
        current_lineage = "CASE WHEN replaced_at IS NULL THEN lineage END"
        query = f"DELETE FROM memories WHERE {inside} AND ({where}) RETURNING row, {current_lineage}"
        gone = self._db.execute(query, values).fetchall()
        query = f"DELETE FROM memories WHERE lineage {IN_LIST} RETURNING row, NULL"
        gone += self._db.execute(query, (listed(lineage for _, lineage in gone if lineage),)).fetchall()
        self._log_removed([row for row, _ in gone])
        return len(gone)

    def _log_removed(self, rows: Sequence[int]) -> None:
        queue_vectors(self._db, self._recorded, rows)
        self._db.executemany("INSERT INTO memory_removals VALUES (?, ?)", enumerate(rows, self._last + 1))
        self._last += len(rows)
        kept = "SELECT count(*) FROM memory_removals WHERE row > ? AND row < ?"
        if rows and self._db.execute(kept, self._span).fetchone()[0] > _MOST_REMOVALS_KEPT:
            self.forget_removals()

    def forget_removals(self) -> None:
        self._db.execute("DELETE FROM memory_removals WHERE row > ? AND row < ?", self._span)
        self._db.execute("UPDATE memory_spaces SET epoch = epoch + 1 WHERE key = ?", (self._key,))
