"""`reinlog run`."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from reinlog.agent import MAX_PROMPT_CHARACTERS, RunOptions, new_session_id, prompt_too_long
from reinlog.cli.agents import AgentFlags, build_agent
from reinlog.cli.attending import decide_now, watch
from reinlog.cli.live import LiveView
from reinlog.cli.terminal import Exit, print_json
from reinlog.errors import ConfigError
from reinlog.result import Result


def run(
    agent_file: Path | None = None,
    /,
    *,
    prompt: Annotated[str | None, Parameter(alias="-p", allow_leading_hyphen=True)] = None,
    attach: Annotated[list[str] | None, Parameter(alias="-a")] = None,
    session_id: str | None = None,
    resume: str | None = None,
    user: str | None = None,
    output_format: Literal["text", "json", "stream-json"] = "text",
    quiet: Annotated[bool, Parameter(alias="-q")] = False,
    flags: AgentFlags | None = None,
) -> Exit:
    """Run one prompt. Exits 0 on success, 3 when a call waits for a person, 2 on wrong input, else 1.

    Args:
        agent_file: A TOML file with the agent's settings.
        prompt: The prompt. Without it, or with -, it is read from standard input.
        attach: An image, a PDF or a text file. Can be repeated.
        session_id: Start the session with this id, or continue it.
        resume: Go on with a session, with the agent file and flags that it had.
        user: Who the session belongs to.
        output_format: json is the result; stream-json is every event, then the result.
        quiet: Show no progress.
    """
    if resume and session_id:
        raise ConfigError("Give --resume or --session-id, not both.")
    if prompt == "-" or (prompt is None and not resume and sys.stdin and not sys.stdin.isatty()):
        prompt = _read_standard_input() or (None if session_id or attach else "")
    if not (prompt or attach or resume or session_id):
        raise ConfigError("Give a prompt with -p or on standard input, or a session with --resume.")

    async def work() -> Result | None:
        agent, owner = await build_agent(agent_file, flags or AgentFlags(), resume)
        view = LiveView(agent.store, quiet=quiet or output_format == "json")
        show = print_json if output_format == "stream-json" else view.show
        options = RunOptions(session_id=resume or session_id or new_session_id(), user=user or owner)
        async with agent:
            result = await watch(agent, prompt, show, **options | RunOptions(attachments=attach or ()))
            while result and result.pending and output_format == "text" and await decide_now(agent, result):
                result = await watch(agent, None, show, **options)
        if result:
            (view.finish if output_format == "text" else print_json)(result)
        return result

    if (result := asyncio.run(work())) is None:
        return Exit.INTERRUPTED
    return {"success": Exit.SUCCESS, "requires_action": Exit.WAITING}.get(result.subtype, Exit.FAILED)


def _read_standard_input() -> str:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")  # type: ignore[union-attr]
    try:
        text = sys.stdin.read(MAX_PROMPT_CHARACTERS + 1)
    except UnicodeError:
        raise ConfigError("Standard input is not UTF-8 text. Use --attach for an image or a PDF.") from None
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise prompt_too_long()
    return text.replace("\r\n", "\n").strip()
