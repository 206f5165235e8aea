"""A run as the analysis sees it, whatever recorded it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated

from msgspec import Meta, Struct

from reinlog.budget.prices import OwnPrice, Price, find_tariff
from reinlog.events import CallStatus, Usage
from reinlog.loop.guard import canonical, without_arguments
from reinlog.text import one_line

EMBEDDING = "embedding"  # the thread of such calls, which have no context
MAX_TOKENS = 10**10  # of one kind, in one call
LATEST_MS = 10**13  # the year 2286
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
_PREVIEW = 120
_QUARTER_HOUR_MS = 900_000  # no price changes within one


class ToolUse(Struct, gc=False):
    name: str
    preview: str = ""
    identity: int = 0  # a hash of the arguments
    status: CallStatus | None = None  # None when the result was not recorded
    outcome: int = 0  # a hash of the result; of an error, without the arguments that it quotes
    result_bytes: int = 0
    error: str = ""
    only_reads: bool = False

    @classmethod
    def of(cls, name: str, arguments: object) -> "ToolUse":
        encoded = canonical(arguments)
        return cls(name, encoded[:_PREVIEW].decode(errors="ignore") + "…" * (len(encoded) > _PREVIEW), hash(encoded))

    def finish(self, status: CallStatus, text: str, arguments: object, whole: object = None) -> None:
        self.status, self.result_bytes = status, len(text.encode())
        if status == "ok":
            self.outcome = hash((text, whole) if whole is None else whole)
        else:
            self.error = one_line(text, _PREVIEW)
            self.outcome = hash(without_arguments(text[:2000], arguments))


class Step(Struct, gc=False):
    """One model call. A failed attempt in a journal has the number of the step that it was an attempt at."""

    number: int
    at: int  # Unix milliseconds, when it ended
    model: str
    usage: Usage
    cost: int | None  # picodollars
    unconfirmed: int = 0
    latency_ms: int | None = None
    ttft_ms: int | None = None
    stop_reason: str = ""
    error: str = ""  # the call itself failed
    tools: list[ToolUse] = []
    thread: str = ""  # a subagent, or another context than the main one
    prompt: int = 0  # counts the user's messages
    change: str = ""  # what changed in the context just before
    compacted: bool = False  # older results left the context just before
    saved: int = 0  # by a cascade
    is_abandoned: bool = False  # by a cascade, which moved on to a stronger model
    rejected: bool = False  # the reply was sent back for not fitting its schema


@dataclass
class Trace:
    session_id: str
    agent: str
    title: str = ""
    steps: list[Step] = field(default_factory=list)
    has_details: bool = True  # arguments, results and cache use were recorded
    depth: int = 0  # below the session that was asked for, which its children follow in order
    label: str = ""  # what a child is to its parent
    state: str = ""


class Reading:
    """What the readers of one command share."""

    def __init__(
        self, model: str | None = None, prices: Mapping[str, OwnPrice] | None = None, *, detailed: bool
    ) -> None:
        self.model = model  # for logs that name none
        self.detailed = detailed  # a cost report needs no arguments or results
        self.skipped: Counter[str] = Counter()
        tariff = cache(lambda name: find_tariff(name, own_prices=prices))
        self._price = cache(lambda name, quarter: tariff(name).at(quarter * _QUARTER_HOUR_MS / 1000))

    def price(self, model: str, at: int) -> Price | None:
        return self._price(model, at // _QUARTER_HOUR_MS)

    def cost(self, model: str, at: int, usage: Usage) -> int | None:
        price = self.price(model, at)
        return price.cost(usage) if price else None
