"""Following a session. The journal is the source; what a run publishes only saves reading it back."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from reinlog import events as ev
from reinlog.journal import Store
from reinlog.server.limits import MAX_STREAMS
from reinlog.server.problems import Refused

PAGE = 200
_MOST_BUFFERED = 500


class Follower:
    """It never makes a run wait. One that falls behind loses its buffer, and catches up from the journal."""

    def __init__(self, store: Store, session_id: str) -> None:
        self._store, self._session_id = store, session_id
        self.seen = 0
        self.is_ended = False
        self._buffer: list[tuple[int, ev.LiveEvent]] = []  # text is filed under the event that it follows
        self._last_pushed = -1
        self._is_behind = True
        self._rung = asyncio.Event()

    def push(self, event: ev.LiveEvent) -> None:
        if len(self._buffer) >= _MOST_BUFFERED:
            self._buffer, self._last_pushed, self._is_behind = [], -1, True
        elif isinstance(event, ev.Event):
            self._last_pushed = event.seq
            self._buffer.append((event.seq, event))
        else:
            self._buffer.append((self._last_pushed, event))
        self._rung.set()

    def catch_up(self) -> None:
        self._is_behind = True
        self._rung.set()

    def end(self) -> None:
        self.is_ended = True
        self.catch_up()

    async def next(self, patience: float) -> list[ev.LiveEvent]:
        """Events in order, with no gap or repeat. An empty list means that nothing came in time, or ever will."""
        while not (events := await self._take()) and not self.is_ended:
            try:
                async with asyncio.timeout(patience):
                    await self._rung.wait()
            except TimeoutError:
                self._is_behind = True  # another process may be running it
                break
        return events

    async def _take(self) -> list[ev.LiveEvent]:
        self._rung.clear()
        events: list[ev.LiveEvent] = []
        buffer, self._buffer = self._buffer, []
        for seq, event in buffer:
            if not isinstance(event, ev.Event):
                events += [event] if seq == self.seen or isinstance(event, ev.FromChild) else []
            elif seq == self.seen + 1:
                events.append(event)
                self.seen = seq
            elif seq > self.seen:
                self.catch_up()
                break
        if self._is_behind:
            self._is_behind = False
            stored = await self._store.events(self._session_id, after=self.seen, limit=PAGE)
            self.seen, self._is_behind = self.seen + len(stored), self._is_behind or len(stored) == PAGE
            events += stored
        return events


class Hub:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._followers: defaultdict[str, set[Follower]] = defaultdict(set)
        self._is_closed = False
        self.count = 0

    @contextmanager
    def follow(self, session_id: str) -> Iterator[Follower]:
        if self.count >= MAX_STREAMS:
            raise Refused(429, f"The server has {MAX_STREAMS:,} open streams. Close some, or add a server.")
        self.count += 1
        self._followers[session_id].add(follower := Follower(self._store, session_id))
        follower.is_ended = self._is_closed
        try:
            yield follower
        finally:
            self.count -= 1
            self._followers[session_id].remove(follower)
            if not self._followers[session_id]:
                del self._followers[session_id]

    def publish(self, session_id: str, event: ev.LiveEvent) -> None:
        for follower in self._followers.get(session_id, ()):
            follower.push(event)

    def announce(self, session_id: str) -> None:
        """Its journal has grown."""
        for follower in self._followers.get(session_id, ()):
            follower.catch_up()

    def end(self, session_id: str) -> None:
        for follower in self._followers.get(session_id, ()):
            follower.end()

    def close(self) -> None:
        self._is_closed = True
        for follower in chain(*self._followers.values()):
            follower.end()
