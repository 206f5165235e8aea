"""Where sessions are kept."""

import os
from pathlib import Path

from reinlog.checks import require_extra
from reinlog.errors import ConfigError
from reinlog.journal.backend import Backend
from reinlog.journal.file import SqliteFile
from reinlog.journal.location import DEFAULT_FOLDER, Url, locate
from reinlog.journal.sql import SqlStore
from reinlog.journal.store import LINEAGE, DailyUse, Erasure, Lease, SessionInfo, SpendKey, Spent, Store, Tally

__all__ = [
    "DEFAULT_FOLDER",
    "LINEAGE",
    "DailyUse",
    "Erasure",
    "Lease",
    "SessionInfo",
    "SpendKey",
    "Spent",
    "Store",
    "Tally",
    "open_backend",
    "open_store",
]


def open_store(location: str | os.PathLike[str] | None = None) -> Store:
    """The store at a path or URL; else at REINLOG_STORE; else in ./.reinlog/. Nothing is touched until first use."""
    if isinstance(place := locate(location), Url) and place.is_redis:
        require_extra("redis", "redis")
        from reinlog.journal.redis import RedisStore

        return RedisStore(place)
    return SqlStore(open_backend(place))


def open_backend(place: Path | Url) -> Backend:
    if isinstance(place, Path):
        return SqliteFile(place)
    if place.is_redis:
        raise ConfigError(
            "Redis holds only sessions. Give memory a store of its own, and a server --records: a file or Postgres."
        )
    require_extra("postgres", "psycopg")
    from reinlog.journal.postgres import Postgres

    return Postgres(place)
