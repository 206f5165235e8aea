"""The part of a session's state that is about its children and its plan."""

from dataclasses import dataclass, field

from reinlog import events as ev


@dataclass(slots=True)
class Child:
    start: ev.ChildStarted
    report: ev.ChildEnded
    is_running: bool = True
    step: ev.PlanStep | None = None

    @property
    def is_finished(self) -> bool:
        return not self.is_running and bool(self.report.ending and self.report.ending.final)


@dataclass(slots=True)
class Progress:
    """How one step of a plan stands."""

    step: ev.PlanStep
    call_id: str
    state: ev.StepState = "pending"
    text: str = ""
    child: Child | None = None
    is_replaced: bool = False


@dataclass(slots=True)
class Plan:
    """A prompt's steps, over all its plans. A step of a later plan takes the place of one with its id."""

    steps: dict[str, Progress] = field(default_factory=dict)
    calls: list[str] = field(default_factory=list)

    def add(self, planned: ev.Planned) -> None:
        self.calls.append(planned.call_id)
        for step in planned.steps:
            if not self.is_completed(step.id):
                self.steps.pop(step.id, None)
                self.steps[step.id] = Progress(step, planned.call_id)
        for replaced in (name for step in planned.steps for name in step.replaces):
            self.steps[replaced].is_replaced = self.steps[replaced].call_id != planned.call_id

    def is_completed(self, step_id: str) -> bool:
        return step_id in self.steps and self.steps[step_id].state == "completed"

    def not_done(self) -> list[Progress]:
        return [one for one in self.steps.values() if one.state != "completed" and not one.is_replaced]
