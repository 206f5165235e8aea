"""Going through the items of a space that meet some conditions."""

from collections.abc import AsyncIterator
from itertools import compress

import msgspec
import numpy as np

from reinlog.checks import convert_setting
from reinlog.events import Json
from reinlog.memory.search.filters import Column, Filter, label
from reinlog.memory.shelf import Shelf, Space, Stored
from reinlog.text import composed

_PAGE = 2_000


class Selection:
    def __init__(
        self,
        shelf: Shelf,
        space: Space,
        where: Json | None = None,
        source: str | None = None,
        before: int | None = None,
    ) -> None:
        self._shelf, self._space, self._before = shelf, space, before
        self._filter = Filter({} if where is None else where)
        self._source = None if source is None else composed(convert_setting("source", source, str))

    async def pages(self) -> AsyncIterator[list[Stored]]:
        head, after = await self._shelf.head(self._space), 0
        while head and (page := await self._shelf.page(head, after, _PAGE)):
            after = page[-1].row
            yield self._chosen(page)

    def _chosen(self, page: list[Stored]) -> list[Stored]:
        labels = [(stored.kind, msgspec.json.decode(stored.metadata)) for stored in page]
        columns = {key: Column(None, [label(key, *one) for one in labels]) for key in (*self._filter.keys, "source")}
        chosen = np.array([self._before is None or stored.at < self._before for stored in page])
        if (wanted := self._source) is not None:  # a folder stands for the files in it
            chosen &= columns["source"].where(
                lambda it: it is not None and f"{it}/".startswith(f"{wanted.rstrip('/')}/")
            )
        return list(compress(page, chosen & self._filter.passes(columns)))

    async def delete(self) -> int:
        head, deleted = await self._shelf.head(self._space), 0
        async for page in self.pages():
            deleted += await self._shelf.delete_rows(head, [stored.row for stored in page]) if head and page else 0
        return deleted

    async def exported(self) -> AsyncIterator[Json]:
        latest: dict[int, str] = {}
        async for page in self.pages():
            for stored in page:
                item = {"id": stored.id, "text": stored.text, "kind": stored.kind}
                item["metadata"] = msgspec.json.decode(stored.metadata)
                if stored.lineage:
                    item |= {"replaces": latest[stored.lineage]} if stored.lineage in latest else {}
                    latest[stored.lineage] = stored.id
                yield item
