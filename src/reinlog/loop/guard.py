"""Noticing a model that is going round in circles."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator

import msgspec

from reinlog.events import Call, ModelReplied, ToolFinished

_WARN_AT, _STOP_AT = 3, 4
canonical = msgspec.json.Encoder(order="sorted").encode


class LoopGuard:
    """Counts the replies in which something happened again, since the last call that was new and succeeded.

    A cycle needs no rule of its own: none of its calls is new, so each of them counts once a round.
    """

    def __init__(self) -> None:
        self._succeeded: set[Hashable] = set()
        self._repeats: Counter[Hashable] = Counter()
        self._this_reply: dict[Hashable, str] = {}
        self._progressed = False
        self.warning: str | None = None
        self.stuck: str | None = None

    def observe(self, call: Call, result: ToolFinished) -> None:
        if result.status == "invalid":
            self._this_reply["invalid"] = "an invalid tool call"
        elif result.polling:
            pass
        elif result.status == "ok":
            key = hash((call.name, canonical(call.input), result.blob or result.content, result.media))
            self._succeed(key, f"the same {call.name} call with the same result")
        else:
            for error in (result.blob or result.content, without_arguments(result.content, call.input)):
                self._this_reply[call.name, error] = f"the same error from {call.name}"

    def observe_pause(self, reply: ModelReplied) -> None:
        key = hash(canonical([block for block in reply.content if block.get("type") != "thinking"]))
        self._succeed(key, "the same paused reply")
        self.end_reply()
        self.warning = None  # a notice would keep the provider from resuming its turn

    def _succeed(self, key: int, what: str) -> None:
        self._this_reply[key] = what
        self._progressed |= key not in self._succeeded
        self._succeeded.add(key)

    def end_reply(self) -> None:
        if self._progressed:
            self._repeats.clear()
        before = max(self._repeats.values(), default=0)
        for key, what in self._this_reply.items():
            times = self._repeats[key] = self._repeats[key] + 1
            if times >= _STOP_AT:
                self.stuck = f"{what}, {times} times"
            elif times == _WARN_AT > before:
                self.warning = f"{what}, {times} times"
        self._this_reply.clear()
        self._progressed = False


def without_arguments(error: str, arguments: object) -> str:
    """An error often quotes its arguments, as in "no order 17", and is the same error all the same."""
    values = sorted({text for text in _scalars(arguments) if 0 < len(text) < 500}, key=len, reverse=True)[:50]
    return re.sub(rf"(?<!\w)({'|'.join(map(re.escape, values))})(?!\w)", "_", error) if values else error


def _scalars(value: object) -> Iterator[str]:
    if isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _scalars(inner)
    else:
        yield str(value)
