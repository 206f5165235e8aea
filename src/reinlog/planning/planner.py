"""Planning. The model's one tool is `Plan`, so a plan is validated, approved, resumed and replayed as any call is."""

from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from reinlog import events as ev
from reinlog.checks import convert_setting
from reinlog.loop import notices
from reinlog.loop.children import Children, Delegating, Job
from reinlog.loop.family import Child
from reinlog.loop.setup import ALWAYS_OFFERED, Setup
from reinlog.loop.state import State
from reinlog.loop.verdict import MOST_RETRIES, failure
from reinlog.planning import wording
from reinlog.planning.plan import Step, problems_of
from reinlog.planning.schedule import Schedule
from reinlog.settings import Settings
from reinlog.tools.outcome import Outcome
from reinlog.tools.schemas import Invalid

PLAN = "Plan"


class _Options(Struct, forbid_unknown_fields=True):
    max_steps: Annotated[int, Meta(ge=1, le=1000)] = 10
    max_replans: Annotated[int, Meta(ge=0)] = 2
    approve: bool = False


class Planner(Delegating):
    def __init__(self, settings: Settings) -> None:
        given = {} if settings.planning is True else settings.planning
        self._options: _Options = convert_setting("planning", given, _Options)
        super().__init__(self._job, name=PLAN, description=wording.PLAN_TOOL.format(most=self._options.max_steps))

    def take_charge(self, setup: Setup) -> None:
        setup.only, setup.instruct, setup.reviewer = (PLAN, *ALWAYS_OFFERED), wording.how_to_plan, _review
        setup.confirmed = (PLAN,) if self._options.approve else ()

    @property
    def only_reads(self) -> bool:
        return False

    def _job(self, steps: list[Step]) -> Job:
        return partial(self._carry_out, steps)

    def vet(self, arguments: ev.Json, call_id: str, state: State, setup: Setup) -> None:
        plan = state.prompt.plan
        if call_id in plan.calls:
            return
        if len(plan.calls) > self._options.max_replans:
            raise Invalid([((), "no more plans can be made. Answer with what you have, and say what was not done")])
        tools = [*(spec.get("name", "") for spec in setup.definition.step_tools), *setup.offered.keys() - {PLAN}]
        if problems := list(problems_of(arguments["steps"], tools, plan, self._options.max_steps)):
            raise Invalid(((), problem) for problem in problems)

    def setup_of(self, child: Child, parent: Setup) -> Setup:
        return parent.derive(only={*(child.step.tools if child.step else ()), *ALWAYS_OFFERED})

    async def _carry_out(self, steps: list[Step], children: Children, call_id: str) -> Outcome | ev.RunEnded:
        plan = children.session.state.prompt.plan
        if call_id not in plan.calls:
            children.session.record(ev.Planned(call_id, [step.as_value() for step in steps]))
        if pause := await Schedule(children, call_id).run():
            return pause
        can_replan = len(plan.calls) <= self._options.max_replans
        return Outcome("ok", [wording.outcome(children.session.state, call_id, can_replan=can_replan)])


async def _review(children: Children, ending: ev.RunEnded) -> ev.RunEnded | ev.Notice:
    prompt = children.session.state.prompt
    if not prompt.plan.calls and not any(result.status == "denied" for result in prompt.results):
        if prompt.notices["plan"] < MOST_RETRIES:
            return notices.notice("plan")
        return failure(f"The model made no valid plan, although it was asked {MOST_RETRIES + 1} times.", final=True)
    if not (left := prompt.plan.not_done()):
        return ending
    # Said by the runtime too, since a model may gloss over it.
    errors = tuple(map(wording.not_done, left))
    answer = ending.result if children.setup.output else wording.with_what_is_left(ending.result or "", left)
    return ev.RunEnded("error_during_execution", answer, errors, final=True)
