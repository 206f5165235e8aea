"""`reinlog run` and `reinlog chat`."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Annotated, Literal, Unpack

from cyclopts import Parameter

from reinlog.agent import MAX_PROMPT_CHARACTERS, Agent, RunOptions, new_session_id
from reinlog.cli.agents import AgentFlags, build_agent
from reinlog.cli.live import LiveView
from reinlog.cli.plans import describe_waiting
from reinlog.cli.terminal import Exit, command_line, print_json, say
from reinlog.errors import ConfigError
from reinlog.events import LiveEvent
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
            result = await _watch(agent, prompt, show, **options | RunOptions(attachments=attach or ()))
            while result and result.pending and output_format == "text" and await _decide_now(agent, result):
                result = await _watch(agent, None, show, **options)
        if result:
            (view.finish if output_format == "text" else print_json)(result)
        return result

    if (result := asyncio.run(work())) is None:
        return Exit.INTERRUPTED
    return {"success": Exit.SUCCESS, "requires_action": Exit.WAITING}.get(result.subtype, Exit.FAILED)


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read(4 * MAX_PROMPT_CHARACTERS + 1)
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeError:
        raise ConfigError("Standard input is not UTF-8 text. Use --attach for an image or a PDF.") from None


async def _watch(
    agent: Agent, prompt: str | None, show: Callable[[LiveEvent], object], **options: Unpack[RunOptions]
) -> Result | None:
    """Run, showing each event. None if a signal stopped it."""
    has_begun = False

    async def follow() -> Result:
        nonlocal has_begun
        async with aclosing(agent.stream(prompt, **options)) as events:
            async for event in events:
                if isinstance(event, Result):
                    return event
                has_begun = True
                show(event)
        raise AssertionError("a stream ends with its result")

    loop, task = asyncio.get_running_loop(), asyncio.create_task(follow())
    signals = (signal.SIGINT, signal.SIGTERM)
    for number in signals:
        loop.add_signal_handler(number, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        resume = f" To go on: {command_line('run', '--resume', str(options['session_id']), store=agent.store)}"
        say(f"\nInterrupted.{resume * has_begun}", "yellow", to=sys.stderr)
        return None
    finally:
        for number in signals:
            loop.remove_signal_handler(number)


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
            result = runner.run(_watch(agent, prompt, view.show, **options))
            if result and not (result.pending and _is_attended()):
                view.finish(result)
            return result

        try:
            runner.run(agent.prepare())
            while (line := _ask("> ")) not in (None, "/exit", "/quit"):
                if line and line.startswith("/attach "):
                    attachments.append(line.removeprefix("/attach ").strip(" '\""))
                elif line:
                    try:
                        result = answer(line)
                        while result and result.pending and runner.run(_decide_now(agent, result)):
                            result = answer(None)
                    except ConfigError as error:
                        say(str(error), "red", to=sys.stderr)
        finally:
            runner.run(agent.aclose())


def _ask(question: str) -> str | None:
    try:
        return input(question if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        return None


def _is_attended() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


async def _decide_now(agent: Agent, result: Result) -> bool:
    """Ask the person at the terminal, if there is one. False leaves the calls waiting."""
    if not _is_attended():
        return False
    for call in result.pending:
        say(f"\n{call.reason}\nRun {describe_waiting(call)}?", "bold", to=sys.stderr)
        say("[y]es, [n]o, or a reason for no: ", to=sys.stderr, end="")
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        word = _ask("")
        signal.signal(signal.SIGINT, previous)
        if word is None:
            return False
        if word.lower() in ("y", "yes"):
            await agent.approve(result.session_id, call.call_id)
        else:
            await agent.deny(result.session_id, call.call_id, "" if word.lower() in ("n", "no") else word)
    return True
