"""Telling which conversation a request continues."""

import asyncio
import os
import time
from collections import OrderedDict
from contextlib import suppress

from msgspec import Raw

from reinlog import events as ev
from reinlog.agent import new_session_id
from reinlog.errors import SessionError, StoreError
from reinlog.insight.proxy.conversation import Conversation
from reinlog.insight.proxy.requests import (
    Body,
    Message,
    last_reply_index,
    split_system,
)
from reinlog.journal import Lease, Store
from reinlog.loop.session import Session
from reinlog.loop.state import State
from reinlog.text import Redactor

_MOST_REMEMBERED = 2_000
_IDLE_SECONDS = 10


class Conversations:
    """Those that are between requests. A request takes its conversation out, so two never share one."""

    def __init__(self, store: Store, agent: str) -> None:
        self._store, self._agent = store, agent
        self._idle: OrderedDict[str, Conversation] = OrderedDict()
        self._by_key: dict[int, list[Conversation]] = {}
        self._retries: dict[int, Conversation] = {}

    async def find(self, body: Body, request_hash: int, secrets: list[str]) -> Conversation:
        conversation = self._retries.pop(request_hash, None) or self._continued_by(split_system(body)[1])
        if not (conversation and await self._take_out(conversation)):
            if len(self._idle) > _MOST_REMEMBERED:
                await self._drop(next(iter(self._idle.values())))
            lease = await self._claim(new_session_id(), create=True)
            conversation = Conversation(Session(self._store, lease, State(), Redactor(), None))
            conversation.session.record(ev.SessionStarted(os.urandom(16).hex(), None, self._agent))
            conversation.session.record(ev.RunStarted())
        conversation.session.redact = Redactor(secrets)
        return conversation

    async def _claim(self, session_id: str, *, create: bool) -> Lease:
        return await self._store.claim(
            session_id, user=None, agent=self._agent, create=create, wait=1, on_mail=lambda: None
        )

    async def _take_out(self, conversation: Conversation) -> bool:
        """False if another request has it, or if its session was deleted or changed while it was idle."""
        if (session := conversation.session).id not in self._idle:
            return False
        self._forget(conversation)
        if not conversation.is_claimed:
            with suppress(SessionError):
                session.lease, conversation.is_claimed = await self._claim(session.id, create=False), True
                if len(await self._store.events(session.id)) != session.state.seq:
                    await self._release(conversation)
        return conversation.is_claimed

    def _continued_by(self, messages: list[Raw]) -> Conversation | None:
        if (index := last_reply_index(messages)) is None:
            return None
        by_reply = self._by_key.get(Message(messages[index]).gist, [])
        if len(by_reply) == 1 and any(Message(raw).results for raw in messages[index + 1 : index + 2]):
            return by_reply[0]  # call ids tell it apart, whatever has become of the history
        candidates = by_reply + self._by_key.get(Message(messages[index - 1]).gist, [])
        if not candidates:
            return None
        history = candidates[0].gists_of(messages[: index + 1])[1]
        best = max(candidates, key=lambda candidate: candidate.likeness(history))
        return best if best.likeness(history) else None

    def put_back(self, conversation: Conversation, retry_hash: int | None) -> None:
        self._idle[conversation.session.id], conversation.idle_since = conversation, time.monotonic()
        if retry_hash is not None:
            self._retries[retry_hash], conversation.keys = conversation, []
        for key in conversation.keys:
            self._by_key.setdefault(key, []).append(conversation)

    def _forget(self, conversation: Conversation) -> None:
        del self._idle[conversation.session.id]
        for key in conversation.keys:
            self._by_key[key].remove(conversation)
            if not self._by_key[key]:
                del self._by_key[key]

    async def _release(self, conversation: Conversation) -> None:
        if conversation.is_claimed:
            conversation.is_claimed, lease = False, conversation.session.lease
            with suppress(StoreError):
                await conversation.session.commit()
            with suppress(StoreError):
                await self._store.release(lease)

    async def _drop(self, conversation: Conversation) -> None:
        self._forget(conversation)
        self._retries = {key: other for key, other in self._retries.items() if other is not conversation}
        await self._release(conversation)

    async def release_idle(self) -> None:
        """Runs until cancelled. A claimed session counts as running, and cannot be deleted."""
        while True:
            await asyncio.sleep(_IDLE_SECONDS)
            for conversation in list(self._idle.values()):
                if conversation.session.id in self._idle and time.monotonic() - conversation.idle_since > _IDLE_SECONDS:
                    await self._release(conversation)

    async def close(self) -> None:
        for conversation in list(self._idle.values()):
            await self._release(conversation)
