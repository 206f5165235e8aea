"""An agent's settings, checked and resolved for the loop."""

import copy
import os
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from reinlog.budget.given import DEFAULT_CAP, read_prices, unknown_price
from reinlog.budget.ledger import Caps
from reinlog.checks import convert_pattern, convert_setting, duration_ms
from reinlog.errors import ConfigError
from reinlog.events import Definition, Json, Notice, RunEnded
from reinlog.journal.location import Url, locate
from reinlog.loop.lineup import resolve_lineup
from reinlog.loop.output import Output
from reinlog.policy.hooks import Hooks
from reinlog.policy.rules import Permissions, Rules
from reinlog.policy.workspace import Workspace
from reinlog.settings import Settings, read_caps
from reinlog.text import Redactor
from reinlog.tools.definition import AnyTool
from reinlog.tools.outcome import run_tool
from reinlog.tools.toolbox import ASK_FOR_HELP, BUILT_IN, Toolbox

if TYPE_CHECKING:
    from reinlog.loop.children import Children

# Judges an answer before the run ends with it.
Reviewer = Callable[["Children", RunEnded], Awaitable[RunEnded | Notice]]
ALWAYS_OFFERED = ("ReadResult", "Skill", ASK_FOR_HELP)


class Setup:
    """Raises ConfigError for any setting that is wrong. It is ready once `define` and `verify` have been called."""

    def __init__(
        self, settings: Settings, tools: Sequence[object], store_file: Path | None, parent: "Setup | None" = None
    ) -> None:
        self.settings, self.memory = settings, settings.memory
        self.origin: Json | None = None
        self.run_tool, self.recalls = run_tool, True  # a replay has the outcomes of both on record
        self.ttl_ms = None if settings.session_ttl is None else duration_ms("session_ttl", settings.session_ttl)
        self.tracing: Any = parent and parent.tracing
        if settings.tracing:
            from reinlog.loop.tracing import Tracing

            self.tracing = Tracing(with_content=settings.tracing == "content")
        self.prices = read_prices(settings.prices)
        self._private = [store_file, *(self.memory.options.paths if self.memory else ())]
        self._permissions = convert_setting("permissions", settings.permissions or {}, Permissions)
        self._settle_in(settings.workspace, parent)
        self.toolbox = Toolbox(settings, tools, self.workspace)
        self.output = None if settings.output is None else Output(settings.output)
        self.models, secrets = resolve_lineup(settings, self.prices)
        rule = settings.escalate_if
        self.escalate_if = rule if rule is None or callable(rule) else convert_pattern("escalate_if", rule)
        self.first_route = (0, 0)  # the rung and the fallback that a prompt starts on
        secrets += store.secrets if isinstance(store := locate(settings.store), Url) else []
        secrets += self.memory.options.secrets if self.memory else []
        self.redact: Redactor = Redactor([*secrets, *settings.secrets, *self.toolbox.secrets])

        self.system = settings.system or ""
        self.only: Container[str] | None = None  # the tools to offer, if not all
        self.confirmed: Container[str] = ()  # those whose every call waits for a person
        self.instruct: Callable[[list[Json]], str] | None = None  # from the tools that are not offered
        self.reviewer: Reviewer | None = None
        self.subagents: list[Setup] = []
        self.caps, self.max_turns = Caps(), settings.max_turns

    def _settle_in(self, folder: str | os.PathLike[str], parent: "Setup | None") -> None:
        self.workspace: Workspace = Workspace(folder, *self._private, parent=parent.workspace if parent else None)
        self.rules: Rules = Rules(self._permissions, self.workspace, parent.rules if parent else None)
        self.hooks: Hooks = Hooks(self.settings.hooks or {}, str(self.workspace.root), parent.hooks if parent else None)

    def moved_to(self, folder: str | os.PathLike[str], parent: "Setup | None") -> Self:
        """A cheap copy with another workspace, for one session. Its subagents have yet to be moved."""
        moved = copy.copy(self)
        moved._settle_in(folder, parent)
        moved.workspace.protected += self.workspace.protected
        moved.toolbox = self.toolbox.within(moved.workspace)
        moved.offered = {name: moved.toolbox.by_name[name] for name in self.offered}
        return moved

    def define(self) -> None:
        """Work out what the model is offered and told."""
        tools, only = self.toolbox.by_name, self.only
        self.offered: dict[str, AnyTool] = {name: tools[name] for name in tools if only is None or name in only}
        specs = [tool.spec for tool in tools.values()] + self.toolbox.provider_side
        shown = [spec for spec in specs if only is None or spec.get("name", "") in only]
        rest = [spec for spec in specs if spec.get("name", "") not in (only or ())] if self.instruct else []
        parts = (self.system, self.instruct and self.instruct(rest), self.output.instruction if self.output else "")
        system = self.redact("\n\n".join(filter(None, parts)).strip())
        self.definition = Definition(self.models.cascade[0].id, system, shown, rest)

    def derive(self, **changes: Any) -> Self:
        """For a child session that works for the same agent, within this one's limits."""
        child = copy.copy(self)
        hooks = Hooks({}, str(self.workspace.root), self.hooks)
        vars(child).update(hooks=hooks, caps=Caps(), max_turns=None, output=None, instruct=None, reviewer=None)
        vars(child).update(changes, origin=None)
        child.define()
        return child

    def tree(self) -> Iterator["Setup"]:
        yield self
        for subagent in self.subagents:
            yield from subagent.tree()

    def verify(self) -> None:
        self.read_limits()
        if not any(setup.toolbox.servers for setup in self.tree()):
            self._check_rules()

    async def prepare(self) -> None:
        for setup in self.tree():
            for model in setup.models.all:
                await model.prepare()
            if setup.memory:
                await setup.memory.engine.prepare()
        await self.start_tools()

    async def start_tools(self) -> None:
        is_new = False
        for setup in self.tree():
            if await setup.toolbox.start():
                setup.define()
                is_new = True
        if is_new:
            self._check_rules()

    def _check_rules(self) -> None:
        """A rule may be about a subagent's tool."""
        for setup in self.tree():
            boxes = [below.toolbox for below in setup.tree()]
            schemas = {name: tool.spec["input_schema"] for box in boxes[::-1] for name, tool in box.by_name.items()}
            setup.rules.check_names(
                schemas, [*BUILT_IN, "WebFetch", *(name for box in boxes for name in box.real_names.values())]
            )

    async def close(self) -> None:
        for setup in self.tree():
            await setup.toolbox.close()
            for model in setup.models.all:
                await model.close()
            if setup.memory:
                await setup.memory.engine.release()

    def read_limits(self, *, under_a_cap: bool = False, under_users_cap: bool = False) -> None:
        """Anew for each run, so that a limit can be raised on the agent itself."""
        settings, caps = self.settings, read_caps(self.settings)
        under_a_cap |= caps.is_any
        under_users_cap |= (caps._replace(prompt=None) if settings.max_budget_usd is DEFAULT_CAP else caps).is_any
        for model in self.models.all if under_users_cap else ():
            if model.tariff.now() is None:
                raise unknown_price(model.name)
        if under_users_cap and self.memory and (unpriced := self.memory.engine.unpriced_embedder()):
            raise unknown_price(unpriced, "Memory")
        if under_a_cap and self.toolbox.provider_side:
            raise unbounded(f"The provider-side tool {self.toolbox.provider_side[0]['type']!r}")
        for subagent in self.subagents:
            subagent.read_limits(under_a_cap=under_a_cap, under_users_cap=under_users_cap)
        self.caps, self.max_turns = caps, settings.max_turns


def unbounded(what: str) -> ConfigError:
    return ConfigError(f"{what} has no upper bound on its cost, so it needs max_budget_usd=None and no other cap.")
