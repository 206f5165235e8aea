"""What a run returns, and what a check is given."""

from typing import Any

from msgspec import Struct

from reinlog.events import CallStatus, Json, PendingCall, StepState, Subtype


class ToolCall(Struct, frozen=True):
    call_id: str
    name: str
    input: Json
    status: CallStatus
    output: str

    def __repr__(self) -> str:
        # An output can run to pages, and a Result holds every call.
        return f"ToolCall({self.name} {self.input!s:.80}: {self.status}, {self.output[:60]!r})"


class Attempt(Struct, frozen=True, kw_only=True):
    """An answer for a check to judge."""

    task: str  # the step's description; without a plan, the prompt
    answer: str
    structured_output: Any
    tool_calls: list[ToolCall]
    number: int  # from 1
    step: str | None
    success: str | None  # the step's test of success
    goal: str  # the prompt
    deps: Any


class Verdict(Struct, frozen=True):
    passed: bool
    reason: str = ""
    lesson: str = ""  # what to do differently; by default the reason


class StepResult(Struct, frozen=True):
    id: str
    description: str
    depends_on: list[str]
    state: StepState
    result: str | None  # of a completed step
    error: str | None  # why it failed or is blocked
    attempts: int
    cost_usd: float | None
    session_id: str | None  # the child session that worked on it


class Result(Struct, kw_only=True, tag="result"):
    """How a prompt ended. Counts and costs cover the prompt with all its resumes and children."""

    subtype: Subtype
    is_error: bool
    result: str | None
    structured_output: Any
    session_id: str
    stop_reason: str | None
    num_turns: int
    total_cost_usd: float | None  # None when the model has no known price
    unconfirmed_cost_usd: float  # what lost replies may add to the bill
    cost_is_estimate: bool  # the provider reported no usage for some call
    usage: dict[str, int]
    duration_ms: int
    duration_api_ms: int
    permission_denials: list[Json]
    errors: list[str]
    pending: list[PendingCall]
    tool_calls: list[ToolCall]
    plan: list[StepResult]

    type = "result"
