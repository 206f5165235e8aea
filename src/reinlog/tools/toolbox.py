"""An agent's tools, resolved from its settings."""

import copy
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.policy.workspace import Workspace
from reinlog.settings import Settings
from reinlog.text import did_you_mean
from reinlog.threads import task_group
from reinlog.tools.definition import AnyTool, Tool

if TYPE_CHECKING:
    from reinlog.tools.mcp import McpServer

# Imported on demand, so that an agent pays only for the tools that it has. Some are built from the settings.
BUILT_IN = {
    "Read": "read:read",
    "Glob": "glob:glob",
    "Grep": "grep:grep",
    "Write": "write:write",
    "Edit": "write:edit",
    "Bash": "bash:Bash",
    "Sql": "sql:Sql",
    "Http": "http:for_named_hosts",
    "Notes": "note_taking:notes",
    "MemorySearch": "memory:search",
    "Remember": "memory:remember",
    "Forget": "memory:forget",
    "ReadResult": "paging:read_result",
}
ASK_FOR_HELP = "AskStrongerModel"
_MEMORY_TOOLS = ("MemorySearch", "Remember", "Forget")
_SETTINGS_OF = {"Bash": ("sandbox", "host_commands", "ssh"), "Sql": ("databases",), "Http": ("http_hosts",)}


class Toolbox:
    def __init__(self, settings: Settings, entries: Sequence[object], workspace: Workspace) -> None:
        for name, keys in _SETTINGS_OF.items():
            for key in keys:
                if getattr(settings, key) and name not in entries:
                    raise ConfigError(f"{key} has no effect without the tool. Add {name!r} to tools.")
        self.provider_side = [_provider_side(entry) for entry in entries if isinstance(entry, dict)]
        self.servers: list[McpServer] = []
        if settings.mcp_servers:
            from reinlog.tools import mcp

            self.servers = [mcp.McpServer(name, config) for name, config in settings.mcp_servers.items()]
        own = [entry for entry in entries if not isinstance(entry, dict)]
        if settings.memory:
            own += [name for name in _MEMORY_TOOLS if name not in own]
        elif listed := [name for name in _MEMORY_TOOLS if name in own]:
            raise ConfigError(f"tools: {listed[0]} needs memory=.")
        if settings.skills:
            from reinlog.tools.skills import Skills

            own.append(Skills(settings.skills, workspace))
        # The paging tool is declared from the start, because a tool that is added later would cost the cache.
        own += ["ReadResult"] if own or self.servers else []
        if settings.escalate_to:
            from reinlog.tools.asking_for_help import ask_for_help

            own.append(ask_for_help)
        self.by_name: dict[str, AnyTool] = {}
        self.real_names: dict[str, str] = {}  # of MCP tools, by the legal alias that the model uses
        self._add([_resolve(entry, settings, workspace) for entry in own])
        self._own = list(self.by_name.values())
        self._holders: list[AnyTool | McpServer] = [*self._own, *self.servers]
        self.secrets = [secret for holder in self._holders for secret in holder.secrets]
        self._is_started = False

    def _add(self, tools: list[AnyTool]) -> None:
        for tool in tools:
            if self.by_name.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"tools: two tools are named {tool.name!r}. Rename one with @tool(name=...).")

    def within(self, workspace: Workspace) -> "Toolbox":
        """Once it has been started. It shares this one's connections and helpers."""
        moved = copy.copy(self)
        moved.by_name = {name: tool.within(workspace) for name, tool in self.by_name.items()}
        return moved

    @property
    def only_reads(self) -> bool:
        return all(tool.only_reads for tool in self.by_name.values())

    async def start(self) -> bool:
        """Whether the list of tools is new. It is then fixed, because a change would cost the cache."""
        if self._is_started:
            return False
        for tool in self._own:
            await tool.start()
        async with task_group() as group:
            listings = [group.create_task(server.tools()) for server in self.servers]
        found = [listing.result() for listing in listings]
        if not self._is_started:  # another run may have been quicker
            for tools in found:
                self._add(list(tools.values()))
                self.real_names |= {tool.name: real for real, tool in tools.items()}
        self._is_started = True
        return bool(found)

    async def close(self) -> None:
        for holder in self._holders:
            await holder.close()


def _resolve(entry: object, settings: Settings, workspace: Workspace) -> AnyTool:
    if isinstance(entry, str) and entry in BUILT_IN:
        module, _, name = BUILT_IN[entry].partition(":")
        entry = getattr(import_module(f"reinlog.tools.{module}"), name)
        entry = entry if isinstance(entry, Tool) else entry(settings, workspace)
    if isinstance(entry, Tool):
        return entry
    if callable(entry):
        return Tool(entry)
    hint = did_you_mean(str(entry), BUILT_IN)
    raise ConfigError(f"tools: {entry!r} is neither a function nor a built-in tool ({', '.join(BUILT_IN)}).{hint}")


def _provider_side(entry: Json) -> Json:
    if entry.get("type") in (None, "custom", "function") or "input_schema" in entry:
        raise ConfigError("tools: a schema needs a function to run. Write tool(function, schema={...}).")
    return entry
