"""An agent's settings, checked and resolved for the loop."""

from pathlib import Path

from reinlog.budget.given import DEFAULT_CAP, read_prices, unknown_price
from reinlog.budget.ledger import Caps
from reinlog.checks import convert_setting, duration_ms
from reinlog.errors import ConfigError
from reinlog.events import Definition, Json
from reinlog.loop.output import Output
from reinlog.models.base import Model, Sampling
from reinlog.models.endpoint import provider_keys, read_environment, resolve_endpoint, split_model
from reinlog.policy.hooks import Hooks
from reinlog.policy.rules import Permissions, Rules
from reinlog.policy.workspace import Workspace
from reinlog.settings import Settings, check_types, read_caps
from reinlog.text import Redactor
from reinlog.tools.outcome import run_tool
from reinlog.tools.toolbox import BUILT_IN, Toolbox


class Setup:
    """Raises ConfigError for any setting that is wrong."""

    def __init__(self, settings: Settings, store_file: Path | None) -> None:
        check_types(settings)
        self.settings = settings
        self.origin: Json | None = None
        self.run_tool, self.recalls = run_tool, True  # a replay has the outcomes of both on record
        self.ttl_ms = None if settings.session_ttl is None else duration_ms("session_ttl", settings.session_ttl)
        self.tracing = None
        if settings.tracing:
            from reinlog.loop.tracing import Tracing

            self.tracing = Tracing(with_content=settings.tracing == "content")
        self.prices = read_prices(settings.prices)
        self.workspace = Workspace(
            settings.workspace, store_file, *settings.memory.options.paths if settings.memory else ()
        )
        self.toolbox = Toolbox(settings, self.workspace)
        self.hooks = Hooks(settings.hooks or {}, str(self.workspace.root))
        self.rules = Rules(convert_setting("permissions", settings.permissions or {}, Permissions), self.workspace)
        self.output = None if settings.output is None else Output(settings.output)
        self.model, secrets = self._resolve_model()
        secrets += settings.memory.options.secrets if settings.memory else []
        self.redact = Redactor([*secrets, *settings.secrets, *self.toolbox.secrets])
        system = f"{settings.system or ''}\n\n{self.output.instruction if self.output else ''}".strip()
        self.definition = Definition(self.model.id, self.redact(system), self.toolbox.specs)
        self.caps = self.check_caps()
        if not self.toolbox.servers:
            self._check_rules()

    async def prepare(self) -> None:
        await self.model.prepare()
        if self.settings.memory:
            await self.settings.memory.engine.prepare()
        await self.start_tools()

    async def start_tools(self) -> None:
        if await self.toolbox.start():
            self._check_rules()
            self.definition = Definition(self.definition.model, self.definition.system, self.toolbox.specs)

    def _check_rules(self) -> None:
        schemas = {name: tool.spec["input_schema"] for name, tool in self.toolbox.by_name.items()}
        self.rules.check_names(schemas, [*BUILT_IN, *self.toolbox.real_names.values()])

    async def close(self) -> None:
        await self.toolbox.close()
        await self.model.close()
        if self.settings.memory:
            await self.settings.memory.engine.release()

    def _resolve_model(self) -> tuple[Model, list[str]]:
        settings, environment = self.settings, read_environment()
        secrets = [*provider_keys(environment), settings.api_key or ""]
        if isinstance(settings.model, Model):
            return settings.model, secrets
        format, name = split_model(settings.model)
        sampling = Sampling(settings.effort, settings.thinking, settings.temperature)
        if format == "local":
            from reinlog.models.local import LocalModel

            return LocalModel(name, sampling), secrets
        from reinlog.models.remote import RemoteModel

        endpoint = resolve_endpoint(format, settings.base_url, settings.api_key, settings.headers or {}, environment)
        return RemoteModel(name, endpoint, sampling, self.prices), secrets + endpoint.secrets

    def check_caps(self) -> Caps:
        """Read anew for each run, so that a cap can be raised on the agent itself."""
        settings, caps = self.settings, read_caps(self.settings)
        is_users_cap = caps.session is not None or (
            caps.prompt is not None and settings.max_budget_usd is not DEFAULT_CAP
        )
        if is_users_cap and self.model.tariff.now() is None:
            raise unknown_price(self.model.name)
        if is_users_cap and settings.memory and (unpriced := settings.memory.engine.unpriced_embedder()):
            raise unknown_price(unpriced, "Memory")
        if self.toolbox.provider_side:
            refuse_unbounded(caps, f"The provider-side tool {self.toolbox.provider_side[0]['type']!r}")
        return caps


def refuse_unbounded(caps: Caps, what: str) -> None:
    if caps != (None, None):
        raise ConfigError(f"{what} has no upper bound on its cost, so it needs max_budget_usd=None and no session cap.")
