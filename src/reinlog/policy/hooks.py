"""Hooks with the signature, matchers, input and output of Claude Agent SDK."""

import asyncio
import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Meta, Struct

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.models.frames import MAX_ARGUMENT_DEPTH, parse_arguments
from reinlog.text import did_you_mean
from reinlog.threads import call_off_loop

_INHERITED = ("PreToolUse", "PostToolUse", "PostToolUseFailure", "PreCompact", "SubagentStart", "SubagentStop")
EVENTS = (*_INHERITED, "UserPromptSubmit", "Stop")
_DEFAULT_SECONDS = 60
_LONGEST_TEXT = 1_000_000
_Text = Annotated[str, Meta(max_length=_LONGEST_TEXT)]
_LIKE_A_DECISION = re.compile("decision|deny|block|allow|specific|updated", re.I)
_NAMES = re.compile(r"[\w|, -]+")


@dataclass
class HookMatcher:
    """Hooks for the tools that `matcher` names: "Bash", "Write|Edit", a regular expression, or None for all."""

    matcher: str | None = None
    hooks: Sequence[Callable[..., Any]] = field(default_factory=list)
    timeout: float | None = None


class _Specific(Struct, rename="camel"):
    permission_decision: Literal["allow", "deny", "ask", "defer"] | None = None
    permission_decision_reason: _Text | None = None
    updated_input: Json | None = None
    additional_context: _Text | None = None
    updated_tool_output: Any = UNSET
    updated_mcp_tool_output: Any = msgspec.field(default=UNSET, name="updatedMCPToolOutput")


class _Output(Struct, rename="camel"):
    go_on: bool = msgspec.field(default=True, name="continue")
    stop_reason: _Text | None = None
    decision: Literal["block", "approve"] | None = None
    reason: _Text | None = None
    system_message: _Text | None = None
    hook_specific_output: _Specific | None = None


class Answer(NamedTuple):
    """What one hook said."""

    hook: str
    decision: Literal["allow", "ask", "deny"] | None = None
    reason: str = ""
    failed: bool = False
    halt: str | None = None  # the reason to end the run
    context: str = ""  # for the model
    message: str = ""  # for the user
    input: Json | None = None
    output: Any = UNSET


class _Entry(NamedTuple):
    matches: Callable[[str], object]
    hook: Callable[..., Any]
    timeout: float


class Hooks:
    def __init__(
        self, setting: Mapping[str, Sequence[HookMatcher]], folder: str, parent: "Hooks | None" = None
    ) -> None:
        self._folder, self.parent = folder, parent
        self._entries: dict[str, list[_Entry]] = {}
        if not isinstance(setting, Mapping):
            raise ConfigError('hooks must be a dictionary, such as {"PreToolUse": [HookMatcher(...)]}.')
        for event, matchers in setting.items():
            if event not in EVENTS:
                raise ConfigError(f"hooks: {event!r} is not one of {', '.join(EVENTS)}.{did_you_mean(event, EVENTS)}")
            if not isinstance(matchers, Sequence):
                raise ConfigError(f"hooks: {event} must be a list of HookMatcher.")
            self._entries[event] = [entry for matcher in matchers for entry in _entries(event, matcher)]
        # The parent's come last, so that its guards see what will really run.
        for event, entries in parent._entries.items() if parent else ():
            if event in _INHERITED:
                self._entries[event] = [*self._entries.get(event, ()), *entries]

    def apply_to(self, event: str, subject: str | None = None) -> bool:
        return event in self._entries and any(
            subject is None or entry.matches(subject) for entry in self._entries[event]
        )

    async def fire(self, event: str, session_id: str, subject: str | None, fields: Json) -> list[Answer]:
        """Ask each matching hook in turn. A later one sees the input or output as an earlier one changed it."""
        # There is no transcript file, and a hook that opened the store would drop this process's locks on it.
        given: Json = {
            "session_id": session_id,
            "transcript_path": os.devnull,
            "cwd": self._folder,
            "hook_event_name": event,
        }
        given |= {"permission_mode": "default"} | fields
        answers = []
        for entry in self._entries.get(event, ()):
            if subject is None or entry.matches(subject):
                answers.append(answer := await _ask(entry, copy.deepcopy(given)))
                if answer.input is not None:
                    given["tool_input"] = answer.input
                if answer.output is not UNSET:
                    given["tool_response"] = answer.output
        return answers


def _entries(event: str, matcher: Any) -> list[_Entry]:
    """By its attributes, so that the SDK's own HookMatcher works too."""
    hooks, pattern = getattr(matcher, "hooks", None), getattr(matcher, "matcher", None)
    if not isinstance(hooks, (list, tuple)) or not all(map(callable, hooks)):
        raise ConfigError(f"hooks: {event} must be a list of HookMatcher(matcher=..., hooks=[function]).")
    timeout = getattr(matcher, "timeout", None) or _DEFAULT_SECONDS
    matches: Callable[[str], object]
    try:
        if pattern in (None, "", "*"):
            matches = bool
        elif _NAMES.fullmatch(pattern):
            matches = set(re.split("[|, ]+", pattern)).__contains__
        else:
            matches = re.compile(pattern).search
        return [_Entry(matches, hook, float(timeout)) for hook in hooks]
    except (re.error, TypeError, ValueError) as error:
        raise ConfigError(f"hooks: cannot use the matcher {pattern!r} or its timeout: {error}.") from None


async def _ask(entry: _Entry, given: Json) -> Answer:
    name = getattr(entry.hook, "__name__", type(entry.hook).__name__)
    deadline = asyncio.timeout(entry.timeout)
    try:
        async with deadline:
            returned = await call_off_loop(entry.hook, given, given.get("tool_use_id"), {"signal": None})
        return _read(name, returned)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from error
        problem = f"timed out after {entry.timeout:g} seconds" if deadline.expired() else f"failed: {error!r}"
        return Answer(name, "deny", problem, failed=True)


def _read(name: str, returned: Any) -> Answer:
    """Raises for an answer that cannot be understood, since it may have been meant as a no."""
    if isinstance(returned, Mapping):
        returned = {"continue" if key == "continue_" else key: value for key, value in returned.items()}
        for fields, known in ((returned, _Output), (returned.get("hookSpecificOutput") or {}, _Specific)):
            for key in fields:
                if key not in known.__struct_encode_fields__ and _LIKE_A_DECISION.search(key):
                    raise ValueError(f"its output has {key!r}, which means nothing there")
    output = msgspec.convert({} if returned is None else returned, _Output)
    specific = output.hook_specific_output or _Specific()
    said = {specific.permission_decision, output.decision}
    decision: Any = (
        "deny" if said & {"deny", "block"} else "ask" if said & {"ask", "defer"} else "allow" if any(said) else None
    )
    replaced = (
        specific.updated_mcp_tool_output if specific.updated_tool_output is UNSET else specific.updated_tool_output
    )
    if parse_arguments(specific.updated_input) is None or parse_arguments({"output": replaced}) is None:
        raise ValueError(f"its output nests over {MAX_ARGUMENT_DEPTH} deep")
    return Answer(
        name,
        decision,
        specific.permission_decision_reason or output.reason or "",
        halt=None if output.go_on else output.stop_reason or "no reason given",
        context=specific.additional_context or "",
        message=output.system_message or "",
        input=specific.updated_input,
        output=replaced,
    )
