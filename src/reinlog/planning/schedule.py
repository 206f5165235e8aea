"""Running a plan's steps, each as soon as its dependencies have finished."""

import asyncio

from reinlog import events as ev
from reinlog.loop.children import Assignment, Children, can_go_on, gravest, pause_like
from reinlog.loop.family import Progress
from reinlog.loop.setup import ALWAYS_OFFERED
from reinlog.loop.verdict import failure
from reinlog.planning import wording
from reinlog.planning.reflexion import Reflexion
from reinlog.threads import task_group


class Schedule:
    def __init__(self, children: Children, call_id: str) -> None:
        self._children, self._session, self._call_id = children, children.session, call_id
        self._prompt = children.session.state.prompt
        self._plan = self._prompt.plan
        self._steps = [progress for progress in self._plan.steps.values() if progress.call_id == call_id]
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._paused: list[ev.ChildEnded] = []

    async def run(self) -> ev.RunEnded | None:
        """How the run ends for now, if some steps must wait for a resume."""
        async with task_group() as self._group:
            self._advance()
        if self._prompt.halted:
            return failure(self._prompt.halted)
        if not self._paused:
            return None
        return gravest(pause_like(report, wording.findings(self._plan)) for report in self._paused)

    def _advance(self) -> None:
        self._block_dependants()
        for progress in self._steps:
            step, is_open = progress.step, progress.state in ("pending", "in_progress")
            if is_open and step.id not in self._tasks and all(map(self._plan.is_completed, step.depends_on)):
                self._tasks[step.id] = self._group.create_task(self._work_on(progress))

    def _block_dependants(self) -> None:
        steps, changed = self._plan.steps, True
        while changed:
            changed = False
            for progress in (one for one in self._steps if one.state == "pending"):
                if any(steps[name].state in ("failed", "blocked") for name in progress.step.depends_on):
                    self._session.record(ev.StepChanged(progress.step.id, "blocked", wording.BLOCKED))
                    changed = True

    async def _work_on(self, progress: Progress) -> None:
        session, step = self._session, progress.step
        assignment = await self._assignment(step)
        if progress.state == "pending":
            session.record(ev.StepChanged(step.id, "in_progress"))
        report = await self._children.run(step.id, assignment, self._call_id)
        if (ending := report.ending) is None or can_go_on(report):
            self._paused.append(report)
        elif ending.subtype == "success":
            session.record(ev.StepChanged(step.id, "completed", ending.result or ""))
        else:
            session.record(ev.StepChanged(step.id, "failed", " ".join(ending.errors)))
        if self._prompt.halted:
            for task in set(self._tasks.values()) - {asyncio.current_task()}:
                task.cancel()
        else:
            self._advance()
        await session.commit()

    async def _assignment(self, step: ev.PlanStep) -> Assignment:
        parent, goal = self._children.setup, self._prompt.message
        setup = parent.derive(
            only={*step.tools, *ALWAYS_OFFERED},
            reviewer=None if parent.settings.check is False else Reflexion(parent.settings, step, goal.text),
            first_route=self._children.router.position,
        )
        media = await self._session.load(goal.media)
        results = {name: self._plan.steps[name].text for name in step.depends_on}
        message = wording.step_message(step, goal.text)
        return Assignment("step", step.id, setup, [*media, message], wording.step_brief(step, results))
