"""Granting a folder without the private files in it. Landlock can only add, so a grant has to go around them."""

import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from reinlog.policy.jail.kernel import Access

# Other people's packages and the kernel's own trees: large, and without the user's secrets.
_NOT_SEARCHED = ("/node_modules", "/site-packages", "/__pycache__")
_KERNEL_TREES = ("/proc", "/sys", "/dev")
_SETTLED_NANOSECONDS = 2 * 10**9  # a folder can change twice within one tick of its timestamp


class _Listing(NamedTuple):
    changed_at: int
    hidden: list[str]
    folders: list[str]
    repositories: list[str]  # the folder itself, if it is git's


class Found(NamedTuple):
    hidden: list[str]
    repositories: list[str]


class Finder:
    """Finds what to hide under a folder. Only folders that have changed are listed again."""

    def __init__(self, is_hidden: Callable[[os.DirEntry[str]], bool]) -> None:
        self._is_hidden = is_hidden
        self._listings: dict[str, _Listing] = {}

    def search(self, root: str) -> Found:
        hidden, repositories, folders = [], [], [root]
        while folders:
            folder = folders.pop()
            try:
                changed_at, listing = os.stat(folder).st_ctime_ns, self._listings.get(folder)
                if listing is None or listing.changed_at != changed_at:
                    listing = self._list(folder, changed_at)
            except PermissionError:
                hidden.append(folder)  # it can be entered, perhaps, but not searched
            except OSError:
                continue
            else:
                hidden += listing.hidden
                folders += listing.folders
                repositories += listing.repositories
        return Found(hidden, repositories)

    def _list(self, folder: str, changed_at: int) -> _Listing:
        listing = _Listing(changed_at, [], [], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                if self._is_hidden(entry):
                    listing.hidden.append(os.path.realpath(entry.path) if entry.is_symlink() else entry.path)
                elif entry.name == "objects" and _is_gits(entry.path):
                    listing.repositories.append(folder)
                elif entry.is_dir(follow_symlinks=False) and not _is_skipped(entry.path):
                    listing.folders.append(entry.path)
        if time.time_ns() - changed_at > _SETTLED_NANOSECONDS:
            self._listings[folder] = listing
        return listing


def _is_gits(objects: str) -> bool:
    folder = os.path.dirname(objects)
    return folder.endswith("/.git") or (os.path.isfile(f"{folder}/HEAD") and os.path.isdir(f"{folder}/refs"))


def _is_skipped(path: str) -> bool:
    return path.endswith(_NOT_SEARCHED) or path in _KERNEL_TREES


def is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip("/") + "/")


def grant_around(root: str, excluded: set[str], access: Access) -> Iterator[tuple[str, Access]]:
    """A folder that holds something excluded can only be listed, and its other entries are granted one by one."""
    inside = {path for path in excluded if is_within(path, root)}
    split = {parent for path in inside for parent in parents_below(path, root)}

    def grant(path: str) -> Iterator[tuple[str, Access]]:
        if path in inside:
            return
        if path not in split:
            yield path, access
            return
        yield path, "list"
        try:
            with os.scandir(path) as entries:
                children = [entry.path for entry in entries if not entry.is_symlink()]
        except OSError:
            return
        for child in children:
            yield from grant(child)

    return grant(root)


def parents_below(path: str, root: str) -> Iterator[str]:
    """The folders from `path`'s own up to `root`."""
    while path != root:
        yield (path := os.path.dirname(path))
