"""A session that this run owns: the only way to change its state is to record an event."""

import time
from collections.abc import Callable, Iterable, Mapping

from reinlog.budget.spend import spend_key, spent_by, spent_on_embedding, written_off
from reinlog.errors import ToolError
from reinlog.events import (
    ChildStarted,
    EmbeddingCharged,
    JournalEvent,
    LiveEvent,
    Media,
    ModelFailed,
    ModelReplied,
    Routed,
    RunEnded,
)
from reinlog.journal import DailyUse, Lease, SpendKey, Spent, Store, Tally
from reinlog.loop.context import Context
from reinlog.loop.state import State
from reinlog.text import Redactor
from reinlog.tools.attachments import Prepared

Listener = Callable[[LiveEvent], object]


def _ends_hold(event: JournalEvent) -> bool:
    is_counted = isinstance(event, EmbeddingCharged) and event.unconfirmed_usd > 0
    return is_counted or isinstance(event, (ModelReplied, ModelFailed, RunEnded))


class Session:
    def __init__(self, store: Store, lease: Lease, state: State, redact: Redactor, listener: Listener | None) -> None:
        self.id = lease.session_id
        self.store = store
        self.state = state
        self.context: Context | None = None  # the state, as the model was last sent it
        self.redact = redact
        self.listener = listener
        self.mail_taken = 0  # inbox ids up to this one are dropped with the next commit
        self.lease = lease
        self._unsaved: list[JournalEvent] = []
        self._spent: list[tuple[int, SpendKey, Spent]] = []
        self.ttl_ms: int | None = None
        self.lineage = ""  # the agent's name, under which its spend is counted
        self.root_id = self.id
        self.as_child: ChildStarted | None = None
        self._may_hold = False

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def work_for(self, root_id: str, start: ChildStarted) -> None:
        self.root_id, self.as_child = root_id, start

    def record(self, event: JournalEvent) -> None:
        """Fold an event in. It is saved with the next commit, which comes before anything acts on it."""
        event.seq, event.at = self.state.seq + 1, int(time.time() * 1000)
        self.state.apply(event)
        self._unsaved.append(event)
        if isinstance(event, (ModelReplied, ModelFailed)) and (spent := spent_by(event)):
            tools = [call.name for call in event.calls] if isinstance(event, ModelReplied) else []
            self._count(event, spent, tools, event.usage.prompt if event.usage else 0)
        elif isinstance(event, EmbeddingCharged):
            self._spent.append((event.seq, *spent_on_embedding(event, self._payer)))
        elif isinstance(event, Routed) and (event.wasted_usd or event.unsaved_usd):
            self._count(event, written_off(event), [], 0)

    @property
    def _payer(self) -> str:
        return self.lineage or self.state.start.agent or ""

    def _count(self, event: JournalEvent, spent: Spent, tools: list[str], prompt: int) -> None:
        model = definition.model.partition(":")[2] if (definition := self.state.history.definition) else ""
        self._spent.append((event.seq, spend_key(event.at, self._payer, model, tools, prompt), spent))

    async def daily_use(self, agent: str) -> DailyUse:
        self._may_hold = True
        await self.commit()
        return await self.store.daily_use(self.lease, agent)

    async def hold(self, amount: int, caps: Mapping[str, int]) -> bool:
        return await self.store.hold(self.lease, self._payer, amount, caps)

    def adopt(self, events: list[JournalEvent]) -> None:
        """Take over another session's events as they are. They were paid for there."""
        for event in events:
            self.state.apply(event)
        self._unsaved += events

    async def commit(self, *, flush: bool = False) -> None:
        if not self._unsaved:
            return
        state, events, mail_taken = self.state, self._unsaved.copy(), self.mail_taken
        spend, expires_at = state.ledger.session, self.ttl_ms and events[-1].at + self.ttl_ms
        ends_hold = self._may_hold and any(map(_ends_hold, events))
        tally = Tally(state.status, state.title, spend.turns, spend.cost_usd, self._spent.copy(), expires_at, ends_hold)
        await self.store.append(self.lease, events, tally, mail_upto=mail_taken, flush=flush)
        # Parallel tools commit at the same time, so another commit may have saved some of these already.
        saved = [event for event in self._unsaved if event.seq <= events[-1].seq]
        del self._unsaved[: len(saved)]
        self._spent = [entry for entry in self._spent if entry[0] > events[-1].seq]
        if self.listener:
            for event in saved:
                self.listener(event)

    async def get_blob(self, digest: str) -> bytes:
        return await self.store.get_blob(self.id, digest)

    async def put_blob(self, data: bytes) -> str:
        return await self.store.put_blob(self.lease, data)

    async def keep(self, parts: list[Prepared]) -> tuple[str, tuple[Media, ...]]:
        """The text of a message or result, cleaned, and its media, stored."""
        texts, stored = [], []
        for part in parts:
            if isinstance(part, str):
                texts.append(part)
            else:
                media, data = part
                stored.append(media if media.url else media.stored_as(await self.put_blob(data)))
        return self.redact("\n\n".join(texts)), tuple(stored)

    async def load(self, media: Iterable[Media]) -> list[Prepared]:
        """To pass on to another session."""
        return [(one, await self.get_blob(one.blob) if one.blob else b"") for one in media]

    async def read_result(self, call_id: str) -> str:
        if (result := self.state.results.get(call_id)) is None:
            recent = [other.call_id for other in self.state.results.values() if other.blob][-5:]
            raise ToolError(f"There is no result {call_id!r}. The latest long ones are: {', '.join(recent) or 'none'}.")
        return (await self.get_blob(result.blob)).decode() if result.blob else result.content
