"""A session's state: a fold of its events, and nothing else."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from reinlog import events as ev
from reinlog.budget.ledger import Ledger
from reinlog.loop import replies
from reinlog.loop.guard import LoopGuard
from reinlog.text import one_line
from reinlog.tools.notes import current

Item = ev.UserMessage | ev.Notice | ev.ModelReplied | ev.ToolFinished


@dataclass(slots=True)
class OpenCall:
    """A call that has no result yet."""

    call: ev.Call
    input: ev.Json  # as hooks have left it
    started: ev.ToolStarted | None = None
    question: ev.ApprovalRequested | None = None
    decision: ev.ApprovalDecided | None = None
    superseded: bool = False  # a new prompt has come since

    @property
    def is_safe_to_finish(self) -> bool:
        return bool(self.started and self.started.effect == "idempotent")


@dataclass(slots=True)
class Prompt:
    """The work on one prompt, across its resumes."""

    seq: int = 0
    guard: LoopGuard = field(default_factory=LoopGuard)
    notices: Counter[ev.NoticeKind] = field(default_factory=Counter)  # since the last call that succeeded
    repairs: int = 0
    was_sent_back: bool = False  # by a Stop hook
    results: list[ev.ToolFinished] = field(default_factory=list)
    last_reply: ev.ModelReplied | None = None
    unjudged: ev.ModelReplied | None = None  # a reply without calls that nothing has followed
    answer: str = ""  # the last reply's text, after that of any replies which it continues
    is_mid_answer: bool = False
    findings: str = ""  # the last answer that was not blank
    wrap_up: Literal["no", "asked", "done"] = "no"
    unrecalled: list[str] = field(default_factory=list)  # messages that memory has not been searched for
    cancelled: bool = False
    halted: str | None = None  # why a hook has ended the run
    estimated: bool = False
    duration_ms: int = 0
    ending: ev.RunEnded | None = None


@dataclass(slots=True)
class History:
    """What the model's context is built from."""

    definition: ev.Definition | None = None
    generation: int = 0  # the event that started it
    model_since: int = 0
    items: list[Item] = field(default_factory=list)
    summary: str = ""
    summarised_before: int = 0
    notes: dict[str, str] = field(default_factory=dict)  # as they were at the last compaction
    recalled: dict[int, tuple[str, ...]] = field(default_factory=dict)  # by the event, while that is in the context
    clear_before: int = 0
    withheld: set[int] = field(default_factory=set)
    withheld_media: set[int] = field(default_factory=set)
    clips: dict[int, int] = field(default_factory=dict)  # characters shown of a result, by its event
    last_clip: int = 0
    window: int = 0

    def unseen(self) -> list[Item]:
        """What has come since the last reply."""
        for index in range(len(self.items), 0, -1):
            item = self.items[index - 1]
            if isinstance(item, ev.ModelReplied) and replies.sendable_content(item):
                return self.items[index:]
        return self.items

    def start_generation(self, event: ev.GenerationStarted, prompt_seq: int) -> None:
        self.generation = event.seq
        if event.definition:
            if not self.definition or self.definition.model != event.definition.model:
                self.model_since, self.window = event.seq, 0
                self.withheld_media.clear()  # another model may be able to see them
            self.definition = event.definition
        if event.summary is not None:
            self.summary, self.summarised_before = event.summary, event.keep_from
            self.recalled = {seq: keys for seq, keys in self.recalled.items() if seq >= event.keep_from}
            self.items = [item for item in self.items if item.seq >= event.keep_from or is_pinned(item, prompt_seq)]
        self.clear_before = max(self.clear_before, event.clear_before)
        self.withheld = (self.withheld | set(event.withheld)) - set(event.restored)
        self.withheld_media.update(event.withheld_media)
        self.window = event.window or self.window


def is_pinned(item: Item, prompt_seq: int) -> bool:
    """The user's own words for the task at hand are never summarised."""
    return isinstance(item, ev.UserMessage) and item.seq >= prompt_seq


class State:
    def __init__(self, events: Iterable[ev.JournalEvent] = ()) -> None:
        self.seq = self.steps = 0
        self.start = ev.SessionStarted("")
        self.title = ""
        self.status = "running"
        self.ledger = Ledger()
        self.history = History()
        self.prompt = Prompt()
        self.calls: dict[str, ev.Call] = {}
        self.results: dict[str, ev.ToolFinished] = {}
        self.notes: dict[str, ev.Note] = {}
        self.open: dict[str, OpenCall] = {}
        self.unresolved: dict[str, str] = {}  # the call with an unknown outcome, by tool
        self._denied_retries: set[str] = set()
        self._early_decisions: dict[str, ev.ApprovalDecided] = {}  # made after a crash, before the resume
        for event in events:
            self.apply(event)

    def apply(self, event: ev.JournalEvent) -> None:  # noqa: C901 - one flat case for each kind of event
        self.seq = event.seq
        prompt = self.prompt
        match event:
            case ev.ModelRequested():
                self.ledger.open = event
            case ev.ModelReplied():
                self._replied(event)
            case ev.ToolStarted():
                self.open[event.call_id].started = event
            case ev.ToolFinished():
                self._finished(event)
            case ev.ModelFailed():
                self.ledger.settle(event)
            case ev.SessionStarted():
                self.start = event
            case ev.Forked():
                self.start = ev.SessionStarted(event.nonce, self.start.user, self.start.agent)
                self.ledger, prompt.guard, prompt.ending, prompt.halted = Ledger(), LoopGuard(), None, None
                prompt.duration_ms, self.status = 0, "running"
            case ev.RunStarted():
                self.status = "running"
            case ev.UserMessage():
                self._message(event)
            case ev.Notice():
                self._notice(event)
            case ev.Recalled():
                self._recalled(event)
            case ev.EmbeddingCharged():
                self.ledger.charge(event)
            case ev.GenerationStarted():
                self.history.start_generation(event, prompt.seq)
                if event.reason in ("compaction", "overflow"):
                    self.history.notes = current(self.notes, event.at)
                if event.reason == "overflow":
                    prompt.unjudged = None
            case ev.ResultsClipped():
                self.history.clips |= {item.seq: event.characters for item in self.history.unseen()}
                self.history.last_clip = event.seq
            case ev.PolicyDecided():
                self._policy(event)
            case ev.ApprovalRequested():
                self.open[event.call_id].question = event
            case ev.ApprovalDecided():
                self._decided(event)
            case ev.CancelRequested():
                prompt.cancelled = True
            case ev.RunEnded():
                self.status, prompt.ending, prompt.cancelled = event.subtype, event, False
                prompt.duration_ms += event.duration_ms
                prompt.notices.clear()  # a resume gets its own tries

    def _message(self, message: ev.UserMessage) -> None:
        if message.mid_run:
            self.prompt.guard, self.prompt.unjudged = LoopGuard(), None
        else:
            self.prompt = Prompt(message.seq)
            self.ledger.start_prompt()
            for call in self.open.values():
                call.superseded = True
            self.status = "running"
            self.title = self.title or one_line(message.text, 80)
            for name in self._denied_retries:
                self.unresolved.pop(name, None)
            self._denied_retries.clear()
        self.history.items.append(message)
        self.prompt.unrecalled.append(message.text)

    def _recalled(self, event: ev.Recalled) -> None:
        self.prompt.unrecalled.clear()
        if event.text:
            self.history.items.append(ev.Notice("recall", event.text, seq=event.seq))
            self.history.recalled[event.seq] = event.keys

    def _notice(self, notice: ev.Notice) -> None:
        prompt = self.prompt
        self.history.items.append(notice)
        prompt.notices[notice.kind] += 1
        prompt.unjudged = None
        if notice.kind == "loop":
            prompt.guard.warning = None
        elif notice.kind == "stop_hook":
            prompt.was_sent_back = True
        elif notice.kind == "repair":
            prompt.repairs += 1
        elif notice.kind in ("wrap_up", "continue"):
            prompt.wrap_up = "asked" if notice.kind == "wrap_up" else "no"

    def _replied(self, reply: ev.ModelReplied) -> None:
        prompt = self.prompt
        self.ledger.settle(reply)
        self.steps += 1
        prompt.estimated |= reply.estimated
        if reply.purpose == "summary":
            return
        self.history.items.append(reply)
        if reply.stop_reason not in replies.DROPPED:
            prompt.answer = prompt.answer + reply.text if prompt.is_mid_answer else reply.text
            prompt.findings = prompt.answer if prompt.answer.strip() else prompt.findings
            prompt.is_mid_answer = reply.stop_reason in replies.CUT_OFF + replies.PAUSED and not replies.has_tool_use(
                reply
            )
        if reply.stop_reason in replies.PAUSED:
            prompt.guard.observe_pause(reply)
        prompt.last_reply = reply
        for call in reply.calls:
            self.calls[call.id] = call
            self.open[call.id] = OpenCall(call, call.input)
        if reply.purpose == "wrap_up":
            prompt.wrap_up = "done"
        else:
            prompt.unjudged = None if self.open else reply

    def _finished(self, result: ev.ToolFinished) -> None:
        prompt, call = self.prompt, self.open.pop(result.call_id).call
        self.history.items.append(result)
        self.results[call.id] = result
        prompt.results.append(result)
        if result.notes:
            changed = self.notes | result.notes
            self.notes = {key: changed[key] for key in current(changed, result.at)}
        if result.status == "unknown":
            self.unresolved[call.name] = call.id
            self._denied_retries.discard(call.name)
            if decision := self._early_decisions.pop(call.id, None):
                self._decided(decision)
        elif result.status == "ok":
            prompt.notices.clear()
        prompt.guard.observe(call, result)
        if not self.open:
            prompt.guard.end_reply()

    def _policy(self, event: ev.PolicyDecided) -> None:
        if event.stage == "UserPromptSubmit":
            self.status = self.status if self.prompt.seq or event.decision not in ("deny", "halt") else "blocked"
        elif event.decision == "halt":
            self.prompt.halted = event.reason
        elif event.stage == "call":
            call = self.open[event.call_id]
            call.input = call.call.input if event.input is None else event.input

    def _decided(self, decision: ev.ApprovalDecided) -> None:
        name = self.calls[decision.call_id].name
        if (crashed := self.open.get(decision.call_id)) and crashed.started:
            self._early_decisions[decision.call_id] = decision
        resolves = self.unresolved.get(name) == decision.call_id
        for waiting in self.waiting():
            assert waiting.question is not None
            if decision.call_id in (waiting.call.id, waiting.question.unknown_call):
                resolves |= self.unresolved.get(name) == waiting.question.unknown_call
                if decision.approved and decision.call_id != waiting.call.id:
                    waiting.question = None  # the earlier call is settled, but a rule may still ask about this one
                else:
                    waiting.decision = decision
        if resolves and decision.approved:
            del self.unresolved[name]
        elif resolves:
            # A model that tries again must not get past a person's no, so the tool waits until the next prompt.
            self._denied_retries.add(name)

    def waiting(self) -> list[OpenCall]:
        return [call for call in self.open.values() if call.question and not call.decision]

    @property
    def is_finished(self) -> bool:
        """Whether only a new prompt can go on from here."""
        return not self.prompt.seq or bool(self.prompt.ending and self.prompt.ending.final)
