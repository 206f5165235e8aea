"""An agent's settings: the keyword arguments of `Agent` and the keys of an agent file."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from reinlog.budget.ledger import Caps
from reinlog.budget.money import Dollars, to_pico
from reinlog.budget.prices import OwnPrice
from reinlog.errors import ConfigError
from reinlog.models.base import Effort, Model, Thinking
from reinlog.policy.hooks import HookMatcher

ToolSetting = str | Callable[..., Any] | dict[str, Any]
Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class _Default(float):
    """Tells the default cap from the same number set by the user."""


DEFAULT_CAP = _Default(5)
# These hold objects, and are checked where they are resolved.
_RESOLVED_ELSEWHERE = {
    "model",
    "tools",
    "output",
    "hooks",
    "prices",
    "max_budget_usd",
    "max_session_usd",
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

    name: str | None = None
    system: str | None = None
    tools: Sequence[ToolSetting] = ()
    workspace: str | os.PathLike[str] = "."
    output: Any = None
    secrets: Sequence[str] = field(default=(), repr=False)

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
    for name, path in (("workspace", settings.workspace), ("store", settings.store or "")):
        if not isinstance(path, (str, os.PathLike)):
            raise ConfigError(f"{name} must be a path.")
    if isinstance(settings.thinking, int) and not 1024 <= settings.thinking < settings.max_tokens:
        raise ConfigError("thinking: a token budget must be at least 1024 and below max_tokens.")


def read_caps(settings: Settings) -> Caps:
    return Caps(_cap("max_budget_usd", settings.max_budget_usd), _cap("max_session_usd", settings.max_session_usd))


def read_prices(settings: Settings) -> dict[str, OwnPrice]:
    prices = {}
    for model, price in convert_setting("prices", settings.prices or {}, dict[str, dict[str, Any]]).items():
        plain = {key: float(value) if isinstance(value, Decimal) else value for key, value in price.items()}
        prices[model] = convert_setting(f"prices[{model!r}]", plain, OwnPrice)
    return prices


def duration_ms(name: str, value: str | float) -> int:
    """From seconds, or from text such as "7d"."""
    if not isinstance(value, str):
        return round(value * 1000)
    if not (found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", value.strip())):
        raise ConfigError(f"{name} must be a number with s, m, h, d or w, such as 7d, not {value!r}.")
    return round(float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}[found[2]] * 1000)


def convert_setting(name: str, value: Any, expected: Any) -> Any:
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{name}: {str(error).replace('`', '')}.") from None


def _cap(name: str, dollars: Dollars | None) -> int | None:
    if dollars is None:
        return None
    if isinstance(dollars, bool) or not isinstance(dollars, (int, float, Decimal)) or not 0 <= float(dollars) < 1e15:
        raise ConfigError(f"{name} must be a number of dollars, 0 or more, not {dollars!r}.")
    return to_pico(dollars)
