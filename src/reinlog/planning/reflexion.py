"""Checking an answer, and sending the model back to work with a lesson."""

import asyncio
from dataclasses import dataclass
from typing import Any

from reinlog import events as ev
from reinlog.loop import notices
from reinlog.loop.children import Assignment, Children, can_go_on, pause_like
from reinlog.loop.output import Output
from reinlog.loop.results import tool_calls
from reinlog.loop.verdict import failure
from reinlog.planning import wording
from reinlog.policy.hooks import Hooks
from reinlog.result import Attempt, Verdict
from reinlog.settings import Settings
from reinlog.text import head_and_tail
from reinlog.threads import call_off_loop

_CHECK_SECONDS = 600
_LONGEST_REMARK = 4_000


@dataclass
class Reflexion:
    settings: Settings
    step: ev.PlanStep | None = None
    goal: str = ""

    async def __call__(self, children: Children, ending: ev.RunEnded) -> ev.RunEnded | ev.Notice:
        session, prompt = children.session, children.session.state.prompt
        assert prompt.last_reply
        if not prompt.checks or prompt.checks[-1].reply != prompt.last_reply.seq:
            attempt, check = self._attempt(children, ending.result or ""), self.settings.check
            await session.commit()
            verdict = await (_ask_function(check, attempt) if callable(check) else _ask_critic(children, attempt))
            if isinstance(verdict, ev.RunEnded):
                verdict.errors = tuple(map(session.redact, verdict.errors))
                return verdict
            reason, lesson = (
                session.redact(head_and_tail(t, _LONGEST_REMARK)) for t in (verdict.reason, verdict.lesson)
            )
            session.record(ev.Checked(prompt.last_reply.seq, verdict.passed, reason, lesson))
        if (last := prompt.checks[-1]).passed:
            return ending
        if (failed := sum(not one.passed for one in prompt.checks)) >= self.settings.max_attempts:
            return failure(f"The answer failed its check {wording.times(failed)}. {last.reason}".strip(), final=True)
        return notices.notice("retry", wording.retry(last, prompt.repeatable))

    def _attempt(self, children: Children, answer: str) -> Attempt:
        state, output, step = children.session.state, children.setup.output, self.step
        asked = "\n\n".join([state.prompt.message.text, *state.prompt.later_messages])
        return Attempt(
            task=step.description if step else asked,
            answer=answer,
            structured_output=output.parse(answer) if output else None,
            tool_calls=tool_calls(state),
            number=len(state.prompt.checks) + 1,
            step=step.id if step else None,
            success=step.success if step else None,
            goal=self.goal or asked,
            deps=children.deps,
        )


async def _ask_function(check: Any, attempt: Attempt) -> Verdict | ev.RunEnded:
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            said = await call_off_loop(check, attempt)
    except AssertionError as error:
        return Verdict(False, str(error))
    except Exception as error:
        return ev.RunEnded("error_during_execution", errors=(f"The check could not be made: {error!r}",), outage=True)
    if isinstance(said, Verdict):
        return said
    if isinstance(said, bool) or (isinstance(said, str) and said.strip()):
        return Verdict(said is True, said if isinstance(said, str) else "")
    problem = f"A check must return True, False, the reason for failing or a Verdict, not {said!r:.80}."
    return ev.RunEnded("error_during_execution", errors=(problem,), outage=True)


async def _ask_critic(children: Children, attempt: Attempt) -> Verdict | ev.RunEnded:
    parent, session, output = children.setup, children.session, Output(wording.VERDICT_SCHEMA)
    models = parent.models._replace(cascade=[parent.models.critic])
    is_down = parent.models.critic is parent.models.cascade[children.router.position[0]]
    setup = parent.derive(
        system=wording.CRITIC,
        only=(),
        output=output,
        models=models,
        first_route=(0, children.router.position[1] * is_down),
        memory=None,
        hooks=Hooks({}, str(parent.workspace.root)),
    )
    media = await session.load(session.state.prompt.message.media if parent.models.critic.sees_media else ())
    assignment = Assignment("critic", "critic", setup, [*media, wording.to_judge(attempt, session.state)])
    assert session.state.prompt.last_reply
    report = await children.run(f"critic of {session.state.prompt.last_reply.seq}", assignment)
    if (ending := report.ending) is None or can_go_on(report):
        return pause_like(report)
    if ending.subtype != "success":
        return failure(f"The critic gave no verdict. {' '.join(ending.errors)}", final=ending.final)
    said = output.parse(ending.result or "")
    return Verdict(said["passed"], said["reason"], said.get("lesson") or "")
