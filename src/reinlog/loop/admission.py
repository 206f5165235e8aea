"""Whether a call may run. Anything but a clear yes is a no."""

from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from reinlog.events import ApprovalRequested, CallStatus, DoneCall, Json, PolicyDecided, ToolFinished
from reinlog.loop import notices
from reinlog.loop.children import Delegating
from reinlog.loop.hook_points import HookPoints, describe
from reinlog.loop.prompt import OpenCall
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.models.frames import ARGUMENTS, loads
from reinlog.policy.hooks import Answer
from reinlog.policy.rules import Verdict
from reinlog.text import did_you_mean
from reinlog.tools.definition import AnyTool, Assessment
from reinlog.tools.outcome import as_json, unknown_outcome
from reinlog.tools.schemas import Invalid


class Admitted(NamedTuple):
    open_call: OpenCall
    tool: AnyTool
    arguments: Json
    assessment: Assessment


class _Refused(Exception):
    def __init__(self, status: CallStatus, text: str) -> None:
        self.status, self.text = status, text


class Admission:
    def __init__(self, session: Session, setup: Setup, hooks: HookPoints) -> None:
        self._session, self._setup, self._hooks = session, setup, hooks
        self._tools = setup.offered

    def refuse(self, open_call: OpenCall, status: CallStatus, text: str) -> None:
        """Give a call its result without running it. If it has been started before, that run may have had effects."""
        if open_call.started and open_call.started.effect != "none":
            status, text = "unknown", unknown_outcome("the run was interrupted")
        self._session.record(ToolFinished(open_call.call.id, self._session.redact(text), status))

    def looks_read_only(self, open_call: OpenCall) -> bool:
        tool = self._tools.get(open_call.call.name)
        return tool is None or tool.effect_of(open_call.input) == "none"

    async def admit(self, open_call: OpenCall) -> Admitted | None:
        """The call, ready to run. Otherwise it gets its result here, or waits for a person."""
        if (open_call.question and not open_call.decision) or (open_call.started and open_call.started.external):
            return None
        try:
            return await self._admit(open_call)
        except _Refused as refusal:
            self.refuse(open_call, refusal.status, refusal.text)
            return None

    async def _admit(self, open_call: OpenCall) -> Admitted | None:
        call, started, decision = open_call.call, open_call.started, open_call.decision
        tool = self._tools.get(call.name)
        # Judged by what the tool was when it started, too: the agent's code may have changed since.
        if (
            started
            and started.effect != "none"
            and {started.effect, tool and tool.effect_of(open_call.input)} != {"idempotent"}
        ):
            raise _Refused("unknown", "")
        if decision and not decision.approved:
            raise _Refused("denied", f"A person denied this call. {decision.reason}".strip())
        if tool is None:
            known, hint = ", ".join(islice(self._tools, 30)) or "none", did_you_mean(call.name, self._tools)
            raise _Refused("invalid", f"There is no tool {call.name!r}.{hint} The tools are: {known}.")
        if call.malformed is not None:
            raise _Refused("invalid", f"Invalid arguments: they are not {ARGUMENTS}: {call.malformed[:300]}")
        arguments, input = _validate(tool, call.input, "arguments"), call.input
        verdict = self._check_rules(open_call, input | tool.by_parameter(arguments))
        if not started and (earlier := self._done_before(tool, arguments)):
            self._session.record(PolicyDecided("call", "note", "an earlier attempt made it, so it is not run", call.id))
            raise _Refused("ok", notices.repeated(earlier.result))

        # Rules and hooks are asked again after an approval, but what runs is what the person saw.
        is_first_time = not (decision or started)
        answers = await self._hooks.before_tool(call, is_first_time=is_first_time)
        if denial := next((answer for answer in answers if answer.decision == "deny" or answer.halt), None):
            raise self._deny(open_call, describe(denial._replace(reason=denial.reason or denial.halt or "")))
        changes = [answer.input for answer in answers if answer.input is not None]
        if (changed := changes[-1] if is_first_time and changes else open_call.input) is not input:
            input = loads(as_json(changed)) if is_first_time else changed
            arguments = _validate(tool, input, "arguments, as a hook changed them")
            verdict = self._check_rules(open_call, input | tool.by_parameter(arguments))

        if isinstance(tool, Delegating):
            try:
                tool.vet(arguments, call.id, self._session.state, self._setup)
            except Invalid as problem:
                raise _Refused("invalid", f"Invalid call: {problem}.") from None
        assessment = tool.assess(arguments)
        if assessment.refused:
            raise self._deny(open_call, assessment.reason)
        verdict = Verdict("allow", "approved by a person") if decision else _combine(verdict, answers)
        return (
            None
            if self._must_wait(open_call, input, verdict, assessment)
            else Admitted(open_call, tool, arguments, assessment)
        )

    def _done_before(self, tool: AnyTool, arguments: Json) -> DoneCall | None:
        """Compared once validated, so that a default left out or 5.0 for 5 does not make it another call."""
        for done in reversed(self._session.state.prompt.repeatable):
            with suppress(Invalid):
                if done.name == tool.name and _essence(tool, tool.validate(done.input)) == _essence(tool, arguments):
                    return done
        return None

    def _check_rules(self, open_call: OpenCall, arguments: Json) -> Verdict | None:
        name = open_call.call.name
        verdict = self._setup.rules.decide(name, self._setup.toolbox.real_names.get(name, name), arguments)
        if verdict and verdict.decision == "deny":
            raise self._deny(open_call, verdict.reason)
        return verdict

    def _deny(self, open_call: OpenCall, reason: str) -> _Refused:
        self._session.record(PolicyDecided("call", "deny", self._session.redact(reason), open_call.call.id))
        return _Refused("denied", f"Denied: {reason}")

    def _must_wait(self, open_call: OpenCall, input: Json, verdict: Verdict | None, assessment: Assessment) -> bool:
        session, call = self._session, open_call.call
        questions = [verdict.reason] if verdict and verdict.decision == "ask" else []
        if call.name in self._setup.confirmed and not open_call.decision:
            questions.append(f"Each call to {call.name} needs approval.")
        unknown = session.state.unresolved.get(call.name, "") if assessment.effect != "none" else ""
        if unknown and not open_call.decision:
            questions.append(
                f"An earlier {call.name} call ({unknown}) may or may not have taken effect. Check it first."
            )
        reason = session.redact("; ".join(questions or filter(None, (verdict and verdict.reason, assessment.reason))))
        if reason or input is not call.input:
            changed = None if input is call.input else input
            session.record(PolicyDecided("call", "ask" if questions else "allow", reason, call.id, changed))
        if questions:
            session.record(ApprovalRequested(call.id, reason, unknown, self._tools[call.name].is_external))
        return bool(questions)


def _validate(tool: AnyTool, input: Json, what: str) -> Json:
    try:
        return tool.validate(input)
    except Invalid as problem:
        parameters = ", ".join(tool.spec["input_schema"].get("properties", ())) or "none"
        raise _Refused("invalid", f"Invalid {what}: {problem}. {tool.name} takes: {parameters}.") from None


def _essence(tool: AnyTool, arguments: Json) -> Json:
    return arguments | {"description": "", "timeout": 0} if tool.name == "Bash" else arguments


def _combine(verdict: Verdict | None, answers: list[Answer]) -> Verdict | None:
    by_decision = {answer.decision: answer for answer in answers}
    if "ask" in by_decision:
        return Verdict("ask", describe(by_decision["ask"]))
    if "allow" in by_decision and (verdict is None or verdict.is_blanket):
        return Verdict("allow", describe(by_decision["allow"]))
    return verdict
