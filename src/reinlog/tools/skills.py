"""Skills in the SKILL.md folder format. The model is told what each is for, and loads the rest when it needs it."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import yaml

from reinlog.errors import ConfigError, ToolError
from reinlog.policy.workspace import Workspace
from reinlog.text import composed, did_you_mean
from reinlog.tools.definition import Tool

_FILE = "SKILL.md"
_MOST_BYTES, _LONGEST_FRONT_MATTER, _LONGEST_DESCRIPTION, _MOST_LISTED = 10_000_000, 20_000, 1_024, 100
_FRONT_MATTER = re.compile(r"\s*+---[^\S\n]*+\n(.*?)^---[^\S\n]*+$", re.S | re.M)


class _Skill(NamedTuple):
    name: str
    description: str
    folder: Workspace


class Skills(Tool[..., str]):
    def __init__(self, paths: Sequence[str | os.PathLike[str]], workspace: Workspace) -> None:
        self._skills: dict[str, _Skill] = {}
        for folder in dict.fromkeys(folder for path in paths for folder in _skill_folders(path)):
            # Under the agent's workspace, so that it hides the same files.
            skill = _read_skill(Workspace(folder, parent=workspace))
            if (other := self._skills.setdefault(skill.name, skill)) is not skill:
                raise ConfigError(f"skills: both {other.folder.root} and {folder} are named {skill.name!r}.")
            workspace.protected.append(str(skill.folder.root))
        listed = "".join(f"\n- {skill.name}: {skill.description}" for skill in self._skills.values())
        description = f"Load a skill's instructions before a task that it covers, or one of its files.{listed}"
        super().__init__(self._load, name="Skill", description=description, read_only=True)

    def _load(self, name: str, file: str = "") -> str:
        if (skill := self._skills.get(composed(name))) is None:
            raise ToolError(f"There is no skill {name!r}.{did_you_mean(name, self._skills)}")
        folder = skill.folder
        if file:
            if folder.is_unlisted(str(folder.resolve(file))):
                raise ToolError(f"A permission rule covers {file}.")
            return _read_text(folder, file)
        files = [folder.relative(path) for path in islice(folder.files(folder.root), _MOST_LISTED)]
        text, others = _read_text(folder, _FILE), ", ".join(file for file in files if file != _FILE)
        body = text[front.end() :] if (front := _FRONT_MATTER.match(text)) else text
        return body.strip() + f"\n\n[Its other files, in {folder.root}: {others}]" * bool(others)


def _skill_folders(path: object) -> Iterator[Path]:
    if not isinstance(path, (str, os.PathLike)):
        raise ConfigError('skills must be a list of folders, such as ["skills"].')
    top = Path(path)
    if not (found := [top / _FILE] if (top / _FILE).is_file() else sorted(top.glob(f"*/{_FILE}"))):
        raise ConfigError(f"skills: there is no {_FILE} in {top} or in a folder directly under it.")
    return (file.parent.resolve() for file in found)


def _read_text(folder: Workspace, name: str) -> str:
    with folder.open(name) as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ToolError(f"{name} has over {_MOST_BYTES:,} bytes.")
    try:
        return composed(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read())
    except UnicodeError:
        raise ToolError(f"{name} is not UTF-8 text.") from None


def _read_skill(folder: Workspace) -> _Skill:
    try:
        if (front := _FRONT_MATTER.match(_read_text(folder, _FILE))) and len(front[1]) > _LONGEST_FRONT_MATTER:
            raise ToolError(f"its front matter has over {_LONGEST_FRONT_MATTER:,} characters.")
        # Text from a web page has no-break spaces, which YAML takes for letters. This loader builds no objects.
        fields = yaml.load(front[1].replace("\xa0", " "), yaml.BaseLoader) if front else None
        if not isinstance(fields, dict):
            raise ToolError("it must start with its name and description, between two lines of ---.")
        name, description = fields.get("name") or folder.root.name, fields.get("description")
        if not isinstance(name, str) or not isinstance(description, str) or not description.strip():
            raise ToolError("it needs a name and a description, as text.")
        if len(description) > _LONGEST_DESCRIPTION:
            raise ToolError(f"its description has over {_LONGEST_DESCRIPTION:,} characters.")
    except RecursionError:
        raise ConfigError(f"skills: {folder.root / _FILE}: its front matter is nested too deeply.") from None
    except yaml.YAMLError as error:
        problem = f"its front matter is not valid YAML; quote any text that has a colon. {' '.join(str(error).split())}"
        raise ConfigError(f"skills: {folder.root / _FILE}: {problem}") from None
    except ToolError as error:
        raise ConfigError(f"skills: {folder.root / _FILE}: {error}") from None
    return _Skill(composed(name), " ".join(description.split()), folder)
