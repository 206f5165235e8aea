"""One paid call to the model: reserved, journaled, made and settled."""

import asyncio
import re
import time

from reinlog.budget.bounds import BYTES_PER_TOKEN, PromptSize, counted_bound
from reinlog.budget.ledger import MIN_MAX_TOKENS
from reinlog.budget.money import to_dollars, to_pico
from reinlog.budget.prices import Price, find_tariff
from reinlog.events import ZERO, ModelFailed, ModelReplied, ModelRequested, TextDelta, TextRetracted, Usage, encode
from reinlog.loop import replies
from reinlog.loop.backoff import Backoff
from reinlog.loop.context import alias
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.models.base import Attempt, Reply, Request
from reinlog.models.faults import ModelFault

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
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
        return self._ledger.reserve(setup.caps, price, bound, wanted, least, hold_back=hold_back)

    async def call(self, request: Request, reserved: ModelRequested) -> ModelReplied | ModelFault | None:
        """The reply; or a fault that waiting cannot cure; or None, after a wait, to try again."""
        session = self._session
        session.record(reserved)
        await session.commit()
        streams = session.listener and reserved.purpose != "summary"
        attempt = Attempt(
            request, reserved.max_tokens, self._backoff.idle_seconds, self._stream if streams else _ignore
        )
        started, self._streamed = time.monotonic(), 0
        try:
            reply = await self._setup.model.complete(attempt)
        except asyncio.CancelledError:
            self._fail(ModelFault("fatal", "The call was interrupted.", lost=True), attempt, reserved, started, None)
            raise
        except ModelFault as fault:
            fault.message = session.redact(fault.message)
            wait = self._backoff.wait_after(fault)
            self._fail(fault, attempt, reserved, started, wait)
            if wait is None:
                return fault
            await session.commit()
            await asyncio.sleep(wait)
            return None
        self._backoff.reset()
        if reply.stop_reason in replies.DROPPED:
            self._retract()
        session.record(replied := self._settle(reply, request.size, reserved, started))
        return replied

    def _stream(self, text: str) -> None:
        if text and self._session.listener:
            self._streamed += len(text)
            self._session.listener(TextDelta(text))

    def _retract(self) -> None:
        if self._streamed and self._session.listener:
            self._session.listener(TextRetracted(self._streamed))

    def _fail(
        self, fault: ModelFault, attempt: Attempt, reserved: ModelRequested, started: float, wait: float | None
    ) -> None:
        self._retract()
        failed = ModelFailed(fault.kind, fault.message, fault.status, duration_ms=_ms_since(started), retry_in=wait)
        price, usage = self._price, attempt.usage
        if usage and attempt.usage_is_final:
            failed.usage, failed.cost_usd = usage, to_dollars(price.cost(usage)) if price else ZERO
        elif fault.lost:
            failed.lost, failed.unconfirmed_usd = True, reserved.reserved_usd or ZERO
            if price and usage:
                rest = Usage(output=max(0, reserved.max_tokens - usage.output))
                failed.unconfirmed_usd = to_dollars(self._ledger.widened(price.cost(usage + rest)))
        self._session.record(failed)

    def _settle(self, reply: Reply, size: PromptSize, reserved: ModelRequested, started: float) -> ModelReplied:
        self._make_calls_legal(reply)
        usage = reply.usage
        written = 0
        if usage is None or not usage.output:
            written = min(reserved.max_tokens, len(encode([reply.content, reply.extra]))) if reply.content else 0
            guess = reserved.max_tokens if reply.stop_reason in replies.CUT_OFF else -(-written // BYTES_PER_TOKEN)
            usage = (usage or Usage(min(size.estimate, reserved.prompt_bound))) + Usage(output=guess)
        replied = ModelReplied(
            reply.content,
            reply.stop_reason,
            usage,
            ttft_ms=max(0, round((reply.first_token_at - started) * 1000)),
            duration_ms=_ms_since(started),
            purpose=reserved.purpose,
            estimated=usage != reply.usage,
            malformed={reply.content[i]["id"]: sent for i, sent in reply.malformed.items() if "id" in reply.content[i]},
            extra=reply.extra,
        )
        if (price := self._price) and (cost := self._cost(reply, usage, price)) is not None:
            replied.cost_usd = to_dollars(cost)
            if (held := to_pico(reserved.reserved_usd or 0)) and cost > held:
                replied.overrun = cost / held
            if reply.usage is None:
                # The estimate may be low, so the cap also counts the rest of what the bytes allow.
                worst = price.worst_case(reserved.prompt_bound, max(written, usage.output))
                replied.unconfirmed_usd = to_dollars(max(0, worst - cost))
        return replied

    def _cost(self, reply: Reply, usage: Usage, price: Price) -> int | None:
        if reply.billed_usd is not None and not self._setup.model.tariff.own:
            return to_pico(reply.billed_usd)
        cost = price.cost(usage)
        for name, other_usage in reply.other_usage:
            if (other_price := find_tariff(name, own_prices=self._setup.prices).now()) is None:
                return None
            cost += other_price.cost(other_usage)
        return cost

    def _make_calls_legal(self, reply: Reply) -> None:
        """Gateways send empty and reused ids, and a name that a model invented can be one that they refuse."""
        state, used = self._session.state, set()
        for index, block in enumerate(reply.content):
            if block.get("type") == "tool_use":
                call_id = block.get("id")
                if not call_id or not isinstance(call_id, str) or call_id in state.calls or call_id in used:
                    block["id"] = alias(f"{state.start.nonce}:{state.seq}:{index}")
                used.add(block["id"])
                block["name"] = _NOT_IN_A_NAME.sub("_", str(block.get("name") or "unnamed"))[:64]


def _ms_since(started: float) -> int:
    return round((time.monotonic() - started) * 1000)


def _ignore(text: str) -> None:
    pass
