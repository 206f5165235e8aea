"""Agents defined in TOML."""

import os
import re
import sys
from dataclasses import fields
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import msgspec

from reinlog.agent import Agent
from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.models.endpoint import read_environment
from reinlog.settings import Settings
from reinlog.text import did_you_mean

KEYS = [setting.name for setting in fields(Settings)]
# TOML has no null.
_LIFTABLE = ("max_budget_usd", "max_session_usd", "max_turns")
# Not the system prompt, where ${...} is just text and would put a secret in the journal.
_EXPANDED = ("model", "base_url", "api_key", "headers", "secrets", "store", "workspace")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_REFERENCE = re.compile(r"(.+\.py):(\w+)")


def load_agent(path: str | os.PathLike[str], **overrides: Any) -> Agent:
    """Build the agent that a TOML file describes. Its paths are relative to the file. Keywords outrank it."""
    path = Path(path)
    try:
        settings = _read(path)
        folder = path.resolve().parent
        for key in overrides:
            settings.pop(key, None)
        _resolve(settings, folder)
        settings.setdefault("name", path.stem)
        return Agent(**settings | overrides)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error.__cause__


def _read(path: Path) -> Json:
    import tomllib

    try:
        settings = tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"this is not valid TOML: {error}.") from None
    for key in settings:
        if key not in KEYS:
            raise ConfigError(f"unknown key {key!r}.{did_you_mean(key, KEYS) or ' The keys are: ' + ', '.join(KEYS)}")
    return settings


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path.name}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None


def _resolve(settings: Json, folder: Path) -> None:
    for key, value in settings.items():
        if key in _EXPANDED:
            value = settings[key] = _expand(value, key)
        if key in _LIFTABLE and value == "none":
            settings[key] = None
        elif key in ("workspace", "store") and isinstance(value, str) and "://" not in value:
            settings[key] = os.path.join(folder, os.path.expanduser(value))
        elif key == "tools" and isinstance(value, list):
            settings[key] = [_load_reference(entry, folder) for entry in value]
        elif key == "output" and isinstance(value, str):
            settings[key] = _read_schema(folder / value) if value.endswith(".json") else _load_reference(value, folder)


def _expand(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _expand(inner, key) for name, inner in value.items()}
    if isinstance(value, list):
        return [_expand(inner, key) for inner in value]

    def look_up(variable: re.Match[str]) -> str:
        if not (found := read_environment().get(variable[1])):
            raise ConfigError(f"{key} needs {variable[1]}, which is set neither in the environment nor in .env.")
        return found

    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value


def _read_schema(path: Path) -> Any:
    try:
        return msgspec.json.decode(_read_text(path))
    except msgspec.DecodeError as error:
        raise ConfigError(f"output: {path.name} is not valid JSON: {error}.") from None


def _load_reference(entry: Any, folder: Path) -> Any:
    """The object that "file.py:name" names. Anything else is returned as it is."""
    if not isinstance(entry, str) or not (reference := _REFERENCE.fullmatch(entry)):
        return entry
    file, name = (folder / reference[1]).resolve(), reference[2]
    # Named by its path, since two agents may each have a tools.py.
    module_name = f"{file.stem}_{sha256(bytes(file)).hexdigest()[:8]}"
    if module_name not in sys.modules:
        spec = spec_from_file_location(module_name, file)
        if not file.is_file() or spec is None or spec.loader is None:
            raise ConfigError(f"{entry}: there is no file {file}.")
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # so that it can import its neighbours
        sys.modules[module_name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            del sys.modules[module_name]
            raise ConfigError(f"{entry}: importing it failed{_where(error, file)}: {error!r}") from error
    names = vars(sys.modules[module_name])
    if name not in names:
        raise ConfigError(f"{entry}: {file.name} defines no {name!r}.{did_you_mean(name, names)}")
    return names[name]


def _where(error: Exception, file: Path) -> str:
    from traceback import extract_tb

    lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f" at line {lines[-1]}" if lines else ""
