"""Checking a setting or an input, with a message that names it."""

import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from reinlog.errors import ConfigError
from reinlog.text import composed

MAX_SETTINGS_CHARACTERS = 2_000_000


def duration_ms(name: str, value: str | float) -> int:
    """From seconds, or from text such as "7d"."""
    if isinstance(value, (int, float)) and 0 <= value <= 1e10:
        return round(value * 1000)
    if not (found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", str(value).strip())):
        raise ConfigError(f"{name} must be a number with s, m, h, d or w, such as 7d, not {value!r}.")
    return round(float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}[found[2]] * 1000)


def convert_setting(name: str, value: Any, expected: Any) -> Any:
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{name}: {str(error).replace('`', '')}.") from None


def convert_pattern(name: str, value: Any) -> re.Pattern[str]:
    try:
        return re.compile(composed(convert_setting(name, value, str)), re.I)
    except re.error as error:
        raise ConfigError(f"{name}: this is not a regular expression: {error}.") from None


def require_extra(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if not _is_installed(package)]:
        # This interpreter has reinlog already, so pip adds the extra's packages, however reinlog was installed.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"reinlog[{extra}]"])
        raise ConfigError(f"{missing[0]} is not installed. It comes with the {extra} extra: {command}")


def _is_installed(package: str) -> bool:
    parent = package.rpartition(".")[0]
    return (not parent or _is_installed(parent)) and find_spec(package) is not None


def check_id(name: str, value: str | None) -> str | None:
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= 256 and value.isprintable()):
        raise ConfigError(f"{name} must be 1 to 256 printable characters, not {value!r:.80}.")
    return value


def is_shallow(value: dict[str, Any] | list[Any], depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return True
    return False


def read_settings_file(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SETTINGS_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path.name}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_SETTINGS_CHARACTERS:
        raise ConfigError(f"{path.name} has over {MAX_SETTINGS_CHARACTERS:,} characters.")
    return text
