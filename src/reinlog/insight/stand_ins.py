"""What stands in for the model, MCP servers and shared limits in a replay."""

import copy
import time
from collections.abc import Iterable
from typing import Any, cast

from reinlog import events as ev
from reinlog.budget.account import Account, Want
from reinlog.budget.prices import Tariff
from reinlog.insight.export import Recording
from reinlog.insight.tape import Tape
from reinlog.loop.setup import Setup
from reinlog.models.base import Attempt, Model, Reply, Request
from reinlog.models.faults import fault_from_error
from reinlog.tools.definition import Tool


class CallWasLost(Exception):
    """For no reason of the agent's, so the failure is taken from the tape as it is."""


class RecordedModel(Model):
    def __init__(self, real: Model, tape: Tape, recording: Recording) -> None:
        self.id, self.name, self.wire, self._tape = real.id, real.name, real.wire, tape
        self.output_limit, self.least_output = real.output_limit, real.least_output
        runs = [event for event in recording.events if isinstance(event, ev.RunStarted)]
        price = real.tariff.at(runs[0].at / 1000 if runs else time.time())  # as it was then
        self.tariff = Tariff(price, real.tariff.window or (runs[-1].window if runs else None))

    async def complete(self, attempt: Attempt) -> Reply:
        match outcome := self._tape.peek():
            case ev.ModelReplied():
                return Reply(copy.deepcopy(outcome.content), outcome.stop_reason, outcome.usage)
            case ev.ModelFailed(retry_in=None) if outcome.kind not in ("interrupted", "crash"):
                fault = fault_from_error(outcome.message, outcome.status or 400)
                fault.kind = cast(Any, outcome.kind)
                raise fault
        raise CallWasLost

    async def count_tokens(self, request: Request) -> int | None:
        """Only the count of the request that was sent is recorded. Any other request did not fit."""
        recorded = self._tape.find(ev.ModelRequested)
        bound, counted = (recorded and recorded.counted) or (0, None)
        return counted if bound == request.size.bound else None


class RecordedAccount(Account):
    """What other sessions left of a shared limit depended on their timing, so a refusal is taken from the tape."""

    def __init__(self, own: Account, tape: Tape) -> None:
        super().__init__(own.ledger, own.caps, own.max_turns)
        self._tape = tape

    def quote(self, want: Want) -> ev.ModelRequested | None:
        if isinstance(following := self._tape.next_of_note(), ev.Notice) and following.kind == "continue":
            return super().quote(want)  # there was room then, though another session may have taken it next
        if (made := self._tape.find(ev.ModelRequested)) is None:
            return None if self._recorded_stop() else super().quote(want)
        largest = made.counted[0] if made.counted else made.prompt_bound
        is_refused = made.purpose == "wrap_up" and (want.hold_back or want.prompt_bound > largest)
        return None if is_refused else super().quote(want)

    def _recorded_stop(self) -> ev.RunEnded | None:
        return self._tape.find(ev.RunEnded, lambda end: end.subtype in ("error_max_budget_usd", "error_max_turns"))

    def stop(self, *, priced: bool) -> ev.RunEnded:
        if recorded := self._recorded_stop():
            return copy.copy(recorded)
        if not self._rooms(priced=priced):  # the limit is another session's
            return self.out_of_turns() or ev.RunEnded("error_max_budget_usd")
        return super().stop(priced=priced)

    def out_of_turns(self) -> ev.RunEnded | None:
        following = self._tape.next_of_note()
        if isinstance(following, ev.RunEnded) and following.subtype == "error_max_turns" and following.limit_above:
            return copy.copy(following)
        return super().out_of_turns()


def stand_in_for_servers(setup: Setup, recording: Recording, children: Iterable[Recording]) -> None:
    """MCP servers are not started, so their tools are taken to be as they were."""
    definitions = [e.definition for e in recording.events if isinstance(e, ev.GenerationStarted) and e.definition]
    if not setup.toolbox.servers or not definitions:
        return
    setup.toolbox = toolbox = copy.copy(setup.toolbox)
    toolbox.by_name = dict(toolbox.by_name)
    specs = definitions[-1].tools + definitions[-1].step_tools
    # A plan's steps have their parent's stand-ins already.
    missing = [
        spec for spec in specs if spec.get("name", "").startswith("mcp__") and spec["name"] not in toolbox.by_name
    ]
    effects = _effects_by_tool([recording, *children]) if missing else {}
    for spec in missing:
        stand_in = Tool(
            _never_called,
            name=(name := spec["name"]),
            description=spec["description"],
            schema=spec["input_schema"],
            read_only=effects.get(name) == "none",
            idempotent=effects.get(name) == "idempotent",
        )
        toolbox.by_name.setdefault(name, stand_in)
    setup.define()


def _effects_by_tool(recordings: Iterable[Recording]) -> dict[str, ev.Effect]:
    effects: dict[str, ev.Effect] = {}
    for one in recordings:
        names = {call.id: call.name for e in one.events if isinstance(e, ev.ModelReplied) for call in e.calls}
        effects |= {names[e.call_id]: e.effect for e in one.events if isinstance(e, ev.ToolStarted)}
    return effects


def _never_called(**arguments: Any) -> None:
    raise AssertionError("a replay answers from the recording")
