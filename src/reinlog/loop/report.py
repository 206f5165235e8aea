"""Reading a Result from a session's state."""

from contextlib import suppress

from reinlog.budget.money import to_dollars
from reinlog.events import RunEnded
from reinlog.loop.output import Output
from reinlog.loop.state import State
from reinlog.result import PendingCall, Result, ToolCall
from reinlog.tools.schemas import Invalid


def build_result(session_id: str, state: State, ending: RunEnded, output: Output | None) -> Result:
    prompt, spend = state.prompt, state.ledger.prompt
    structured = None
    if output and ending.result and (ending.subtype == "success" or prompt.wrap_up == "done"):
        with suppress(Invalid):
            structured = output.parse(ending.result)
    order = {call_id: position for position, call_id in enumerate(state.calls)}
    calls = [
        ToolCall(
            done.call_id, state.calls[done.call_id].name, state.calls[done.call_id].input, done.status, done.content
        )
        for done in sorted(prompt.results, key=lambda done: order[done.call_id])
    ]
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
        cost_is_estimate=prompt.estimated,
        usage=spend.usage.as_anthropic(),
        duration_ms=prompt.duration_ms,
        duration_api_ms=spend.api_ms,
        permission_denials=[
            {"tool_name": call.name, "tool_use_id": call.call_id, "tool_input": call.input}
            for call in calls
            if call.status == "denied"
        ],
        errors=list(ending.errors),
        pending=[
            PendingCall(waiting.call.id, waiting.call.name, waiting.input, waiting.question.reason)
            for waiting in state.waiting()
            if waiting.question
        ],
        tool_calls=calls,
    )
