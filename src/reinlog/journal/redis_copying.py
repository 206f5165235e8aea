"""`copying` for Redis."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from msgspec.json import decode

from reinlog.events import encode
from reinlog.journal.copying import Copy, Head, Summary
from reinlog.journal.redis import PAGE, RedisStore
from reinlog.journal.redis_spend import add_missing_spend
from reinlog.journal.store import Erasure, SpendKey, Spent

_NUMBERS, _NEVER_NONE = ("created_at", "updated_at", "turns", "expires_at"), ("title", "words")


def _head(session_id: str, values: Sequence[bytes | None]) -> Head:
    fields: dict[str, Any] = dict.fromkeys(Head._fields[1:]) | dict.fromkeys(_NEVER_NONE, "")
    for name, value in zip(Head._fields[1:], values, strict=True):
        if value:
            fields[name] = int(value) if name in _NUMBERS else value.decode()
    return Head(session_id, **fields)


class RedisCopier:
    def __init__(self, store: RedisStore) -> None:
        self._store = store

    async def summaries(self) -> list[Summary]:
        ids = [name.decode() for name in await self._store.call(lambda client: client.zrange("reinlog:all", 0, -1))]
        found = []
        for at in range(0, len(ids), PAGE):
            _, *rows = await self._store.step("read", "", ids=ids[at : at + PAGE], names=Summary._fields[1:])
            found += [Summary(name.decode(), *map(int, values)) for name, values in rows]
        return found

    async def read(self, ids: Sequence[str]) -> list[Copy]:
        _, *rows = await self._store.step("read", "", ids=ids, names=Head._fields[1:], with_content=True)
        return [
            Copy(
                _head(name.decode(), values),
                events,
                mail,
                sorted(decode(link, type=Erasure) for link in links),
                sorted(digest.decode() for digest in digests),
            )
            for name, values, events, mail, links, digests in rows
        ]

    async def write(self, copies: Sequence[Copy]) -> None:
        sessions = [
            {
                "id": copy.head.id,
                "fields": {"cost_usd": "", "expires_at": ""}
                | {name: str(v) for name, v in zip(Head._fields[1:], copy.head[1:], strict=True) if v is not None},
                "events": len(copy.events),
                "mail": [body.decode() for body in copy.mail],
                "links": [encode(link).decode() for link in copy.links],
            }
            for copy in copies
        ]
        await self._store.step("write", "", [body for copy in copies for body in copy.events], sessions=sessions)

    async def write_blob(self, session_id: str, data: bytes) -> None:
        key, digest = f"reinlog:blobs:{session_id}", sha256(data).hexdigest()
        await self._store.call(lambda client: client.hsetnx(key, digest, data))

    async def write_spend(self, spend: Sequence[tuple[SpendKey, Spent]]) -> None:
        await self._store.call(lambda client: add_missing_spend(client, spend))
