"""One recorded call: reading its reply as that passes, and settling it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal

from reinlog import events as ev
from reinlog.insight.proxy.conversation import Conversation, echo_of
from reinlog.loop.settlement import INTERRUPTED, Settlement
from reinlog.models.anthropic import AnthropicAssembler
from reinlog.models.faults import ModelFault, fault_from_error
from reinlog.models.frames import UNREADABLE, loads
from reinlog.models.openai_reply import OpenAIAssembler

_ERROR_BYTES = 1 << 16


class Tap:
    """Whatever goes wrong with reading the reply, its bytes still pass."""

    def __init__(
        self,
        format: str,
        conversation: Conversation,
        settlement: Settlement,
        estimate: int,
        held: Decimal | None,
        on_end: Callable[[ev.ModelReplied | ev.ModelFailed], object],
    ) -> None:
        """`held` is what a cap has reserved."""
        self._assembler = (AnthropicAssembler if format == "anthropic" else OpenAIAssembler)(lambda text: None)
        self._conversation, self._settlement, self._estimate, self._held = conversation, settlement, estimate, held
        self._on_end, self._has_ended = on_end, False
        self._error = b""
        self.fault: ModelFault | None = None
        self.status = 0

    def feed(self, chunk: bytes) -> None:
        if self.status >= 300:
            self._error += chunk[: _ERROR_BYTES - len(self._error)]
        elif self.fault is None and not self._has_ended:
            with self._reading():
                self._assembler.feed(chunk)
            # With the last frame, not at the connection's end: the next request may follow at once.
            if self._assembler.closed or self.fault:
                self.end()

    def end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._on_end(self._replied() or self._failed())

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ModelFault as fault:
            self.fault = fault
        except UNREADABLE:
            self.fault = ModelFault("transient", "The reply could not be read.", lost=True)

    def _replied(self) -> ev.ModelReplied | None:
        if self.fault or self.status >= 300:
            return None
        with self._reading():
            reply = self._assembler.finish()
            sent_ids, echo = echo_of(reply.content)
            outcome = self._settlement.replied(reply, self._estimate)
            if outcome.estimated and self._held:  # unreported thinking may have used the whole reservation
                outcome.unconfirmed_usd = max(ev.ZERO, self._held - (outcome.cost_usd or ev.ZERO))
            clean = self._conversation.redacted
            outcome.content, outcome.extra = clean(outcome.content), clean(outcome.extra)
            outcome.malformed = clean(outcome.malformed)
            self._conversation.take_reply(outcome, sent_ids, echo)
            return outcome
        return None

    def _failed(self) -> ev.ModelFailed:
        fault, usage, is_final = self._refusal() if self.status >= 300 else self.fault or INTERRUPTED, None, False
        with suppress(*UNREADABLE):
            usage, is_final = self._assembler.reported()
        failed, session = self._settlement.failed(fault, usage, is_final), self._conversation.session
        failed.message = session.redact(failed.message)
        session.record(failed)
        return failed

    def _refusal(self) -> ModelFault:
        try:
            return fault_from_error(loads(self._error), self.status)
        except UNREADABLE:
            return fault_from_error(f"HTTP {self.status}", self.status)
