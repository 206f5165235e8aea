"""`reinlog replay`, `fork` and `export`."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from reinlog.agent import Agent, new_session_id
from reinlog.checks import check_id
from reinlog.cli.agents import AgentFlags, build_agent, last_origin, rebuild_agent
from reinlog.cli.run import run
from reinlog.cli.sessions import StoreFlag, with_store
from reinlog.cli.sources import is_path
from reinlog.cli.terminal import Exit, command_line, say
from reinlog.errors import ConfigError
from reinlog.loop.fork import fork_session
from reinlog.loop.setup import Setup


def replay(
    source: str,
    agent_file: Path | None = None,
    /,
    *,
    run_tools: bool = False,
    ignore_prompt: bool = False,
    flags: AgentFlags | None = None,
) -> Exit:
    """Run today's agent against a recorded session, with no key or network. Exits 1 at the first difference.

    Args:
        source: A session, or a file from `reinlog export`.
        agent_file: By default, the one that the session came from.
        run_tools: Run the tools for real, with their side effects.
        ignore_prompt: Go on when the model, system prompt or tool descriptions differ.
    """
    from reinlog.insight import export
    from reinlog.insight.replay import replay as play

    flags = flags or AgentFlags()
    if is_file := is_path(source, flags.store):
        recording = export.from_file(source)
        if agent_file is None:  # a file from elsewhere must not choose which code runs here
            raise ConfigError("Name the agent file to replay an exported session with.")
    else:
        recording = with_store(flags.store, lambda opened: export.from_store(opened, source))
    settings, origin = flags.as_settings(), last_origin(recording.events) or {}
    keyless = settings | ({} if run_tools else {"api_key": None, "headers": None})

    def build() -> Agent:
        events = [] if is_file else recording.events
        with suppress(ConfigError):  # with its keys if they are here, so that they are redacted as they were
            return rebuild_agent(agent_file, settings, events)
        return rebuild_agent(agent_file, keyless, events)

    async def work() -> object:
        if "served" in origin and agent_file is None:
            from reinlog.server.replaying import served_setup

            made = served_setup(source, origin["served"], keyless)
        else:
            made = _setup_of(build())
        async with made as setup:
            return await play(recording, setup, run_tools=run_tools, ignore_prompt=ignore_prompt)

    if (difference := asyncio.run(work())) is None:
        sessions = (recording, *recording.children.values())
        steps = sum(event.type == "model_replied" for one in sessions for event in one.events)
        say(f"Nothing differs in {steps} step{'s' * (steps != 1)}.")
        return Exit.SUCCESS
    for line in str(difference).splitlines():
        say(line, {"-": "red", "+": "cyan"}.get(line[:1], ""))
    return Exit.FAILED


@asynccontextmanager
async def _setup_of(agent: Agent) -> AsyncIterator[Setup]:
    async with agent:
        yield agent.setup


def fork(
    session_id: str,
    agent_file: Path | None = None,
    /,
    *,
    at: int,
    prompt: Annotated[str | None, Parameter(alias="-p", allow_leading_hyphen=True)] = None,
    new_id: Annotated[str | None, Parameter(name="--session-id")] = None,
    copy_only: bool = False,
    output_format: Literal["text", "json", "stream-json"] = "text",
    flags: AgentFlags | None = None,
) -> Exit:
    """Go on from a step in a new session, with another prompt or model. The original stays as it is.

    Args:
        session_id: The original.
        agent_file: By default, the one that the original came from.
        at: The last step to keep. 0 keeps only the first prompt.
        prompt: A new prompt. Without one, the model takes the next step again.
        new_id: The new session's id.
        copy_only: Do not run it yet.
        output_format: As for run.
    """
    flags, new = flags or AgentFlags(), check_id("--session-id", new_id) or new_session_id()
    if not copy_only:  # wrong settings should leave no copy behind
        flags.store = asyncio.run(build_agent(agent_file, flags, session_id))[0].store  # type: ignore[assignment]
    with_store(flags.store, lambda opened: fork_session(opened, session_id, at, new))
    if copy_only:
        say(f"Forked. To go on: {command_line('run', '--resume', new, store=flags.store)}")
        return Exit.SUCCESS
    return run(agent_file, prompt=prompt, resume=new, output_format=output_format, flags=flags)


def export(
    session_id: str, /, *, output: Annotated[Path | None, Parameter(alias="-o")] = None, store: StoreFlag = None
) -> None:
    """Write a session to one file, which replay, analyze and tests can read.

    Args:
        session_id: The session.
        output: The file. By default, standard output.
    """
    from reinlog.insight.export import from_store

    recording = with_store(store, lambda opened: from_store(opened, session_id))
    for event in recording.events:
        if hasattr(event, "origin"):
            event.origin = None  # paths of this machine
    with open(output or os.dup(1), "wb") as file:
        file.writelines(recording.lines())
