"""A store's SQLite file: created private, opened at first use, and kept safe across forks."""

import asyncio
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from reinlog.errors import SessionError, StoreError
from reinlog.journal.backend import Backend
from reinlog.journal.database import Database, describe_failure
from reinlog.journal.presence import Presence


class SqliteFile(Backend):
    def __init__(self, file: Path) -> None:
        self.file = self.location = file
        self._opening = threading.Lock()
        self._opened: tuple[Database, Presence] | None = None
        self._close: Callable[[], object] = lambda: None
        self._inherited: object = None
        _STORES.add(self)

    def _before_fork(self) -> None:
        """A SQLite connection must not cross a fork, so an idle store closes, and each side opens its own."""
        if self._opened and not (self.is_in_use() or self._opened[0].is_busy):
            self._opened = None
            self._close()

    def _in_forked_child(self) -> None:
        self._opening = threading.Lock()
        if self._opened and isinstance(self._close, weakref.finalize):
            self._inherited, self._opened = self._close.detach(), None  # not even closing it is safe here

    async def connect(self, *, create: bool = False) -> tuple[Database, Presence]:
        return self._opened or await asyncio.to_thread(self._open_blocking, create)

    def _open_blocking(self, create: bool) -> tuple[Database, Presence]:
        with self._opening:
            if self._inherited:
                raise StoreError(
                    "This process was forked during a run, so it cannot use the store. Fork before it, or spawn."
                )
            if self._opened is None:
                try:
                    if not self.file.exists():
                        if not create:
                            raise SessionError(f"There are no sessions yet: the store {self.file} does not exist.")
                        _create_private(self.file)
                    database = Database(self.file)
                    self._opened = database, Presence(Path(f"{self.file}-owners"))
                except (OSError, sqlite3.Error) as error:
                    raise describe_failure(self.file, error) from error
                self._close = weakref.finalize(self, _close_all, *self._opened)
            return self._opened

    async def close(self) -> None:
        if self._opened:
            self._opened = None
            await asyncio.to_thread(self._close)


_STORES: "weakref.WeakSet[SqliteFile]" = weakref.WeakSet()


def _for_each_store(action: Callable[[SqliteFile], None]) -> None:
    for store in list(_STORES):
        action(store)


os.register_at_fork(
    before=lambda: _for_each_store(SqliteFile._before_fork),
    after_in_child=lambda: _for_each_store(SqliteFile._in_forked_child),
)


def _create_private(file: Path) -> None:
    """Journals hold customers' data: keep them from other accounts, and out of git."""
    if not file.parent.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (file.parent / ".gitignore").write_text(f"/.gitignore\n/{file.name}*\n")
    # Linked into place, because closing a descriptor of the file itself would drop this process's locks on it.
    blank = file.with_name(f"{file.name}-{os.urandom(4).hex()}")
    blank.touch(0o600)
    with suppress(OSError):  # it exists by now, or the file system has no links and SQLite creates it
        os.link(blank, file)
    blank.unlink()


def _close_all(database: Database, presence: Presence) -> None:
    database.close()
    presence.close()
