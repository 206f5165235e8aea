"""A person at a run: showing it, stopping it, and asking what it may do."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import aclosing
from typing import Unpack

from reinlog.agent import MAX_PROMPT_CHARACTERS, Agent, RunOptions, prompt_too_long
from reinlog.cli.plans import describe_waiting
from reinlog.cli.terminal import command_line, say
from reinlog.events import LiveEvent
from reinlog.result import Result


async def watch(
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


def ask(question: str) -> str | None:
    try:
        if sys.stdin.isatty():
            return input(question).strip()
        line = sys.stdin.readline(MAX_PROMPT_CHARACTERS + 1)
    except (EOFError, KeyboardInterrupt):
        return None
    if len(line) > MAX_PROMPT_CHARACTERS:
        raise prompt_too_long()
    return line.strip() if line else None


def is_attended() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


async def decide_now(agent: Agent, result: Result) -> bool:
    """Ask the person at the terminal, if there is one. False leaves the calls waiting."""
    if not is_attended():
        return False
    for call in result.pending:
        say(f"\n{call.reason}\nRun {describe_waiting(call)}?", "bold", to=sys.stderr)
        say("[y]es, [n]o, or a reason for no: ", to=sys.stderr, end="")
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        word = ask("")
        signal.signal(signal.SIGINT, previous)
        if word is None:
            return False
        if word.lower() in ("y", "yes"):
            await agent.approve(result.session_id, call.call_id)
        else:
            await agent.deny(result.session_id, call.call_id, "" if word.lower() in ("n", "no") else word)
    return True
