"""What a model's tokens cost: the user's own prices, else those bundled with genai-prices."""

import time
from bisect import bisect_left
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from reinlog.budget.money import to_pico
from reinlog.events import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

PerMillion = Annotated[float, Meta(ge=0, le=1e6)]


class OwnPrice(Struct, forbid_unknown_fields=True):
    """An entry of `prices=`, in dollars per million tokens."""

    input: PerMillion
    output: PerMillion
    cache_read: PerMillion | None = None
    cache_write: PerMillion | None = None


class Rates(NamedTuple):
    """Picodollars for one of each thing that `Usage` counts."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    web_search: int = 0


class Price(NamedTuple):
    """Rates by prompt size. Passing a threshold reprices the whole request."""

    tiers: tuple[Rates, ...]
    thresholds: tuple[int, ...] = ()

    def rates(self, prompt: int) -> Rates:
        return self.tiers[bisect_left(self.thresholds, prompt)]

    def cost(self, usage: Usage, prompt: int | None = None) -> int:
        """For the sum of several requests, give the prompt size that they have in common."""
        rates = self.rates(usage.prompt if prompt is None else prompt)
        return (
            usage.input * rates.input
            + usage.output * rates.output
            + usage.cache_read * rates.cache_read
            + usage.cache_write * rates.cache_write
            + usage.cache_write_1h * rates.cache_write_1h
            + usage.web_searches * rates.web_search
        )

    def dearest(self, prompt_bound: int) -> tuple[int, int]:
        """The highest prompt and output rates that can apply. We never ask for the one-hour cache."""
        prompt = output = 0
        for rates in self.tiers[: bisect_left(self.thresholds, prompt_bound) + 1]:
            prompt, output = max(prompt, rates.input, rates.cache_read, rates.cache_write), max(output, rates.output)
        return prompt, output

    def worst_case(self, prompt_bound: int, max_tokens: int) -> int:
        prompt_rate, output_rate = self.dearest(prompt_bound)
        return prompt_bound * prompt_rate + max_tokens * output_rate


FREE = Price((Rates(0, 0, 0, 0, 0),))


class Tariff:
    """One model's price, which may change with the date or the hour, and its context window."""

    def __init__(self, source: "Price | ModelInfo | None", window: int | None = None, *, own: bool = False) -> None:
        self._source = source
        self._converted: dict[int, Price] = {}
        self.window = window
        self.own = own  # the user's figures, which outrank a gateway's

    def now(self) -> Price | None:
        return self.at(time.time())

    def at(self, unix_seconds: float) -> Price | None:
        if self._source is None or isinstance(self._source, Price):
            return self._source
        listed = self._source.get_prices(datetime.fromtimestamp(unix_seconds, UTC))
        if id(listed) not in self._converted:
            self._converted[id(listed)] = _from_listing(listed)
        return self._converted[id(listed)]


def find_tariff(model: str, url: str = "", own_prices: Mapping[str, OwnPrice] | None = None) -> Tariff:
    listed = _find_listing(model, url)
    window = listed.context_window if listed else None
    if own := (own_prices or {}).get(model):
        return Tariff(_from_own(own), window, own=True)
    return Tariff(listed, window)


def _find_listing(model: str, url: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot  # slow to import

    # The host's own price, then the maker's, then OpenRouter's for names of the form maker/model.
    for provider_id, provider_url in ((None, url or None), (None, None), ("openrouter", None)):
        try:
            listed = get_snapshot().find_provider_model(model, None, provider_id, provider_url)[1]
        except LookupError:
            continue
        # A listing with no token prices is a free model, or one that is billed in a way we cannot bound.
        prices = vars(listed.get_prices(datetime.now(UTC)))
        if prices.get("input_mtok") is not None or model.endswith(":free"):
            return listed
    return None


def _per_token(dollars_per_million: float | Decimal) -> int:
    return -(-to_pico(dollars_per_million) // 1_000_000)


def _from_own(own: OwnPrice) -> Price:
    # Missing cache prices are taken at their dearest, so that the cap still holds.
    rate = _per_token(own.input)
    read = rate if own.cache_read is None else _per_token(own.cache_read)
    write = -(-rate * 5 // 4) if own.cache_write is None else _per_token(own.cache_write)
    return Price((Rates(rate, _per_token(own.output), read, write, max(write, 2 * rate)),))


def _from_listing(listed: "ModelPrice") -> Price:
    prices: dict[str, Any] = {key: price for key, price in vars(listed).items() if price is not None}
    thresholds = sorted({tier.start for price in prices.values() for tier in getattr(price, "tiers", ())})

    def rate(key: str, prompt: int, default: int = 0) -> int:
        if (price := prices.get(key)) is None:
            return default
        if hasattr(price, "tiers"):
            price = next((tier.price for tier in reversed(price.tiers) if prompt > tier.start), price.base)
        return _per_token(price)

    def rates(prompt: int) -> Rates:
        plain = rate("input_mtok", prompt)
        write = rate("cache_write_mtok", prompt, plain)
        return Rates(
            plain,
            rate("output_mtok", prompt),
            rate("cache_read_mtok", prompt, plain),
            write,
            rate("cache_write_1h_mtok", prompt, write),
            rate("web_searches_kcount", prompt) * 1000,
        )

    return Price((rates(0), *(rates(threshold + 1) for threshold in thresholds)), tuple(thresholds))
