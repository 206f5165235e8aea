"""The agents that sessions run: the operator's files, and clients' definitions within the operator's limits."""

import asyncio
import copy
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, fields
from decimal import Decimal
from pathlib import Path

from yarl import URL

from reinlog.agent import Agent
from reinlog.agent_file import naming, read_settings
from reinlog.budget.given import DEFAULT_CAP
from reinlog.errors import ConfigError, ToolError
from reinlog.events import Json, encode
from reinlog.loop.setup import Setup
from reinlog.models.endpoint import split_model
from reinlog.planning import relocate
from reinlog.policy.network import find_host
from reinlog.server.options import Options
from reinlog.server.problems import unsupported
from reinlog.server.records import Served
from reinlog.server.toolset import OWN_NAMES, WORKER_TOOLS, HandedOut, OnAWorker, WebFetch, reachable
from reinlog.server.workspaces import Workspaces
from reinlog.settings import Settings
from reinlog.tools.declaration import legal_name

ON_WORKERS: Json = {"type": "self_hosted"}
_MOST_KEPT = 64
_CLIENTS_OWN = ("system", "tools", "description", "effort", "mcp_servers", "workspace", "planning", "output")
_OUTSIDE_THE_SANDBOX = ("host_commands", "ssh", "databases", "http_hosts")


@dataclass
class _Names:
    test: Callable[[str], bool]

    def __contains__(self, name: object) -> bool:
        return self.test(str(name))


def _within_budget(agent: Agent, budget: Decimal) -> Settings:
    """A budget takes the place of the default cap for a prompt, but not of one that the operator has set."""
    settings = Settings(**{field.name: getattr(agent, field.name) for field in fields(Settings)})
    own = agent.max_session_usd
    settings.max_session_usd = budget if own is None else min(budget, Decimal(str(own)))
    settings.max_budget_usd = None if agent.max_budget_usd is DEFAULT_CAP else agent.max_budget_usd
    return settings


def _writing(tools: Sequence[object], sandbox: Mapping[str, object] | None) -> Json:
    """The settings that let Bash write in a session's own workspace, also for the subagents that work there."""
    entries = [copy.copy(entry) if isinstance(entry, Settings) else entry for entry in tools]
    for subagent in (entry for entry in entries if isinstance(entry, Settings)):
        changes = _writing(subagent.tools, subagent.sandbox)
        vars(subagent).update(changes if subagent.workspace == "." else {"tools": changes["tools"]})
    return {"tools": entries, "sandbox": {"write_workspace": True, **(sandbox or {})} if "Bash" in tools else sandbox}


def check_budget(agent: Agent, budget: Decimal | None) -> None:
    if budget is not None:
        setup = copy.copy(agent.setup)
        setup.settings = _within_budget(agent, budget)
        setup.read_limits()


class Catalogue:
    def __init__(self, options: Options, workspaces: Workspaces) -> None:
        """This blocks, and raises ConfigError for a file that is wrong."""
        self._options, self._workspaces = options, workspaces
        self._nowhere = workspaces.nowhere
        self._kept: dict[bytes, Agent] = {}
        self._users: Counter[bytes] = Counter()
        self._building = asyncio.Lock()
        self._defaults: Json = options.overrides | {"store": options.store}
        self.files: dict[str, tuple[Path, Json, list[str]]] = {}
        reachable(options.allowed_hosts)
        if options.defaults:
            with naming(options.defaults):
                self._defaults = read_settings(options.defaults, self._defaults)[0]
                if wrong := [key for key in (*_CLIENTS_OWN, *_OUTSIDE_THE_SANDBOX) if key in self._defaults]:
                    raise ConfigError(
                        f"{wrong[0]} cannot be a default for clients' agents. Serve an agent file with it."
                    )
                Agent(**{key: value for key, value in self._defaults.items() if key != "sandbox"})
        for path in options.files:
            with naming(path):
                settings, used = read_settings(path, options.overrides | {"store": options.store})
                if (agent_id := f"agent_{legal_name(str(settings['name']))}") in self.files:
                    raise ConfigError(f"another file's agent is also named {settings['name']!r}. Give one a name.")
                self.files[agent_id] = path, settings, used

    @asynccontextmanager
    async def agent(self, agent_id: str | None, spec: Json, config: Json) -> AsyncIterator[Agent]:
        """With the id of an agent from a file, that file's; else as the spec has it."""
        key = encode([agent_id or spec, config])
        self._users[key] += 1
        try:
            if key not in self._kept:
                async with self._building:
                    if key not in self._kept:
                        self._kept[key] = await asyncio.to_thread(self._build, agent_id, spec, config)
                        await self._make_room()
            self._kept[key] = self._kept.pop(key)
            yield self._kept[key]
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]

    async def _make_room(self) -> None:
        if len(self._kept) > _MOST_KEPT and (unused := next((k for k in self._kept if k not in self._users), None)):
            await self._kept.pop(unused).aclose()

    def _build(self, agent_id: str | None, spec: Json, config: Json) -> Agent:
        agent = self._from_spec(spec, config) if agent_id is None else self._from_file(agent_id, config)
        for setup in agent.setup.tree():
            if setup.memory:
                setup.memory.anonymous = False  # or strangers would share one private memory
        return agent

    def _make(self, settings: Json) -> Agent:
        if "workspace" not in settings:
            settings = settings | _writing(settings.get("tools", ()), settings.get("sandbox"))
        settings = settings | {"secrets": [*settings.get("secrets", ()), *self._options.secrets]}
        settings.setdefault("workspace", self._nowhere)
        return Agent(**settings)

    def _from_file(self, agent_id: str, config: Json) -> Agent:
        if agent_id not in self.files:
            raise ConfigError(f"The server was started without the file of {agent_id}.")
        path, settings, used = self.files[agent_id]
        if config["type"] == "self_hosted":
            if settings.get("planning", False) is not False:
                raise unsupported("Planning in a self_hosted environment")
            tools = [OnAWorker(t) if isinstance(t, str) and t in WORKER_TOOLS else t for t in settings.get("tools", ())]
            settings = settings | {"tools": tools, "sandbox": None, "host_commands": (), "ssh": None}
        with naming(path.name):
            agent = self._make(settings)
            if config["type"] == "self_hosted" and (twins := OWN_NAMES.keys() & agent.setup.offered.keys()):
                raise ConfigError(f"a worker would take its tool {min(twins)} for its own. Rename it.")
        agent.protect(*used)
        return agent

    def _from_spec(self, spec: Json, config: Json) -> Agent:
        model, is_self_hosted = spec["model"], config["type"] == "self_hosted"
        if split_model(model["id"])[0] == "local" and model["id"] != self._defaults.get("model"):
            raise ConfigError("A local: model is loaded only if the server's operator has named it with --model.")
        network = config.get("networking", {})
        limits = [network["allowed_hosts"]] if network.get("type") == "limited" else []
        tools: list[object] = []
        configs: dict[str, Json] = {}  # by a tool's own name, or by the prefix of an MCP server's
        for entry in spec["tools"]:
            if entry["type"] == "custom":
                tools.append(HandedOut(entry["name"], entry["description"], entry["input_schema"]))
                configs[entry["name"]] = entry
            elif entry["type"] == "mcp_toolset":
                configs[prefix := f"mcp__{entry['mcp_server_name']}__"] = entry["default_config"]
                configs |= {legal_name(prefix + one["name"]): one for one in entry["configs"]}
            else:
                for one in (one for one in entry["configs"] if one["enabled"]):
                    configs[name := OWN_NAMES[one["name"]]] = one
                    here = self._web_fetch(one, limits) if name == "WebFetch" else name
                    tools.append(OnAWorker(name) if is_self_hosted and name in WORKER_TOOLS else here)
        mcp_limits = [] if network.get("allow_mcp_servers") else limits
        given = {
            "model": model["id"],
            "effort": model.get("effort", {}).get("type"),
            "name": spec["name"],
            "system": spec["system"],
            "tools": tools,
            "mcp_servers": {one["name"]: self._mcp_server(one["url"], mcp_limits) for one in spec["mcp_servers"]},
        }
        agent = self._make(self._defaults | given | ({} if "Bash" in tools else {"sandbox": None}))

        def config_of(name: str) -> Json:
            return configs.get(name) or configs.get("__".join([*name.split("__")[:2], ""])) or {}

        agent.setup.only = _Names(lambda name: config_of(name).get("enabled", True))
        agent.setup.confirmed = _Names(lambda name: config_of(name).get("permission_policy") == {"type": "always_ask"})
        return agent

    def _web_fetch(self, config: Json, limits: list[list[str]]) -> WebFetch:
        def with_subdomains(key: str) -> list[str]:
            return [entry for domain in config.get(key, ()) for entry in (domain, f"*.{domain}")]

        allowed = [*limits, with_subdomains("allowed_domains")] if "allowed_domains" in config else limits
        return WebFetch(reachable(self._options.allowed_hosts, allowed, with_subdomains("blocked_domains")))

    def _mcp_server(self, url: str, limits: list[list[str]]) -> Json:
        try:
            host = find_host(reachable(self._options.allowed_hosts, limits), URL(url), "GET")
        except (ToolError, ValueError):
            raise ConfigError(
                "mcp_servers: a url must be http(s), hold no password, be allowed by the environment's networking, "
                "and be public unless the server's operator has named it with --allow-host."
            ) from None
        return {"url": url, "public_only": not host.may_be_private}

    def setup_for(self, agent: Agent, session: Served) -> Setup:
        """Raises ConfigError if the session's budget cannot hold for its models."""
        folder = self._workspaces.make(session.id)
        setup = relocate(agent.setup, folder if agent.workspace is self._nowhere else agent.setup.workspace.root)
        if session.budget_usd is not None:
            setup.settings = _within_budget(agent, session.budget_usd)
            setup.read_limits()
        file = self.files[session.agent_id][0] if session.agent_id in self.files else None
        paths = {
            "file": file,
            "defaults": None if file else self._options.defaults,
            "workspaces": self._workspaces.root,
        }
        # Enough to build this again for a replay. A base URL may hold a password.
        origin: Json = {key: path and os.path.abspath(path) for key, path in paths.items()}
        overrides = {key: value for key, value in self._options.overrides.items() if key == "model"}
        setup.origin = {"served": origin | {"overrides": overrides, "allowed_hosts": self._options.allowed_hosts}}
        return setup

    async def close(self) -> None:
        while self._kept:
            await self._kept.popitem()[1].aclose()
