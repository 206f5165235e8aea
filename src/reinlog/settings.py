"""An agent's settings: the keyword arguments of `Agent` and the keys of an agent file."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from reinlog.budget.given import DEFAULT_CAP, read_cap
from reinlog.budget.ledger import Caps
from reinlog.budget.money import Dollars
from reinlog.checks import convert_setting
from reinlog.errors import ConfigError
from reinlog.memory import Memory
from reinlog.models.base import Effort, Model, Thinking
from reinlog.policy.hooks import HookMatcher

ModelSetting = str | Model | dict[str, Any]
Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
CAPS = ("max_budget_usd", "max_session_usd", "max_daily_usd")

# These hold objects, and are checked where they are resolved.
_RESOLVED_ELSEWHERE = {
    "model",
    "tools",
    "output",
    "hooks",
    "memory",
    "prices",
    *CAPS,
    "check",
    "fallback",
    "escalate_to",
    "escalate_if",
    "skills",
    "store",
    "workspace",
}


@dataclass(eq=False)
class Settings:
    model: str | Model = "claude-sonnet-5-6"
    _: KW_ONLY
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    headers: dict[str, str] | None = field(default=None, repr=False)
    prices: dict[str, dict[str, Dollars]] | None = None

    fallback: ModelSetting | Sequence[ModelSetting] = field(default=(), repr=False)
    escalate_to: ModelSetting | Sequence[ModelSetting] = field(default=(), repr=False)
    escalate_if: str | Callable[[str], Any] | None = None

    name: str | None = None
    description: str | None = None
    system: str | None = None
    tools: "Sequence[str | Callable[..., Any] | dict[str, Any] | Settings]" = ()
    workspace: str | os.PathLike[str] = "."
    output: Any = None
    memory: Memory | None = None
    secrets: Sequence[str] = field(default=(), repr=False)

    skills: Sequence[str | os.PathLike[str]] = ()
    planning: bool | dict[str, Any] = False
    check: bool | ModelSetting | Callable[..., Any] | None = field(default=None, repr=False)
    max_attempts: Count = 3
    max_subagents: Count = 20
    max_depth: Count = 3

    hooks: Mapping[str, Sequence[HookMatcher]] | None = None
    permissions: dict[str, Sequence[str]] | None = None
    sandbox: dict[str, Any] | None = None
    host_commands: Sequence[str] = ()
    ssh: dict[str, Any] | None = None
    databases: dict[str, Any] | None = field(default=None, repr=False)
    http_hosts: Sequence[str] | dict[str, dict[str, Any]] = field(default=(), repr=False)
    mcp_servers: dict[str, dict[str, Any]] | None = field(default=None, repr=False)

    max_budget_usd: Dollars | None = DEFAULT_CAP
    max_session_usd: Dollars | None = None
    max_daily_usd: Dollars | None = None
    max_turns: Count | None = 200
    max_tokens: Count = 16_000
    context_window: Annotated[int, Meta(ge=2_000)] | None = None
    effort: Effort | None = None
    thinking: Thinking | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None

    store: str | os.PathLike[str] | None = field(default=None, repr=False)
    session_ttl: str | Annotated[float, Meta(gt=0, le=1e10)] | None = None
    tracing: bool | Literal["content"] = False
    retry_timeout: Seconds = 90
    idle_timeout: Annotated[float, Meta(gt=0, le=1e9)] = 120
    busy_timeout: Seconds = 120


def check_types(settings: Settings) -> None:
    for setting in fields(Settings):
        value = getattr(settings, setting.name)
        if setting.name not in _RESOLVED_ELSEWHERE and value is not setting.default:
            convert_setting(setting.name, value, setting.type)
    if not isinstance(settings.model, (str, Model)):
        raise ConfigError("model must be a name, such as 'claude-sonnet-5-6'.")
    for name, example in (("tools", '[lookup, "Read"]'), ("skills", '["skills"]')):
        if isinstance(listed := getattr(settings, name), str) or not isinstance(listed, Sequence):
            raise ConfigError(f"{name} must be a list, such as {example}.")
    if not isinstance(settings.memory, Memory | None):
        raise ConfigError('memory must be a Memory, such as Memory(namespace="shop").')
    for name, path in (("workspace", settings.workspace), ("store", settings.store or "")):
        if not isinstance(path, (str, os.PathLike)):
            raise ConfigError(f"{name} must be a path.")
    if isinstance(settings.thinking, int) and not 1024 <= settings.thinking < settings.max_tokens:
        raise ConfigError("thinking: a token budget must be at least 1024 and below max_tokens.")


def read_caps(settings: Settings) -> Caps:
    return Caps(*(read_cap(name, getattr(settings, name)) for name in CAPS))
