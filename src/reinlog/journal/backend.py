"""What the SQL store and memory need of a database. Their SQL is SQLite's, within what Postgres can be told too."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from reinlog.journal.location import DEFAULT_FOLDER, Url

T = TypeVar("T")
IN_LIST = "IN (SELECT value FROM json_each(?))"
FOR_UPDATE = "/* FOR UPDATE */"  # a comment to SQLite, which has one writer at a time


class Listed(str):
    """The value for IN_LIST."""

    values: list[object]


def listed(values: Iterable[object]) -> Listed:
    text = Listed(msgspec.json.encode(values := list(values)).decode())
    text.values = values
    return text


def without_nul(value: Any) -> Any:
    """As Postgres keeps it, which has no NUL in text."""
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Connection(Protocol):
    def execute(self, query: str, values: Sequence[Any] | Mapping[str, Any] = ..., /) -> Rows: ...

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> Rows: ...

    def lock(self, name: str) -> None:
        """Until this transaction ends."""


Work = Callable[[Connection], T]


class Transactions(Protocol):
    """`work` may be run again, and in another thread. `bulk` says that it may be slow."""

    async def read(self, work: Work[T], *, bulk: bool = False) -> T: ...

    async def write(self, work: Work[T], *, bulk: bool = False, flush: bool = False, repeatable: bool = False) -> T:
        """With `repeatable`, it does no harm to run it again when a commit's answer is lost."""

    async def tidy(self, *, shrink: bool) -> None: ...


class Owners(Protocol):
    token: str  # this process's

    def is_alive(self, token: str, db: Connection) -> bool: ...

    def is_alone(self) -> bool: ...


class Backend:
    location: Path | Url
    is_in_use: Callable[[], bool] = staticmethod(lambda: False)

    @property
    def folder(self) -> Path:
        """What files that go with the store are kept in, or relative to."""
        return self.location.parent if isinstance(self.location, Path) else Path(DEFAULT_FOLDER).resolve()

    async def connect(self, *, create: bool = False) -> tuple[Transactions, Owners]:
        """Raises SessionError if there is no store, unless it is to be created."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError

    async def rows(self, query: str, values: Sequence[Any], *, may_be_slow: bool = False) -> list[Any]:
        database, _ = await self.connect()
        return await database.read(lambda db: db.execute(query, values).fetchall(), bulk=may_be_slow)

    async def change(self, statement: str, values: Sequence[Any]) -> int:
        database, _ = await self.connect()
        return await database.write(lambda db: db.execute(statement, values).rowcount)
