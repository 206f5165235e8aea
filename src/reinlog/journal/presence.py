"""Telling a living owner from a dead one on the same machine, at once and without heartbeats.

An owner holds a lock on a file of its own, and the kernel drops the lock when the process dies. Unlike a process
id, that holds across containers and reboots. SQLite takes the lock, because its locks are not inherited by forked
children and also work between two holders in one process.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path


class Presence:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        # A sweep by another process can remove the file between its creation and its lock.
        while True:
            self.token = os.urandom(8).hex()
            self._lock = sqlite3.connect(folder / self.token, isolation_level=None, check_same_thread=False)
            self._lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
            if (folder / self.token).exists():
                break
            self._lock.close()
        for token in os.listdir(folder):
            self.is_alive(token)

    def is_alive(self, token: str, db: object = None) -> bool:
        """Whether the owner still holds its lock. A dead owner's file is removed."""
        path = self._folder / token
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=0)) as probe:
                # A shared lock: two probes must not mistake each other for the owner.
                probe.executescript("BEGIN; PRAGMA schema_version")
                path.unlink(missing_ok=True)
        except sqlite3.OperationalError as error:
            return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        return False

    def is_alone(self) -> bool:
        return not any(token != self.token and self.is_alive(token) for token in os.listdir(self._folder))

    def close(self) -> None:
        (self._folder / self.token).unlink(missing_ok=True)
        self._lock.close()
