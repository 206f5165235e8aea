"""Reading a response body, server-sent events or plain JSON, into a reply."""

import json
import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from reinlog.events import Json, Usage
from reinlog.models.base import OnText, Reply
from reinlog.models.faults import ModelFault
from reinlog.text import well_formed

MAX_BODY_BYTES = 128 << 20
MAX_ARGUMENT_DEPTH = 100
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
                arguments = loads(arguments) if arguments.strip() else {}
    except (ValueError, RecursionError):
        return None
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) and _is_shallow(arguments) else None


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_ARGUMENT_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return True
    return False


def count(value: Any) -> int:
    """A token count from a provider, which may be null."""
    return max(0, int(value or 0))


class Assembler(ABC):
    """Builds one reply from the bytes of a response, as they arrive."""

    def __init__(self, on_text: OnText) -> None:
        self.on_text = on_text
        self.closed = False  # the closing event has arrived
        self._first_token_at = 0.0
        self._is_json: bool | None = None
        self._received = 0
        self._tail: list[bytes] = []
        self._split_data = b""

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

    def feed(self, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._received > MAX_BODY_BYTES:
            raise ModelFault("fatal", f"The reply is larger than {MAX_BODY_BYTES >> 20} MB.", lost=True)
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
                raise ValueError(f"an event is not JSON: {self._split_data[:80]!r}")

    def _data(self, data: bytes) -> None:
        if self._split_data:
            data, self._split_data = self._split_data + data, b""
        try:
            event = loads(data)
        except ValueError:
            if data.strip() == b"[DONE]":
                self.closed = True
            else:
                self._split_data = data.strip()  # an event may span several data lines
        else:
            self.event(event)

    def finish(self) -> Reply:
        if self._is_json:
            message = loads(b"".join(self._tail))
            self.token_arrived()
            self.whole(message if isinstance(message, dict) else {"error": message})
        else:
            self.feed(b"\n")
        if (reply := self.reply()) is None:
            raise ModelFault("transient", "The reply ended before its closing event.", lost=True)
        reply.first_token_at = self._first_token_at
        if reply.stop_reason in ("end_turn", "stop_sequence", "tool_use"):
            has_calls = any(block.get("type") == "tool_use" for block in reply.content)
            if has_calls or reply.stop_reason == "tool_use":
                reply.stop_reason = "tool_use" if has_calls else "end_turn"
        return reply
