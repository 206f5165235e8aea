"""The folder that file tools are confined to."""

import io
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO

from reinlog.errors import ConfigError, ToolError
from reinlog.journal import DEFAULT_FOLDER
from reinlog.policy.globs import LONGEST_PATH, PathTest
from reinlog.text import did_you_mean

# Left out of a search unless it starts inside them.
_CLUTTER = frozenset({".git", ".hg", ".venv", "node_modules", "__pycache__"})
_FILES_TO_SUGGEST_FROM = 2000
_CACHE = re.compile(r"\.git|__pycache__|\..*cache")  # commands that only read write to these too


_PRIVATE_NAME = re.compile(
    rf"/(\.env|{re.escape(DEFAULT_FOLDER)}|\.(ssh|aws|gnupg|netrc|pgpass|git-credentials)(/|$))", re.I
)


def has_private_name(path: str) -> bool:
    """In any case, because macOS opens .ENV as .env."""
    return bool(_PRIVATE_NAME.search("/" + path))


class Workspace:
    def __init__(self, root: str | os.PathLike[str], *stores: Path | None, parent: "Workspace | None" = None) -> None:
        """A subagent's workspace hides and protects all that its parent's does."""
        self.root = Path(os.path.realpath(os.path.expanduser(root)))
        if not os.path.isdir(self.root):
            raise ConfigError(f"workspace: {self.root} is not a folder.")
        self._inside = os.path.join(self.root, "")
        self._stores: list[str] = [str(store) for store in (*stores, *(parent._stores if parent else ())) if store]
        self._store_prefixes = tuple(f"{store}{end}".lower() for store in self._stores for end in "-/")
        self._dotenv = os.path.abspath(".env")
        # Paths that permission rules keep from being read in bulk.
        self.unlisted: list[PathTest] = parent.unlisted.copy() if parent else []
        # What decides the agent's own powers, or runs later outside any sandbox, is not the model's to change.
        self.protected: list[str] = parent.protected if parent else []
        self.protected.append(str(self.root / ".git"))

    def is_store(self, path: str) -> bool:
        return f"{path}-".lower().startswith(self._store_prefixes)

    def is_private(self, path: str) -> bool:
        """Whether an absolute path is, or lies under, a store or a file of secrets."""
        return self.is_store(path) or (has_private_name(path.removeprefix(self._inside)) and path != str(self.root))

    def is_unlisted(self, path: str) -> bool:
        return self.is_private(path) or (bool(self.unlisted) and any(covers(path) for covers in self.unlisted))

    def known_private(self) -> list[str]:
        """Private paths wherever they are, also in folders that are not searched for them."""
        store = [file + suffix for file in self._stores for suffix in ("", "-wal", "-shm", "-owners")]
        return [os.path.realpath(path) for path in (self._dotenv, *store) if os.path.exists(path)]

    def holds(self, real: str) -> bool:
        return os.path.join(real, "").startswith(self._inside)

    def resolve(self, path: str, *, must_exist: bool = True) -> Path:
        """The real path, with symlinks followed, if a tool may use it."""
        if "\0" in path or len(path) > LONGEST_PATH:
            raise ToolError(f"A path can have {LONGEST_PATH:,} characters, and no null character.")
        named = os.path.join(self.root, path)
        real = os.path.realpath(named)
        if not self.holds(real):
            raise ToolError(f"{path} is outside the workspace. Give a path relative to it.{self._suggest(path)}")
        named = os.path.normpath(named)
        if self.is_private(real) or (self.holds(named) and self.is_private(named)):
            raise ToolError(f"{path} is private: tools cannot use .env files, credentials or the session store.")
        if must_exist and not os.path.exists(real):
            raise ToolError(f"{path} does not exist.{self._suggest(path)}")
        return Path(real)

    def resolve_for_writing(self, path: str) -> Path:
        real = self.resolve(path, must_exist=False)
        lower = f"{real}/".lower()
        if "/.git/" in lower[len(self._inside) - 1 :] or any(lower.startswith(f"{p}/".lower()) for p in self.protected):
            raise ToolError(f"{path} is protected: tools cannot change .git or the agent's own files.")
        return real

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
        for entry in _walk(str(top), lambda folder: folder.name not in _CLUTTER and not self.is_unlisted(folder.path)):
            if entry.is_symlink():
                real = os.path.realpath(entry.path)
                if not self.holds(real) or self.is_unlisted(real) or not os.path.isfile(real):
                    continue
            elif not entry.is_file():
                continue
            if not self.is_unlisted(entry.path):
                yield entry.path

    def fingerprint(self, scratch: str) -> int:
        """Differs once something has changed here, or in a run's scratch folder."""

        def counts(folder: os.DirEntry[str]) -> bool:
            return not (_CACHE.fullmatch(folder.name) or has_private_name(folder.name))

        mark = 0
        for top in (str(self.root), scratch):
            for entry in _walk(top, counts):
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        mark ^= hash(entry.path)
                    elif top == scratch or not self.is_private(entry.path):  # a store changes all the time
                        mark ^= hash((entry.path, (status := os.lstat(entry)).st_ctime_ns, status.st_size))
        return mark

    @contextmanager
    def folder_of(self, real: Path, *, create: bool = False) -> Iterator[int]:
        """A descriptor of a resolved path's folder, reached without a link that was swapped in since the check."""
        folder = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in real.parts[len(self.root.parts) : -1]:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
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
                return _open_regular(real.name, folder, path)
        except OSError as error:
            raise ToolError(f"Cannot read {path}: {error.strerror}.") from None

    def open_each(self, names: Iterable[str]) -> Iterator[tuple[str, BinaryIO | ToolError]]:
        """For names that `files` has just checked. Neighbours share the slow way to their folder."""
        reached, folder = None, -1
        with ExitStack() as held:
            for name in names:
                parent, _, own = name.rpartition("/")
                file: BinaryIO | ToolError
                try:
                    try:
                        if parent != reached:
                            held.close()
                            reached = None
                            folder, reached = held.enter_context(self.folder_of(self.root / name)), parent
                        file = _open_regular(own, folder, name)
                    except OSError:  # a link, or else this will say what is wrong
                        file = self.open(name)
                except ToolError as error:
                    file = error
                yield name, file


def _open_regular(name: str, folder: int, shown: str) -> BinaryIO:
    # Without O_NONBLOCK, opening a named pipe waits for a writer.
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise ToolError(f"{shown} is not a regular file.")
    return io.BufferedReader(io.FileIO(descriptor))


def _walk(top: str, enters: Callable[[os.DirEntry[str]], bool]) -> Iterator[os.DirEntry[str]]:
    """In order of name, however deep. A folder that is not entered is left out."""
    waiting = _backwards(top)
    while waiting:
        if (entry := waiting.pop()).is_dir(follow_symlinks=False):
            if not enters(entry):
                continue
            waiting += _backwards(entry.path)
        yield entry


def _backwards(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(entries, key=attrgetter("name"), reverse=True)
    return []
