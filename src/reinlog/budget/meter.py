"""Paying for embeddings from a ledger, by the same reservation as a model call."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from reinlog.budget.account import Account, Want
from reinlog.budget.money import to_dollars
from reinlog.budget.prices import Price
from reinlog.errors import EmbeddingError
from reinlog.events import ZERO, EmbeddingCharged, Usage


class Hold(NamedTuple):
    price: Price | None
    bound: int
    event: EmbeddingCharged


class Meter:
    def __init__(self, account: Account, record: Callable[[EmbeddingCharged], Awaitable[None]]) -> None:
        """`record` must charge the ledger before it first waits."""
        self._account, self._record = account, record

    async def hold(self, model: str, price: Price | None, bound: int) -> Hold:
        account = self._account
        async with account.one_at_a_time:
            if (reserved := await account.reserve(Want(price, bound, is_turn=False))) is None:
                raise EmbeddingError(f"Cannot embed. {account.explain_stop(priced=price is not None)}")
            account.release()  # the event itself holds it from here on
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
