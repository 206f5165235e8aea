"""An agent's `tools=` setting, resolved."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.text import did_you_mean
from reinlog.tools.definition import AnyTool, Tool

ToolSetting = str | Callable[..., Any] | Json

# Imported on demand, so that an agent pays only for the tools that it has.
BUILT_IN = {"Read": "read:read", "Glob": "search:glob", "Grep": "search:grep"}


class Toolbox:
    def __init__(self, settings: Sequence[ToolSetting]) -> None:
        if isinstance(settings, (str, dict)) or not isinstance(settings, Sequence):
            raise ConfigError('tools must be a list, such as [lookup, "Read"].')
        self.provider_side = [_provider_side(entry) for entry in settings if isinstance(entry, dict)]
        tools = [_resolve(entry) for entry in settings if not isinstance(entry, dict)]
        if tools:
            # Declared from the start, because a tool that is added later would cost the cache.
            tools.append(_load("paging:read_result"))
        self.by_name: dict[str, AnyTool] = {}
        for tool in tools:
            if self.by_name.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"tools: two tools are named {tool.name!r}. Rename one with @tool(name=...).")
        self.specs = [tool.spec for tool in self.by_name.values()] + self.provider_side


def _resolve(entry: object) -> AnyTool:
    if isinstance(entry, Tool):
        return entry
    if callable(entry):
        return Tool(entry)
    if isinstance(entry, str) and entry in BUILT_IN:
        return _load(BUILT_IN[entry])
    hint = did_you_mean(str(entry), BUILT_IN)
    raise ConfigError(f"tools: {entry!r} is neither a function nor a built-in tool ({', '.join(BUILT_IN)}).{hint}")


def _load(location: str) -> AnyTool:
    module, _, name = location.partition(":")
    tool: AnyTool = getattr(import_module(f"reinlog.tools.{module}"), name)
    return tool


def _provider_side(entry: Json) -> Json:
    if entry.get("type") in (None, "custom", "function") or "input_schema" in entry:
        raise ConfigError("tools: a schema needs a function to run. Write tool(function, schema={...}).")
    return entry
