"""Reading a SQLite file."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from reinlog.errors import ConfigError, ToolError

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "foreign_key_list"}
_PRAGMAS_TO_READ = {"page_count", "page_size", "freelist_count", "journal_mode", "user_version", "data_version"}
_PRAGMAS_TO_READ |= {"integrity_check", "quick_check"}
_LONGEST_VALUE, _LONGEST_ROW = 10_000_000, 200_000_000


class Sqlite:
    dialect = "SQLite"
    schema_query = (
        "SELECT name, sql AS definition FROM sqlite_master WHERE type IN ('table', 'view') "
        "AND name NOT LIKE 'sqlite\\_%' ESCAPE '\\' AND instr(lower(name), lower($1)) ORDER BY name"
    )

    def __init__(self, name: str, path: str, timeout: float) -> None:
        self._name, self._path, self._timeout = name, path, timeout
        self.secrets: list[str] = []

    def check(self) -> None:
        if not os.path.isfile(self._path):
            raise ConfigError(f"databases: {self._name}: there is no file {self._path}.")

    def rows(self, query: str, parameters: list[Any]) -> Iterator[tuple[Any, ...]]:
        deadline = time.monotonic() + self._timeout
        # To SQLite, $1 is a name.
        bound = {str(number): value for number, value in enumerate(parameters, 1)} if "$1" in query else parameters
        try:
            # Opening takes microseconds, and a connection that is kept would go on reading a file that was replaced.
            with closing(
                sqlite3.connect(f"{Path(self._path).as_uri()}?mode=ro", timeout=self._timeout, uri=True)
            ) as db:
                db.execute("PRAGMA query_only = ON")
                # SQLite limits each value and not their sum, so a query that makes many gets less for each.
                values = min(query.count(",") + 1, db.getlimit(sqlite3.SQLITE_LIMIT_COLUMN))
                db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, min(_LONGEST_VALUE, _LONGEST_ROW // values))
                db.set_authorizer(_authorise)
                db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
                db.text_factory = lambda data: data.decode(errors="replace")
                cursor = db.execute(query, bound)
                yield tuple(column[0] for column in cursor.description or ())
                yield from cursor
        except (sqlite3.Error, OverflowError) as error:
            if time.monotonic() > deadline:
                raise ToolError(f"The query was stopped after {self._timeout:g} seconds.") from None
            raise ToolError(f"{error}{'. Only reading is allowed.' * ('authoriz' in str(error))}") from None

    def close(self) -> None:
        pass


def _authorise(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        name = (first or "").lower()
        is_allowed = name in _PRAGMAS or (name in _PRAGMAS_TO_READ and second is None)
    else:
        # Setting up a virtual table such as json_each asks for this, and changes nothing in a read-only file.
        is_allowed = action in _READING or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY
