"""Paying for embeddings from a ledger, by the same reservation as a model call."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from reinlog.budget.ledger import Caps, Ledger
from reinlog.budget.money import to_dollars
from reinlog.budget.prices import Price
from reinlog.errors import EmbeddingError
from reinlog.events import ZERO, EmbeddingCharged, Usage


class Hold(NamedTuple):
    price: Price | None
    bound: int
    event: EmbeddingCharged


class Meter:
    def __init__(self, ledger: Ledger, caps: Caps, record: Callable[[EmbeddingCharged], Awaitable[None]]) -> None:
        """`record` must charge the ledger before it first waits, so that parallel calls see each other."""
        self._ledger, self._caps, self._record = ledger, caps, record

    async def hold(self, model: str, price: Price | None, bound: int) -> Hold:
        if (reserved := self._ledger.reserve(self._caps, price, bound, 0, 0, hold_back=False)) is None:
            raise EmbeddingError(f"Cannot embed. {self._ledger.explain_stop(self._caps, priced=price is not None)}")
        await self._record(event := EmbeddingCharged(model, unconfirmed_usd=reserved.reserved_usd or ZERO))
        return Hold(price, bound, event)

    async def settle(self, hold: Hold, tokens: int | None) -> None:
        """With no count from the provider, the worst case stays counted."""
        price, bound, held = hold
        if price is None:
            await self._record(
                EmbeddingCharged(held.model, bound if tokens is None else tokens, ZERO if tokens == 0 else None)
            )
        elif tokens is not None:
            cost = to_dollars(price.cost(Usage(tokens)))
            await self._record(EmbeddingCharged(held.model, tokens, cost, held.unconfirmed_usd.copy_negate()))
