"""Giving every tool call of a reply its result, with no effect happening twice."""

import asyncio
import time
from itertools import islice, takewhile

from reinlog.events import RunEnded, ToolAnswered, ToolFinished, ToolStarted
from reinlog.loop import notices
from reinlog.loop.admission import Admission, Admitted
from reinlog.loop.children import Children, Delegating, findings_with_subagents, gravest
from reinlog.loop.family import Child
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.prompt import OpenCall
from reinlog.loop.recall import Recollection
from reinlog.text import head_and_tail
from reinlog.threads import task_group
from reinlog.tools.context import Scratch, ToolContext
from reinlog.tools.notes import Notes

RESULT_CHARACTERS = 30_000
_MOST_STORED_CHARACTERS = 40_000_000
_MOST_AT_ONCE = 32


class Dispatcher:
    def __init__(self, children: Children, hooks: HookPoints, memory: Recollection | None) -> None:
        session, setup = children.session, children.setup
        self._session, self._setup, self._hooks, self._children = session, setup, hooks, children
        self._open, self._memory = session.state.open, memory
        self._pauses: list[RunEnded] = []
        self._admission = Admission(session, setup, hooks)
        self.scratch = Scratch()
        self.result_limit = RESULT_CHARACTERS

    async def run_next(self) -> RunEnded | None:
        """Run the next call with effects, or all the read-only calls up to it. An ending says what they wait for."""
        self._pauses.clear()
        if (first := next(iter(self._open.values()))).superseded:
            await self._settle(first)
            return None
        reads = list(islice(takewhile(self._admission.looks_read_only, self._open.values()), _MOST_AT_ONCE))
        calls = reads or [first]
        batch: list[Admitted] = []
        for call in calls:
            admitted = await self._admission.admit(call)
            if self._session.state.prompt.halted:
                return None
            if admitted and admitted.assessment.effect != "none":  # perhaps only since a hook changed it
                await self._run(batch)
                await self._run([admitted])
                return None
            batch += [admitted] if admitted else []
        await self._run(batch)
        if self._session.state.prompt.halted or not any(call.call.id in self._open for call in calls):
            return None
        ending = gravest(self._pauses or [RunEnded("requires_action")])
        if ending.result is None and ending.subtype != "requires_action":
            ending.result = findings_with_subagents(self._session.state.prompt) or None
        return ending

    async def _settle(self, call: OpenCall) -> None:
        """A call of an earlier prompt runs only if a person has approved it, or it is safe to finish."""
        if isinstance(tool := self._setup.offered.get(call.call.name), Delegating):
            await self._run_approved_below(call, tool)
        is_here = not self._is_delegated(call) and not (call.question and call.question.external)
        is_due = (call.decision or call.is_safe_to_finish) and is_here
        if is_due and (admitted := await self._admission.admit(call)):
            await self._run([admitted])
        elif call.call.id in self._open:
            self._close(call, "the user sent a new message first")

    async def _run_approved_below(self, call: OpenCall, tool: Delegating) -> None:
        state = self._session.state
        for child in sorted(self._children_of(call), key=lambda child: child.start.seq):
            if not state.prompt.halted and any(one.call_id in state.approved_below for one in child.report.pending):
                await self._children.run_approved(child, tool)

    async def run_approved(self) -> None:
        """In a child whose task is over. Calls wait in order, so those that were approved are next, or further down."""
        if any(call.started if self._is_delegated(call) else call.decision for call in self._open.values()):
            await self.run_next()

    def close_all(self, cause: str) -> None:
        """Except those that a resume can finish, under their original key or through their children."""
        for call in list(self._open.values()):
            # A call that waits for a person must not stay approvable, in a child either.
            is_ended = self._session.state.prompt.halted or any(one.report.pending for one in self._children_of(call))
            if not call.is_safe_to_finish and not (call.started and self._is_delegated(call) and not is_ended):
                self._close(call, cause)

    def _children_of(self, call: OpenCall) -> list[Child]:
        return [child for child in self._session.state.children.values() if child.start.call_id == call.call.id]

    def _is_delegated(self, call: OpenCall) -> bool:
        return isinstance(self._setup.offered.get(call.call.name), Delegating)

    def _close(self, call: OpenCall, cause: str) -> None:
        if not (children := self._children_of(call)):
            return self._admission.refuse(
                call, "denied" if call.question else "error", f"The call did not run: {cause}."
            )
        done = notices.listed([one for child in children for one in child.report.done])
        unknown = ", ".join(sorted({name for child in children for name in child.report.unresolved}))
        text = f"The call was stopped part way: {cause}." + f" These had taken effect:{done}" * bool(done)
        return self._admission.refuse(call, "error", text + f"\nThe outcome is unknown for: {unknown}." * bool(unknown))

    async def _run(self, batch: list[Admitted]) -> None:
        if not batch:
            return
        session, has_effects = self._session, batch[0].assessment.effect != "none"
        for open_call, tool, _, assessment in batch:
            session.record(ToolStarted(open_call.call.id, assessment.effect, assessment.local, tool.is_external))
        await session.commit(flush=has_effects)
        batch = [admitted for admitted in batch if not admitted.tool.is_external]
        if len(batch) == 1:
            # A lone read's result rides on the commit of the next request.
            await self._execute(batch[0], commit=has_effects)
            return
        async with task_group() as group:
            for admitted in batch:
                group.create_task(self._execute(admitted, commit=True))

    async def _execute(self, admitted: Admitted, *, commit: bool) -> None:
        open_call, tool, arguments, assessment = admitted
        session, call, start = self._session, open_call.call, self._session.state.start
        context = ToolContext(
            session.root_id,
            call.id,
            start.user,
            self._children.deps,
            self._setup.workspace,
            self.result_limit,
            session.read_result,
            start.nonce,
            self.scratch,
            Notes(session.state.notes, session.redact),
            self._memory.view() if self._memory else None,
        )
        is_watched = assessment.local and any(done.local for done in session.state.prompt.repeatable)
        before = await self._fingerprint() if is_watched else None
        started = time.monotonic()
        try:
            if isinstance(tool, Delegating):
                outcome = await tool(**arguments)(self._children, call.id)
            else:
                outcome = await self._setup.run_tool(tool, arguments, assessment.effect, context)
        except asyncio.CancelledError:
            if assessment.stoppable:
                text = session.redact(f"{context.output.decode(errors='replace')}\n[Interrupted.]".lstrip())
                session.record(await self._fitted(ToolFinished(call.id, text, "error")))
            raise
        if isinstance(outcome, RunEnded):
            self._pauses.append(outcome)
            return
        (status, parts), duration_ms = outcome, round((time.monotonic() - started) * 1000)
        text, media = await session.keep(parts)
        result = ToolFinished(call.id, text, status, media, "", tool.polling, duration_ms, context.notes.changes.copy())
        result.unchanged = is_watched and before == await self._fingerprint()
        session.record(await self._checked(open_call, result))
        if commit:
            await session.commit()

    async def _fingerprint(self) -> int:
        return await asyncio.to_thread(self._setup.workspace.fingerprint, self.scratch.path)

    async def result_of(self, answer: ToolAnswered) -> ToolFinished:
        open_call = self._open[answer.call_id]
        result = ToolFinished(answer.call_id, self._session.redact(answer.content), answer.status, answer.media)
        result.ref, result.duration_ms = (
            answer.ref,
            max(0, answer.at - open_call.started.at) if open_call.started else 0,
        )
        return await self._checked(open_call, result)

    async def _checked(self, open_call: OpenCall, result: ToolFinished) -> ToolFinished:
        if (replaced := await self._hooks.after_tool(open_call.call, open_call.input, result)) is not None:
            result.content, result.media = replaced, ()
        return await self._fitted(result)

    async def _fitted(self, result: ToolFinished) -> ToolFinished:
        text, limit = result.content, self.result_limit
        if len(text) > limit:
            result.blob = await self._session.put_blob(head_and_tail(text, _MOST_STORED_CHARACTERS).encode())
            shown = limit // 3  # far less than the limit, since every later request carries it
            note = f"The gap starts at offset {shown * 2 // 3}. {notices.how_to_read(result.call_id)}"
            result.content = head_and_tail(text, shown, note)
        elif not text or text.isspace():
            result.content = ", ".join(media.name for media in result.media) or "(no output)"
        return result
