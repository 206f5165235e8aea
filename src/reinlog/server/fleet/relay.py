"""Live events between processes, by LISTEN and NOTIFY. A note only says where to look, apart from unfinished text."""

import asyncio
from contextlib import suppress
from itertools import count, groupby
from typing import Literal

from msgspec import DecodeError, Struct
from msgspec.json import decode

from reinlog import events as ev
from reinlog.errors import ReinlogError
from reinlog.journal import Store
from reinlog.journal.postgres import Postgres
from reinlog.server.hub import Hub

_GATHER_SECONDS = 0.01
_TEXT_PER_NOTE = 1_000  # characters, so that a note fits however it is escaped
_MOST_WAITING = 50_000


class _Note(Struct, array_like=True):
    session_id: str
    kind: Literal["event", "text", "child", "grown", "ended"]
    seq: int = 0
    text: str = ""
    number: int = 0  # Postgres drops a note that equals another in its transaction


class Relay(Hub):
    """What one process publishes reaches the followers in all of them."""

    def __init__(self, store: Store, postgres: Postgres) -> None:
        super().__init__(store)
        self._postgres, self._numbers = postgres, count()
        self._outgoing: list[_Note] = []
        self._incoming: dict[str, list[_Note]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._sending: asyncio.Task[None] | None = None

    def publish(self, session_id: str, event: ev.LiveEvent) -> None:
        if isinstance(event, ev.Event):
            self._send(_Note(session_id, "event", event.seq))
        elif isinstance(event, ev.TextDelta):
            for at in range(0, len(event.text), _TEXT_PER_NOTE):
                self._send(_Note(session_id, "text", text=event.text[at : at + _TEXT_PER_NOTE]))
        elif isinstance(event, ev.FromChild) and isinstance(event.event, ev.ModelReplied):  # the console shows its cost
            self._send(_Note(session_id, "child", event.event.seq, event.child))

    def announce(self, session_id: str) -> None:
        self._send(_Note(session_id, "grown"))

    def end(self, session_id: str) -> None:
        self._send(_Note(session_id, "ended"))

    def _send(self, note: _Note) -> None:
        if len(self._outgoing) < _MOST_WAITING:  # followers catch up from the journal
            note.number = next(self._numbers)
            self._outgoing.append(note)
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_gathered())

    async def _send_gathered(self) -> None:
        while self._outgoing:
            await asyncio.sleep(_GATHER_SECONDS)
            notes, self._outgoing = self._outgoing, []
            with suppress(ReinlogError):
                await self._postgres.notify([ev.encode(note).decode() for note in notes])

    async def flush(self) -> None:
        if self._sending:
            await self._sending

    async def listen(self) -> None:
        def catch_up() -> None:
            for session_id in self._followers:
                Hub.announce(self, session_id)

        await self._postgres.listen(self._hear, catch_up)

    def _hear(self, payload: str) -> None:
        with suppress(DecodeError):
            if (note := decode(payload, type=_Note)).session_id in self._followers:
                if note.session_id not in self._incoming:
                    self._tasks.add(task := asyncio.create_task(self._deliver(note.session_id)))
                    task.add_done_callback(self._tasks.discard)
                self._incoming.setdefault(note.session_id, []).append(note)

    async def _deliver(self, session_id: str) -> None:
        """In the order of the notes, so that text comes between the right events."""
        while notes := self._incoming[session_id]:
            self._incoming[session_id] = []
            for kind, group in groupby(notes, lambda note: note.kind):
                same = list(group)
                if kind == "event":
                    first, last = min(note.seq for note in same), max(note.seq for note in same)
                    with suppress(ReinlogError):
                        for event in await self._store.events(session_id, after=first - 1, limit=last - first + 1):
                            super().publish(session_id, event)
                elif kind == "text":
                    super().publish(session_id, ev.TextDelta("".join(note.text for note in same)))
                elif kind == "child":
                    with suppress(ReinlogError):
                        for event in await self._store.events(same[-1].text, after=same[-1].seq - 1, limit=1):
                            super().publish(session_id, ev.FromChild(same[-1].text, "", event))
                else:
                    (super().end if kind == "ended" else super().announce)(session_id)
        del self._incoming[session_id]
