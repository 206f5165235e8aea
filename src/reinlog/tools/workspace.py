"""The folder that file tools are confined to."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from reinlog.errors import ConfigError, ToolError
from reinlog.journal import DEFAULT_FOLDER
from reinlog.text import did_you_mean

# Left out of a search unless it starts inside them.
_CLUTTER = frozenset({".git", ".hg", ".venv", "node_modules", "__pycache__"})
_FILES_TO_SUGGEST_FROM = 2000


class Workspace:
    def __init__(self, root: str | os.PathLike[str], store_file: Path | None = None) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(root)))
        if not os.path.isdir(self.root):
            raise ConfigError(f"workspace: {self.root} is not a folder.")
        self._inside = os.path.join(self.root, "")
        # Compared in lower case, because macOS opens .ENV as .env.
        self._store = str(store_file).lower() if store_file else None

    def is_private(self, path: str) -> bool:
        """Whether an absolute path is, or lies under, a `.env*` or a store."""
        lower = path.lower()
        if self._store and (lower == self._store or lower.startswith(self._store + "-")):
            return True
        below = "/" + lower[len(self._inside) :] + "/"
        return "/.env" in below or f"/{DEFAULT_FOLDER}/" in below

    def _contains(self, real: str) -> bool:
        return os.path.join(real, "").startswith(self._inside)

    def resolve(self, path: str, *, must_exist: bool = True) -> Path:
        """The real path, with symlinks followed, if a tool may use it."""
        if "\0" in path:
            raise ToolError("A path cannot contain a null character.")
        named = os.path.join(self.root, path)
        real = os.path.realpath(named)
        if not self._contains(real):
            raise ToolError(f"{path} is outside the workspace. Give a path relative to it.{self._suggest(path)}")
        named = os.path.normpath(named)
        if self.is_private(real) or (self._contains(named) and self.is_private(named)):
            raise ToolError(f"{path} is private: tools cannot use .env files or the session store.")
        if must_exist and not os.path.exists(real):
            raise ToolError(f"{path} does not exist.{self._suggest(path)}")
        return Path(real)

    def _suggest(self, path: str) -> str:
        known = [self.relative(file) for file in islice(self.files(self.root), _FILES_TO_SUGGEST_FROM)]
        wanted = os.path.normpath(path).lstrip("/")
        if any(file.startswith(wanted + "/") for file in known):
            return f" Did you mean {wanted!r}?"
        same_name = [file for file in known if os.path.basename(file) == os.path.basename(wanted)]
        if guess := did_you_mean(wanted, same_name or known) or (same_name and f" Did you mean {same_name[0]!r}?"):
            return guess
        return f" The workspace has: {', '.join(known[:20])}{', ...' * (len(known) > 20)}" if known else ""

    def relative(self, path: str | Path) -> str:
        return str(path)[len(self._inside) :] or "."

    def files(self, top: Path) -> Iterator[str]:
        """The regular files at or under a resolved path, in order. Links to folders are not followed."""
        if not top.is_dir():
            yield str(top)
            return
        try:
            with os.scandir(top) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError:
            return
        for entry in entries:
            if self.is_private(entry.path):
                continue
            if entry.is_symlink():
                real = os.path.realpath(entry.path)
                if self._contains(real) and not self.is_private(real) and os.path.isfile(real):
                    yield entry.path
            elif entry.is_file():
                yield entry.path
            elif entry.is_dir() and entry.name not in _CLUTTER:
                yield from self.files(Path(entry.path))

    @contextmanager
    def folder_of(self, real: Path) -> Iterator[int]:
        """A descriptor of a resolved path's folder, reached without a link that was swapped in since the check."""
        folder = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in real.parts[len(self.root.parts) : -1]:
                inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(folder)
                folder = inner
            yield folder
        finally:
            os.close(folder)

    def open(self, path: str) -> BinaryIO:
        real = self.resolve(path)
        if real.is_dir():
            inside = [self.relative(file) for file in islice(self.files(real), 50)]
            raise ToolError(f"{path} is a folder. Its files include: {', '.join(inside) or '(none)'}")
        try:
            with self.folder_of(real) as folder:
                # Without O_NONBLOCK, opening a named pipe waits for a writer.
                descriptor = os.open(real.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        except OSError as error:
            raise ToolError(f"Cannot read {path}: {error.strerror}.") from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise ToolError(f"{path} is not a regular file.")
        return os.fdopen(descriptor, "rb")
