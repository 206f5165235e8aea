"""Making room in the context. It is rare and large, because each compaction loses the prompt cache."""

from typing import NamedTuple

from reinlog.budget.bounds import BYTES_PER_TOKEN, media_bound
from reinlog.events import ModelReplied, Notice, ToolFinished, UserMessage, encode
from reinlog.loop import notices
from reinlog.loop.context import SHORTEST_CLEARED
from reinlog.loop.history import History, Item, is_pinned
from reinlog.loop.state import State
from reinlog.models.base import Model, Request
from reinlog.text import head_and_tail

COMPACT_AT_TOKENS = 150_000
SUMMARY_TOKENS = 8_000


class Cut(NamedTuple):
    keep_from: int  # the event where the recent part starts
    needs_summary: bool
    clears: bool


def threshold(window: int | None) -> int:
    return min(COMPACT_AT_TOKENS, window * 4 // 5) if window else COMPACT_AT_TOKENS


def plan_cut(state: State, model: str, tokens: int, limit: int, *, forced: bool) -> Cut | None:
    """How to get from `tokens` to about half of `limit`, or None if too little can go."""
    history = state.history
    sizes = [_size(item, history, model) for item in history.items]
    fixed = len(encode(history.definition)) + len(history.summary.encode())
    per_byte = tokens / (fixed + sum(sizes))

    keep_from, recent, results_follow = 0, 0.0, False
    for item, size in zip(reversed(history.items), reversed(sizes), strict=True):
        recent += size * per_byte
        if keep_from and recent > limit / 5:
            break
        # Never between a call and its result.
        results_follow = isinstance(item, ToolFinished) or (results_follow and not isinstance(item, ModelReplied))
        if isinstance(item, ModelReplied) or (
            isinstance(item, UserMessage) and not item.mid_run and not results_follow
        ):
            keep_from = item.seq

    clearable = rest = 0.0
    for item, size in zip(history.items, sizes, strict=True):
        if item.seq < keep_from and not is_pinned(item, state.prompt.seq):
            is_clearable = isinstance(item, ToolFinished) and size > SHORTEST_CLEARED
            clearable += (size - SHORTEST_CLEARED) * per_byte if is_clearable else 0
            rest += (SHORTEST_CLEARED if is_clearable else size) * per_byte
    if clearable + rest < (1 if forced else limit / 4):
        return None
    needs_summary = tokens - clearable > limit / 2 and (rest > limit / 8 or not clearable)
    return Cut(keep_from, needs_summary, clearable > 0)


def _size(item: Item, history: History, model: str) -> int:
    """About how many bytes the item takes in the context now."""
    if isinstance(item, ModelReplied):
        return len(encode(item.content))
    if isinstance(item, Notice):
        return len(item.text)
    text = item.content if isinstance(item, ToolFinished) else item.text
    size = len(text.encode()) + sum(media_bound(media, model) for media in item.media) * BYTES_PER_TOKEN // 2
    if item.seq in history.withheld or (isinstance(item, ToolFinished) and item.seq < history.clear_before):
        return min(size, SHORTEST_CLEARED)
    return min(size, history.clips.get(item.seq, size)) if isinstance(item, ToolFinished) else size


def transcript(state: State, keep_from: int, room: int) -> str:
    """The part that is to go, in about `room` bytes."""
    history = state.history
    entries = [_describe(item, state) for item in history.items if item.seq < keep_from]
    entries = [f"Earlier notes: {history.summary}", *entries] if history.summary else entries
    share = _fair_share([len(entry.encode()) for entry in entries], room)
    clipped = (head_and_tail(entry, share * len(entry) // len(entry.encode())) for entry in entries)
    return "\n\n".join(clipped)


def summary_request(model: Model, transcript: str) -> Request:
    """A request of its own, in plain text: it must fit also when the context no longer does."""
    return model.lone_request(notices.SUMMARY_SYSTEM, notices.SUMMARY_REQUEST.format(transcript=transcript))


def _fair_share(sizes: list[int], room: int) -> int:
    """The largest size to which the longest entries can be cut so that all fit. Short ones stay whole."""
    for index, size in enumerate(ordered := sorted(sizes)):
        if size * (len(ordered) - index) > room:
            return room // (len(ordered) - index)
        room -= size
    return max(sizes, default=0)


def _describe(item: Item, state: State) -> str:
    if item.seq in state.history.withheld:
        return notices.refused("A message")
    if isinstance(item, UserMessage):
        return f"User: {item.text}" + "".join(f" [attached: {media.name}]" for media in item.media)
    if isinstance(item, ToolFinished):
        # Enough to tell what was found; the rest can be read back by its id.
        return f"Tool result ({item.status}, call_id {item.call_id}): {head_and_tail(item.content, 3000)}"
    if isinstance(item, ModelReplied):
        calls = (f"\nCalled {call.name} {encode(call.input).decode()} (call_id {call.id})" for call in item.calls)
        return f"Agent: {item.text}{''.join(calls)}"
    return item.text
