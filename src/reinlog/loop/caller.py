"""One paid call to the model: reserved, journaled, made and settled."""

import asyncio

from reinlog.budget.bounds import counted_bound
from reinlog.budget.ledger import MIN_MAX_TOKENS
from reinlog.budget.prices import Price
from reinlog.events import ModelReplied, ModelRequested, TextDelta, TextRetracted
from reinlog.loop import replies
from reinlog.loop.session import Session
from reinlog.loop.settlement import INTERRUPTED, Settlement
from reinlog.loop.setup import Setup
from reinlog.models.backoff import Backoff
from reinlog.models.base import Attempt, Request
from reinlog.models.faults import ModelFault

_WORTH_COUNTING_TOKENS = 4_000


class Caller:
    def __init__(self, session: Session, setup: Setup) -> None:
        self._session, self._setup = session, setup
        self._ledger = session.state.ledger
        self._backoff = Backoff(setup.settings.retry_timeout, setup.settings.idle_timeout)
        self._price: Price | None = None
        self._streamed = 0

    @property
    def window(self) -> int | None:
        known = self._setup.settings.context_window or self._setup.model.tariff.window
        return min(filter(None, (known, self._session.state.history.window)), default=None)

    async def reserve(self, request: Request, *, hold_back: bool, wanted: int | None = None) -> ModelRequested | None:
        """The call that the caps allow, if any. Nothing is recorded yet."""
        setup, model, size = self._setup, self._setup.model, request.size
        wanted = min(filter(None, (wanted, setup.settings.max_tokens, model.output_limit)))
        least = min(wanted, MIN_MAX_TOKENS + model.least_output)
        if window := self.window:
            wanted = max(least, min(wanted, window - size.estimate * 11 // 10))
        price = self._price = model.tariff.now()
        reserved = self._ledger.reserve(setup.caps, price, size.bound, wanted, least, hold_back=hold_back)
        if reserved and (reserved.max_tokens == wanted or size.bound - size.estimate < _WORTH_COUNTING_TOKENS):
            return reserved
        if not self._ledger.reserve(setup.caps, price, size.estimate // 4, least, least, hold_back=hold_back):
            return reserved  # no count could be low enough
        await self._session.commit()
        if not (counted := await model.count_tokens(request)):
            return reserved
        bound = min(size.bound, counted_bound(counted))
        if reserved := self._ledger.reserve(setup.caps, price, bound, wanted, least, hold_back=hold_back):
            reserved.counted = size.bound, counted
        return reserved

    async def call(self, request: Request, reserved: ModelRequested) -> ModelReplied | ModelFault | None:
        """The reply; or a fault that waiting cannot cure; or None, after a wait, to try again."""
        session = self._session
        session.record(reserved)
        await session.commit()
        streams = session.listener and reserved.purpose != "summary"
        attempt = Attempt(
            request, reserved.max_tokens, self._backoff.idle_seconds, self._stream if streams else _ignore
        )
        self._streamed = 0
        settlement = Settlement(session.state, reserved, self._price, self._setup.model.tariff.own, self._setup.prices)
        try:
            reply = await self._setup.model.complete(attempt)
        except asyncio.CancelledError:
            self._retract()
            session.record(settlement.failed(INTERRUPTED, attempt.usage, attempt.usage_is_final))
            raise
        except ModelFault as fault:
            fault.message = session.redact(fault.message)
            wait = self._backoff.wait_after(fault)
            self._retract()
            session.record(settlement.failed(fault, attempt.usage, attempt.usage_is_final, wait))
            if wait is None:
                return fault
            await session.commit()
            await asyncio.sleep(wait)
            return None
        self._backoff.reset()
        if reply.stop_reason in replies.DROPPED:
            self._retract()
        session.record(replied := settlement.replied(reply, request.size.estimate))
        return replied

    def _stream(self, text: str) -> None:
        if text and self._session.listener:
            self._streamed += len(text)
            self._session.listener(TextDelta(text))

    def _retract(self) -> None:
        if self._streamed and self._session.listener:
            self._session.listener(TextRetracted(self._streamed))


def _ignore(text: str) -> None:
    pass
