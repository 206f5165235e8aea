"""Telling which session a request continues, and recording only what is new in it."""

import os
from collections import OrderedDict
from contextlib import suppress

from msgspec import Raw

from reinlog import events as ev
from reinlog.agent import new_session_id
from reinlog.budget.bounds import PromptSize, prompt_size
from reinlog.errors import StoreError
from reinlog.insight.proxy.requests import (
    Body,
    Message,
    definition_of,
    gist_of,
    last_reply_index,
    media_in,
    split_system,
)
from reinlog.journal import Lease, Store
from reinlog.loop import replies
from reinlog.loop.session import Session
from reinlog.loop.state import State
from reinlog.text import Redactor

_MOST_REMEMBERED = 2_000
_LONG_TEXT = 30_000


class Conversation:
    def __init__(self, session: Session, lease: Lease) -> None:
        self.session, self.lease = session, lease
        self.keys: list[int] = []  # under which the next request will find it
        self._head = 0  # a hash of the model, system prompt and tools as sent
        self._hashes: list[int] = []  # of the last request's messages as sent
        self._gists: list[int] = []  # of those, and then of its reply
        self._sent_ids: list[str] = []  # of the last reply's calls, as the provider gave them
        self._counted: PromptSize | None = None
        self._new_from = 0  # the first message that the provider has not counted

    async def take_request(self, format: str, body: Body) -> None:
        session, state = self.session, self.session.state
        system, messages = split_system(body)
        if state.status != "running":
            session.record(ev.RunStarted())
        head = hash((body.model, *map(bytes, (body.system, body.tools, *system))))
        if head != self._head:
            self._head, definition = head, definition_of(format, body, system)
            definition = ev.Definition(definition.model, session.redact(definition.system), definition.tools)
            if definition != state.history.definition:
                self._counted = None
                session.record(ev.GenerationStarted("definition" if state.history.definition else "start", definition))

        # Most of a request is byte for byte the last one, and needs no decoding.
        hashes = [hash(bytes(raw)) for raw in messages]
        known = dict(zip(self._hashes, self._gists, strict=False))
        gists = [known.get(one) or Message(raw).gist for one, raw in zip(hashes, messages, strict=True)]
        reply = last_reply_index(messages)
        start = 0 if reply is None else reply + 1
        if gists != self._gists:  # else it is a retry
            if gists[:start] != self._gists:
                await self._take_history(messages[:start], gists[:start])
            await self._take_new([Message(raw) for raw in messages[start:]])
            self._new_from = max(start - 1, 0)
        self._hashes, self._gists = hashes, gists

    async def _take_history(self, messages: list[Raw], gists: list[int]) -> None:
        """The client has changed its history, or it is from before the proxy started."""
        session, had = self.session, set(self._gists)
        unknown = [raw for raw, gist in zip(messages, gists, strict=True) if gist not in had]
        blobs = [await session.put_blob(session.redact(bytes(raw).decode()).encode()) for raw in unknown]
        place = next(
            (i for i, pair in enumerate(zip(gists, self._gists, strict=False)) if pair[0] != pair[1]), len(gists)
        )
        change = f"the client changed its history: message {place + 1} was edited or removed" if had else ""
        session.record(ev.GenerationStarted("history", imported=tuple(blobs), change=change))
        self._counted = None

    async def _take_new(self, messages: list[Message]) -> None:
        session, state = self.session, self.session.state
        waiting = list(zip(self._sent_ids, state.open, strict=False))
        texts, has_results = [message.text for message in messages], False
        for result in (result for message in messages for result in message.results):
            if pair := next((pair for pair in waiting if pair[0] == result.call_id), None):
                waiting.remove(pair)
                text, blob, has_results = session.redact(result.text), "", True
                if len(text) > _LONG_TEXT:
                    blob = await session.put_blob(text.encode())
                    text = text[:_LONG_TEXT]
                session.record(ev.ToolFinished(pair[1], text, "error" if result.is_error else "ok", blob=blob))
            else:
                texts.append(result.text)
        for call_id in list(state.open):
            session.record(ev.ToolFinished(call_id, "The client sent no result.", "error"))
        if (text := "\n\n".join(filter(None, texts))) or not state.prompt.seq:
            # Words beside tool results are the agent's own reminders, not a new prompt.
            session.record(
                ev.Notice("hook", session.redact(text)) if has_results else ev.UserMessage(session.redact(text))
            )

    def size(self, body: Body, body_bytes: int, *, exact: bool) -> PromptSize:
        """`exact` also reads images and documents, and raises ConfigError for those that cannot be bounded."""
        messages = split_system(body)[1][self._new_from :] if self._counted else body.messages
        new_bytes, media_tokens = sum(map(len, messages)) if self._counted else body_bytes, 0
        for raw in messages if exact else ():
            size, tokens = media_in(raw, body.model)
            new_bytes, media_tokens = new_bytes - size, media_tokens + tokens
        return prompt_size(self._counted or PromptSize(0, 0), new_bytes, media_tokens)

    def take_reply(self, reply: ev.ModelReplied, sent_ids: list[str], echo: int) -> None:
        self.session.record(reply)
        if not reply.calls and reply.stop_reason not in replies.PAUSED:
            self.session.record(ev.RunEnded("success", reply.text, final=True))
        tokens = reply.usage.prompt + reply.usage.output
        self._counted = None if reply.estimated else PromptSize(tokens, tokens)
        self._sent_ids, self.keys = sent_ids, [hash((*self._gists[-1:], echo)), echo]
        self._gists = [*self._gists, echo]


def echo_of(content: list[ev.Json]) -> tuple[list[str], int]:
    """A reply's call ids, and the gist that it will have when the client sends it back."""
    calls = [block | {"id": block.get("id")} for block in content if block.get("type") == "tool_use"]
    text = "".join(block["text"] for block in content if block.get("type") == "text")
    return [call["id"] or "" for call in calls], hash((gist_of(text, calls),))


class Conversations:
    """Those that are between requests. A request takes its conversation out, so two never share one."""

    def __init__(self, store: Store, agent: str) -> None:
        self._store, self._agent = store, agent
        self._idle: OrderedDict[str, Conversation] = OrderedDict()
        self._by_key: dict[int, list[Conversation]] = {}
        self._retries: dict[int, Conversation] = {}

    async def find(self, body: Body, request_hash: int, secrets: list[str]) -> Conversation:
        conversation = self._retries.pop(request_hash, None)
        messages = split_system(body)[1]
        if not conversation and (index := last_reply_index(messages)) is not None:
            gists = [Message(raw).gist for raw in messages[max(index - 1, 0) : index + 1]]
            # By the reply alone only when it has call ids: many conversations get the same few words.
            has_calls = any(Message(raw).results for raw in messages[index + 1 : index + 2])
            for key in [hash(tuple(gists)), *gists[-1:] * has_calls]:
                conversation = conversation or next(iter(self._by_key.get(key, ())), None)
        if conversation and conversation.session.id in self._idle:
            self._forget(conversation)
        else:
            if len(self._idle) > _MOST_REMEMBERED:
                await self._release(next(iter(self._idle.values())))
            lease = await self._store.claim(
                new_session_id(), user=None, agent=self._agent, create=True, wait=0, on_mail=lambda: None
            )
            conversation = Conversation(Session(self._store, lease, State(), Redactor(), None), lease)
            conversation.session.record(ev.SessionStarted(os.urandom(16).hex(), None, self._agent))
            conversation.session.record(ev.RunStarted())
        conversation.session.redact = Redactor(secrets)
        return conversation

    def put_back(self, conversation: Conversation, retry_hash: int | None) -> None:
        self._idle[conversation.session.id] = conversation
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
        self._forget(conversation)
        self._retries = {key: other for key, other in self._retries.items() if other is not conversation}
        with suppress(StoreError):
            await self._store.release(conversation.lease)

    async def close(self) -> None:
        for conversation in list(self._idle.values()):
            await self._release(conversation)
