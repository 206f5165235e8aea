"""A run's child sessions, and the tools whose work is done by them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from reinlog import events as ev
from reinlog.budget.account import Account
from reinlog.budget.ledger import MIN_MAX_TOKENS, WRAP_UP_EXTRA_TOKENS
from reinlog.loop.family import Child
from reinlog.loop.prompt import Prompt
from reinlog.loop.routing import Router
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.loop.state import State
from reinlog.tools.attachments import Prepared
from reinlog.tools.definition import Assessment, Tool
from reinlog.tools.outcome import Outcome

_SHORTEST_RESULT_BYTES = 400  # clipped as far as it goes, with its note and its frame
# A result; or the way in which the run ends for now, with the call left open for a resume.
Job = Callable[["Children", str], Awaitable[Outcome | ev.RunEnded]]


@dataclass
class Assignment:
    role: ev.Role
    name: str
    setup: Setup
    message: list[Prepared]
    brief: str = ""  # from the runtime, after the message
    done: Sequence[ev.DoneCall] = ()  # by earlier attempts, beside those that the parent knows as such
    only_approved: bool = False  # its task is over, but for the calls that a person has approved


RunChild = Callable[["Children", ev.ChildStarted, Assignment], Awaitable[ev.ChildEnded]]


class Delegating(Tool[..., Job], ABC):
    """Its function returns the job. A call has no effects of its own: the children's journals hold those."""

    def assess(self, arguments: ev.Json) -> Assessment:
        return Assessment("none")

    def effect_of(self, input: ev.Json) -> ev.Effect:
        return "none" if self.only_reads else "once"  # which keeps it in order among other calls

    @abstractmethod
    def vet(self, arguments: ev.Json, call_id: str, state: State, setup: Setup) -> None:
        """Raises Invalid for a call that does not fit the run as it stands."""

    @abstractmethod
    def setup_of(self, child: Child, parent: Setup) -> Setup:
        """Enough for one of its children to run tools."""


@dataclass
class Children:
    session: Session
    setup: Setup
    account: Account
    router: Router
    deps: Any
    run_child: RunChild
    were_stopped: bool = False  # for a restart, during the parent's current step

    async def run(self, key: str, assignment: Assignment, call_id: str = "") -> ev.ChildEnded:
        """The same key names the same child after a crash, which then goes on, or is known to have finished."""
        state = self.session.state
        child_id = sha256(f"{state.start.nonce}:{call_id}:{key}".encode()).hexdigest()[:16]
        if (known := state.children.get(child_id)) and known.is_finished:
            return known.report
        price, results = (
            self.router.model.tariff.now(),
            _SHORTEST_RESULT_BYTES * (len(state.history.unseen()) + len(state.open)),
        )
        context = state.ledger.last_context + results + WRAP_UP_EXTRA_TOKENS
        # After a critic, the parent already has its answer.
        self.account.kept = price.worst_case(context, MIN_MAX_TOKENS) if price and call_id else 0
        return await self._start(ev.ChildStarted(child_id, assignment.role, assignment.name, call_id), assignment)

    async def run_approved(self, child: Child, tool: Delegating) -> None:
        start = copy.copy(child.start)
        await self._start(
            start, Assignment(start.role, start.name, tool.setup_of(child, self.setup), [], only_approved=True)
        )

    async def _start(self, start: ev.ChildStarted, assignment: Assignment) -> ev.ChildEnded:
        self.session.record(start)
        await self.session.commit()
        report = await self.run_child(self, start, assignment)
        self.were_stopped |= report.ending is None
        return report


def can_go_on(report: ev.ChildEnded) -> bool:
    """Whether the child stopped for no reason of its task, so that a resume is the cure."""
    ending = report.ending
    return (
        not ending or ending.outage or ending.subtype in ("requires_action", "error_max_budget_usd", "error_max_turns")
    )


def pause_like(report: ev.ChildEnded, findings: str | None = None) -> ev.RunEnded:
    ending = report.ending or ev.RunEnded("error_during_execution", errors=("A child session was interrupted.",))
    above = max(ending.limit_above - 1, 0)
    return ev.RunEnded(ending.subtype, findings, ending.errors, outage=ending.outage, limit_above=above)


def gravest(pauses: Iterable[ev.RunEnded]) -> ev.RunEnded:
    """The same one, in whatever order the children stopped."""
    return min(pauses, key=lambda ending: (ending.subtype == "requires_action", ending.subtype, ending.limit_above))


def findings_with_subagents(prompt: Prompt) -> str:
    """For a run that a limit stops while subagents work, at no cost."""
    parts = [prompt.findings]
    for child in prompt.children:
        if child.start.role == "subagent" and (ending := child.report.ending):
            state = "" if ending.subtype == "success" else " (unfinished)"
            parts.append(f"{child.start.name}{state}\n{ending.result or ''}".strip())
    return "\n\n".join(filter(None, parts))
