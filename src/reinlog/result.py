"""What a run returns."""

from typing import Any

from msgspec import Struct

from reinlog.events import CallStatus, Json, Subtype


class ToolCall(Struct, frozen=True):
    call_id: str
    name: str
    input: Json
    status: CallStatus
    output: str

    def __repr__(self) -> str:
        # An output can run to pages, and a Result holds every call.
        return f"ToolCall({self.name} {self.input!s:.80}: {self.status}, {self.output[:60]!r})"


class PendingCall(Struct, frozen=True):
    """A call that waits for `approve` or `deny`."""

    call_id: str
    name: str
    input: Json
    reason: str


class Result(Struct, kw_only=True, tag="result"):
    """How a prompt ended. Counts and costs cover the prompt with all its resumes."""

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

    type = "result"
