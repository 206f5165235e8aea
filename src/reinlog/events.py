"""Events and messages: the plain typed values that a journal is made of.

These classes are the stored format. A change that an older reader would misread needs a new
`journal.schema.FORMAT_VERSION` and a migration.
"""

from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Struct

Json = dict[str, Any]

Subtype = Literal[
    "success",
    "error_max_turns",
    "error_max_budget_usd",
    "error_during_execution",
    "error_max_structured_output_retries",
    "error_loop_detected",
    "requires_action",
]
Purpose = Literal["turn", "wrap_up", "summary"]
CallStatus = Literal["ok", "error", "invalid", "denied", "unknown"]
NoticeKind = Literal[
    "loop",
    "wrap_up",
    "cut_off",
    "misfire",
    "empty",
    "repair",
    "continue",
    "hook",
    "stop_hook",
    "recall",
    "brief",
    "plan",
    "retry",
    "escalated",
]
RouteKind = Literal["start", "up", "fallback"]
Role = Literal["subagent", "step", "critic"]
StepState = Literal["pending", "in_progress", "completed", "failed", "blocked"]
Effect = Literal["none", "idempotent", "once"]

ZERO = Decimal(0)


class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Usage(Value, frozen=True):
    """Tokens in classes that do not overlap."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    web_searches: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(int.__add__, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))

    def as_anthropic(self) -> dict[str, int]:
        return {
            "input_tokens": self.input,
            "output_tokens": self.output,
            "cache_creation_input_tokens": self.cache_write + self.cache_write_1h,
            "cache_read_input_tokens": self.cache_read,
        }


class Media(Value, frozen=True):
    """An image or a PDF. Its bytes are stored once under `blob`, unless the provider fetches `url`."""

    name: str
    media_type: str
    blob: str = ""
    url: str = ""
    pixels: int = 0
    pages: int = 0
    text_bytes: int = 0

    def stored_as(self, blob: str) -> "Media":
        return msgspec.structs.replace(self, blob=blob)


class Definition(Value, frozen=True):
    """What the model is told ahead of the messages."""

    model: str
    system: str = ""
    tools: list[Json] = []
    step_tools: list[Json] = []  # those that only a plan's steps are given


class Call(Value, frozen=True):
    id: str
    name: str
    input: Json
    malformed: str | None = None  # the arguments as sent, when they were not a JSON object


class Note(Value, frozen=True):
    """An entry of a session's notes. Empty text deletes it."""

    text: str
    expires_at: int | None = None  # Unix time in milliseconds


class PendingCall(Value, frozen=True):
    """A call that waits for `approve` or `deny`."""

    call_id: str
    name: str
    input: Json
    reason: str


class DoneCall(Value, frozen=True):
    """A call with effects that succeeded."""

    name: str
    input: Json
    result: str
    local: bool = False  # it changed only the workspace


class Bill(Value, frozen=True):
    """All that a session has used, with its children."""

    cost_usd: Decimal = ZERO
    unconfirmed_usd: Decimal = ZERO
    unpriced_tokens: int = 0
    turns: int = 0
    api_ms: int = 0
    usage: Usage = Usage()
    estimated: bool = False


class PlanStep(Value, frozen=True):
    id: str
    description: str
    success: str
    depends_on: list[str] = []
    tools: list[str] = []
    replaces: list[str] = []  # steps of an earlier plan that were not done


class Event(Struct, kw_only=True, omit_defaults=True, tag_field="type", gc=False):
    seq: int = 0  # position in the session, from 1
    at: int = 0  # Unix time in milliseconds
    ref: str = ""  # for what came from outside, the sender's own id

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class SessionStarted(Event, tag="session_started"):
    nonce: str  # keeps idempotency keys apart when two stores use the same session id
    user: str | None = None
    agent: str | None = None


class Forked(Event, tag="forked"):
    """What came before was copied from another session, and paid for there."""

    source: str
    step: int
    nonce: str


class RunStarted(Event, tag="run_started"):
    max_budget_usd: Decimal | None = None
    max_session_usd: Decimal | None = None
    max_daily_usd: Decimal | None = None
    max_turns: int | None = None
    window: int | None = None
    origin: Json | None = None  # how the command line built the agent, so that it can do so again


class GenerationStarted(Event, tag="generation_started"):
    """The model's context is rebuilt from here. Fields that are left out keep their earlier value."""

    reason: Literal["start", "definition", "routed", "compaction", "overflow", "signature", "refused", "history"]
    definition: Definition | None = None
    clear_before: int = 0  # tool results before this event become references
    summary: str | None = None  # stands for everything before `keep_from`, except the current prompt
    keep_from: int = 0
    withheld_media: tuple[int, ...] = ()  # events whose images and documents were refused
    withheld: tuple[int, ...] = ()  # events whose content was refused
    restored: tuple[int, ...] = ()  # events that were withheld on a guess which proved wrong
    imported: tuple[str, ...] = ()  # stored messages that a proxy's client sent and the journal did not have
    change: str = ""  # how that client changed its history
    window: int = 0  # the context size that an overflow revealed


class UserMessage(Event, tag="user_message"):
    text: str
    media: tuple[Media, ...] = ()
    mid_run: bool = False  # joins the current prompt and its budget instead of starting one


class Notice(Event, tag="notice"):
    """Something that the runtime tells the model."""

    kind: NoticeKind
    text: str


class Recalled(Event, tag="recalled"):
    """What long-term memory had for the latest message; often nothing."""

    text: str = ""
    keys: tuple[str, ...] = ()  # of the items in it
    problem: str = ""


class EmbeddingCharged(Event, tag="embedding_charged"):
    """Comes in pairs: the first holds a call's worst case as unconfirmed, and the second gives that back."""

    model: str
    tokens: int = 0
    cost_usd: Decimal | None = ZERO  # None when the price is unknown
    unconfirmed_usd: Decimal = ZERO


class ResultsClipped(Event, tag="results_clipped"):
    """Tool results that the model has not seen yet are shown in part, to fit the budget or the window."""

    characters: int


class ModelRequested(Event, tag="model_requested"):
    max_tokens: int
    prompt_bound: int
    reserved_usd: Decimal | None = None  # None when the price is unknown
    purpose: Purpose = "turn"
    counted: tuple[int, int] | None = None  # the bound by bytes, and what the provider counted instead


class ModelReplied(Event, tag="model_replied"):
    content: list[Json]  # Anthropic-style blocks, as received
    stop_reason: str
    usage: Usage
    cost_usd: Decimal | None = None  # None when the price is unknown
    ttft_ms: int = 0
    duration_ms: int = 0
    purpose: Purpose = "turn"
    estimated: bool = False  # the provider reported no usage
    unconfirmed_usd: Decimal = ZERO  # how much more than an estimate the call may have cost
    overrun: float = 0  # how many times its reservation the call cost, when that is over 1
    surcharge: int = 0  # percent on the listed price, which `cost_usd` includes
    saved_usd: Decimal = ZERO  # against the same tokens on a cascade's strongest model
    malformed: dict[str, str] = {}
    extra: Json = {}  # other fields of the provider's message

    @property
    def text(self) -> str:
        return "".join([block.get("text") or "" for block in self.content if block.get("type") == "text"])

    @property
    def calls(self) -> list[Call]:
        """The calls to run. A reply that was cut off, refused or asked to use no tools has none."""
        if self.purpose != "turn" or self.stop_reason != "tool_use":
            return []
        return [
            Call(block["id"], block["name"], block["input"], self.malformed.get(block["id"]))
            for block in self.content
            if block.get("type") == "tool_use"
        ]


class ModelFailed(Event, tag="model_failed"):
    kind: str
    message: str
    status: int | None = None
    usage: Usage | None = None  # what the provider confirmed despite the failure
    cost_usd: Decimal = ZERO
    lost: bool = False  # the provider may have billed a reply that never arrived
    unconfirmed_usd: Decimal = ZERO
    duration_ms: int = 0
    retry_in: float | None = None


class ToolStarted(Event, tag="tool_started"):
    call_id: str
    effect: Effect = "none"
    local: bool = False  # its effects are on the workspace alone
    external: bool = False  # it is handed out, and its result comes by mail


class ToolFinished(Event, tag="tool_finished"):
    call_id: str
    content: str
    status: CallStatus = "ok"
    media: tuple[Media, ...] = ()
    blob: str = ""  # the whole result, when `content` is only its head and tail
    polling: bool = False
    duration_ms: int = 0
    notes: dict[str, Note] = {}  # those that the call set
    unchanged: bool = False  # it could have changed the workspace, and was seen not to


class PolicyDecided(Event, tag="policy_decided"):
    stage: str  # "call" for the verdict on a call; else the event of the hook that spoke
    decision: Literal["allow", "ask", "deny", "change", "note", "halt"]
    reason: str
    call_id: str = ""
    input: Json | None = None  # what the call runs with, when a hook has changed it


class ApprovalRequested(Event, tag="approval_requested"):
    call_id: str
    reason: str
    unknown_call: str = ""  # the earlier call whose unknown outcome the decision also resolves
    external: bool = False


class ApprovalDecided(Event, tag="approval_decided"):
    call_id: str
    approved: bool
    reason: str = ""


class CancelRequested(Event, tag="cancel_requested"):
    sent_ns: int  # Unix time; it is meant for a run that had been started by then


class RunEnded(Event, tag="run_ended"):
    subtype: Subtype
    result: str | None = None
    errors: tuple[str, ...] = ()
    duration_ms: int = 0
    final: bool = False  # resuming cannot change it; only a new prompt goes on
    outage: bool = False  # a provider, the store or a check broke down, through no fault of the task
    limit_above: int = 0  # for a child that a limit has stopped: how many sessions up that limit was set


class Routed(Event, tag="routed"):
    """Which model goes on from here, and why."""

    kind: RouteKind
    model: str
    reason: str
    rung: int = 0  # in the cascade, from the cheapest
    fallback: int = 0  # from 1, when a fallback stands in
    wasted_usd: Decimal = ZERO  # what the model that is left behind cost
    unsaved_usd: Decimal = ZERO  # what it had seemed to save


class Checked(Event, tag="checked"):
    reply: int  # the event that holds the answer
    passed: bool
    reason: str = ""
    lesson: str = ""


class Planned(Event, tag="planned"):
    call_id: str
    steps: list[PlanStep]


class StepChanged(Event, tag="step_changed"):
    step: str
    state: StepState
    text: str = ""  # the result of a completed step; else why it is not done


class Inherited(Event, tag="inherited"):
    """What a child session is told of the effects that came before it."""

    done: list[DoneCall] = []  # by earlier attempts at its task
    unresolved: dict[str, str] = {}  # the call with an unknown outcome, by tool


class ChildStarted(Event, tag="child_started"):
    """Also when it is resumed."""

    child: str  # its session
    role: Role
    name: str  # of the subagent, or the step's id
    call_id: str = ""


class ChildEnded(Event, tag="child_ended"):
    """How a child session stands. Everything in it counts from the child's start, so the latest one holds."""

    child: str
    bill: Bill
    ending: RunEnded | None = None  # None when it was interrupted
    done: list[DoneCall] = []
    unresolved: dict[str, str] = {}
    resolved: list[str] = []  # calls whose unknown outcome a person has settled
    pending: list[PendingCall] = []
    denials: list[Json] = []
    checks: int = 0
    halted: str | None = None


class ToolAnswered(Event, tag="tool_answered"):
    """The result of a call that was handed out. The journal gets it as `tool_finished`."""

    call_id: str
    content: str
    status: CallStatus = "ok"
    media: tuple[Media, ...] = ()


class RestartRequested(Event, tag="restart_requested"):
    """Go on in a new run, with the settings as they are now. A run that is under way stops after its step."""


Input = UserMessage | ApprovalDecided | CancelRequested
Mail = Input | ToolAnswered | RestartRequested
JournalEvent = (
    SessionStarted
    | Forked
    | RunStarted
    | GenerationStarted
    | Notice
    | Recalled
    | EmbeddingCharged
    | ResultsClipped
    | ModelRequested
    | ModelReplied
    | ModelFailed
    | ToolStarted
    | ToolFinished
    | PolicyDecided
    | ApprovalRequested
    | RunEnded
    | Routed
    | Checked
    | Planned
    | StepChanged
    | Inherited
    | ChildStarted
    | ChildEnded
    | Input
)


class TextDelta(Value, frozen=True, tag="text_delta"):
    """Text as it arrives. Streamed, never stored."""

    text: str
    type = "text_delta"


class TextRetracted(Value, frozen=True, tag="text_retracted"):
    """The last `characters` of streamed text belong to a reply that was lost or dropped."""

    characters: int
    type = "text_retracted"


class FromChild(Value, frozen=True, tag="from_child"):
    """An event of a child session, for whoever follows its parent. It is stored only in the child."""

    child: str
    name: str
    event: "LiveEvent"
    type = "from_child"


LiveEvent = JournalEvent | TextDelta | TextRetracted | FromChild

encode = msgspec.json.Encoder(decimal_format="number").encode
decode_event = msgspec.json.Decoder(JournalEvent).decode
decode_mail = msgspec.json.Decoder(Mail).decode
