"""Settings in, Result out."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from reinlog.checks import check_id, convert_setting
from reinlog.errors import ConfigError
from reinlog.events import JournalEvent, LiveEvent, UserMessage
from reinlog.journal import open_store
from reinlog.loop import inbox
from reinlog.loop.fork import fork_session
from reinlog.loop.intake import Blocked
from reinlog.loop.ownership import completed_run
from reinlog.loop.results import build_result
from reinlog.loop.session import Listener
from reinlog.loop.setup import unbounded
from reinlog.loop.state import State
from reinlog.loop.verdict import failure
from reinlog.memory import erasure
from reinlog.planning import assemble
from reinlog.result import Result
from reinlog.settings import CAPS, Settings
from reinlog.threads import run_blocking
from reinlog.tools.attachments import Attachable, Prepared, is_url, prepare

MAX_PROMPT_CHARACTERS = 10_000_000
_ADJUSTABLE = (*CAPS, "max_turns", "max_tokens")


class RunOptions(TypedDict, total=False):
    session_id: str | None
    user: str | None
    deps: Any
    attachments: Sequence[Attachable]


@dataclass(eq=False)
class Agent(Settings):
    """A model with tools, limits and a store. One agent can run many sessions at once.

    The settings are listed in docs/agents.md. Only the limits can be changed afterwards.
    """

    def __post_init__(self) -> None:
        self._store = open_store(self.store)
        file = self._store.location if isinstance(self._store.location, Path) else None
        self.setup = assemble(self, file)  # for reinlog's own layers above this one

    def __setattr__(self, name: str, value: object) -> None:
        if "setup" in vars(self) and name in self.__dataclass_fields__ and name not in _ADJUSTABLE:
            raise ConfigError(f"{name} is fixed once an agent is made. Use dataclasses.replace(agent, {name}=...).")
        if "setup" in vars(self) and name in ("max_turns", "max_tokens"):
            convert_setting(name, value, self.__dataclass_fields__[name].type)
        super().__setattr__(name, value)

    async def run(self, prompt: str | None = None, **options: Unpack[RunOptions]) -> Result:
        """Work on a prompt until it is answered or a limit stops it. With no prompt, finish an interrupted run.

        Args:
            session_id: An unknown id starts a session, and a known one continues it.
            user: Who the session belongs to. It is recorded at the start, and must be the same ever after.
            deps: Anything; tools get it as `ToolContext.deps`.
            attachments: Images, PDFs and text files.
        """
        return await self._run(prompt, None, **options)

    def run_sync(self, prompt: str | None = None, **options: Unpack[RunOptions]) -> Result:
        """`run` for code that is not async. It also works where a loop is already running, as in a notebook."""
        return run_blocking(self.run(prompt, **options))

    async def stream(
        self, prompt: str | None = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[LiveEvent | Result, None]:
        """`run`, yielding journal events and text as they happen, and the Result last. Closing it stops the run."""
        queue: asyncio.Queue[LiveEvent | None] = asyncio.Queue()
        task = asyncio.create_task(self._run(prompt, queue.put_nowait, **options))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (event := await queue.get()) is not None:
                yield event
        finally:
            if task.cancel():
                await asyncio.wait([task])
        yield task.result()

    async def approve(self, session_id: str, call_id: str | None = None) -> None:
        """Let a waiting call run at the next `run(session_id=...)`. The id may be left out if only one waits."""
        await inbox.decide(self._store, session_id, call_id, approved=True)

    async def deny(self, session_id: str, call_id: str | None = None, reason: str = "") -> None:
        """Refuse a waiting call. The model is told the reason."""
        await inbox.decide(self._store, session_id, call_id, approved=False, reason=self.setup.redact(reason))

    async def cancel(self, session_id: str) -> None:
        """Interrupt the session's run, in whichever process it is."""
        await inbox.cancel(self._store, session_id)

    async def send(self, session_id: str, message: str) -> None:
        """Give the session's run a message between two steps. If there is no run, the next one gets it."""
        check_prompt(message)
        await self._store.post(session_id, UserMessage(self.setup.redact(message), mid_run=True))

    async def history(self, session_id: str) -> list[JournalEvent]:
        """The session's journal."""
        return await self._store.events(session_id)

    async def fork(self, session_id: str, at: int, new_id: str | None = None) -> str:
        """Copy a session up to and including step `at`, and return the copy's id. Run that to go on from there."""
        await fork_session(self._store, session_id, at, new_id := check_id("new_id", new_id) or new_session_id())
        return new_id

    async def delete(self, session_id: str) -> None:
        """Remove a session, with the content that only it used and the memories that came from it."""
        await self._store.delete(session_id)
        await erasure.erase_orphans(self._store)

    async def delete_user(self, user: str) -> int:
        """Remove a user's sessions and their private memory. Says how many sessions there were."""
        await self._store.open()
        return await erasure.delete_user(self._store, user, self.memory.options.location if self.memory else None)

    async def prepare(self) -> None:
        """Check the key and databases, load a local model and start MCP servers. Every run does this first."""
        await self.setup.prepare()

    def protect(self, *paths: str | os.PathLike[str]) -> None:
        """Keep tools from changing these files or folders, even in a writable workspace."""
        self.setup.workspace.protected += map(os.path.realpath, paths)

    async def aclose(self) -> None:
        await self.setup.close()
        await self._store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _run(
        self,
        prompt: str | None,
        listener: Listener | None,
        *,
        session_id: str | None = None,
        user: str | None = None,
        deps: Any = None,
        attachments: Sequence[Attachable] = (),
    ) -> Result:
        setup, asked_ns = self.setup, time.time_ns()
        setup.read_limits()
        check_id("session_id", session_id)
        check_id("user", user)
        if prompt is None and session_id is None and not attachments:
            raise ConfigError("Give a prompt, or the session_id of a run to finish.")
        message = await self._read_message(prompt, attachments) if prompt is not None or attachments else None
        await self.prepare()
        session_id = session_id or new_session_id()
        try:
            async with completed_run(
                setup, self._store, session_id, message, user=user, deps=deps, listener=listener, asked_ns=asked_ns
            ) as (state, ending):
                return build_result(session_id, state, ending, setup.output)
        except Blocked as blocked:
            return build_result(session_id, State(), failure(str(blocked)), None)

    async def _read_message(self, prompt: str | None, attachments: Sequence[Attachable]) -> list[Prepared]:
        if isinstance(attachments, (str, bytes, os.PathLike)):
            raise ConfigError('attachments must be a list, such as ["invoice.png"].')
        parts: list[Prepared] = []
        for source in attachments or ():
            if is_url(source) and self.setup.caps.is_any:
                raise unbounded("An attachment by URL")
            parts += await asyncio.to_thread(prepare, source)
        if not (model := self.setup.models.cascade[0]).sees_media and not all(isinstance(p, str) for p in parts):
            raise ConfigError(f"{model.id} reads only text, so it cannot take an image or a PDF.")
        if prompt or not parts:
            parts.append(check_prompt(prompt))
        return parts


def new_session_id() -> str:
    return os.urandom(8).hex()


def check_prompt(prompt: object) -> str:
    if not isinstance(prompt, str) or not prompt or prompt.isspace():
        raise ConfigError("The prompt is empty." if isinstance(prompt, str) else "The prompt must be a string.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise prompt_too_long()
    return prompt


def prompt_too_long() -> ConfigError:
    return ConfigError(f"The prompt has over {MAX_PROMPT_CHARACTERS:,} characters. Let a tool read it from a file.")
