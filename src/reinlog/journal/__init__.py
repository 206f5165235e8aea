"""Where sessions are kept."""

import os
from contextlib import suppress
from pathlib import Path

from reinlog.errors import ConfigError
from reinlog.journal.sqlite import SqliteStore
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
    "open_store",
    "store_file",
]

DEFAULT_FOLDER = ".reinlog"


def open_store(location: str | os.PathLike[str] | None = None) -> Store:
    """The store at a path or URL; else at REINLOG_STORE; else in ./.reinlog/. No file is touched until first use."""
    return SqliteStore(store_file(location))


def store_file(location: str | os.PathLike[str] | None) -> Path:
    text = os.fspath(location or os.environ.get("REINLOG_STORE") or DEFAULT_FOLDER + "/")
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme != "sqlite":
        # The rest of the URL may hold a password.
        raise ConfigError(f"store: {scheme}:// is not supported. Give a file path or sqlite:///PATH.")
    path = Path(rest.removeprefix("/") if is_url else text).expanduser()
    with suppress(OSError):  # an unreachable path gets its message when the store is opened
        if text.endswith("/") or path.is_dir():
            path /= "journal.db"
    return Path(os.path.realpath(path))
