"""What the pages of the sessions that were looked at last have made of their journals, to go on from there."""

import asyncio
from collections import deque

from reinlog.events import JournalEvent
from reinlog.journal import Store
from reinlog.loop.state import State
from reinlog.server.console.timeline import Entry, Timeline
from reinlog.server.hub import PAGE

LATEST_ENTRIES, _MOST_KEPT = 300, 4


class Fold:
    def __init__(self, most_entries: int | None = LATEST_ENTRIES) -> None:
        self.state, self.timeline = State(), Timeline()
        self.entries: deque[Entry] = deque(maxlen=most_entries)
        self._last: JournalEvent | None = None

    @property
    def is_cut(self) -> bool:
        return len(self.entries) == self.entries.maxlen

    async def is_sound(self, store: Store, session_id: str) -> bool:
        """A session can be deleted, and its id used again."""
        last = self._last
        return last is None or await store.events(session_id, after=last.seq - 1, limit=1) == [last]

    async def catch_up(self, store: Store, session_id: str) -> "Fold":
        while True:
            events = await store.events(session_id, after=self.state.seq, limit=PAGE)
            for event in events:
                if event.seq > self.state.seq:  # or else another request was quicker
                    self.state.apply(event)
                    self.entries += self.timeline.add(event)
                    self._last = event
            if len(events) < PAGE:
                return self
            await asyncio.sleep(0)


class Folds:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: dict[str, Fold] = {}

    async def of(self, session_id: str) -> Fold:
        if (fold := self._kept.get(session_id)) is None or not await fold.is_sound(self._store, session_id):
            fold = Fold()
        self._kept.pop(session_id, None)
        self._kept[session_id] = fold
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return await fold.catch_up(self._store, session_id)
