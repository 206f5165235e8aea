"""A session's state: a fold of its events, and nothing else."""

from collections.abc import Iterable

from reinlog import events as ev
from reinlog.budget.bounds import BYTES_PER_TOKEN
from reinlog.budget.ledger import Ledger
from reinlog.budget.money import to_pico
from reinlog.loop import replies
from reinlog.loop.family import Child
from reinlog.loop.guard import LoopGuard
from reinlog.loop.history import History
from reinlog.loop.prompt import OpenCall, Prompt
from reinlog.text import one_line
from reinlog.tools.notes import current
from reinlog.tools.toolbox import ASK_FOR_HELP


class State:
    def __init__(self, events: Iterable[ev.JournalEvent] = ()) -> None:
        self.seq = self.steps = self.duration_ms = 0
        self.characters = 0  # of messages, replies and results: most of its weight in memory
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
        self.children: dict[str, Child] = {}
        self.unresolved: dict[str, str] = {}  # the call with an unknown outcome, by tool
        self.resolved: set[str] = set()
        self.approved_below: set[str] = set()  # calls of children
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
                prompt.duration_ms, self.status, self.children = 0, "running", {}
                prompt.route.cost = prompt.route.saved = 0
            case ev.RunStarted():
                self.status, prompt.route.fallback = "running", 0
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
                self.duration_ms += event.duration_ms
                prompt.notices.clear()  # a resume gets its own tries
            case ev.Routed():
                self._routed(event)
            case ev.Checked():
                prompt.checks.append(event)
                if not event.passed:
                    self._begin_attempt()
            case ev.Planned():
                prompt.plan.add(event)
                self._begin_attempt()
            case ev.StepChanged():
                prompt.plan.steps[event.step].state, prompt.plan.steps[event.step].text = event.state, event.text
            case ev.Inherited():
                prompt.inherited, prompt.repeatable = event.done, event.done
                self.unresolved |= event.unresolved
            case ev.ChildStarted():
                self._child_started(event)
            case ev.ChildEnded():
                self._child_ended(event)

    def _begin_attempt(self) -> None:
        self.prompt.repeatable, self.prompt.guard = [*self.prompt.inherited, *self.done()], LoopGuard()

    def _routed(self, routed: ev.Routed) -> None:
        prompt, route = self.prompt, self.prompt.route
        route.rung, route.fallback, route.has_begun = routed.rung, routed.fallback, True
        if routed.kind != "start":
            self.history.routed_at = routed.seq
        if routed.kind == "up":
            route.plea, route.cost, route.saved, prompt.repairs = None, 0, 0, 0
            prompt.notices.clear()
            self._begin_attempt()

    def _child_started(self, start: ev.ChildStarted) -> None:
        if (child := self.children.get(start.child)) is None:
            child = self.children[start.child] = Child(start, ev.ChildEnded(start.child, ev.Bill()))
            self.prompt.children.append(child)
            if start.role == "step":
                progress = self.prompt.plan.steps[start.name]
                progress.child, child.step = child, progress.step
        child.is_running = True

    def _child_ended(self, report: ev.ChildEnded) -> None:
        child = self.children[report.child]
        self.ledger.take_report(report)
        self.resolved.update(report.resolved)
        known = [*self.unresolved.items(), *report.unresolved.items()]
        self.unresolved = {name: key for name, key in known if key not in self.resolved}
        child.report, child.is_running = report, False
        self.prompt.halted = self.prompt.halted or report.halted

    def _message(self, message: ev.UserMessage) -> None:
        if message.mid_run:
            self.prompt.guard, self.prompt.unjudged = LoopGuard(), None
            self.prompt.later_messages.append(message.text)
        else:
            self.prompt = Prompt(message.seq, message)
            self.ledger.start_prompt()
            for call in self.open.values():
                call.superseded = True
            self.status = "running"
            self.title = self.title or one_line(message.text, 80)
            for name in self._denied_retries:
                self.unresolved.pop(name, None)
            self._denied_retries.clear()
        self.history.items.append(message)
        self.characters += len(message.text)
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
        self.characters += reply.usage.output * BYTES_PER_TOKEN
        if reply.saved_usd:
            prompt.route.cost += to_pico(reply.cost_usd or 0)
            prompt.route.saved += to_pico(reply.saved_usd)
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
            prompt.calls.append(call.id)
            self.open[call.id] = OpenCall(call, call.input)
        if reply.purpose == "wrap_up":
            prompt.wrap_up = "done"
        else:
            prompt.unjudged = None if self.open else reply

    def _finished(self, result: ev.ToolFinished) -> None:
        finished = self.open.pop(result.call_id)
        prompt, call, started = self.prompt, finished.call, finished.started
        self.history.items.append(result)
        self.results[call.id] = result
        self.characters += len(result.content)
        prompt.results.append(result)
        if started and started.local and not result.unchanged:
            # From here on, running a command or writing a file again can give another outcome.
            prompt.repeatable = [done for done in prompt.repeatable if not done.local]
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
            if started and started.effect != "none" and not finished.superseded:
                prompt.done.append(ev.DoneCall(call.name, call.input, result.content, started.local))
            elif call.name == ASK_FOR_HELP:
                prompt.route.plea = str(call.input.get("reason", ""))
        prompt.guard.observe(call, result)
        if not self.open:
            prompt.guard.end_reply()

    def _policy(self, event: ev.PolicyDecided) -> None:
        if event.stage in ("UserPromptSubmit", "SubagentStart"):
            self.status = self.status if self.prompt.seq or event.decision not in ("deny", "halt") else "blocked"
        elif event.decision == "halt":
            self.prompt.halted = event.reason
        elif event.stage == "call":
            call = self.open[event.call_id]
            call.input = call.call.input if event.input is None else event.input

    def _decided(self, decision: ev.ApprovalDecided) -> None:
        if call := self.calls.get(decision.call_id):
            name = call.name
        else:  # another session's call
            name = next((name for name, key in self.unresolved.items() if key == decision.call_id), "")
            if decision.approved:
                self.approved_below.add(decision.call_id)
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
            self.resolved.add(self.unresolved.pop(name))
        elif resolves:
            # A model that tries again must not get past a person's no, so the tool waits until the next prompt.
            self._denied_retries.add(name)

    def waiting(self) -> list[OpenCall]:
        return [call for call in self.open.values() if call.question and not call.decision]

    def handed_out(self) -> list[OpenCall]:
        return [call for call in self.open.values() if call.started and call.started.external]

    @property
    def is_at_rest(self) -> bool:
        """Its last run has ended, and no call is being worked on elsewhere."""
        return self.status != "running" and not self.handed_out()

    def awaited_children(self) -> list[Child]:
        """Those that a resume goes on with."""
        return [child for child in self.prompt.children if child.start.call_id in self.open and not child.is_finished]

    def pending(self) -> list[ev.PendingCall]:
        own = [(call, call.question.reason) for call in self.waiting() if call.question]
        below = [call for child in self.awaited_children() for call in child.report.pending]
        return [ev.PendingCall(call.call.id, call.call.name, call.input, reason) for call, reason in own] + below

    def done(self) -> list[ev.DoneCall]:
        """This prompt's completed effects, with its children's."""
        children = sorted(self.prompt.children, key=lambda child: child.start.seq)  # a replay may start them otherwise
        return [*self.prompt.done, *(call for child in children for call in child.report.done)]

    def denials(self) -> list[ev.Json]:
        denied = [self.calls[result.call_id] for result in self.prompt.results if result.status == "denied"]
        own: list[ev.Json] = [{"tool_name": c.name, "tool_use_id": c.id, "tool_input": c.input} for c in denied]
        return own + [denial for child in self.prompt.children for denial in child.report.denials]

    @property
    def is_finished(self) -> bool:
        """Whether only a new prompt can go on from here."""
        return not self.prompt.seq or bool(self.prompt.ending and self.prompt.ending.final)
