"""Reading a session's events from any point. Translation is a fold, so its state is bookmarked on the way."""

import asyncio
import pickle
import sys
from bisect import bisect_right
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from reinlog.events import Json
from reinlog.journal import Store
from reinlog.server.api.translation import Translator

STRETCH = 400  # events of the journal, and all of it that is in memory at once
_MOST_KEPT_BYTES = 32 << 20


class _Mark(NamedTuple):
    position: int  # how many of the API's events come before it
    at: int  # when the journal's event before it was recorded
    translator: bytes


class Stretch(NamedTuple):
    number: int
    position: int
    events: list[Json]
    seq: int  # the journal's last event in it
    translator: Translator  # ready for the next
    marks: list[_Mark]


class Transcripts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._marks: dict[str, list[_Mark]] = {}  # the least recently read session first
        self._kept_bytes = 0

    async def forward(self, session_id: str, position: int, tail: Sequence[Json] = ()) -> AsyncGenerator[Stretch, None]:
        """From the stretch that follows this position. `tail` ends the last, without what the journal has by then."""
        marks, waiting = await self._marks_of(session_id), {one["id"]: one for one in tail}
        number = bisect_right(marks, position, key=lambda mark: mark.position) - 1
        while True:
            stretch = await self._read(session_id, marks, number)
            for event in stretch.events if waiting else ():
                waiting.pop(event["id"], None)
            if stretch.seq < (number := number + 1) * STRETCH:
                yield stretch._replace(events=[*stretch.events, *waiting.values()])
                return
            yield stretch

    async def backward(
        self, session_id: str, position: int = sys.maxsize, tail: Sequence[Json] = ()
    ) -> AsyncGenerator[Stretch, None]:
        """From the stretch that holds this position, or else the last."""
        async with aclosing(self.forward(session_id, position, tail)) as stretches:
            async for stretch in stretches:
                if stretch.position + len(stretch.events) >= position:
                    break
        yield stretch
        for number in reversed(range(stretch.number)):
            yield await self._read(session_id, stretch.marks, number)

    async def last(self, session_id: str) -> Stretch:
        async with aclosing(self.backward(session_id)) as stretches:
            return await anext(stretches)

    async def _marks_of(self, session_id: str) -> list[_Mark]:
        if marks := self._marks.get(session_id):
            # Redis can lose a journal's end, and a backup can be restored.
            seq, at = (len(marks) - 1) * STRETCH, marks[-1].at
            is_sound = [event.at for event in await self._store.events(session_id, after=seq - 1, limit=1)] == [at]
            self._forget(session_id)
            if is_sound:
                self._keep(session_id, marks)
                return marks
        return [_Mark(0, 0, b"")]

    async def _read(self, session_id: str, marks: list[_Mark], number: int) -> Stretch:
        await asyncio.sleep(0)  # a long journal must not hold up other sessions
        start, seq = marks[number], number * STRETCH
        translator: Translator = pickle.loads(start.translator) if number else Translator(session_id)
        stored = await self._store.events(session_id, after=seq, limit=STRETCH)
        events = [one for event in stored for one in translator.translate(event)]
        if len(stored) == STRETCH and number + 1 == len(marks):
            self._forget(session_id)
            marks.append(_Mark(start.position + len(events), stored[-1].at, pickle.dumps(translator)))
            self._keep(session_id, marks)
        return Stretch(number, start.position, events, seq + len(stored), translator, marks)

    def _keep(self, session_id: str, marks: list[_Mark]) -> None:
        self._kept_bytes += _size(marks)
        while self._kept_bytes > _MOST_KEPT_BYTES and self._marks:
            self._forget(next(iter(self._marks)))
        self._marks[session_id] = marks

    def _forget(self, session_id: str) -> None:
        self._kept_bytes -= _size(self._marks.pop(session_id, []))


def _size(marks: list[_Mark]) -> int:
    return sum(len(mark.translator) for mark in marks)
