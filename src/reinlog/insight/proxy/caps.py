"""One cap for everything that passes through the proxy, by the same reservation as an agent's."""

import asyncio
import re

import msgspec
from msgspec import Raw

from reinlog.budget.bounds import PromptSize
from reinlog.budget.ledger import MIN_MAX_TOKENS, Caps, Ledger
from reinlog.budget.money import format_dollars, to_dollars, to_pico
from reinlog.budget.prices import Price
from reinlog.errors import ConfigError
from reinlog.events import ModelFailed, ModelReplied, ModelRequested, encode
from reinlog.insight.proxy.requests import Body
from reinlog.models.frames import count

_OLD_GPT = re.compile(r"gpt-3|gpt-4(-|$)")  # these refuse a higher limit
_MOST_OUTPUT = 10_000_000
_FOR_AN_HOUR = re.compile(rb'"ttl"\s*:\s*"1h"')


class OverCap(Exception):
    pass


class SharedCap:
    def __init__(self, total: int | None, per_session: int | None) -> None:
        self._total, self._per_session = total, per_session
        self.is_set = total is not None or per_session is not None
        self._spent = self._held = 0
        self._settled = asyncio.Event()

    async def reserve(
        self, ledger: Ledger, price: Price | None, size: PromptSize, body: Body, data: bytes
    ) -> ModelRequested:
        limits = [limit for limit in (body.max_completion_tokens, body.max_tokens) if limit and limit > 0]
        wanted = min(max(limits, default=4096 if _OLD_GPT.match(body.model) else 16_000), _MOST_OUTPUT)
        if self.is_set and price is None:
            raise ConfigError(f"the model {body.model!r}, whose price is not known; give it with --prices")
        if price and self.is_set and _FOR_AN_HOUR.search(data):
            price = Price(
                tuple(rates._replace(cache_write=rates.cache_write_1h) for rates in price.tiers), price.thresholds
            )
        least = min(wanted, MIN_MAX_TOKENS + count((body.thinking or {}).get("budget_tokens")))
        while True:
            lefts = [room.left for room in ledger.rooms(Caps(session=self._per_session), priced=True)]
            lefts += [] if self._total is None else [self._total - self._spent - self._held]
            reserved = ledger.reserve(min(lefts, default=None), price, size.bound, wanted, least, hold_back=False)
            if reserved and (reserved.max_tokens == wanted or not self._held or self._total is None):
                self._held += to_pico(reserved.reserved_usd or 0)
                return reserved
            if not self._held or self._total is None:
                caps = {"--max-budget-usd": self._total, "--max-session-usd": self._per_session}
                named = " and ".join(f"{flag} {to_dollars(cap):f}" for flag, cap in caps.items() if cap is not None)
                spent = format_dollars(to_dollars(self._spent))
                raise OverCap(f"The worst case of this request does not fit in {named}. The proxy has counted {spent}.")
            await self._settled.wait()  # calls in flight mostly cost far less than they hold

    def settle(self, reserved: ModelRequested, outcome: ModelReplied | ModelFailed) -> None:
        self._held -= to_pico(reserved.reserved_usd or 0)
        self._spent += to_pico(outcome.cost_usd or 0) + to_pico(outcome.unconfirmed_usd)
        self._settled.set()
        self._settled = asyncio.Event()


def with_limit(format: str, data: bytes, body: Body, max_tokens: int) -> bytes:
    """The request as it came, unless its limit on output is missing or has to be lower."""
    names = [name for name in ("max_tokens", "max_completion_tokens") if getattr(body, name) is not None]
    least = (
        0 if format == "anthropic" else 1
    )  # there 0 only warms the cache; elsewhere it can mean no limit, as -1 does
    if not (unfit := [name for name in names if not least <= getattr(body, name) <= max_tokens]) and names:
        return data
    new_name = "max_completion_tokens" if re.match(r"gpt-|o\d", body.model) else "max_tokens"
    return encode(msgspec.json.decode(data, type=dict[str, Raw]) | dict.fromkeys(unfit or [new_name], max_tokens))
