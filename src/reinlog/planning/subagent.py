"""An agent as another's tool."""

from functools import partial
from typing import Annotated

from pydantic import Field

from reinlog.errors import ConfigError
from reinlog.events import Json, RunEnded
from reinlog.loop import notices
from reinlog.loop.children import Assignment, Children, Delegating, Job, pause_like
from reinlog.loop.family import Child
from reinlog.loop.setup import Setup
from reinlog.loop.state import State
from reinlog.settings import Settings
from reinlog.text import one_line
from reinlog.tools.outcome import Outcome
from reinlog.tools.schemas import Invalid


class Subagent(Delegating):
    setup: Setup

    def __init__(self, agent: Settings) -> None:
        if not agent.name:
            raise ConfigError("tools: an agent needs a name= to be another's tool.")
        self.agent = agent
        about = agent.description or f"Give a task to {agent.name}. {one_line(agent.system or '', 300)}".strip()
        super().__init__(self.job, name=agent.name, description=about)

    @property
    def only_reads(self) -> bool:
        return self.setup.toolbox.only_reads

    def job(self, prompt: Annotated[str, Field(pattern=r"\S")]) -> Job:
        """Delegate.

        Args:
            prompt: The whole task. The agent sees nothing of this conversation.
        """
        return partial(self._carry_out, prompt)

    def vet(self, arguments: Json, call_id: str, state: State, setup: Setup) -> None:
        # By the order of the calls, since those of one reply start together.
        calls = state.prompt.calls[: state.prompt.calls.index(call_id)]
        earlier = sum(isinstance(setup.offered.get(state.calls[other].name), Subagent) for other in calls)
        if earlier >= (most := setup.settings.max_subagents):
            raise Invalid([((), f"this task has had all of its {most} calls to subagents (max_subagents)")])

    def setup_of(self, child: Child, parent: Setup) -> Setup:
        return self.setup

    async def _carry_out(self, prompt: str, children: Children, call_id: str) -> Outcome | RunEnded:
        earlier = children.session.state.prompt.children
        done = [call for child in earlier if self._failed(child, call_id) for call in child.report.done]
        report = await children.run("", Assignment("subagent", self.name, self.setup, [prompt], done=done), call_id)
        if (ending := report.ending) is None or ending.subtype == "requires_action" or ending.limit_above:
            return pause_like(report)
        if ending.subtype == "success":
            return Outcome("ok", [ending.result or ""])
        findings = f"Its findings so far, which are not a finished answer:\n{ending.result}" if ending.result else ""
        effects = f"These had taken effect:{notices.listed(report.done)}" if report.done else ""
        lines = (f"{self.name} did not finish. {' '.join(ending.errors)}".strip(), effects, findings)
        return Outcome("error", ["\n".join(filter(None, lines))])

    def _failed(self, child: Child, call_id: str) -> bool:
        """Asking it again is a retry, which must not repeat that one's effects."""
        start, ending = child.start, child.report.ending
        is_earlier = start.role == "subagent" and start.name == self.name and start.call_id != call_id
        return is_earlier and not (ending and ending.subtype == "success")
