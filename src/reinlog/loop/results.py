"""Reading a Result from a session's state."""

from contextlib import suppress
from copy import deepcopy

from reinlog.budget.money import to_dollars
from reinlog.events import Bill, RunEnded
from reinlog.loop.family import Progress
from reinlog.loop.output import Output
from reinlog.loop.state import State
from reinlog.result import Result, StepResult, ToolCall
from reinlog.tools.schemas import Invalid


def build_result(session_id: str, state: State, ending: RunEnded, output: Output | None) -> Result:
    prompt, spend = state.prompt, state.ledger.prompt
    structured = None
    is_partial = prompt.wrap_up == "done" or (ending.final and prompt.plan.calls)
    if output and ending.result and (ending.subtype == "success" or is_partial):
        with suppress(Invalid):
            structured = output.parse(ending.result)
    return Result(
        subtype=ending.subtype,
        is_error=ending.subtype not in ("success", "requires_action"),
        result=ending.result,
        structured_output=structured,
        session_id=session_id,
        stop_reason=prompt.last_reply.stop_reason if prompt.last_reply else None,
        num_turns=spend.turns,
        total_cost_usd=None if spend.cost_usd is None else float(spend.cost_usd),
        unconfirmed_cost_usd=float(to_dollars(spend.unconfirmed)),
        cost_is_estimate=spend.estimated,
        usage=spend.usage.as_anthropic(),
        duration_ms=prompt.duration_ms,
        duration_api_ms=spend.api_ms,
        permission_denials=deepcopy(state.denials()),
        errors=list(ending.errors),
        pending=state.pending(),
        tool_calls=tool_calls(state),
        plan=[step_result(progress) for progress in prompt.plan.steps.values()],
    )


def tool_calls(state: State) -> list[ToolCall]:
    """Those of the current prompt, in the order in which they were made."""
    # Any from an earlier prompt were finished first.
    order, calls = {call_id: position for position, call_id in enumerate(state.prompt.calls)}, state.calls
    return [
        ToolCall(one.call_id, calls[one.call_id].name, deepcopy(calls[one.call_id].input), one.status, one.content)
        for one in sorted(state.prompt.results, key=lambda one: order.get(one.call_id, -1))
    ]


def step_result(progress: Progress) -> StepResult:
    step, report, is_done = progress.step, progress.child and progress.child.report, progress.state == "completed"
    bill = report.bill if report else Bill()
    return StepResult(
        step.id,
        step.description,
        step.depends_on,
        progress.state,
        result=progress.text if is_done else None,
        error=None if is_done else progress.text or None,
        attempts=max(report.checks, 1) if report else 0,
        cost_usd=None if bill.unpriced_tokens else float(bill.cost_usd),
        session_id=report.child if report else None,
    )
