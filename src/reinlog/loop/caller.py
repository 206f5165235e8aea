"""One paid call to the model: reserved, journaled, made and settled."""

import asyncio

from reinlog.budget.account import Account, Want
from reinlog.budget.bounds import PromptSize, counted_bound
from reinlog.budget.ledger import MIN_MAX_TOKENS
from reinlog.budget.prices import Price
from reinlog.events import ModelReplied, ModelRequested, TextDelta, TextRetracted
from reinlog.loop import replies
from reinlog.loop.routing import Router
from reinlog.loop.session import Session
from reinlog.loop.settlement import INTERRUPTED, Settlement
from reinlog.loop.setup import Setup
from reinlog.models.backoff import Backoff
from reinlog.models.base import Attempt, Request
from reinlog.models.faults import ModelFault

_WORTH_COUNTING_TOKENS = 4_000


class Caller:
    def __init__(self, session: Session, setup: Setup, account: Account, router: Router) -> None:
        self._session, self._setup, self._account, self._router = session, setup, account, router
        self._backoff = Backoff(setup.settings.retry_timeout, setup.settings.idle_timeout)
        self._price: Price | None = None
        self._streamed = 0

    @property
    def window(self) -> int | None:
        known = self._setup.settings.context_window or self._router.model.tariff.window
        return min(filter(None, (known, self._session.state.history.window)), default=None)

    async def reserve(self, request: Request, *, hold_back: bool, wanted: int | None = None) -> ModelRequested | None:
        """The call that the limits allow, if any. It is held, but not recorded yet."""
        account, model, size = self._account, self._router.model, request.size
        wanted = min(filter(None, (wanted, self._setup.settings.max_tokens, model.output_limit)))
        least = min(wanted, MIN_MAX_TOKENS + model.least_output)
        if window := self.window:
            wanted = max(least, min(wanted, window - size.estimate * 11 // 10))
        self._price = model.tariff.now()
        want, counted = Want(self._price, size.bound, wanted, least, hold_back), None
        if await self._is_worth_counting(want, size):
            await self._session.commit()
            if counted := await model.count_tokens(request):
                want = want._replace(prompt_bound=min(size.bound, counted_bound(counted)))
        if (reserved := await account.reserve(want)) and counted:
            reserved.counted = size.bound, counted
        return reserved

    async def _is_worth_counting(self, want: Want, size: PromptSize) -> bool:
        await self._account.refresh()
        if quote := self._account.quote(want):
            return quote.max_tokens < want.most and size.bound - size.estimate >= _WORTH_COUNTING_TOKENS
        lowest = want._replace(prompt_bound=size.estimate // 4, most=want.least)
        return self._account.may_gain_room or self._account.quote(lowest) is not None

    async def call(self, request: Request, reserved: ModelRequested) -> ModelReplied | ModelFault | None:
        """The reply; or a fault that waiting cannot cure; or None, after a wait, to try again."""
        session, model = self._session, self._router.model
        session.record(reserved)
        await session.commit()
        streams = session.listener and reserved.purpose != "summary"
        attempt = Attempt(
            request, reserved.max_tokens, self._backoff.idle_seconds, self._stream if streams else _ignore
        )
        self._streamed = 0
        settlement = Settlement(session.state, reserved, self._price, model.tariff.own, self._setup.prices)
        try:
            reply = await model.complete(attempt)
        except asyncio.CancelledError:
            self._retract()
            session.record(settlement.failed(INTERRUPTED, attempt.usage, attempt.usage_is_final))
            raise
        except ModelFault as fault:
            fault.message = session.redact(fault.message)
            wait = self._backoff.wait_after(fault, has_fallback=self._router.has_fallback)
            self._retract()
            session.record(settlement.failed(fault, attempt.usage, attempt.usage_is_final, wait))
            self._account.release()
            if wait is None:
                self._backoff.reset()
                return fault
            await session.commit()
            await asyncio.sleep(wait)
            return None
        self._backoff.reset()
        if reply.stop_reason in replies.DROPPED:
            self._retract()
        self._router.note_saving(replied := settlement.replied(reply, request.size.estimate))
        session.record(replied)
        self._account.release()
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
