"""Records that a server keeps beside the journals. The store does not know what is in them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reinlog.journal.backend import IN_LIST, Backend, Connection, listed


class Row(NamedTuple):
    id: str
    kind: str
    created_at: int
    body: str
    # What lists filter by. Each kind gives these its own meaning.
    parent: str = ""
    tag: str = ""
    state: str = ""
    number: int = 0
    session: str | None = None  # it is deleted with this one
    revision: int = 0
    position: int = 0


class Query(NamedTuple):
    kind: str
    limit: int = 1 << 60
    parent: str | None = None
    tag: str | None = None
    states: Sequence[str] | None = None
    number: int | None = None
    number_up_to: int | None = None
    earliest: int | None = None
    latest: int | None = None
    after: int | None = None  # a position, in the direction of the list
    newest_first: bool = True
    states_are_rare: bool = False  # which SQLite cannot tell by itself

    def as_sql(self) -> tuple[str, list[Any]]:
        given = {"kind =": self.kind, "parent =": self.parent, "tag =": self.tag, "number =": self.number}
        given |= {"created_at >=": self.earliest, "created_at <=": self.latest, "number <=": self.number_up_to}
        given[f"position {'<' if self.newest_first else '>'}"] = self.after
        tests = {f"{test} ?": [value] for test, value in given.items() if value is not None}
        if self.states is not None:
            tests[f"state IN ({', '.join('?' * len(self.states)) or 'NULL'})"] = [*self.states]
        order = f"ORDER BY position {'DESC' if self.newest_first else 'ASC'} LIMIT ?"
        index = "INDEXED BY resources_by_state" * self.states_are_rare
        return f"{_SELECT} {index} WHERE {' AND '.join(tests)} {order}", [
            *(v for vs in tests.values() for v in vs),
            self.limit,
        ]


_SELECT = f"SELECT {', '.join(Row._fields)} FROM resources"
_WRITTEN = Row._fields[:-1]
_INSERT = (
    f"INSERT INTO resources ({', '.join(_WRITTEN)}) VALUES ({', '.join('?' * len(_WRITTEN))}) ON CONFLICT DO NOTHING"
)
_UPDATE = f"UPDATE resources SET {', '.join(f'{name} = ?' for name in _WRITTEN)} WHERE id = ? AND revision = ?"


class Resources:
    def __init__(self, sql: Backend) -> None:
        self._sql = sql

    async def get(self, row_id: str) -> Row | None:
        return next((Row(*row) for row in await self._sql.rows(f"{_SELECT} WHERE id = ?", [row_id])), None)

    async def get_many(self, ids: Sequence[str]) -> list[Row]:
        return [Row(*row) for row in await self._sql.rows(f"{_SELECT} WHERE id {IN_LIST}", [listed(ids)])]

    async def find(self, query: Query) -> list[Row]:
        may_scan = any(value is not None for value in (query.number, query.number_up_to, query.earliest, query.latest))
        return [Row(*row) for row in await self._sql.rows(*query.as_sql(), may_be_slow=may_scan)]

    async def add(self, row: Row) -> bool:
        """False if its id is taken."""
        return bool(await self._sql.change(_INSERT, row[:-1]))

    async def add_alone(self, row: Row) -> bool:
        """Unless another of its kind has its tag and state. Whether it is there now."""
        rivals = Query(row.kind, 1, tag=row.tag, states=[row.state], states_are_rare=True)

        def add(db: Connection) -> bool:
            db.lock(f"resources {row.tag}")
            if not db.execute(*rivals.as_sql()).fetchone():
                db.execute(_INSERT, row[:-1])
            return bool(db.execute("SELECT 1 FROM resources WHERE id = ?", [row.id]).fetchone())

        return await (await self._sql.connect())[0].write(add, repeatable=True)

    async def replace(self, row: Row) -> bool:
        """False if it has changed since this revision."""
        following = row._replace(revision=row.revision + 1)
        return bool(await self._sql.change(_UPDATE, [*following[:-1], row.id, row.revision]))

    async def remove(self, row_id: str) -> None:
        await self._sql.change("DELETE FROM resources WHERE id = ?", [row_id])

    async def remove_those_of(self, session_id: str) -> None:
        await self._sql.change("DELETE FROM resources WHERE session = ?", [session_id])
