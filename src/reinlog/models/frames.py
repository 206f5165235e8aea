"""Reading a response body, server-sent events or plain JSON, into a reply."""

import json
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import msgspec

from reinlog.checks import is_shallow
from reinlog.events import Json, Usage
from reinlog.models.base import OnText, Reply
from reinlog.models.faults import ModelFault
from reinlog.text import well_formed

MAX_BODY_BYTES = 128 << 20
MAX_FRAME_BYTES = 16 << 20
MAX_ARGUMENT_BYTES = 8 << 20
MAX_ARGUMENT_DEPTH = 100
ARGUMENTS = f"a JSON object (of at most {MAX_ARGUMENT_BYTES >> 20} MB and {MAX_ARGUMENT_DEPTH} levels)"
_MAX_REPLY_DEPTH = MAX_ARGUMENT_DEPTH + 10
_MOST_TOKENS = 100_000_000
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)  # from a wrong shape
_decode = msgspec.json.Decoder().decode


def loads(data: bytes | str) -> Any:
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeError):
        # Models do write half a surrogate pair, which only the standard parser lets through.
        return _decode(well_formed(json.dumps(json.loads(data), ensure_ascii=False)))


def parse_arguments(arguments: Any) -> Json | None:
    """A call's arguments as an object, or None if they are anything else."""
    try:
        for _ in range(2):  # some models encode the JSON twice
            if isinstance(arguments, str):
                if len(arguments) > MAX_ARGUMENT_BYTES:
                    return None
                arguments = loads(arguments) if arguments.strip() else {}
    except (ValueError, RecursionError):
        return None
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) and is_shallow(arguments, MAX_ARGUMENT_DEPTH) else None


def count(value: Any) -> int:
    """A token count from a provider, which may be null."""
    if (tokens := int(value or 0)) > _MOST_TOKENS:
        raise ValueError(f"it reports over {_MOST_TOKENS:,} tokens")
    return max(0, tokens)


def _check_shape(reply: Reply) -> None:
    """What the journal and the loop rely on. A reply that was stored without it would end its session for good."""
    texts = [reply.stop_reason, *(name for name, _ in reply.other_usage)]
    for block in reply.content:
        texts.append(block["type"])
        if block["type"] == "text":
            texts.append(block.get("text") or "")
    if not all(isinstance(text, str) for text in texts) or not isinstance(reply.extra.get("stop_details") or {}, dict):
        raise TypeError("a field has the wrong type")
    if not is_shallow([reply.content, reply.extra], _MAX_REPLY_DEPTH):
        raise ValueError(f"it is nested more than {_MAX_REPLY_DEPTH} deep")


def _too_large(what: str, limit: int) -> ModelFault:
    return ModelFault("fatal", f"{what} is larger than {limit >> 20} MB.", lost=True)


class Assembler(ABC):
    """Builds one reply from the bytes of a response, as they arrive."""

    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self.closed = False  # the closing event has arrived
        self._first_token_at = 0.0
        self._is_json: bool | None = None
        self._received = 0
        self._tail: list[bytes] = []
        self._frame_bytes = 0  # in the tail and the split data
        self._split_data: list[bytes] = []  # an event may span several data lines

    @abstractmethod
    def event(self, event: Json) -> None:
        """Take one streamed event."""

    @abstractmethod
    def whole(self, message: Json) -> None:
        """Take a reply that was not streamed."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """The reply, or None if it is incomplete."""

    @abstractmethod
    def reported(self) -> tuple[Usage | None, bool]:
        """The usage so far, and whether it is final."""

    def token_arrived(self) -> None:
        self._first_token_at = self._first_token_at or time.monotonic()

    def on_text(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError("its text is not a string")
        self._on_text(text)

    def feed(self, chunk: bytes) -> None:
        self._received += len(chunk)
        self._frame_bytes += len(chunk)
        if self._received > MAX_BODY_BYTES:
            raise _too_large("The reply", MAX_BODY_BYTES)
        if self._frame_bytes > MAX_FRAME_BYTES:
            raise _too_large("A frame of the reply", MAX_FRAME_BYTES)
        if self._is_json is None:
            # Gateways mislabel their bodies, so the first byte decides.
            if not (chunk := chunk.removeprefix(b"\xef\xbb\xbf").lstrip()):
                return
            self._is_json = chunk[0] in b"{["
        self._tail.append(chunk)
        if self._is_json or b"\n" not in chunk:
            return
        *lines, rest = b"".join(self._tail).split(b"\n")
        self._tail = [rest]
        for line in lines:
            if line.startswith(b"data:"):
                self._data(line[5:])
            elif self._split_data and not line.strip():
                data, self._split_data = b"".join(self._split_data), []
                self.event(loads(data))
        if not self._split_data:
            self._frame_bytes = len(rest)

    def _data(self, data: bytes) -> None:
        if not self._split_data:
            try:
                event = loads(data)
            except ValueError:
                pass
            else:
                return self.event(event)
        if (data := data.strip()) == b"[DONE]":
            self.closed = True
        elif data:
            self._split_data.append(data)
        return None

    def finish(self) -> Reply:
        if self._is_json:
            message = loads(b"".join(self._tail))
            self.token_arrived()
            self.whole(message if isinstance(message, dict) else {"error": message})
        else:
            self.feed(b"\n")
            with suppress(ValueError):  # the last event may lack its blank line, or have been cut off
                self.feed(b"\n")
        if (reply := self.reply()) is None:
            raise ModelFault("transient", "The reply ended before its closing event.", lost=True)
        _check_shape(reply)
        reply.first_token_at = self._first_token_at
        if reply.stop_reason in ("end_turn", "stop_sequence", "tool_use"):
            has_calls = any(block.get("type") == "tool_use" for block in reply.content)
            if has_calls or reply.stop_reason == "tool_use":
                reply.stop_reason = "tool_use" if has_calls else "end_turn"
        return reply
