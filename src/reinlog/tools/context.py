"""What a running tool can know about its call."""

import asyncio
import os
import shutil
import subprocess
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from hashlib import sha256
from tempfile import mkdtemp
from typing import Any, Generic, TypeVar

from reinlog.journal import DEFAULT_FOLDER
from reinlog.memory import Memory
from reinlog.policy.workspace import Workspace
from reinlog.tools.notes import Notes

Deps = TypeVar("Deps")


class Scratch:
    """A run's private folder, made on first use and removed when the run ends."""

    def __init__(self) -> None:
        self._path = ""

    @property
    def path(self) -> str:
        if not self._path:
            # Under a private name, so that an agent whose workspace holds it cannot see another run's.
            self._path = os.path.realpath(mkdtemp(prefix=f"{DEFAULT_FOLDER}-"))
            self._remove = weakref.finalize(self, _remove_tree, self._path)
        return self._path

    async def remove(self) -> None:
        if self._path:
            await asyncio.to_thread(self._remove)


def _remove_tree(path: str) -> None:
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):  # a command can lock folders, and nest them deeper than Python can follow
        for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*command, path], stderr=subprocess.DEVNULL, env={"PATH": os.defpath})


@dataclass(slots=True)
class ToolContext(Generic[Deps]):
    """Give a tool a parameter of this type to receive it. The model never sees that parameter."""

    session_id: str
    call_id: str
    user: str | None
    deps: Deps
    workspace: Workspace
    result_limit: int  # characters; a longer result is stored and shown in part
    read_result: Callable[[str], Awaitable[str]] = field(repr=False)  # the whole result of an earlier call
    nonce: str = field(repr=False)
    scratch: Scratch = field(repr=False)
    notes: Notes = field(repr=False)
    memory: Memory | None = field(repr=False)  # as this run's user sees it
    output: bytearray = field(default_factory=bytearray, repr=False)  # of a command, as it comes
    abandoned: bool = False  # set after a timeout or cancel, since a thread cannot be stopped from outside

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this call, also after a crash, and for no other call."""
        return sha256(f"{self.nonce}:{self.call_id}".encode()).hexdigest()[:32]


AnyContext = ToolContext[Any]
