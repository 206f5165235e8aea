"""A process's indexes, brought up to date before each search."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from reinlog.journal.schema import MEMORY_SEQ_BITS
from reinlog.memory.search.filters import Column, label
from reinlog.memory.search.index import Index
from reinlog.memory.shelf import Head, Shelf, Space

T = TypeVar("T")
_PAGE = 1 << 15
_MOST_BYTES, _MOST_SPACES = 256 << 20, 2_000  # beside the largest
_QUICK_ITEMS = 10_000
_SEQ = (1 << MEMORY_SEQ_BITS) - 1


async def compute(items: int, work: Callable[..., T], *arguments: Any) -> T:
    """On the event loop only if that takes less than a millisecond or so."""
    return work(*arguments) if items <= _QUICK_ITEMS else await asyncio.to_thread(work, *arguments)


@dataclass
class Cached:
    index: Index
    columns: dict[str, Column] = field(default_factory=dict)  # of the keys that filters have used


class Cache:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._spaces: dict[Space, Cached] = {}  # the latest used last
        self._added_bytes = 0  # since the last eviction
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def get(self, space: Space, head: Head) -> Cached:
        cached = self._spaces.get(space)
        if not cached or cached.index.head != head:
            async with self._locks.setdefault((space, asyncio.get_running_loop()), asyncio.Lock()):
                old = self._spaces.get(space)
                cached = self._spaces[space] = await self._catch_up(old, head)
            self._added_bytes += max(0, cached.index.nbytes - (old.index.nbytes if old else 0))
        self._spaces[space] = self._spaces.pop(space, cached)
        self._evict()
        return cached

    async def _catch_up(self, cached: Cached | None, head: Head) -> Cached:
        removed = None
        if cached and cached.index.head[:3] == head[:3] and 2 * cached.index.size + 100 >= len(cached.index.rows):
            if cached.index.head.last_seq >= head.last_seq:
                return cached
            removed = await self._shelf.removals(head, cached.index.head.last_seq)
        if cached is None or removed is None:
            cached = Cached(Index(head))
        index, after = cached.index, cached.index.head.last_seq
        if removed:
            index = await compute(len(index.rows), index.without, removed)
        while after < head.last_seq and (entries := await self._shelf.for_index(head, after, _PAGE)):
            index = await compute(len(index.rows) + 50 * len(entries), index.extended, entries)
            after = entries[-1][0] & _SEQ
        return Cached(index.at(head), dict(cached.columns))

    def _evict(self) -> None:
        """Not each time that there is one too many, since it looks at them all."""
        if self._added_bytes < _MOST_BYTES // 8 and len(self._spaces) < _MOST_SPACES * 9 // 8:
            return
        self._added_bytes = 0
        sizes = {space: cached.index.nbytes for space, cached in list(self._spaces.items())}
        largest = max(sizes, key=sizes.__getitem__)
        excess = sum(sizes.values()) - sizes.pop(largest) - _MOST_BYTES
        for space in list(sizes)[:-1]:
            if excess <= 0 and len(self._spaces) <= _MOST_SPACES:
                break
            excess -= sizes[space]
            self._spaces.pop(space, None)

    async def columns(self, cached: Cached, keys: set[str]) -> dict[str, Column]:
        rows, columns = cached.index.rows, {key: cached.columns.get(key) or Column() for key in keys}
        start = min((len(column.codes) for column in columns.values()), default=len(rows))
        values: dict[str, list[Any]] = {key: [] for key in keys}

        def decode(page: list[int], labels: list[tuple[int, str, str]]) -> None:
            found = {row: (kind, msgspec.json.decode(metadata)) for row, kind, metadata in labels}
            for key, taken in values.items():
                taken += [label(key, *found[row]) if row in found else None for row in page]

        for first in range(start, len(rows), _PAGE):
            page = rows[first : first + _PAGE].tolist()
            await compute(10 * len(page), decode, page, await self._shelf.labels(page[0], page[-1]))
        for key, column in columns.items():
            if added := values[key][len(column.codes) - start :]:
                cached.columns[key] = await compute(10 * len(added), Column, column, added)
        return columns | cached.columns
