"""Git repositories that hold a private file. Git would show it from its objects, so the sandbox hides them whole."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reinlog.policy.workspace import Workspace

_READING_SECONDS = 30
_LARGEST_SECRET = 1 << 20
# Private by its name, but made to be committed.
_TEMPLATE = re.compile(r"/\.env[^/]*[._-](example|sample|template|dist)$", re.I)


class _Reading(NamedTuple):
    stamp: list[int]
    problem: str
    unnamed: set[str]  # the ids of files that were staged once and never committed


class Histories:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._readings: dict[str, _Reading] = {}
        self.why_hidden = ""  # for the model, about the latest command

    def to_hide(self, repositories: Collection[str], private_files: Collection[str]) -> set[str]:
        problems = {folder: why for folder in sorted(repositories) if (why := self._problem(folder, private_files))}
        self.why_hidden = " ".join(
            f"{folder} is hidden, because {why}. The user can set sandbox.trust_git_history."
            for folder, why in list(problems.items())[:3]
        )
        return set(problems)

    def _problem(self, folder: str, private_files: Collection[str]) -> str:
        stamp, reading = _stamp(folder), self._readings.get(folder)
        if reading is None or reading.stamp != stamp:
            reading = self._readings[folder] = _Reading(stamp, *self._read(folder))
        # Only these are opened: closing a store's file would drop this process's locks on it.
        dotenvs = (path for path in private_files if os.path.basename(path).lower().startswith(".env"))
        staged = (path for path in dotenvs if reading.unnamed and reading.unnamed & _ids_of(path))
        return reading.problem or next((f"it holds a copy of {path}" for path in staged), "")

    def _read(self, folder: str) -> tuple[str, set[str]]:
        try:
            paths, unnamed = _contents(folder)
        except (OSError, subprocess.SubprocessError):
            return f"git could not list its files within {_READING_SECONDS} seconds", set()
        top = folder.replace("/.git/modules/", "/").removesuffix("/.git")
        for path in sorted(paths):
            if self._workspace.is_unlisted(f"{top}/{path}") and not _TEMPLATE.search(f"/{path}"):
                return f"it holds the private file {path}", set()
        return "", unnamed


def _stamp(folder: str) -> list[int]:
    """Differs once an object has been added, removed or staged."""
    stamp = []
    with suppress(OSError), os.scandir(f"{folder}/objects") as entries:
        stamp += sorted(entry.stat().st_ctime_ns for entry in entries)
        stamp.append(os.stat(f"{folder}/index").st_ctime_ns)
    return stamp


def _contents(folder: str) -> tuple[set[str], set[str]]:
    """Every path in the index or in any commit, also a discarded one; and the ids of the files that have none."""
    if not (program := shutil.which("git", path=f"/usr/local/bin:{os.defpath}")):
        raise FileNotFoundError
    # This runs outside the sandbox, and a repository's settings can name programs. So git is given only its data.
    with tempfile.TemporaryDirectory() as empty:
        os.mkdir(f"{empty}/refs")
        Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
        if re.search(rb"objectformat\s*=\s*sha256", _start_of(f"{folder}/config"), re.I):
            Path(empty, "config").write_text("[core]\nrepositoryformatversion=1\n[extensions]\nobjectformat=sha256\n")
        environment = {"GIT_DIR": empty, "GIT_OBJECT_DIRECTORY": f"{folder}/objects", "GIT_CONFIG_NOSYSTEM": "1"}
        environment["GIT_INDEX_FILE"] = f"{folder}/index"

        def git(arguments: str, given: str = "") -> list[list[str]]:
            output = subprocess.check_output(
                [program, *arguments.split()],
                input=given.encode(),
                stderr=subprocess.DEVNULL,
                cwd=empty,
                env=environment,
                timeout=_READING_SECONDS / 2,
            )
            return [line.split(" ", 1) for line in os.fsdecode(output).split("\n") if " " in line]

        kinds = dict(git("cat-file --batch-all-objects --unordered --batch-check"))
        commits = "".join(f"{name}\n" for name, kind in kinds.items() if kind.startswith("commit"))
        named = dict(git("rev-list --objects --no-walk --missing=allow-any --indexed-objects --stdin", commits))
    unnamed = {name for name, kind in kinds.items() if kind.startswith("blob") and name not in named}
    return set(named.values()) - {""}, unnamed


def _start_of(path: str) -> bytes:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(_LARGEST_SECRET)
    return b""


def _ids_of(path: str) -> set[str]:
    """What git would call this file's content."""
    if not (data := _start_of(path)):
        return set()
    return {hashlib.new(kind, b"blob %d\0%s" % (len(data), data)).hexdigest() for kind in ("sha1", "sha256")}
