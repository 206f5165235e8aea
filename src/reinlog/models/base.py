"""What the loop needs from a model, and what a model needs from a wire format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, NamedTuple, Protocol

from reinlog.budget.bounds import PromptSize, prompt_size
from reinlog.budget.prices import Tariff
from reinlog.events import Definition, Json, Media, Usage

OnText = Callable[[str], object]
Effort = Literal["low", "medium", "high", "xhigh", "max"]
Thinking = Literal["adaptive", "disabled", "between_tools"] | int
# Where an earlier reply came from: this generation, an earlier one of the same model, or another model.
Origin = Literal["current", "stale", "foreign"]


class Sampling(NamedTuple):
    effort: Effort | None = None
    thinking: Thinking | None = None
    temperature: float | None = None


class MediaPart(NamedTuple):
    media: Media
    base64: str


class ResultPart(NamedTuple):
    call_id: str
    text: str
    is_error: bool
    media: Sequence[MediaPart] = ()


UserPart = str | MediaPart


@dataclass(slots=True)
class Request:
    """Encoded once and reused: only `max_tokens` and the cache marks are added for each call."""

    head: bytes
    messages: list[bytes]
    size: PromptSize
    cache_marks: Sequence[int] = ()  # indexes of messages that end a prefix worth caching
    forbid_tools: bool = False


@dataclass(slots=True)
class Attempt:
    request: Request
    max_tokens: int
    idle_seconds: float
    on_text: OnText
    # Filled in when the attempt fails or is cancelled, to narrow down what it may have cost.
    usage: Usage | None = None
    usage_is_final: bool = False


@dataclass(slots=True)
class Reply:
    content: list[Json]
    stop_reason: str  # in Anthropic's words, and "tool_use" exactly when there are calls to run
    usage: Usage | None
    first_token_at: float = 0  # time.monotonic()
    malformed: dict[int, str] = field(default_factory=dict)  # by index in `content`
    extra: Json = field(default_factory=dict)
    billed_usd: Decimal | None = None  # when a gateway states its own charge
    surcharge: int = 0  # percent on the listed price
    other_usage: list[tuple[str, Usage]] = field(default_factory=list)  # models that the provider called for us


class Wire(Protocol):
    def head(self, definition: Definition) -> bytes:
        """The start of every request body in a generation."""

    def user(self, results: Sequence[ResultPart], parts: Sequence[UserPart]) -> list[bytes]:
        """The messages between two replies: tool results first."""

    def assistant(self, content: list[Json], extra: Json, origin: Origin) -> bytes | None:
        """A reply as a message, or None if nothing of it can be sent."""

    def body(self, request: Request, max_tokens: int) -> bytes: ...


class Model(ABC):
    id: str  # with its prefix, as in "anthropic:claude-sonnet-5-6"
    name: str
    wire: Wire
    tariff: Tariff
    sees_media = True
    output_limit: int | None = None
    least_output: int = 0  # what a thinking budget takes

    @abstractmethod
    async def complete(self, attempt: Attempt) -> Reply:
        """Ask once. Raises ModelFault."""

    def lone_request(self, system: str, text: str) -> Request:
        """One message, outside any session's context."""
        head, messages = self.wire.head(Definition(self.id, system)), self.wire.user([], [text])
        return Request(head, messages, prompt_size(PromptSize(0, 0), len(head) + len(messages[0])))

    async def count_tokens(self, request: Request) -> int | None:
        return None

    async def prepare(self) -> None:
        """Get ready for a run, or raise ConfigError."""
        return

    async def close(self) -> None:
        return


CACHE_MARK = b',"cache_control":{"type":"ephemeral"}}]}'


def join_messages(request: Request, *, mark: bool) -> bytes:
    """Every user message ends with its last block and `]}`, so a mark is spliced in without encoding again."""
    messages = request.messages
    if mark and request.cache_marks:
        messages = messages.copy()
        for index in request.cache_marks:
            messages[index] = messages[index][:-3] + CACHE_MARK
    return b",".join(messages)
