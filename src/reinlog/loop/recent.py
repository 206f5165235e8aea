"""The folded state of long sessions that this process ran lately, so that a new prompt reads only what is new.

It is only a short cut: an entry is used if the store still has its last event, and later events are folded in.
"""

import threading
from typing import NamedTuple

from reinlog.events import encode
from reinlog.journal import Store
from reinlog.loop.context import Context
from reinlog.loop.state import State

_FEWEST_EVENTS = 100  # fewer are read again in a millisecond
_MOST_BYTES = 64 << 20
_BYTES_PER_EVENT = 1_500


class _Entry(NamedTuple):
    state: State
    context: Context | None
    last_event: bytes
    size: int


class Recent:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}  # the oldest first
        self._lock = threading.Lock()

    async def load(self, store: Store, session_id: str) -> tuple[State, Context | None]:
        """For the session's owner, who has it alone until `keep`."""
        with self._lock:
            entry = self._entries.pop((str(store.location), session_id), None)
        if entry:
            events = await store.events(session_id, after=entry.state.seq - 1)
            if events and encode(events[0]) == entry.last_event:
                for event in events[1:]:
                    entry.state.apply(event)
                return entry.state, entry.context
        return State(await store.events(session_id)), None

    def keep(self, store: Store, session_id: str, state: State, context: Context | None) -> None:
        """Only after a run whose every event was saved."""
        ending = state.prompt.ending
        # A caller has seen a waiting call's input, and could change it. What is approved must come from the store.
        waits_for_approval = state.open and not state.handed_out()
        if state.seq < _FEWEST_EVENTS or waits_for_approval or not ending or ending.seq != state.seq:
            return
        size = state.seq * _BYTES_PER_EVENT + state.characters + (context.size if context else 0)
        if size <= _MOST_BYTES:
            with self._lock:
                self._entries[str(store.location), session_id] = _Entry(state, context, encode(ending), size)
                while sum(entry.size for entry in self._entries.values()) > _MOST_BYTES:
                    del self._entries[next(iter(self._entries))]


recent = Recent()
