"""Going through the items of some spaces that meet some conditions."""

from collections.abc import AsyncIterator, Mapping
from itertools import compress

import msgspec
import numpy as np

from reinlog.checks import convert_setting
from reinlog.events import Json
from reinlog.memory.search.filters import Column, Filter, label
from reinlog.memory.shelf import SHARED, Head, Shelf, Space, Stored
from reinlog.memory.shelf.values import user_of
from reinlog.text import composed


class Selection:
    def __init__(
        self, shelf: Shelf, where: Json | None = None, source: str | None = None, before: int | None = None
    ) -> None:
        self._shelf, self._before = shelf, before
        self._filter = Filter({} if where is None else where)
        self._source = None if source is None else composed(convert_setting("source", source, str))

    async def pages(self, heads: Mapping[Space, Head]) -> AsyncIterator[list[Stored]]:
        async for page in self._shelf.pages(list(heads.values())):
            if chosen := self._chosen(page):
                yield chosen

    def _chosen(self, page: list[Stored]) -> list[Stored]:
        labels = [(stored.kind, msgspec.json.decode(stored.metadata)) for stored in page]
        columns = {key: Column(None, [label(key, *one) for one in labels]) for key in (*self._filter.keys, "source")}
        chosen = np.array([self._before is None or stored.at < self._before for stored in page])
        if (wanted := self._source) is not None:  # a folder stands for the files in it
            chosen &= columns["source"].where(
                lambda it: it is not None and f"{it}/".startswith(f"{wanted.rstrip('/')}/")
            )
        return list(compress(page, chosen & self._filter.passes(columns)))

    async def delete(self, heads: Mapping[Space, Head]) -> int:
        return sum([await self._shelf.delete_rows([stored.row for stored in page]) async for page in self.pages(heads)])


async def exported(shelf: Shelf, heads: Mapping[Space, Head], *, with_users: bool) -> AsyncIterator[Json]:
    owners = {head.key: space.owner for space, head in heads.items()}
    latest: dict[int, str] = {}
    async for page in shelf.pages(list(heads.values())):
        for stored in page:
            item = {"id": stored.id, "text": stored.text, "kind": stored.kind}
            item["metadata"] = msgspec.json.decode(stored.metadata)
            if stored.lineage:
                item |= {"replaces": latest[stored.lineage]} if stored.lineage in latest else {}
                latest[stored.lineage] = stored.id
            if with_users and owners[stored.key] != SHARED:
                item["user"] = user_of(owners[stored.key]) or ""
            yield item
