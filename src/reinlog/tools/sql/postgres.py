"""Reading a Postgres database."""

import logging
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import JsonbDumper
from psycopg.types.string import TextLoader
from psycopg_pool import ConnectionPool, PoolTimeout

from reinlog.errors import ConfigError, ToolError
from reinlog.text import url_secrets

Connection = psycopg.Connection[tuple[Any, ...]]

_CONNECT_SECONDS, _POOL_SIZE = 5, 8
# As a transaction's first query, this also makes it too late to switch to read-write.
_BEGIN = """SELECT set_config('statement_timeout', $1, true), (
    SELECT string_agg(rolname, ', ') FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER') AND (
        rolsuper OR rolreplication OR rolname IN
        ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program', 'pg_signal_backend')))"""
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())  # failures are reported with the call


class Postgres:
    dialect = "PostgreSQL"
    schema_query = """SELECT c.oid::regclass AS name, nullif(c.reltuples, -1)::bigint AS rows_about,
        (SELECT string_agg(quote_ident(attname) || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum)
         FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns,
        (SELECT string_agg(pg_get_constraintdef(k.oid), ', ' ORDER BY contype DESC)
         FROM pg_constraint k WHERE conrelid = c.oid AND contype IN ('p', 'f')) AS keys
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE relkind IN ('r', 'v', 'm', 'p', 'f') AND NOT relispartition AND nspname !~ '^(pg_|information_schema)'
        AND has_any_column_privilege(c.oid, 'SELECT') AND strpos(lower(c.oid::regclass::text), lower($1)) > 0
        ORDER BY c.oid::regclass::text"""

    def __init__(self, name: str, url: str, timeout: float) -> None:
        try:
            conninfo_to_dict(url)
        except psycopg.Error:  # its message quotes the URL
            raise ConfigError(f"databases: {name} is not a valid postgresql:// URL.") from None
        self._name, self._url, self._timeout = name, url, timeout
        self.secrets = url_secrets(url)
        self._options: dict[str, Any] = {
            "connect_timeout": _CONNECT_SECONDS,
            "client_encoding": "utf8",
            "fallback_application_name": "reinlog",
            "cursor_factory": psycopg.RawCursor,
            "context": _as_text(),
            "prepare_threshold": None,  # also works behind PgBouncer
        }
        self._pool: ConnectionPool[Connection] | None = None
        self._opening = threading.Lock()

    def check(self) -> None:
        # A database that is down may be the very thing to investigate.
        with suppress(psycopg.OperationalError), psycopg.connect(self._url, **self._options) as connection:
            if problem := self._begin(connection):
                raise ConfigError(f"databases: {problem}")

    def _begin(self, connection: Connection) -> str | None:
        connection.read_only = True
        row = connection.execute(_BEGIN, [f"{max(1, round(self._timeout * 1000))}ms"]).fetchone()
        if row and row[1]:
            return (
                f"the role for {self._name} is a superuser or has powers over the server ({row[1][:60]}), which a "
                "read-only transaction does not limit. Use a role that has only SELECT."
            )
        return None

    def rows(self, query: str, parameters: list[Any]) -> Iterator[tuple[Any, ...]]:
        try:
            pool = self._open_pool()
            connection = self._borrow(pool)
            try:
                if problem := self._begin(connection):
                    raise ToolError(f"Refused: {problem}")
                yield from _stream(connection, query, parameters)
                # Before version 16, a query can get round the check on this setting by resetting it.
                if connection.execute("SHOW transaction_read_only").fetchone() != ("on",):
                    raise ToolError("The query switched to read-write, and was rolled back.")
            finally:
                with suppress(psycopg.Error):
                    # Never committed, and a lock that the query took for its session does not outlive it.
                    connection.rollback()
                    connection.execute("SELECT pg_advisory_unlock_all()")
                    connection.rollback()
                pool.putconn(connection)
        except psycopg.errors.QueryCanceled:
            raise ToolError(f"The query was stopped after {self._timeout:g} seconds.") from None
        except psycopg.Error as error:
            raise ToolError(str(error).strip()) from None

    def _open_pool(self) -> "ConnectionPool[Connection]":
        with self._opening:
            if self._pool is None:
                # Directly first: a pool that cannot connect does not say why.
                psycopg.connect(self._url, **self._options).close()
                self._pool = ConnectionPool(
                    self._url,
                    kwargs=self._options,
                    min_size=1,
                    max_size=_POOL_SIZE,
                    open=True,
                    check=ConnectionPool.check_connection,
                )
                weakref.finalize(self, self._pool.close)
            return self._pool

    def _borrow(self, pool: "ConnectionPool[Connection]") -> Connection:
        try:
            return pool.getconn(_CONNECT_SECONDS)
        except PoolTimeout:
            psycopg.connect(self._url, **self._options).close()  # raises if it is down rather than busy
            return pool.getconn(self._timeout)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()


def _stream(connection: Connection, query: str, parameters: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Row by row, over the protocol that takes one statement only."""
    with connection.cursor() as cursor, closing(cursor.stream(query, parameters or None)) as rows:  # type: ignore[type-var]
        try:
            first = next(rows, None)
        except psycopg.ProgrammingError as error:
            if error.sqlstate is None and "didn't produce a result" in str(error):
                raise ToolError("Only a query that returns rows is allowed. Nothing was changed.") from None
            raise
        if first is not None:
            yield tuple(column.name for column in cursor.description or ())
            yield first
            yield from rows


def _as_text() -> AdaptersMap:
    """Values as Postgres writes them. Python has no 'infinity' date, and would show others as its own objects."""
    adapters = AdaptersMap(psycopg.adapters)
    for kind in adapters.types:
        for oid in filter(None, (kind.oid, kind.array_oid)):
            adapters.register_loader(oid, TextLoader)
    adapters.register_dumper(dict, JsonbDumper)
    return adapters
