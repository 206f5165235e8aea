"""The `Sql` tool. The databases themselves enforce that it only reads."""

import asyncio
import csv
import io
import os
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from reinlog.checks import convert_setting, require_extra
from reinlog.errors import ConfigError, ToolError
from reinlog.policy.workspace import Workspace
from reinlog.settings import Settings
from reinlog.text import did_you_mean, head_and_tail
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import Tool

_MOST_CHARACTERS = 10_000_000
_MOST_TABLES = 2_000


class DatabaseSettings(Struct, forbid_unknown_fields=True):
    url: str
    max_rows: Annotated[int, Meta(ge=1)] = 200
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 30


class Database(Protocol):
    dialect: str
    schema_query: str  # a row for each table whose name contains $1
    secrets: list[str]

    def check(self) -> None:
        """Raises ConfigError if it must not be used."""

    def rows(self, query: str, parameters: list[Any]) -> Iterator[tuple[Any, ...]]:
        """The column names, then the rows. Raises ToolError."""

    def close(self) -> None: ...


class Sql(Tool[..., object]):
    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        if not settings.databases:
            raise ConfigError(
                'Sql needs databases, such as {"shop": "postgresql://reader@db/shop"} or {"shop": "shop.db"}.'
            )
        self._databases: dict[str, tuple[Database, DatabaseSettings]] = {}
        for name, entry in settings.databases.items():
            entry = (
                entry
                if isinstance(entry, dict)
                else {"url": os.fspath(entry) if isinstance(entry, os.PathLike) else entry}
            )
            options = convert_setting(f"databases[{name!r}]", entry, DatabaseSettings)
            self._databases[name] = _open(name, options, workspace), options
        listed = ", ".join(f"{name} ({database.dialect})" for name, (database, _) in self._databases.items())
        description = (
            f"Run one read-only SQL query, or without a query list the tables and their columns. Databases: {listed}."
        )
        longest = max(options.timeout for _, options in self._databases.values())
        super().__init__(self._run, name="Sql", description=description, read_only=True, timeout=longest + 60)
        self.secrets = [secret for database, _ in self._databases.values() for secret in database.secrets]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        validated = super().validate(arguments)
        if not validated["database"] and len(self._databases) == 1:  # filled in here, where rules will see it
            validated["database"] = next(iter(self._databases))
        return validated

    async def start(self) -> None:
        await asyncio.gather(*(asyncio.to_thread(database.check) for database, _ in self._databases.values()))

    async def close(self) -> None:
        await asyncio.gather(*(asyncio.to_thread(database.close) for database, _ in self._databases.values()))

    def _run(
        self, context: AnyContext, query: str = "", params: list[Any] | None = None, database: str = "", table: str = ""
    ) -> str:
        """Run a query.

        Args:
            query: Write $1, $2 for values, and put those in params.
            database: Needed if there are several.
            table: Without a query, list only tables whose name contains this.
        """
        if database not in self._databases:
            raise ToolError(f"Name a database: {', '.join(self._databases)}.{did_you_mean(database, self._databases)}")
        source, options = self._databases[database]
        limit = options.max_rows if query.strip() else _MOST_TABLES
        rows = source.rows(query, params or []) if query.strip() else source.rows(source.schema_query, [table])
        with closing(rows):  # type: ignore[type-var]
            return _as_table(rows, limit)


def _open(name: str, options: DatabaseSettings, workspace: Workspace) -> Database:
    scheme, is_url, rest = options.url.partition("://")
    if not is_url or scheme == "sqlite":
        from reinlog.tools.sql.sqlite import Sqlite

        path = os.path.realpath(os.path.expanduser(rest.removeprefix("/") if is_url else options.url))
        if path in workspace.known_private() or workspace.is_store(path):
            raise ConfigError(f"databases: {name} is the session store, which tools cannot read.")
        return Sqlite(name, path, options.timeout)
    if scheme not in ("postgres", "postgresql"):
        raise ConfigError(f"databases: {name} must be a postgresql:// URL or a SQLite file, not {scheme}://.")
    require_extra("postgres", "psycopg")
    from reinlog.tools.sql.postgres import Postgres

    return Postgres(name, options.url, options.timeout)


def _as_table(rows: Iterator[tuple[Any, ...]], limit: int) -> str:
    text, shown = io.StringIO(), -1
    writer = csv.writer(text, lineterminator="\n")
    for row in islice(rows, limit + 1):
        writer.writerow(map(_cell, row))
        shown += 1
        if text.tell() > _MOST_CHARACTERS:
            break
    more = " shown; there are more. Narrow the query or aggregate" if next(rows, None) else ""
    return f"{text.getvalue()}({max(shown, 0)} row{'s' * (shown != 1)}{more})"


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return head_and_tail(value, _MOST_CHARACTERS)
    if isinstance(value, bytes):
        return f"\\x{value[:64].hex()}" + f"... ({len(value)} bytes)" * (len(value) > 64)
    return "NULL" if value is None else value
