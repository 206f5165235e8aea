"""One generation of the model's context. Each message is encoded once, and its bytes never change."""

import re
from base64 import b64encode
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import NamedTuple

from reinlog.budget.bounds import PromptSize, media_bound, prompt_size
from reinlog.events import Json, Media, ModelReplied, ToolFinished, UserMessage
from reinlog.loop import notices, replies
from reinlog.loop.history import History, Item
from reinlog.models.base import MediaPart, Model, Origin, Request, ResultPart, UserPart
from reinlog.text import head_and_tail

SHORTEST_CLEARED = 300  # a shorter result is no longer than its reference
_CACHE_LOOKBACK_BLOCKS = 20
GetBlob = Callable[[str], Awaitable[bytes]]
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


def alias(seed: str) -> str:
    """Nine letters and digits, which even the strictest provider accepts as a call id."""
    return sha256(seed.encode()).hexdigest()[:9]


class _Turn(NamedTuple):
    """What stands between two replies, encoded."""

    messages: list[bytes]
    text_bytes: int = 0
    media_tokens: int = 0


class Context:
    def __init__(self, history: History, model: Model) -> None:
        self._history, self._wire, self._model_name = history, model.wire, model.name
        assert history.definition is not None
        self._generation = history.generation
        self._head = model.wire.head(history.definition)
        self._read = 0  # how many of the history's items are taken in
        self._sealed: list[bytes] = []
        self._sources: list[list[Item]] = []  # of each sealed message
        # What follows the last reply stays open until the next one, so that it forms a single user turn.
        self._open: list[Item] = []
        self._turn = _Turn([])
        self._turn_is_stale = True
        self._clip_seen = history.last_clip
        self._call_ids: dict[str, str] = {}  # of the last reply, with the ids that they are sent under
        self._reply_blocks = 0
        self._last_mark: int | None = None
        # The size of the sealed part: what the provider last reported, plus what it has not counted yet.
        self._counted = PromptSize(0, 0)
        self._uncounted_bytes, self._uncounted_media = len(self._head), 0

    def is_current(self, model: Model) -> bool:
        return self._generation == self._history.generation and self._wire is model.wire

    @property
    def size(self) -> int:
        return sum(map(len, self._sealed))

    async def update(self, get_blob: GetBlob) -> None:
        history = self._history
        if self._clip_seen != history.last_clip:
            self._clip_seen, self._turn_is_stale = history.last_clip, True
        for item in history.items[self._read :]:
            if isinstance(item, ModelReplied):
                await self._seal(item, get_blob)
            else:
                self._open.append(item)
                self._turn_is_stale = True
            self._read += 1
        await self._encode_open(get_blob)

    @property
    def ends_with_stale_reply(self) -> bool:
        """A paused reply can be sent back as it is only within its generation. Otherwise it would be a prefill."""
        return not self._open and self._sources[-1][0].seq < self._generation

    def request(self, *, forbid_tools: bool = False) -> Request:
        return self._request(self._turn, forbid_tools)

    async def preview(self, notice: Item | None, clip: int | None, get_blob: GetBlob) -> Request:
        """The request as it would be with a notice added and the unseen results clipped."""
        turn = await self._encode([*self._open, notice] if notice else self._open, clip, get_blob)
        return self._request(turn, False)

    def sources_of(self, message_index: int) -> list[Item]:
        message_index -= not self._head.endswith(b"[")  # the OpenAI format has the system prompt as message 0
        if message_index >= len(self._sources):
            return self._open
        return self._sources[message_index] if message_index >= 0 else []

    def _request(self, turn: _Turn, forbid_tools: bool) -> Request:
        fresh = turn.messages
        messages = self._sealed + fresh
        new_bytes, media_tokens = self._uncounted_bytes + turn.text_bytes, self._uncounted_media + turn.media_tokens
        size = prompt_size(self._counted, new_bytes, media_tokens)
        assert self._history.definition is not None
        if forbid_tools and self._history.definition.tools:
            # Another tool_choice misses the cache, and nothing will read what this request would write.
            return Request(self._head, messages, size, forbid_tools=True)
        marks = [len(messages) - 1] if fresh else []
        # A mark finds the last request's cache entry only within so many blocks.
        if self._last_mark is not None and (
            not fresh or self._reply_blocks + len(self._open) >= _CACHE_LOOKBACK_BLOCKS // 2
        ):
            marks.append(self._last_mark)
        return Request(self._head, messages, size, marks)

    async def _encode_open(self, get_blob: GetBlob) -> _Turn:
        if self._turn_is_stale:
            self._turn, self._turn_is_stale = await self._encode(self._open, None, get_blob), False
        return self._turn

    async def _seal(self, reply: ModelReplied, get_blob: GetBlob) -> None:
        history, content = self._history, replies.sendable_content(reply)
        origin: Origin = "current" if reply.seq > self._generation and replies.is_whole(reply) else "stale"
        if reply.seq < history.model_since or reply.seq in history.withheld:
            origin = "foreign"
            content = [_portable(block, withheld=reply.seq in history.withheld) for block in content]
        if not content or (encoded := self._wire.assistant(content, reply.extra, origin)) is None:
            return
        fresh, text_bytes, media_tokens = await self._encode_open(get_blob)
        self._sealed += (*fresh, encoded)
        self._sources += [self._open] * len(fresh) + [[reply]]
        self._last_mark = len(self._sealed) - 2 if fresh else self._last_mark
        self._reply_blocks = len(content)
        sent_ids = [block["id"] for block in content if block.get("type") == "tool_use"]
        self._call_ids = dict(zip([call.id for call in reply.calls], sent_ids, strict=True))
        # With provider-side tools, usage adds up several passes and says little about the context's size.
        if origin == "current" and not reply.estimated and not any(map(_is_provider_side, content)):
            prompt, output = reply.usage.prompt, reply.usage.output
            self._counted = PromptSize(prompt + max(output, len(encoded)), prompt + output)
            self._uncounted_bytes = self._uncounted_media = 0
        else:
            hidden_thinking = reply.usage.output if origin == "current" else 0
            self._uncounted_bytes += text_bytes + max(len(encoded), hidden_thinking)
            self._uncounted_media += media_tokens
        self._open, self._turn_is_stale = [], True

    async def _encode(self, items: list[Item], clip: int | None, get_blob: GetBlob) -> _Turn:
        history = self._history
        parts: list[UserPart] = [notices.summary(history.summary)] if history.summary and not self._sealed else []
        parts += [notices.notes(history.notes)] if history.notes and not self._sealed else []
        results: dict[str, ResultPart] = {}
        all_media: list[MediaPart] = []
        for item in items:
            text, media = self._shown(item, clip)
            loaded = [
                MediaPart(one, b64encode(await get_blob(one.blob) if one.blob else b"").decode()) for one in media
            ]
            all_media += loaded
            if isinstance(item, ToolFinished):
                results[item.call_id] = ResultPart(self._call_ids[item.call_id], text, item.status != "ok", loaded)
            else:
                parts += [*loaded, text] if text.strip() else loaded
        if not results and not parts:
            return _Turn([])
        encoded = self._wire.user([results[call_id] for call_id in self._call_ids if call_id in results], parts)
        # Media is billed by its own rules, not by its bytes.
        text_bytes, media_tokens = sum(map(len, encoded)), 0
        for part in all_media:
            text_bytes -= len(part.base64)
            media_tokens += media_bound(part.media, self._model_name)
        return _Turn(encoded, text_bytes, media_tokens)

    def _shown(self, item: Item, clip: int | None) -> tuple[str, tuple[Media, ...]]:
        history = self._history
        if item.seq in history.withheld:
            return notices.refused("This content"), ()
        if not isinstance(item, (ToolFinished, UserMessage)):
            return item.text, ()
        text, media = item.content if isinstance(item, ToolFinished) else item.text, item.media
        if isinstance(item, ToolFinished):
            if item.seq < history.clear_before and (media or len(text) >= SHORTEST_CLEARED):
                return notices.cleared(item.call_id), ()
            if clip := clip or history.clips.get(item.seq):
                return head_and_tail(text, clip, notices.how_to_read(item.call_id)), ()
        if media and item.seq in history.withheld_media:
            return "\n".join([text, *(notices.refused(one.name) for one in media)]), ()
        return text, media


def _is_provider_side(block: Json) -> bool:
    return block.get("type") in ("server_tool_use", "mcp_tool_use", "compaction")


def _portable(block: Json, *, withheld: bool) -> Json:
    if block.get("type") == "tool_use":
        call_id = block["id"] if _PORTABLE_ID.fullmatch(block["id"]) else alias(block["id"])
        return block | {"id": call_id, "input": {} if withheld else block["input"]}
    return block | {"text": notices.refused("This content")} if withheld else block
