"""Turning the outcome of one model call into the event that settles its reservation."""

import re
import time
from collections.abc import Mapping

from reinlog.budget.bounds import BYTES_PER_TOKEN
from reinlog.budget.money import to_dollars, to_pico
from reinlog.budget.prices import OwnPrice, Price, find_tariff
from reinlog.events import ZERO, ModelFailed, ModelReplied, ModelRequested, Usage, encode
from reinlog.loop import replies
from reinlog.loop.context import alias
from reinlog.loop.state import State
from reinlog.models.base import Reply
from reinlog.models.faults import ModelFault

INTERRUPTED = ModelFault("interrupted", "The call was interrupted.", lost=True)
_MALFORMED_CHARACTERS = 100_000
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class Settlement:
    """Made as the call starts, since it also times it."""

    def __init__(
        self,
        state: State,
        reserved: ModelRequested,
        price: Price | None,
        is_own_price: bool,
        prices: Mapping[str, OwnPrice],
    ) -> None:
        self._state, self._reserved = state, reserved
        self._price, self._is_own_price, self._prices = price, is_own_price, prices
        self._started = time.monotonic()

    def _ms_until(self, moment: float) -> int:
        return max(0, round((moment - self._started) * 1000))

    def failed(self, fault: ModelFault, usage: Usage | None, is_final: bool, wait: float | None = None) -> ModelFailed:
        price, reserved = self._price, self._reserved
        failed = ModelFailed(
            fault.kind, fault.message, fault.status, duration_ms=self._ms_until(time.monotonic()), retry_in=wait
        )
        if usage and is_final:
            failed.usage, failed.cost_usd = usage, to_dollars(price.cost(usage)) if price else ZERO
        elif fault.lost:
            failed.lost, failed.unconfirmed_usd = True, reserved.reserved_usd or ZERO
            if price and usage:
                rest = Usage(output=max(0, reserved.max_tokens - usage.output))
                failed.unconfirmed_usd = to_dollars(self._state.ledger.widened(price.cost(usage + rest)))
        return failed

    def replied(self, reply: Reply, prompt_estimate: int) -> ModelReplied:
        self._make_calls_legal(reply)
        usage, reserved, written = reply.usage, self._reserved, 0
        if usage is None or not usage.output:
            written = min(reserved.max_tokens, len(encode([reply.content, reply.extra]))) if reply.content else 0
            guess = reserved.max_tokens if reply.stop_reason in replies.CUT_OFF else -(-written // BYTES_PER_TOKEN)
            usage = (usage or Usage(min(prompt_estimate, reserved.prompt_bound))) + Usage(output=guess)
        replied = ModelReplied(
            reply.content,
            reply.stop_reason,
            usage,
            ttft_ms=self._ms_until(reply.first_token_at),
            duration_ms=self._ms_until(time.monotonic()),
            purpose=reserved.purpose,
            estimated=usage != reply.usage,
            malformed={
                reply.content[index]["id"]: sent[:_MALFORMED_CHARACTERS]
                for index, sent in reply.malformed.items()
                if reply.content[index]["type"] == "tool_use"
            },
            extra=reply.extra,
            surcharge=0 if self._is_own_price else reply.surcharge,
        )
        if (price := self._price) and (cost := self._cost(reply, usage, price)) is not None:
            cost += -(-cost * replied.surcharge // 100)
            replied.cost_usd = to_dollars(cost)
            if (held := to_pico(reserved.reserved_usd or 0)) and cost > held:
                replied.overrun = cost / held
            if reply.usage is None:
                # The estimate may be low, so the cap also counts the rest of what the bytes allow.
                worst = price.worst_case(reserved.prompt_bound, max(written, usage.output))
                replied.unconfirmed_usd = to_dollars(max(0, worst - cost))
        return replied

    def _cost(self, reply: Reply, usage: Usage, price: Price) -> int | None:
        if reply.billed_usd is not None and not self._is_own_price:
            return to_pico(reply.billed_usd)
        cost = price.cost(usage)
        for name, other_usage in reply.other_usage:
            if (other_price := find_tariff(name, own_prices=self._prices).now()) is None:
                return None
            cost += other_price.cost(other_usage)
        return cost

    def _make_calls_legal(self, reply: Reply) -> None:
        """Gateways send empty and reused ids, and a name that a model invented can be one that they refuse."""
        state, used = self._state, set()
        for index, block in enumerate(reply.content):
            if block.get("type") == "tool_use":
                call_id = block.get("id")
                if not call_id or not isinstance(call_id, str) or call_id in state.calls or call_id in used:
                    block["id"] = alias(f"{state.start.nonce}:{state.seq}:{index}")
                used.add(block["id"])
                block["name"] = _NOT_IN_A_NAME.sub("_", str(block.get("name") or "unnamed"))[:64]
