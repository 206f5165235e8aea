"""What a running tool can know about its call."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Generic, TypeVar

from reinlog.tools.workspace import Workspace

Deps = TypeVar("Deps")


@dataclass(slots=True)
class ToolContext(Generic[Deps]):
    """Give a tool a parameter of this type to receive it. The model never sees that parameter."""

    session_id: str
    call_id: str
    user: str | None
    deps: Deps
    workspace: Workspace
    result_limit: int  # characters; a longer result is stored and shown in part
    read_result: Callable[[str], Awaitable[str]] = field(repr=False)  # the whole result of an earlier call
    nonce: str = field(repr=False)
    abandoned: bool = False  # set after a timeout or cancel, since a thread cannot be stopped from outside

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this call, also after a crash, and for no other call."""
        return sha256(f"{self.nonce}:{self.call_id}".encode()).hexdigest()[:32]


AnyContext = ToolContext[Any]
