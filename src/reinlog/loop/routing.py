"""Which model answers next: a cascade that moves up on evidence, and fallbacks for an outage."""

import asyncio
import re

from msgspec.structs import replace

from reinlog import events as ev
from reinlog.budget.money import to_dollars, to_pico
from reinlog.loop import notices
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.models.base import Model
from reinlog.text import composed, one_line
from reinlog.threads import call_off_loop

_EVIDENCE: dict[ev.NoticeKind, str] = {
    "repair": "an answer did not fit its schema",
    "misfire": "a reply did not fit its schema",
    "empty": "a reply was empty",
    "plan": "no plan was made",
    "retry": "an answer failed its check",
}
_RULE_SECONDS = 60


class Router:
    def __init__(self, session: Session, setup: Setup) -> None:
        self._session, self._state, self._setup = session, session.state, setup
        self._cascade, self._fallbacks = setup.models.cascade, setup.models.fallbacks
        self._definition: tuple[ev.Definition, ev.Definition] | None = None

    @property
    def _rung(self) -> int:
        return min(self._state.prompt.route.rung, len(self._cascade) - 1)  # the agent may have changed since

    @property
    def model(self) -> Model:
        fallback = self._state.prompt.route.fallback
        return self._fallbacks[fallback - 1] if 0 < fallback <= len(self._fallbacks) else self._cascade[self._rung]

    @property
    def definition(self) -> ev.Definition:
        given, model = self._setup.definition, self.model
        if len(self._cascade) == 1 and not self._fallbacks:
            return given
        if not self._definition or self._definition[0] is not given or self._definition[1].model != model.id:
            self._definition = given, replace(given, model=model.id)
        return self._definition[1]

    @property
    def position(self) -> tuple[int, int]:
        return self._rung, self._state.prompt.route.fallback

    @property
    def has_fallback(self) -> bool:
        return self._state.prompt.route.fallback < len(self._fallbacks)

    @property
    def _can_move_up(self) -> bool:
        return self._rung < len(self._cascade) - 1

    def note_saving(self, reply: ev.ModelReplied) -> None:
        """Note on a cheap model's reply what the strongest would have charged more for the same tokens."""
        is_cheap = self._can_move_up and not self._state.prompt.route.fallback
        if is_cheap and reply.cost_usd is not None and (price := self._cascade[-1].tariff.now()):
            reply.saved_usd = to_dollars(price.cost(reply.usage) - to_pico(reply.cost_usd))

    async def decide(self) -> bool:
        """Before a model call. Whether a decision was recorded."""
        route = self._state.prompt.route
        if not route.has_begun and (len(self._cascade) > 1 or self._setup.first_route != (0, 0)):
            (rung, fallback), reason = self._setup.first_route, "its parent was on this model"
            if rung < len(self._cascade) - 1 and (why := await self._straight_to_the_top()):
                rung, fallback, reason = len(self._cascade) - 1, 0, why
            self._record("start", reason if rung or fallback else "a cascade starts cheap", rung, fallback)
            return True
        return route.plea is not None and self.move_up(f"the model asked for help: {one_line(route.plea, 300)}")

    async def _straight_to_the_top(self) -> str:
        rule, prompt = self._setup.escalate_if, self._state.prompt.message.text
        if rule is None:
            return ""
        await self._session.commit()
        if isinstance(rule, re.Pattern):
            return f"escalate_if matched {one_line(found[0], 80)!r}" if (found := rule.search(composed(prompt))) else ""
        try:
            async with asyncio.timeout(_RULE_SECONDS):
                said = await call_off_loop(rule, prompt)
        except Exception as error:
            return f"escalate_if failed, so nothing says that the task is easy: {error!r}"
        return (f"escalate_if: {said}" if isinstance(said, str) else "escalate_if chose it") if said else ""

    def weigh(self, notice: ev.Notice) -> None:
        if notice.kind in _EVIDENCE:
            self.move_up(_EVIDENCE[notice.kind])

    def move_up(self, reason: str) -> bool:
        if not self._can_move_up:
            return False
        self._record("up", reason, self._rung + 1, 0)
        done = notices.already_done(self._state.prompt.repeatable)
        self._session.record(notices.notice("escalated", self._session.redact(f"{reason}. {done}".strip())))
        return True

    def fall_back(self, reason: str) -> bool:
        if has_fallback := self.has_fallback:
            self._record("fallback", reason, self._rung, self._state.prompt.route.fallback + 1)
        return has_fallback

    def _record(self, kind: ev.RouteKind, reason: str, rung: int, fallback: int) -> None:
        model, route = self._fallbacks[fallback - 1] if fallback else self._cascade[rung], self._state.prompt.route
        routed = ev.Routed(kind, model.id, self._session.redact(reason), rung, fallback)
        if kind == "up":
            routed.wasted_usd, routed.unsaved_usd = to_dollars(route.cost), to_dollars(route.saved)
        self._session.record(routed)
