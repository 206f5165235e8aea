"""Testing agents without a key or a network: a model that follows a script, and replays of real sessions."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any

from reinlog.agent import Agent
from reinlog.budget.bounds import BYTES_PER_TOKEN
from reinlog.budget.prices import FREE, Tariff, find_tariff
from reinlog.errors import ConfigError
from reinlog.events import Json, Usage, encode
from reinlog.insight.export import from_file
from reinlog.insight.replay import replay
from reinlog.models.anthropic import AnthropicWire
from reinlog.models.base import Attempt, Model, Reply, Sampling
from reinlog.models.faults import ModelFault
from reinlog.models.frames import loads
from reinlog.threads import run_blocking

__all__ = ["ScriptedModel", "assert_replays", "call"]

Turn = str | Json | list[str | Json]


def call(tool_name: str, /, **arguments: Any) -> Json:
    """A tool call, as a turn of a script or a part of one."""
    return {"type": "tool_use", "name": tool_name, "input": arguments}


class ScriptedModel(Model):
    """Pass it as `Agent(model=...)`. The journal, budget, validation and loop guard all work as they really do.

    Args:
        script: The turns in order, or a function from the request to the next turn. A turn is text, a `call`,
            or a list of those.
        priced_as: A model whose prices to charge, at a token for every 3 bytes. By default turns are free.
    """

    def __init__(self, script: Iterable[Turn] | Callable[[Json], Turn], *, priced_as: str | None = None) -> None:
        self.name = priced_as or "scripted"
        self.id = f"scripted:{self.name}"
        self.wire = AnthropicWire(self.name, Sampling())
        self.tariff = find_tariff(priced_as) if priced_as else Tariff(FREE)
        if self.tariff.now() is None:
            raise ConfigError(f"priced_as: the price of {priced_as!r} is not known.")
        self.requests: list[Json] = []  # in the Messages format
        turns = iter(() if callable(script) else [script] if isinstance(script, str) else script)
        self._next: Callable[[Json], Turn | None] = script if callable(script) else lambda _: next(turns, None)

    async def complete(self, attempt: Attempt) -> Reply:
        body = self.wire.body(attempt.request, attempt.max_tokens)
        self.requests.append(loads(body))
        if (turn := self._next(self.requests[-1])) is None:
            raise ModelFault("fatal", f"The script has no turn for request {len(self.requests)}.")
        parts = turn if isinstance(turn, list) else [turn]
        written = encode([{"type": "text", "text": part} if isinstance(part, str) else part for part in parts])
        content = loads(written)
        for block in content:
            if block["type"] == "text":
                attempt.on_text(block["text"])
        stop_reason = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
        prompt = min(len(body) // BYTES_PER_TOKEN, attempt.request.size.bound)
        return Reply(content, stop_reason, Usage(prompt, min(attempt.max_tokens, len(written) // BYTES_PER_TOKEN + 1)))


def assert_replays(
    path: str | PathLike[str], agent: Agent, *, run_tools: bool = False, ignore_prompt: bool = False, deps: Any = None
) -> None:
    """Fail, with a diff, unless the agent does just what a session from `reinlog export` did.

    Args:
        run_tools: Run the tools for real, with `deps`, and compare their results too.
        ignore_prompt: Go on when the model, system prompt or tool descriptions differ.
    """
    __tracebackhide__ = True
    if difference := run_blocking(
        replay(from_file(path), agent.setup, run_tools=run_tools, ignore_prompt=ignore_prompt, deps=deps)
    ):
        raise AssertionError(str(difference))
