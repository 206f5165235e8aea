"""A store's Postgres database: its connections, its schema, and who is alive."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from reinlog.errors import SessionError
from reinlog.journal.backend import Backend, Connection, Work
from reinlog.journal.dialect import Transaction, definition
from reinlog.journal.location import Url
from reinlog.journal.remote import Threads, unusable
from reinlog.journal.schema import FORMAT_VERSION, MIGRATIONS, check_version

T = TypeVar("T")
OUTAGE_SECONDS = 30
_DEFAULTS = {"application_name": "reinlog", "connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
# The server drops a client that has frozen inside a transaction, or whose machine has gone, and so frees its locks.
_SETTINGS = """SELECT set_config('search_path', 'reinlog, ' || current_setting('search_path'), false);
    SET idle_in_transaction_session_timeout = '5s'; SET default_transaction_isolation = 'read committed';
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5"""
_CONFLICTS = (errors.DeadlockDetected, errors.SerializationFailure)


def _connect(url: Url) -> psycopg.Connection[Any]:
    options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url.with_password) | {"client_encoding": "utf8"}
    connection = psycopg.connect(autocommit=True, **options)
    try:
        connection.execute(_SETTINGS)
    except BaseException:
        connection.close()
        raise
    return connection


class Database:
    def __init__(self, url: Url) -> None:
        self._url, self.threads = url, Threads()
        self._connections: dict[int, psycopg.Connection[Any]] = {}  # by thread
        self._was_reached = False

    async def read(self, work: Work[T], *, bulk: bool = False) -> T:
        return await self.threads.run(lambda: self._patiently(work, writes=False, repeatable=True))

    async def write(self, work: Work[T], *, bulk: bool = False, flush: bool = False, repeatable: bool = False) -> T:
        return await self.threads.run(lambda: self._patiently(work, writes=True, repeatable=repeatable))

    def _patiently(self, work: Work[T], *, writes: bool, repeatable: bool) -> T:
        """Waits out a restart or a failover."""
        deadline, thread = time.monotonic() + OUTAGE_SECONDS, threading.get_ident()
        while True:
            connection, may_have_committed = self._connections.get(thread), False
            try:
                if connection is None or connection.closed:
                    connection = self._connections[thread] = _connect(self._url)
                    self._was_reached = True
                db = Transaction(connection)
                if writes:
                    db.execute("BEGIN")
                    if not repeatable:
                        db.send()  # a connection that died while idle must not look like a lost commit
                result = work(db)
                if writes:
                    db.execute("COMMIT")
                    may_have_committed = not repeatable
                db.send()
                return result
            except psycopg.Error as error:
                is_lost = self._was_reached and (connection is None or connection.closed)
                if is_lost and may_have_committed:
                    raise unusable(self._url, "the connection was lost, so this may or may not be saved") from None
                if not (is_lost or isinstance(error, _CONFLICTS)) or time.monotonic() > deadline:
                    raise unusable(self._url, error.diag.message_primary or error) from None
            finally:
                if connection and connection.pgconn.transaction_status:
                    with suppress(psycopg.Error):
                        connection.rollback()
            time.sleep(0.1)

    async def tidy(self, *, shrink: bool) -> None:
        """Autovacuum does this."""

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()


class Presence:
    """An owner holds an advisory lock on a connection of its own, and the server drops it with that connection."""

    def __init__(self, url: Url) -> None:
        self.token = str(int.from_bytes(os.urandom(8)) >> 1)
        self._url, self._stopped = url, threading.Event()
        self._connection = self._appear()
        self._thread = threading.Thread(target=self._stay, name="reinlog-presence", daemon=True)
        self._thread.start()

    def _appear(self) -> psycopg.Connection[Any]:
        connection = _connect(self._url)
        try:
            connection.execute("SELECT pg_advisory_lock(%s::bigint)", (self.token,))
        except BaseException:
            connection.close()
            raise
        return connection

    def _stay(self) -> None:
        while not self._stopped.wait(0.5):
            with suppress(psycopg.Error):
                if self._connection.closed:
                    self._connection = self._appear()
                self._connection.execute("")

    def is_alive(self, token: str, db: Connection) -> bool:
        # A shared lock: two probes must not mistake each other for the owner.
        return not db.execute("SELECT pg_try_advisory_xact_lock_shared(?::bigint)", (token,)).fetchone()[0]

    def is_alone(self) -> bool:
        return False

    def close(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        with suppress(psycopg.Error):
            self._connection.execute("SELECT pg_advisory_unlock_all()")  # at once, where closing would not wait
        self._connection.close()


class Postgres(Backend):
    location: Url

    def __init__(self, url: Url) -> None:
        self.location = url
        self._opened: tuple[Database, Presence] | None = None
        self._close: Callable[[], object] = lambda: None

    async def connect(self, *, create: bool = False) -> tuple[Database, Presence]:
        if self._opened and self._opened[0].threads.are_ours:
            return self._opened
        database = Database(self.location)
        try:
            await database.write(lambda db: self._migrate(db, create), repeatable=True)
            presence = await database.read(lambda db: Presence(self.location))
        except BaseException:
            database.close()
            raise
        if self._opened and self._opened[0].threads.are_ours:  # another task was quicker
            _close_all(database, presence)
        else:
            self._opened, self._close = (database, presence), weakref.finalize(self, _close_all, database, presence)
        return self._opened

    def _migrate(self, db: Connection, create: bool) -> None:
        db.lock("schema")
        query = "SELECT nspname, array(SELECT tablename::text FROM pg_tables WHERE schemaname = nspname)"
        found = db.execute(f"{query} FROM pg_namespace WHERE nspname = 'reinlog'").fetchone()
        if not (found and found[1]):
            if not create:
                raise SessionError(f"There are no sessions yet in {self.location}.")
            if db.execute("SHOW server_encoding").fetchone()[0] != "UTF8":
                raise unusable(self.location, "its encoding must be UTF8")
            if not found:
                db.execute("CREATE SCHEMA reinlog")
            db.execute("CREATE TABLE reinlog.format AS SELECT 0 AS version")
        elif "format" not in found[1]:
            raise unusable(self.location, "its schema reinlog is another program's")
        version = check_version(self.location, db.execute("SELECT version FROM reinlog.format").fetchone()[0])
        for migration in MIGRATIONS[version:]:
            for statement in migration:
                db.execute(definition(statement))
            db.execute("UPDATE reinlog.format SET version = ?", (FORMAT_VERSION,))

    async def notify(self, notes: Sequence[str]) -> None:
        """Each is under 8,000 bytes, and differs from the rest."""
        database, _ = await self.connect()
        await database.read(lambda db: db.executemany("SELECT pg_notify('reinlog', ?)", zip(notes, strict=False)))

    async def listen(self, hear: Callable[[str], object], on_gap: Callable[[], object]) -> None:
        """Until it is cancelled. `on_gap` is called when notes may have been missed."""
        options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(self.location.with_password)
        while True:
            with suppress(psycopg.Error):
                async with await psycopg.AsyncConnection.connect(autocommit=True, **options) as connection:
                    await connection.execute("LISTEN reinlog")
                    on_gap()
                    async for note in connection.notifies():
                        hear(note.payload)
            await asyncio.sleep(0.2)

    async def close(self) -> None:
        if opened := self._opened:
            self._opened = None
            if opened[0].threads.are_ours:
                await asyncio.to_thread(opened[0].threads.stop)
                await asyncio.to_thread(self._close)


def _close_all(database: Database, presence: Presence) -> None:
    if database.threads.are_ours:
        database.close()
        presence.close()
