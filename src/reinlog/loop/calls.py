"""Giving every tool call of a reply its result, with no effect happening twice."""

import asyncio
import time
from itertools import islice, takewhile
from typing import Any

from reinlog.events import ToolFinished, ToolStarted
from reinlog.loop import notices
from reinlog.loop.admission import Admission, Admitted
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.recall import Recollection
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.loop.state import OpenCall
from reinlog.text import head_and_tail
from reinlog.tools.context import Scratch, ToolContext
from reinlog.tools.notes import Notes

RESULT_CHARACTERS = 30_000
_MOST_STORED_CHARACTERS = 100_000_000
_MOST_AT_ONCE = 32


class Dispatcher:
    def __init__(
        self, session: Session, setup: Setup, hooks: HookPoints, memory: Recollection | None, deps: Any
    ) -> None:
        self._session, self._setup, self._hooks, self._deps = session, setup, hooks, deps
        self._open, self._memory = session.state.open, memory
        self._admission = Admission(session, setup, hooks)
        self.scratch = Scratch()
        self.result_limit = RESULT_CHARACTERS

    async def run_next(self) -> bool:
        """Run the next call with effects, or all the read-only calls up to it. False if a person must decide."""
        if (first := next(iter(self._open.values()))).superseded:
            await self._settle(first)
            return True
        reads = list(islice(takewhile(self._admission.looks_read_only, self._open.values()), _MOST_AT_ONCE))
        calls = reads or [first]
        batch: list[Admitted] = []
        for call in calls:
            admitted = await self._admission.admit(call)
            if self._session.state.prompt.halted:
                return True
            if admitted and admitted.assessment.effect != "none":  # perhaps only since a hook changed it
                await self._run(batch)
                await self._run([admitted])
                return True
            batch += [admitted] if admitted else []
        await self._run(batch)
        return not any(call.call.id in self._open for call in calls)

    async def _settle(self, call: OpenCall) -> None:
        """A call of an earlier prompt runs only if a person has approved it, or it is safe to finish."""
        if (call.decision or call.is_safe_to_finish) and (admitted := await self._admission.admit(call)):
            await self._run([admitted])
        elif call.call.id in self._open:
            self._close(call, "the user sent a new message first")

    def close_all(self, cause: str) -> None:
        """Except those that a resume can finish under their original key."""
        for call in list(self._open.values()):
            if not call.is_safe_to_finish:
                self._close(call, cause)

    def _close(self, call: OpenCall, cause: str) -> None:
        self._admission.refuse(call, "denied" if call.question else "error", f"The call did not run: {cause}.")

    async def _run(self, batch: list[Admitted]) -> None:
        if not batch:
            return
        session, has_effects = self._session, batch[0].assessment.effect != "none"
        for admitted in batch:
            session.record(ToolStarted(admitted.open_call.call.id, admitted.assessment.effect))
        await session.commit(flush=has_effects)
        if len(batch) == 1:
            # A lone read's result rides on the commit of the next request.
            await self._execute(batch[0], commit=has_effects)
            return
        try:
            async with asyncio.TaskGroup() as group:
                for admitted in batch:
                    group.create_task(self._execute(admitted, commit=True))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _execute(self, admitted: Admitted, *, commit: bool) -> None:
        open_call, tool, arguments, assessment = admitted
        session, call, start = self._session, open_call.call, self._session.state.start
        context = ToolContext(
            session.id,
            call.id,
            start.user,
            self._deps,
            self._setup.workspace,
            self.result_limit,
            session.read_result,
            start.nonce,
            self.scratch,
            Notes(session.state.notes, session.redact),
            self._memory.view() if self._memory else None,
        )
        started = time.monotonic()
        try:
            status, parts = await self._setup.run_tool(tool, arguments, assessment.effect, context)
        except asyncio.CancelledError:
            if assessment.stoppable:
                text = session.redact(f"{context.output.decode(errors='replace')}\n[Interrupted.]".lstrip())
                await self._record(ToolFinished(call.id, text, "error"))
            raise
        duration_ms = round((time.monotonic() - started) * 1000)
        text, media = await session.keep(parts)
        if (replaced := await self._hooks.after_tool(call, open_call.input, status, text, duration_ms)) is not None:
            text, media = replaced, ()
        result = ToolFinished(call.id, text, status, media, "", tool.polling, duration_ms, context.notes.changes.copy())
        await self._record(result)
        if commit:
            await session.commit()

    async def _record(self, result: ToolFinished) -> None:
        text, limit = result.content, self.result_limit
        if len(text) > limit:
            result.blob = await self._session.put_blob(head_and_tail(text, _MOST_STORED_CHARACTERS).encode())
            shown = limit // 3  # far less than the limit, since every later request carries it
            note = f"The gap starts at offset {shown * 2 // 3}. {notices.how_to_read(result.call_id)}"
            result.content = head_and_tail(text, shown, note)
        elif not text or text.isspace():
            result.content = ", ".join(media.name for media in result.media) or "(no output)"
        self._session.record(result)
