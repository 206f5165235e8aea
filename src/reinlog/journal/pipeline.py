"""Sending statements to Postgres in as few round trips as their results allow.

Values travel apart from the statements, which Postgres writes to its log when they fail. psycopg's own pipeline costs
a cursor for each statement, so this drives its wrapper of libpq.
"""

import select
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ConnStatus, ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from reinlog.journal.backend import Listed, without_nul
from reinlog.journal.dialect import statements

_INFERRED, _BYTEA, _BIGINT, _INTEGER, _NUMERIC = 0, 17, 20, 23, 1700  # the ids of Postgres's types
_TEXT, _BINARY = int(Format.TEXT), int(Format.BINARY)


class Pending:
    """A result, which is fetched when it is first looked at."""

    def __init__(self, transaction: "Transaction") -> None:
        self._transaction = transaction
        self.rows: list[Any] = []
        self.count = 0

    @property
    def rowcount(self) -> int:
        self._transaction.send()
        return self.count

    def fetchall(self) -> list[Any]:
        self._transaction.send()
        return self.rows

    def fetchone(self) -> Any:
        return next(iter(self), None)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchall())


class Transaction:
    """Statements travel together until a result is needed.

    So the last ones go with the commit, and no lock that they take waits on this process.
    """

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._link, self._adapter = connection.pgconn, Transformer(connection)
        self._unsent: list[tuple[bytes, list[tuple[Any, int, int]], Pending]] = []

    def execute(self, query: str, values: Sequence[Any] | Mapping[str, Any] = (), /) -> Pending:
        return self.executemany(query, [values])

    def executemany(self, query: str, rows: Iterable[Any], /) -> Pending:
        pending = Pending(self)
        self._unsent += [(text, [*map(self._bound, values)], pending) for text, values in statements(query, [*rows])]
        return pending

    def _bound(self, value: Any) -> tuple[Any, int, int]:
        """With the type that it would have as a literal, and its format."""
        if isinstance(value, int):  # a bool too: a count, as in SQLite
            bits = value.bit_length()
            return b"%d" % value, _INTEGER if bits < 32 else _BIGINT if bits < 64 else _NUMERIC, _TEXT
        if isinstance(value, Listed):
            value = [*map(without_nul, value.values)]
        if isinstance(value, str):
            return without_nul(value).encode(), _INFERRED, _TEXT
        if isinstance(value, (bytes, memoryview)):
            return value, _BYTEA, _BINARY
        if value is None:
            return None, _INFERRED, _TEXT
        dumper = self._adapter.get_dumper(value, PyFormat.TEXT)
        return dumper.dump(value), dumper.oid, _TEXT

    def lock(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtext('reinlog'), hashtext(?))", (name,))

    def send(self) -> None:
        if not self._unsent:
            return
        link, unsent, self._unsent = self._link, self._unsent, []
        try:
            link.enter_pipeline_mode()
            for text, bound, _ in unsent:
                values, types, formats = zip(*bound, strict=True) if bound else (None, None, None)
                link.send_query_params(text, values and list(values), types, formats and list(formats))
            link.pipeline_sync()
            results = list(_results(link))
            link.exit_pipeline_mode()
        except BaseException:
            link.finish()  # it is in the middle of an exchange
            raise
        for result, (_, _, pending) in zip(results, unsent, strict=False):
            if result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(result)
            pending.count += result.command_tuples or 0
            if result.ntuples:
                self._adapter.set_pgresult(result)
                pending.rows += self._adapter.load_rows(0, result.ntuples, tuple)


def _results(link: PGconn) -> Iterator[PGresult]:
    socket = select.poll()
    while link.status == ConnStatus.OK:
        if link.is_busy():
            socket.register(link.socket, select.POLLIN | select.POLLOUT * link.flush())
            socket.poll()
            link.consume_input()
        elif (result := link.get_result()) is not None:
            if result.status == ExecStatus.PIPELINE_SYNC:
                return
            yield result
    raise psycopg.OperationalError("the connection was lost")
