"""A SQLite file that an event loop can use without ever waiting on a lock or on the disk.

A commit in WAL mode with synchronous=NORMAL is a few writes to the page cache, cheaper than handing it to a
thread, so small transactions run on the loop. Whatever can wait runs in a thread: flushes, checkpoints and bulk.
"""

import asyncio
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from reinlog.errors import StoreError
from reinlog.journal.backend import Connection, Work
from reinlog.journal.schema import APPLICATION_ID, FORMAT_VERSION, MIGRATIONS, check_version

T = TypeVar("T")

LOCK_SECONDS = 30
_COMMITS_PER_CHECKPOINT = 2000


class _Busy(Exception):
    pass


class _Connection(sqlite3.Connection):
    def lock(self, name: str) -> None:
        """A writer has the whole file already."""


def describe_failure(path: Path, error: Exception) -> StoreError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        advice = "The disk may be full. Free some space and resume: what was saved is intact."
    elif code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
        advice = "It is damaged or is not a reinlog store, and was left as it is."
    else:
        advice = "Check the path and its permissions, or choose another with store= or REINLOG_STORE."
    return StoreError(f"Cannot use the store {path}: {getattr(error, 'strerror', None) or error}. {advice}")


def _shrink(connection: Connection) -> None:
    free, pages = connection.execute("SELECT * FROM pragma_freelist_count, pragma_page_count").fetchone()
    if free > pages / 4:
        connection.execute("VACUUM")


class Database:
    def __init__(self, path: Path) -> None:
        """Open and migrate the file. This blocks."""
        if sqlite3.sqlite_version_info < (3, 35):  # for RETURNING
            raise StoreError(f"This Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.35 or newer.")
        self._path = path
        self._lock = threading.Lock()
        self._commits = self._flushed = 0
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="reinlog-disk")
        self._connection = sqlite3.connect(
            path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False, factory=_Connection
        )
        try:
            self._migrate()
        except BaseException:
            self._connection.close()
            raise

    def _version(self) -> int:
        version, application, tables = self._connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if tables and application != APPLICATION_ID:
            raise StoreError(f"Cannot use the store {self._path}: it is another program's database.")
        return check_version(self._path, version)

    def _migrate(self) -> None:
        connection = self._connection
        outdated = self._version() < FORMAT_VERSION
        connection.execute("PRAGMA page_size=2048")  # of a new file. A commit writes whole pages, and rows are small.
        deadline = time.monotonic() + LOCK_SECONDS
        while True:  # switching to WAL ignores the busy timeout
            try:
                connection.execute("PRAGMA journal_mode=WAL")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
        connection.executescript("PRAGMA synchronous=NORMAL; PRAGMA wal_autocheckpoint=0; PRAGMA secure_delete=ON")
        if outdated:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                for migration in MIGRATIONS[self._version() :]:
                    for statement in migration:
                        connection.execute(statement)
                connection.execute(f"PRAGMA application_id={APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version={FORMAT_VERSION}")
        connection.execute("PRAGMA busy_timeout=0")

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    async def read(self, work: Work[T], *, bulk: bool = False) -> T:
        return await self._patiently(work, False, bulk)

    async def write(self, work: Work[T], *, bulk: bool = False, flush: bool = False, repeatable: bool = False) -> T:
        """Run `work` in one transaction. It survives a killed process, and with `flush` a power cut too."""
        result = await self._patiently(work, True, bulk)
        if flush:
            await asyncio.wrap_future(self._disk.submit(self._flush, self._commits))
        if bulk or self._commits % _COMMITS_PER_CHECKPOINT == 0:
            self._disk.submit(self._checkpoint)
        return result

    async def _patiently(self, work: Work[T], writes: bool, bulk: bool) -> T:
        waited, pause = 0.0, 0.0005
        while waited < LOCK_SECONDS:
            try:
                return await asyncio.to_thread(self._attempt, work, writes) if bulk else self._attempt(work, writes)
            except _Busy:
                await asyncio.sleep(pause)
                waited, pause = waited + pause, min(pause * 2, 0.02)
        raise StoreError(f"Another program has kept the store {self._path} locked for {LOCK_SECONDS} seconds.")

    def _attempt(self, work: Work[T], writes: bool) -> T:
        if not self._lock.acquire(blocking=False):
            raise _Busy
        connection: Any = self._connection
        try:
            if not writes:
                return work(connection)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                result = work(connection)
            self._commits += 1
            return result
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
                raise _Busy from None
            raise describe_failure(self._path, error) from error
        finally:
            self._lock.release()

    def _flush(self, commit: int) -> None:
        """One fsync of the log serves every commit that was made before it began."""
        if self._flushed >= commit:
            return
        commits = self._commits
        try:
            with open(f"{self._path}-wal", "rb") as log:
                os.fsync(log.fileno())
        except OSError as error:
            raise describe_failure(self._path, error) from error
        self._flushed = commits

    async def tidy(self, *, shrink: bool) -> None:
        """After a deletion: empty the log, which still holds what was deleted, and perhaps give back free space."""
        if shrink:
            with suppress(StoreError):  # it needs room for a copy
                await self.read(_shrink, bulk=True)
        await asyncio.wrap_future(self._disk.submit(self._checkpoint, "TRUNCATE"))

    def _checkpoint(self, mode: str = "RESTART") -> None:
        # A checkpoint that fails leaves the log whole, and the next one tries again.
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._path, timeout=0.1, isolation_level=None)) as other:
            other.execute("PRAGMA wal_checkpoint(PASSIVE)")  # most of the copying, while appends go on
            with self._lock:
                other.execute(f"PRAGMA wal_checkpoint({mode})")
                # The first write to a restarted log flushes its header, so make that write here.
                other.execute(f"PRAGMA application_id={APPLICATION_ID}")

    def close(self) -> None:
        self._disk.shutdown()
        with self._lock:
            self._connection.close()
