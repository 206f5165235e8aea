"""Model calls as the rows that cost reports add up."""

import time
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import astuple

from reinlog.budget.money import to_pico
from reinlog.events import EmbeddingCharged, ModelFailed, ModelReplied, Routed, Usage
from reinlog.journal import SpendKey, Spent

# The prompt sizes beyond which some model is dearer.
_BANDS = (32_000, 100_000, 128_000, 200_000, 256_000, 272_000, 1 << 40)
_DAY_MS = 86_400_000


@lru_cache(maxsize=1024)
def _day(number: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(number * 86_400))


def spend_key(at: int, agent: str, model: str, tools: Iterable[str], prompt: int) -> SpendKey:
    band = _BANDS[min(bisect_left(_BANDS, prompt), len(_BANDS) - 1)]
    return SpendKey(
        _day(at // _DAY_MS), agent, model, ",".join(sorted({name.replace(",", "_") for name in tools})), band
    )


def one_call(usage: Usage, cost: int | None, unconfirmed: int = 0, saved: int = 0, wasted: int = 0) -> Spent:
    return Spent(1, cost or 0, unconfirmed, cost is None, saved, wasted, *astuple(usage))


def spent_on_embedding(event: EmbeddingCharged, agent: str) -> tuple[SpendKey, Spent]:
    cost = None if event.cost_usd is None else to_pico(event.cost_usd)
    spent = one_call(Usage(event.tokens), cost, to_pico(event.unconfirmed_usd))
    return spend_key(event.at, agent, event.model, (), 0), spent._replace(calls=int(event.tokens > 0))


def spent_by(outcome: ModelReplied | ModelFailed) -> Spent | None:
    """None for a failure that cost nothing."""
    if not outcome.usage and not outcome.unconfirmed_usd:
        return None
    cost = None if outcome.cost_usd is None else to_pico(outcome.cost_usd)
    saved = to_pico(outcome.saved_usd) if isinstance(outcome, ModelReplied) and outcome.saved_usd else 0
    return one_call(outcome.usage or Usage(), cost, to_pico(outcome.unconfirmed_usd), saved)


def written_off(routed: Routed) -> Spent:
    return Spent(saved=-to_pico(routed.unsaved_usd), wasted=to_pico(routed.wasted_usd))


def usage_of(spent: Spent) -> Usage:
    return Usage(*spent[6:])
