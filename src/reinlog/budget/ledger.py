"""The ledger: what was spent, and whether the worst case of the next call still fits."""

import operator
from dataclasses import dataclass, field
from decimal import Decimal
from math import ceil
from typing import NamedTuple

from msgspec.structs import astuple

from reinlog.budget.money import to_dollars, to_pico
from reinlog.budget.prices import Price, Rates
from reinlog.events import (
    Bill,
    ChildEnded,
    EmbeddingCharged,
    JournalEvent,
    ModelFailed,
    ModelReplied,
    ModelRequested,
    Usage,
)

MIN_MAX_TOKENS = 1_024
UNPRICED_TOKEN_LIMIT = 5_000_000
# Room in the wrap-up call for its notice and for a glimpse of the last tool results.
WRAP_UP_EXTRA_TOKENS = 2_000
_PER_TOKEN = Price((Rates(1, 1, 1, 1, 1),))


class Caps(NamedTuple):
    """Picodollars for one prompt, for the session's life and for the agent's day. None is no cap."""

    prompt: int | None = None
    session: int | None = None
    daily: int | None = None

    @property
    def is_any(self) -> bool:
        return self != (None, None, None)


class Room(NamedTuple):
    """What is left under one limit."""

    left: int
    name: str
    cap: int


@dataclass(slots=True)
class Spend:
    confirmed: int = 0
    unconfirmed: int = 0
    unpriced_tokens: int = 0
    turns: int = 0
    api_ms: int = 0
    usage: Usage = field(default_factory=Usage)
    estimated: bool = False

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.unpriced_tokens else to_dollars(self.confirmed)

    def add_growth(self, before: Bill, now: Bill) -> None:
        self.confirmed += to_pico(now.cost_usd) - to_pico(before.cost_usd)
        self.unconfirmed += to_pico(now.unconfirmed_usd) - to_pico(before.unconfirmed_usd)
        self.unpriced_tokens += now.unpriced_tokens - before.unpriced_tokens
        self.turns += now.turns - before.turns
        self.api_ms += now.api_ms - before.api_ms
        self.usage = Usage(*map(operator.sub, astuple(self.usage + now.usage), astuple(before.usage)))
        self.estimated |= now.estimated

    def as_bill(self) -> Bill:
        money = to_dollars(self.confirmed), to_dollars(self.unconfirmed)
        return Bill(*money, self.unpriced_tokens, self.turns, self.api_ms, self.usage, self.estimated)


class Ledger:
    """A fold of the session's model calls. It holds nothing that the journal does not."""

    def __init__(self) -> None:
        self.prompt = Spend()
        self.session = Spend()
        self.open: ModelRequested | None = None
        self.children: dict[str, Bill] = {}  # as they last reported
        self.last_context = 0  # a bound on the tokens of the last request with its reply
        self._prompt_margin = 0
        self._price_factor = 1.0

    def start_prompt(self) -> None:
        self.prompt = Spend()

    def apply(self, event: JournalEvent) -> None:
        if isinstance(event, ModelRequested):
            self.open = event
        elif isinstance(event, (ModelReplied, ModelFailed)):
            self.settle(event)
        elif isinstance(event, EmbeddingCharged):
            self.charge(event)
        elif isinstance(event, ChildEnded):
            self.take_report(event)

    def settle(self, outcome: ModelReplied | ModelFailed) -> None:
        request, self.open = self.open, None
        assert request is not None
        usage = outcome.usage
        cost = to_pico(outcome.cost_usd or 0)
        tokens = usage.prompt + usage.output if usage else 0
        unconfirmed, turns = to_pico(outcome.unconfirmed_usd), 0
        if isinstance(outcome, ModelReplied):
            turns, self.last_context = 1, request.prompt_bound + outcome.usage.output
            if outcome.estimated:
                self.prompt.estimated = self.session.estimated = True
            self._prompt_margin += max(0, outcome.usage.prompt - request.prompt_bound)
            if outcome.overrun and outcome.usage.prompt <= request.prompt_bound:
                self._price_factor *= outcome.overrun * 1.1
            if outcome.surcharge:
                self._price_factor = max(self._price_factor, 1 + outcome.surcharge / 100)
        elif outcome.lost:
            tokens = request.prompt_bound + request.max_tokens
        for spend in (self.prompt, self.session):
            spend.confirmed += cost
            spend.unconfirmed += unconfirmed
            spend.turns += turns
            spend.api_ms += outcome.duration_ms
            if usage:
                spend.usage += usage
            if request.reserved_usd is None:
                spend.unpriced_tokens += tokens

    def charge(self, event: EmbeddingCharged) -> None:
        for spend in (self.prompt, self.session):
            spend.confirmed += to_pico(event.cost_usd or 0)
            spend.unconfirmed += to_pico(event.unconfirmed_usd)
            spend.unpriced_tokens += event.tokens if event.cost_usd is None else 0

    def take_report(self, report: ChildEnded) -> None:
        for spend in (self.prompt, self.session):
            spend.add_growth(self.children.get(report.child, Bill()), report.bill)
        self.children[report.child] = report.bill

    def rooms(self, caps: Caps, *, priced: bool) -> list[Room]:
        """In picodollars, or for a model with no price in tokens."""
        if not priced:
            left = UNPRICED_TOKEN_LIMIT - self.prompt.unpriced_tokens
            return [] if caps.prompt is None else [Room(left, "tokens", UNPRICED_TOKEN_LIMIT)]
        scopes = (("max_budget_usd", caps.prompt, self.prompt), ("max_session_usd", caps.session, self.session))
        return [Room(cap - s.confirmed - s.unconfirmed, name, cap) for name, cap, s in scopes if cap is not None]

    def reserve(
        self, left: int | None, price: Price | None, prompt_bound: int, wanted: int, least: int, *, hold_back: bool
    ) -> ModelRequested | None:
        """The request with the most output, between `least` and `wanted` tokens, whose worst case fits in `left`.

        With `hold_back`, one more call must fit after it, with this call's output as part of its prompt.
        """
        prompt_bound += self._prompt_margin
        meter = price or _PER_TOKEN
        if left is not None:
            left = int(left / self._price_factor) if self._price_factor > 1 else left
            prompt_rate, per_output = meter.dearest(prompt_bound)
            left -= prompt_bound * prompt_rate
            if hold_back:
                later_prompt = prompt_bound + WRAP_UP_EXTRA_TOKENS
                later_prompt_rate, later_output_rate = meter.dearest(later_prompt + wanted)
                left -= later_prompt * later_prompt_rate + least * later_output_rate
                per_output += later_prompt_rate
            if left < least * per_output:
                return None
            if per_output:
                wanted = min(wanted, left // per_output)
        reserved = None if price is None else to_dollars(self.widened(price.worst_case(prompt_bound, wanted)))
        return ModelRequested(wanted, prompt_bound, reserved)

    def widened(self, pico: int) -> int:
        return ceil(pico * self._price_factor) if self._price_factor > 1 else pico
