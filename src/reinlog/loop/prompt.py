"""The part of a session's state that is about its current prompt and its open calls."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from reinlog import events as ev
from reinlog.loop.family import Child, Plan
from reinlog.loop.guard import LoopGuard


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

    @property
    def may_have_acted(self) -> bool:
        """If its run was interrupted."""
        return bool(self.started and self.started.effect == "once" and not self.started.external)


@dataclass(slots=True)
class Route:
    rung: int = 0
    fallback: int = 0
    has_begun: bool = False
    plea: str | None = None  # why the model has asked for a stronger one
    cost: int = 0  # picodollars, on this rung
    saved: int = 0


@dataclass(slots=True)
class Prompt:
    """The work on one prompt, across its resumes."""

    seq: int = 0
    message: ev.UserMessage = field(default_factory=lambda: ev.UserMessage(""))
    later_messages: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    done: list[ev.DoneCall] = field(default_factory=list)  # by this session itself
    inherited: list[ev.DoneCall] = field(default_factory=list)
    repeatable: list[ev.DoneCall] = field(default_factory=list)  # what earlier attempts have done
    checks: list[ev.Checked] = field(default_factory=list)
    children: list[Child] = field(default_factory=list)
    plan: Plan = field(default_factory=Plan)
    route: Route = field(default_factory=Route)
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
    duration_ms: int = 0
    ending: ev.RunEnded | None = None
