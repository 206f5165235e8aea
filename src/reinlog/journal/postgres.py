"""A store's Postgres database: its connections, its schema, and who is alive."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from reinlog.errors import SessionError
from reinlog.journal.backend import Backend, Connection, Work
from reinlog.journal.dialect import definition
from reinlog.journal.location import Url
from reinlog.journal.pipeline import Transaction
from reinlog.journal.remote import Link, OpenOnce, unusable
from reinlog.journal.schema import FORMAT_VERSION, MIGRATIONS, check_version

T = TypeVar("T")
OUTAGE_SECONDS = 30
_DEFAULTS = {"application_name": "reinlog", "connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
# The server drops a client that has frozen inside a transaction, or whose machine has gone, and so frees its locks.
_SETTINGS = """SELECT set_config('search_path', 'reinlog, ' || current_setting('search_path'), false);
    SET idle_in_transaction_session_timeout = '5s'; SET default_transaction_isolation = 'read committed';
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5"""
_CONFLICTS = (errors.DeadlockDetected, errors.SerializationFailure)


def _options(url: Url) -> dict[str, Any]:
    return _DEFAULTS | conninfo_to_dict(url.with_password) | {"client_encoding": "utf8", "autocommit": True}


def _new_connection(url: Url, *statements: str) -> psycopg.Connection[Any]:
    connection = psycopg.connect(**_options(url))
    try:
        connection.execute(";".join([_SETTINGS, *statements]).encode())
    except BaseException:
        connection.close()
        raise
    return connection


class Database(Link):
    """An owner holds an advisory lock on a connection of its own, and the server drops it with that connection."""

    def __init__(self, url: Url, *, create: bool) -> None:
        super().__init__(url)
        self.token, self._create = str(int.from_bytes(os.urandom(8)) >> 1), create
        self._connections: dict[int, psycopg.Connection[Any]] = {}  # by thread
        self._presence: psycopg.Connection[Any] | None = None
        self._was_reached = False

    def _connect(self) -> None:
        self._patiently(lambda db: _migrate(db, self.url, self._create), writes=True, repeatable=True)
        self._patiently(lambda db: self._appear(), writes=False, repeatable=True)

    def _appear(self) -> psycopg.Connection[Any]:
        if self._presence is None or self._presence.closed:
            self._presence = _new_connection(self.url, f"SELECT pg_advisory_lock({self.token})")
        return self._presence

    def _keep_alive(self) -> None:
        with suppress(psycopg.Error):
            self._appear().execute("")

    def is_alive(self, token: str, db: Connection) -> bool:
        # A shared lock: two probes must not mistake each other for the owner.
        return not db.execute("SELECT pg_try_advisory_xact_lock_shared(?::bigint)", (token,)).fetchone()[0]

    def is_alone(self) -> bool:
        return False

    async def read(self, work: Work[T], *, bulk: bool = False) -> T:
        return await self.run(lambda: self._patiently(work, writes=False, repeatable=True))

    async def write(self, work: Work[T], *, bulk: bool = False, flush: bool = False, repeatable: bool = False) -> T:
        return await self.run(lambda: self._patiently(work, writes=True, repeatable=repeatable))

    def _patiently(self, work: Work[T], *, writes: bool, repeatable: bool) -> T:
        """Waits out a restart or a failover."""
        deadline, thread = time.monotonic() + OUTAGE_SECONDS, threading.get_ident()
        while True:
            connection, may_have_committed = self._connections.get(thread), False
            try:
                if connection is None or connection.closed:
                    connection = self._connections[thread] = _new_connection(self.url)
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
                    raise unusable(self.url, "the connection was lost, so this may or may not be saved") from None
                if not (is_lost or isinstance(error, _CONFLICTS)) or time.monotonic() > deadline:
                    raise unusable(self.url, error.diag.message_primary or error) from None
            finally:
                if connection and not connection.closed and connection.pgconn.transaction_status:
                    with suppress(psycopg.Error):
                        connection.rollback()
            time.sleep(0.1)

    async def tidy(self, *, shrink: bool) -> None:
        """Autovacuum does this."""

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
        if self._presence:
            with suppress(psycopg.Error):
                self._presence.execute("SELECT pg_advisory_unlock_all()")  # at once, where closing would not wait
            self._presence.close()


def _migrate(db: Connection, url: Url, create: bool) -> None:
    db.lock("schema")
    query = "SELECT nspname, array(SELECT tablename::text FROM pg_tables WHERE schemaname = nspname)"
    found = db.execute(f"{query} FROM pg_namespace WHERE nspname = 'reinlog'").fetchone()
    if not (found and found[1]):
        if not create:
            raise SessionError(f"There are no sessions yet in {url}.")
        if db.execute("SHOW server_encoding").fetchone()[0] != "UTF8":
            raise unusable(url, "its encoding must be UTF8")
        if not found:
            db.execute("CREATE SCHEMA reinlog")
        db.execute("CREATE TABLE reinlog.format AS SELECT 0 AS version")
    elif "format" not in found[1]:
        raise unusable(url, "its schema reinlog is another program's")
    version = check_version(url, db.execute("SELECT version FROM reinlog.format").fetchone()[0])
    for migration in MIGRATIONS[version:]:
        for statement in migration:
            db.execute(definition(statement))
        db.execute("UPDATE reinlog.format SET version = ?", (FORMAT_VERSION,))


class Postgres(Backend):
    location: Url

    def __init__(self, url: Url) -> None:
        self.location, self._database = url, OpenOnce[Database]()

    async def connect(self, *, create: bool = False) -> tuple[Database, Database]:
        while True:
            try:
                database = await self._database.get(lambda: Database(self.location, create=create))
                return database, database
            except SessionError:
                if not create:  # or else this shared the attempt of a task that only reads
                    raise

    async def notify(self, notes: Sequence[str]) -> None:
        """Each is under 8,000 bytes, and differs from the rest."""
        database, _ = await self.connect()
        await database.read(lambda db: db.executemany("SELECT pg_notify('reinlog', ?)", zip(notes, strict=False)))

    async def listen(self, hear: Callable[[str], object], on_gap: Callable[[], object]) -> None:
        """Until it is cancelled. `on_gap` is called when notes may have been missed."""
        while True:
            with suppress(psycopg.Error):
                async with await psycopg.AsyncConnection.connect(**_options(self.location)) as connection:
                    await connection.execute("LISTEN reinlog")
                    on_gap()
                    async for note in connection.notifies():
                        hear(note.payload)
            await asyncio.sleep(0.2)

    async def close(self) -> None:
        await self._database.close()
