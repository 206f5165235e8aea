"""Getting the model's next reply, within the budget and the context window."""

from collections import Counter

from reinlog.budget.account import Account
from reinlog.events import (
    GenerationStarted,
    ModelReplied,
    ModelRequested,
    Notice,
    ResultsClipped,
    RunEnded,
    ToolFinished,
)
from reinlog.loop import compaction, notices, replies
from reinlog.loop.caller import Caller
from reinlog.loop.context import Context
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.refusals import Refusals
from reinlog.loop.routing import Router
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.loop.verdict import after_misfire, failure
from reinlog.models.base import Request
from reinlog.models.faults import ModelFault

_CLIPS = (8_000, 2_000, 500, 100)
_TOO_MANY_BYTES = 413
_WRONG_KEY_OR_MODEL = (401, 403, 404)
_MOST_RECOVERIES = {"overflow": 4, "signature": 1, "refused_block": 8}

Step = RunEnded | Notice | None


class Turns:
    def __init__(self, session: Session, setup: Setup, hooks: HookPoints, account: Account, router: Router) -> None:
        self._session, self._setup, self._state = session, setup, session.state
        self._hooks, self._account, self._router = hooks, account, router
        self._caller = Caller(session, setup, account, router)
        self._recoveries: Counter[str] = Counter()  # since the last reply
        self.refusals = Refusals(session)
        self._overflow: ModelFault | None = None  # one that compaction has yet to answer

    @property
    def context_limit(self) -> int:
        return compaction.threshold(self._caller.window)

    async def ask(self) -> Step:
        """Take one step towards the next reply: compact, or call the model once."""
        context = await self._current_context()
        if context.ends_with_stale_reply:
            return notices.notice("continue")
        request, prompt = context.request(), self._state.prompt
        limit = min(self.context_limit, self._affordable_context())
        if self._overflow or request.size.estimate > limit:
            step, changed = await self._compact(context, limit)
            if changed:
                return step
        reserved = await self._caller.reserve(request, hold_back=True)
        if not reserved and not self._state.ledger.prompt.turns:
            # There is nothing to wrap up yet, so the first call may have it all.
            reserved = await self._caller.reserve(request, hold_back=False)
        if not reserved:
            return await self._wrap_up(context)
        if prompt.wrap_up != "no":
            return notices.notice("continue")
        return await self._call(context, request, reserved)

    def _affordable_context(self) -> int:
        """A chat must not grow until its history alone uses up the cap of each new prompt."""
        cap = self._setup.caps.prompt
        if not cap or self._state.ledger.prompt.turns or not (price := self._router.model.tariff.now()):
            return compaction.COMPACT_AT_TOKENS
        rate = price.dearest(0)[0]
        return max(cap // (3 * rate), 4_000) if rate else compaction.COMPACT_AT_TOKENS

    def note_overflow(self, fault: ModelFault) -> Step:
        self._overflow = fault
        return self._count_recovery(fault)

    async def _current_context(self) -> Context:
        session, history, definition = self._session, self._state.history, self._router.definition
        if history.definition and history.routed_at > history.generation:
            session.record(GenerationStarted("routed", definition))
        elif history.definition is not definition and history.definition != definition:
            session.record(GenerationStarted("definition" if history.definition else "start", definition))
        history.definition = definition  # equal, and now quick to compare
        if session.context is None or not session.context.is_current(self._router.model):
            session.context = Context(history, self._router.model)
        await session.context.update(session.get_blob)
        return session.context

    async def _call(self, context: Context, request: Request, reserved: ModelRequested) -> Step:
        outcome = await self._caller.call(request, reserved)
        if isinstance(outcome, ModelFault):
            return self._recover(outcome, context)
        if outcome and outcome.stop_reason not in replies.DROPPED:
            self._recoveries.clear()
            self.refusals.accepted()
        return None

    async def _wrap_up(self, context: Context) -> Step:
        """Spend the call that was held back, on as much of the last results as fits."""
        prompt, ledger = self._state.prompt, self._state.ledger
        if prompt.wrap_up != "done" and ledger.prompt.turns:
            notice = notices.notice("wrap_up") if prompt.wrap_up == "no" else None
            for clip in (None, *self._useful_clips()):
                request = await context.preview(notice, clip, self._session.get_blob)
                if reserved := await self._caller.reserve(request, hold_back=False):
                    if clip:
                        self._session.record(ResultsClipped(clip))
                    if notice:
                        self._session.record(notice)
                    reserved.purpose = "wrap_up"
                    await context.update(self._session.get_blob)
                    return await self._call(context, context.request(forbid_tools=True), reserved)
        priced = self._router.model.tariff.now() is not None
        return self._account.stop(priced=priced)

    def _useful_clips(self) -> list[int]:
        history = self._state.history
        unseen = [item for item in history.unseen() if isinstance(item, ToolFinished)]
        sizes = (history.clips.get(item.seq) or (_CLIPS[0] + 1 if item.media else len(item.content)) for item in unseen)
        longest = max(sizes, default=0)
        return [clip for clip in _CLIPS if clip < longest]

    async def _compact(self, context: Context, limit: int) -> tuple[Step, bool]:
        """What came of it, and whether the context or the run has changed."""
        overflow, tokens = self._overflow, context.request().size.estimate
        generation = GenerationStarted("overflow" if overflow else "compaction")
        if overflow:
            # Our estimate was too low, or the window is smaller than we knew. Each try aims lower.
            limit = (
                min(limit, compaction.threshold(overflow.window), tokens * 4 // 5) >> self._recoveries["overflow"] - 1
            )
            generation.window = overflow.window or (
                tokens if tokens > 4_000 and overflow.status != _TOO_MANY_BYTES else 0
            )
        cut = compaction.plan_cut(self._state, self._router.model.name, tokens, limit, forced=bool(overflow))
        if cut and not await self._hooks.before_compaction() and not overflow:
            cut = None
        if self._state.prompt.halted:
            return None, True
        if cut:
            generation.clear_before = generation.keep_from = cut.keep_from
            if cut.needs_summary:
                summary = await self._summarise(cut.keep_from, limit)
                if not isinstance(summary, str):
                    return summary, True
                generation.summary = summary or None
        self._overflow = None
        if changed := bool(overflow or (cut and (cut.clears or generation.summary))):
            self._session.record(generation)
            context = await self._current_context()
        ceiling = limit if overflow else (self._caller.window or 0) * 9 // 10
        if ceiling and context.request().size.estimate > ceiling and (clips := self._useful_clips()):
            sizes = [(clip, (await context.preview(None, clip, self._session.get_blob)).size) for clip in clips]
            self._session.record(ResultsClipped(next((c for c, size in sizes if size.estimate <= ceiling), clips[-1])))
            return None, True
        if overflow and not cut and self._recoveries["overflow"] > 1:
            return failure(f"The prompt does not fit the model's context. Shorten it. {overflow.message}"), True
        return None, changed

    async def _summarise(self, keep_from: int, limit: int) -> str | Step:
        """The summary; "" if the budget has no room for one; else how the attempt ended."""
        model, is_new_prompt = self._router.model, not self._state.ledger.prompt.turns
        wanted = max(min(compaction.SUMMARY_TOKENS, limit // 5), 1_024) + model.least_output
        # The window holds dense text at two bytes a token. A small cap may pay only for less.
        most = 2 * (limit if self._overflow else min(self.context_limit, 2 * limit))
        for room in (most, most // 2, most // 4):
            request = compaction.summary_request(model, compaction.transcript(self._state, keep_from, room))
            if reserved := await self._caller.reserve(request, hold_back=not is_new_prompt, wanted=wanted):
                break
        else:
            return ""
        reserved.purpose = "summary"
        if (outcome := await self._caller.call(request, reserved)) is None:
            return None
        if isinstance(outcome, ModelReplied):
            if outcome.text.strip() and outcome.stop_reason not in replies.DROPPED:
                return outcome.text
        elif outcome.kind == "overflow":
            return self.note_overflow(outcome)
        elif outcome.is_outage:
            return self._after_outage(outcome)
        elif outcome.status != 400:
            return _ended_by(outcome)
        # The model will not write one, and asking again at every step would only cost more.
        return compaction.transcript(self._state, keep_from, limit // 2)

    def _count_recovery(self, fault: ModelFault) -> RunEnded | None:
        self._recoveries[fault.kind] += 1
        return _ended_by(fault) if self._recoveries[fault.kind] > _MOST_RECOVERIES.get(fault.kind, 0) else None

    def _after_outage(self, fault: ModelFault) -> Step:
        if self._router.fall_back(fault.message):
            return None
        return RunEnded("error_during_execution", errors=(fault.message,), outage=True)

    def _recover(self, fault: ModelFault, context: Context) -> Step:
        if fault.is_outage:
            return self._after_outage(fault)
        if fault.kind == "misfire":
            return after_misfire(self._state.prompt, fault.message)
        if fault.kind == "overflow":
            is_cured = fault.status == _TOO_MANY_BYTES and self.refusals.shed_media()
            return None if is_cured else self.note_overflow(fault)
        if fault.kind == "fatal" and fault.status == 400:
            return self.refusals.try_without_leftovers(fault)
        if ending := self._count_recovery(fault):
            return ending
        if fault.kind == "signature":
            self._session.record(GenerationStarted("signature"))
            return None
        return self.refusals.withhold(fault, context)


def _ended_by(fault: ModelFault) -> RunEnded:
    """A wrong key is no fault of a step's task, so the step waits for a resume."""
    return RunEnded("error_during_execution", errors=(fault.message,), outage=fault.status in _WRONG_KEY_OR_MODEL)
