"""A plan as the model writes it, and what makes one valid."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from reinlog.events import PlanStep
from reinlog.loop.family import Plan
from reinlog.text import did_you_mean

Text = Annotated[str, Field(min_length=1)]


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: Annotated[str, Field(min_length=1, max_length=60, description="Short, and unique.")]
    description: Annotated[Text, Field(description="What to do, with every fact from this conversation that it needs.")]
    success: Annotated[Text, Field(description="How to tell from its result that the step is done.")]
    depends_on: Annotated[list[str], Field(description="Steps whose results it needs, or that come first.")] = []
    tools: Annotated[list[str], Field(description="The only tools that it may use.")] = []
    replaces: Annotated[list[str], Field(description="An earlier plan's failed steps that it makes up for.")] = []

    def as_value(self) -> PlanStep:
        return PlanStep(**self.model_dump())


def problems_of(steps: Sequence[Step], tools: Collection[str], earlier: Plan, most: int) -> Iterator[str]:
    ids = Counter(step.id for step in steps)
    new = [step for step in steps if not earlier.is_completed(step.id)]
    if not 1 <= len(new) <= most:
        yield f"a plan has 1 to {most} new steps, not {len(new)}"
    yield from (f"{count} steps have the id {name!r}" for name, count in ids.items() if count > 1)
    known = {*ids, *filter(earlier.is_completed, earlier.steps)}
    for step in steps:
        if earlier.is_completed(step.id) and step.description != earlier.steps[step.id].step.description:
            yield f"{step.id!r} is the id of a completed step, so give this one another"
        for name in step.depends_on:
            if name not in known:
                what = "was not completed" if name in earlier.steps else "is no step"
                yield f"step {step.id!r} depends on {name!r}, which {what}.{did_you_mean(name, known)}".rstrip(".")
        for name in step.tools:
            if name not in tools:
                yield f"step {step.id!r} names {name!r}, which is no tool.{did_you_mean(name, tools)}".rstrip(".")
        for name in step.replaces:
            if name not in earlier.steps or earlier.is_completed(name):
                yield f"step {step.id!r} replaces {name!r}, which is no unfinished step of an earlier plan"
    try:
        TopologicalSorter({step.id: step.depends_on for step in new}).prepare()
    except CycleError as cycle:
        yield f"these steps wait for each other: {' -> '.join(cycle.args[1])}"
