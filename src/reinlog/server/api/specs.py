"""An agent's definition as clients send it, checked and filled in."""

from collections import Counter
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.models.base import Effort
from reinlog.server.agents import ALLOW
from reinlog.server.api.call import Name, Params, refuse_any
from reinlog.server.problems import unsupported
from reinlog.server.toolset import OWN_NAMES
from reinlog.tools.toolbox import ASK_FOR_HELP, BUILT_IN

_ASK: Json = {"type": "always_ask"}
_RESERVED = {name.lower() for name in (*OWN_NAMES, *OWN_NAMES.values(), "Skill", ASK_FOR_HELP)} | {"web_search"}
Domains = Annotated[list[Name], Meta(max_length=256)]


class _Effort(Params):
    type: Effort


class _Model(Params):
    id: Name
    effort: Effort | _Effort | None = None
    speed: str | None = None
    inference_geo: str | None = None


class _Policy(Params):
    type: Literal["always_allow", "always_ask", "auto"]


class _Config(Params, kw_only=True):
    enabled: bool | None = None
    permission_policy: _Policy | None = None

    def over(self, default: Json) -> Json:
        enabled = default["enabled"] if self.enabled is None else self.enabled
        return {"enabled": enabled, "permission_policy": _policy(self.permission_policy, default["permission_policy"])}


def _policy(policy: _Policy | None, default: Json) -> Json:
    if policy and policy.type == "auto":
        raise unsupported("The permission policy auto", "Use always_ask, or the server's own rules and hooks.")
    return {"type": policy.type} if policy else default


class _McpConfig(_Config, kw_only=True):
    name: Name


class _BuiltInConfig(_Config, kw_only=True):
    name: Literal["bash", "read", "write", "edit", "glob", "grep", "web_fetch", "web_search"]
    type: str | None = None
    allowed_domains: Domains | None = None
    blocked_domains: Domains | None = None
    max_content_tokens: Any = None
    url_sources: Any = None
    user_location: Any = None


class _Toolset(Params, tag="agent_toolset_20260401"):
    configs: Annotated[list[_BuiltInConfig], Meta(max_length=32)] = []
    default_config: _Config | None = None

    def filled(self) -> Json:
        default = (self.default_config or _Config()).over({"enabled": True, "permission_policy": ALLOW})
        configs = {
            name: default | {"enabled": default["enabled"] and name != "web_search"}
            for name in (*OWN_NAMES, "web_search")
        }
        for config in self.configs:
            configs[config.name] = config.over(default)
            if config.name == "web_search" and configs[config.name]["enabled"]:
                raise unsupported("web_search", "Give the agent a search tool through MCP.")
            if configs[config.name]["enabled"]:
                refuse_any(config, "max_content_tokens", "url_sources", "user_location")
            for key in ("allowed_domains", "blocked_domains"):
                if getattr(config, key) is not None and not config.name.startswith("web_"):
                    raise ConfigError(f"tools: {config.name} has no {key}.")
                configs[config.name] |= {} if getattr(config, key) is None else {key: getattr(config, key)}
        listed = [{"type": name, "name": name} | config for name, config in configs.items()]
        return {"type": "agent_toolset_20260401", "configs": listed, "default_config": default}


class _McpToolset(Params, tag="mcp_toolset"):
    mcp_server_name: Name
    configs: Annotated[list[_McpConfig], Meta(max_length=1_000)] = []
    default_config: _Config | None = None

    def filled(self) -> Json:
        default = (self.default_config or _Config()).over({"enabled": True, "permission_policy": _ASK})
        configs = [{"name": config.name} | config.over(default) for config in self.configs]
        return {
            "type": "mcp_toolset",
            "mcp_server_name": self.mcp_server_name,
            "configs": configs,
            "default_config": default,
        }


class _Custom(Params, tag="custom"):
    name: Name
    description: Annotated[str, Meta(max_length=100_000)]
    input_schema: Json
    permission_policy: _Policy | None = None

    def filled(self) -> Json:
        if self.name.lower() in _RESERVED or self.name in BUILT_IN or self.name.startswith("mcp__"):
            raise ConfigError(f"tools: {self.name!r} is the name of a built-in tool. Choose another.")
        shown = {
            "type": "custom",
            "name": self.name,
            "description": self.description,
            "input_schema": self.input_schema,
        }
        return shown | {"permission_policy": _policy(self.permission_policy, ALLOW)}


class _McpServer(Params):
    type: Literal["url"]
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*\Z", max_length=40)]
    url: Annotated[str, Meta(max_length=2048)]


class ToolChanges(Params, kw_only=True):
    tools: Annotated[list[_Toolset | _McpToolset | _Custom], Meta(max_length=256)] | UnsetType | None = UNSET
    mcp_servers: Annotated[list[_McpServer], Meta(max_length=20)] | UnsetType | None = UNSET

    def applied_to(self, spec: Json) -> Json:
        spec = spec.copy()
        if self.tools is not UNSET:
            spec["tools"] = [tool.filled() for tool in self.tools or ()]
        if self.mcp_servers is not UNSET:
            spec["mcp_servers"] = [{"type": "url", "name": one.name, "url": one.url} for one in self.mcp_servers or ()]
        named = Counter(tool["mcp_server_name"] for tool in spec["tools"] if tool["type"] == "mcp_toolset")
        if named != Counter(server["name"] for server in spec["mcp_servers"]) or max(named.values(), default=0) > 1:
            raise ConfigError(
                "Each of mcp_servers needs a name of its own and one mcp_toolset, and each of those a server."
            )
        return spec


class Changes(ToolChanges, kw_only=True):
    model: Name | _Model | UnsetType = UNSET
    system: Annotated[str, Meta(max_length=1_000_000)] | UnsetType | None = UNSET
    skills: Any = None

    def applied_to(self, spec: Json) -> Json:
        refuse_any(self, "skills")
        spec = super().applied_to(spec)
        if self.model is not UNSET:
            model = _Model(self.model) if isinstance(self.model, str) else self.model
            refuse_any(model, "inference_geo", speed="standard")
            effort = model.effort.type if isinstance(model.effort, _Effort) else model.effort
            spec["model"] = {"id": model.id} | ({"effort": {"type": effort}} if effort else {})
        return spec if self.system is UNSET else spec | {"system": self.system or None}


BLANK: Json = {"description": None, "system": None, "tools": [], "mcp_servers": []}


def spec_view(spec: Json) -> Json:
    return spec | {"type": "agent", "skills": [], "multiagent": None, "execution_identity": {"type": "service_account"}}
