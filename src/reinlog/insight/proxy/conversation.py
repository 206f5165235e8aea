"""One client's conversation, of which only what is new in a request is recorded."""

import asyncio
from itertools import zip_longest
from typing import Any

from msgspec import Raw

from reinlog import events as ev
from reinlog.budget.bounds import PromptSize, prompt_size
from reinlog.insight.proxy.requests import (
    MAY_HOLD_MEDIA,
    Body,
    Message,
    definition_of,
    gist_of,
    last_reply_index,
    media_in,
    split_system,
)
from reinlog.loop import replies
from reinlog.loop.session import Session
from reinlog.models.frames import loads

_LONG_TEXT = 30_000


class Conversation:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.is_claimed = True
        self.idle_since = 0.0
        self.keys: list[int] = []  # under which the next request will find it
        self._head = 0  # a hash of the model, system prompt and tools as sent
        self._hashes: list[int] = []  # of the last request's messages as sent
        self._gists: list[int] = []  # of those, and then of its reply
        self._sent_ids: list[str] = []  # of the last reply's calls, as the provider gave them
        self._counted: PromptSize | None = None
        self._counted_hashes: list[int] = []

    def redacted(self, value: Any) -> Any:
        return loads(self.session.redact(ev.encode(value).decode()))

    def gists_of(self, messages: list[Raw]) -> tuple[list[int], list[int]]:
        """With their hashes. Most of a request is byte for byte the last one, and needs no decoding."""
        hashes, known = [hash(bytes(raw)) for raw in messages], dict(zip(self._hashes, self._gists, strict=False))
        return hashes, [known.get(one) or Message(raw).gist for one, raw in zip(hashes, messages, strict=True)]

    def likeness(self, history: list[int]) -> int:
        """How much of a history that ends in a reply is this one's; 0 if it is another's. Replies may be edited."""
        had = set(self._gists)
        is_continued = history[:-1] == self._gists[:-1] or (history[-2:] == self._gists[-2:] and history[0] in had)
        return sum(gist in had for gist in history) if is_continued else 0

    async def take_request(self, format: str, body: Body) -> None:
        session, state = self.session, self.session.state
        system, messages = split_system(body)
        if state.status != "running":
            session.record(ev.RunStarted())
        head = hash((body.model, *map(bytes, (body.system, body.tools, *system))))
        if head != self._head:
            self._head, self._counted, definition = head, None, definition_of(format, body, system)
            definition = ev.Definition(*self.redacted([definition.model, definition.system, definition.tools]))
            if definition != state.history.definition:
                session.record(ev.GenerationStarted("definition" if state.history.definition else "start", definition))

        hashes, gists = self.gists_of(messages)
        reply = last_reply_index(messages)
        start = 0 if reply is None else reply + 1
        if gists != self._gists:  # else it is a retry
            if gists[:start] != self._gists:
                await self._take_history(messages[:start], gists[:start])
            await self._take_new([Message(raw) for raw in messages[start:]])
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

    async def size(self, body: Body, body_bytes: int, *, exact: bool) -> PromptSize:
        """`exact` also reads images and documents, and raises ConfigError for those that cannot be bounded."""
        messages, new_bytes, media_tokens = body.messages, body_bytes, 0
        if self._counted:  # the provider has counted the head, and the messages that are byte for byte as they were
            sent = zip_longest(split_system(body)[1], self._hashes, self._counted_hashes)
            messages = [raw for raw, now, counted in sent if raw is not None and now != counted]
            new_bytes += sum(map(len, messages)) - sum(map(len, (body.system, body.tools, *body.messages)))
        for raw in filter(MAY_HOLD_MEDIA.search, messages if exact else ()):
            size, tokens = await asyncio.to_thread(media_in, raw, body.model)  # a long PDF takes seconds
            new_bytes, media_tokens = new_bytes - size, media_tokens + tokens
        return prompt_size(self._counted or PromptSize(0, 0), new_bytes, media_tokens)

    def take_reply(self, reply: ev.ModelReplied, sent_ids: list[str], echo: int) -> None:
        self.session.record(reply)
        if not reply.calls and reply.stop_reason not in replies.PAUSED:
            self.session.record(ev.RunEnded("success", reply.text, final=True))
        tokens = reply.usage.prompt + reply.usage.output
        self._counted = None if reply.estimated else PromptSize(tokens, tokens)
        self._sent_ids, self._counted_hashes, self.keys = sent_ids, self._hashes, list({*self._gists[-1:], echo})
        self._gists = [*self._gists, echo]
        state = self.session.state
        for texts in (state.history.items, state.results, state.prompt.results):
            texts.clear()  # the client keeps the history, and thousands of conversations are remembered here


def echo_of(content: list[ev.Json]) -> tuple[list[str], int]:
    """A reply's call ids, and the gist that it will have when the client sends it back."""
    calls = [block | {"id": block.get("id")} for block in content if block.get("type") == "tool_use"]
    text = "".join(block["text"] for block in content if block.get("type") == "text")
    return [call["id"] or "" for call in calls], hash((gist_of(text, calls),))
