"""Agents defined in TOML."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from reinlog.agent import Agent
from reinlog.checks import convert_setting, is_shallow, read_settings_file
from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.memory import Memory
from reinlog.models.endpoint import read_environment
from reinlog.policy.hooks import HookMatcher
from reinlog.references import import_reference
from reinlog.settings import CAPS, Settings
from reinlog.text import did_you_mean

KEYS = [setting.name for setting in fields(Settings)]
# TOML has no null.
_LIFTABLE = (*CAPS, "max_turns")
# Not the system prompt, where ${...} is just text and would put a secret in the journal.
_EXPANDED = (
    "model",
    "fallback",
    "escalate_to",
    "check",
    "base_url",
    "api_key",
    "headers",
    "secrets",
    "store",
    "workspace",
    "databases",
    "http_hosts",
    "mcp_servers",
    "memory",
)
_DEEPEST = 100
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_REFERENCE = re.compile(r"(.+\.py):(\w+)")


def load_agent(path: str | os.PathLike[str], **overrides: Any) -> Agent:
    """Build the agent that a TOML file describes. Its paths are relative to the file. Keywords outrank it."""
    return _load(Path(path), overrides, ())


def _load(path: Path, overrides: Json, above: tuple[Path, ...]) -> Agent:
    with naming(path):
        settings, files = read_settings(path, overrides, above)
        agent = Agent(**settings)
        agent.protect(*files)
        return agent


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error.__cause__


def read_settings(path: Path, overrides: Json, above: tuple[Path, ...] = ()) -> tuple[Json, list[str]]:
    """The keyword arguments of `Agent`, and the files that they came from."""
    settings = _read(path)
    if isinstance(settings.get("planning"), dict) and isinstance(overrides.get("planning"), dict):
        overrides = overrides | {"planning": settings["planning"] | overrides["planning"]}
    for key in overrides:
        settings.pop(key, None)
    files = _Files(*above, path.resolve())
    files.resolve(settings)
    if "memory" in settings:
        settings["memory"] = _memory(settings["memory"], {"store": (settings | overrides).get("store")}, {})
    return {"name": path.stem} | settings | overrides, [str(path), *files.used]


def load_memory(path: str | os.PathLike[str], **overrides: Any) -> Memory:
    """The memory of the agent that a TOML file describes, without the rest of it."""
    with naming(path):
        settings = {key: value for key, value in _read(Path(path)).items() if key in ("memory", "store")}
        if "memory" not in settings:
            raise ConfigError("it has no [memory] table.")
        _Files(Path(path).resolve()).resolve(settings)
        return _memory(settings["memory"], {"store": settings.get("store")}, overrides)


def _memory(table: object, defaults: Json, overrides: Json) -> Memory:
    given, keys = convert_setting("memory", table, dict[str, Any]), inspect.signature(Memory).parameters
    for key in given.keys() - keys:
        raise ConfigError(
            f"memory: unknown key {key!r}.{did_you_mean(key, keys) or ' The keys are: ' + ', '.join(keys)}"
        )
    return Memory(**defaults | given | overrides)


def read_table(path: Path) -> Json:
    import tomllib

    table: Json = _parse(path, tomllib.loads, "TOML")
    return table


def _read(path: Path) -> Json:
    settings = read_table(path)
    if "mcpServers" in settings:  # as other programs spell it
        settings["mcp_servers"] = settings.pop("mcpServers")
    settings.pop("schedules", None)  # for the server
    for key in settings:
        if key not in KEYS:
            raise ConfigError(f"unknown key {key!r}.{did_you_mean(key, KEYS) or ' The keys are: ' + ', '.join(KEYS)}")
    return settings


def _parse(path: Path, loads: Callable[[str], Any], kind: str) -> Any:
    text = read_settings_file(path)
    try:
        if is_shallow([value := loads(text)], _DEEPEST):
            return value
    except RecursionError:
        pass
    except ValueError as error:
        raise ConfigError(f"{path.name} is not valid {kind}: {error}.") from None
    raise ConfigError(f"{path.name} is nested over {_DEEPEST} deep.")


class _Files:
    """Resolves what an agent file says about other files, and notes those that define the agent."""

    def __init__(self, *loading: Path) -> None:
        """The file comes last, after those whose subagent it is."""
        self._folder, self._loading = loading[-1].parent, loading
        self.used: list[str] = []

    def resolve(self, settings: Json) -> None:
        if isinstance(settings.get("mcp_servers"), str):
            servers = self._json(settings["mcp_servers"])
            settings["mcp_servers"] = servers.get("mcpServers", servers) if isinstance(servers, dict) else servers
        for key, value in settings.items():
            settings[key] = self._value(key, _expand(value, key) if key in _EXPANDED else value)

    def _value(self, key: str, value: Any) -> Any:  # noqa: C901 - one flat case for each key
        match key, value:
            case _, "none" if key in _LIFTABLE:
                return None
            case "workspace" | "store", _:
                return self._path(value)
            case "memory", dict():
                return {name: self._value(name, inner) for name, inner in value.items()}
            case "vectors", str() if ":" in value:
                return f"{value.partition(':')[0]}:{self._path(value.partition(':')[2])}"
            case "tools", list():
                return [self._object(entry) for entry in value]
            case "check" | "escalate_if", _:
                return self._object(value)
            case "skills", list():
                return [self._path(path) for path in value]
            case "output", str():
                return self._json(value) if value.endswith(".json") else self._object(value)
            case "hooks", dict():
                matchers = convert_setting("hooks", value, dict[str, list[_Matcher]])
                return {event: [self._matcher(matcher) for matcher in listed] for event, listed in matchers.items()}
            case "sandbox", {"readable": list(paths)}:
                return value | {"readable": [self._path(path) for path in paths]}
            case "ssh", {"config": str(path)}:
                return value | {"config": self._use(path)}
            case "databases", dict():
                return {name: self._value("database", entry) for name, entry in value.items()}
            case "database", _:
                return value | {"url": self._path(value.get("url"))} if isinstance(value, dict) else self._path(value)
            case "mcp_servers", dict():
                return {name: self._value("mcp_server", entry) for name, entry in value.items()}
            case "mcp_server", {"command": _}:
                return value | {"cwd": self._path(value.get("cwd", "."))}
        return value

    def _path(self, value: Any) -> Any:
        is_path = isinstance(value, str) and "://" not in value
        return (
            os.path.normpath(self._folder / os.path.expanduser(value)) + "/" * value.endswith("/") if is_path else value
        )

    def _use(self, path: str) -> str:
        self.used.append(self._path(path))
        return self.used[-1]

    def _json(self, path: str) -> Any:
        return _parse(Path(self._use(path)), msgspec.json.decode, "JSON")

    def _subagent(self, entry: str) -> Agent:
        if (path := Path(self._path(entry)).resolve()) in self._loading:
            raise ConfigError(f"tools: {entry} would be its own subagent.")
        return _load(path, {}, self._loading)

    def _matcher(self, matcher: "_Matcher") -> HookMatcher:
        return HookMatcher(matcher.matcher, [self._object(entry) for entry in matcher.hooks], matcher.timeout)

    def _object(self, entry: Any) -> Any:
        """What "file.py:name" or "agent.toml" names. Anything else is returned as it is."""
        if isinstance(entry, str) and entry.endswith(".toml"):
            return self._subagent(entry)
        if not isinstance(entry, str) or not (reference := _REFERENCE.fullmatch(entry)):
            return entry
        return import_reference(entry, Path(self._use(reference[1])).resolve(), reference[2])


class _Matcher(msgspec.Struct, forbid_unknown_fields=True):
    hooks: list[str]
    matcher: str | None = None
    timeout: float | None = None


def _expand(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {_expand(name, key): _expand(inner, key) for name, inner in value.items()}
    if isinstance(value, list):
        return [_expand(inner, key) for inner in value]

    def look_up(variable: re.Match[str]) -> str:
        if (found := read_environment().get(variable[1]) or variable[2]) is None:
            raise ConfigError(f"{key} needs {variable[1]}, which is set neither in the environment nor in .env.")
        return found

    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value
