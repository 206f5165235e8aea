"""`reinlog chat`."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from reinlog.agent import RunOptions, new_session_id
from reinlog.cli.agents import AgentFlags, build_agent
from reinlog.cli.attending import ask, decide_now, is_attended, watch
from reinlog.cli.live import LiveView
from reinlog.cli.terminal import say
from reinlog.errors import ConfigError
from reinlog.result import Result


def chat(
    agent_file: Path | None = None,
    /,
    *,
    session_id: str | None = None,
    resume: str | None = None,
    user: str | None = None,
    flags: AgentFlags | None = None,
) -> None:
    """Talk with an agent. Ctrl-C stops a reply; Ctrl-D or /exit leaves; /attach FILE adds a file to the next message.

    Args:
        agent_file: A TOML file with the agent's settings.
        session_id: Start the session with this id, or continue it.
        resume: Go on with a session, with the agent file and flags that it had.
        user: Who the session belongs to.
    """
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing
    session = resume or session_id or new_session_id()
    with asyncio.Runner() as runner:
        agent, owner = runner.run(build_agent(agent_file, flags or AgentFlags(), resume))
        attachments: list[str] = []

        def answer(prompt: str | None) -> Result | None:
            view = LiveView(agent.store)
            options = RunOptions(session_id=session, user=user or owner, attachments=attachments.copy())
            attachments.clear()
            result = runner.run(watch(agent, prompt, view.show, **options))
            if result and not (result.pending and is_attended()):
                view.finish(result)
            return result

        try:
            runner.run(agent.prepare())
            while (line := ask("> ")) not in (None, "/exit", "/quit"):
                if line and line.startswith("/attach "):
                    attachments.append(line.removeprefix("/attach ").strip(" '\""))
                elif line:
                    try:
                        result = answer(line)
                        while result and result.pending and runner.run(decide_now(agent, result)):
                            result = answer(None)
                    except ConfigError as error:
                        say(str(error), "red", to=sys.stderr)
        finally:
            runner.run(agent.aclose())
