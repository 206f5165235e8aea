"""The models that an agent can use, resolved from its settings."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from reinlog.budget.prices import OwnPrice
from reinlog.checks import convert_setting
from reinlog.errors import ConfigError
from reinlog.models.base import Effort, Model, Sampling, Thinking
from reinlog.models.endpoint import read_environment, resolve_endpoint, secrets_in, split_model
from reinlog.settings import Settings


class _Entry(Struct, forbid_unknown_fields=True):
    model: str
    base_url: str | None = None
    api_key: str | None = None
    headers: dict[str, str] | None = None
    effort: Effort | None = None
    thinking: Thinking | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None


class Lineup(NamedTuple):
    cascade: Sequence[Model]  # the cheapest first; usually just one
    fallbacks: Sequence[Model]
    critic: Model

    @property
    def all(self) -> list[Model]:
        return list(dict.fromkeys([*self.cascade, *self.fallbacks, self.critic]))

    def each(self, change: Callable[[Model], Model]) -> "Lineup":
        change = cache(change)
        return Lineup([*map(change, self.cascade)], [*map(change, self.fallbacks)], change(self.critic))


def resolve_lineup(settings: Settings, prices: Mapping[str, OwnPrice]) -> tuple[Lineup, list[str]]:
    """With the secrets of its endpoints."""
    environment = read_environment()
    secrets = [*secrets_in(environment), settings.api_key or ""]

    def make(entry: _Entry) -> Model:
        format, name = split_model(entry.model)
        sampling = Sampling(entry.effort, entry.thinking, entry.temperature)
        if format == "local":
            from reinlog.models.local import LocalModel

            return LocalModel(name, sampling)
        from reinlog.models.remote import RemoteModel

        endpoint = resolve_endpoint(format, entry.base_url, entry.api_key, entry.headers or {}, environment)
        secrets.extend(endpoint.secrets)
        return RemoteModel(name, endpoint, sampling, prices)

    def other(key: str, given: object) -> Model:
        if isinstance(given, Model):
            return given
        entry = _Entry(given) if isinstance(given, str) else convert_setting(key, given, _Entry)
        if not entry.base_url and _shares_endpoint(settings, entry.model):
            entry.base_url, entry.api_key = settings.base_url, entry.api_key or settings.api_key
            entry.headers = (settings.headers or {}) | (entry.headers or {})
        return make(entry)

    def others(key: str) -> list[Model]:
        given = getattr(settings, key) or ()
        return [other(key, one) for one in (given if isinstance(given, (list, tuple)) else [given])]

    if settings.escalate_if is not None and not settings.escalate_to:
        raise ConfigError("escalate_if has no effect without escalate_to.")
    first = settings.model
    if not isinstance(first, Model):
        first = make(_Entry(*(getattr(settings, name) for name in _Entry.__struct_fields__)))
    cascade, check = [first, *others("escalate_to")], settings.check
    critic = cascade[-1] if check is None or isinstance(check, bool) or callable(check) else other("check", check)
    return Lineup(cascade, others("fallback"), critic), secrets


def _shares_endpoint(settings: Settings, model: str) -> bool:
    """A gateway serves every format. Without one, the agent's key must not go to another provider."""
    is_named = isinstance(settings.model, str)
    return bool(settings.base_url) or (is_named and split_model(str(settings.model))[0] == split_model(model)[0])
