"""Giving every tool call of a reply its result, with no effect happening twice."""

import asyncio
import time
from itertools import islice, takewhile
from typing import Any

from reinlog.events import ApprovalRequested, CallStatus, Json, ToolFinished, ToolStarted
from reinlog.loop import notices
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.loop.state import OpenCall
from reinlog.text import did_you_mean, head_and_tail
from reinlog.tools.context import ToolContext
from reinlog.tools.definition import AnyTool
from reinlog.tools.outcome import run_tool, unknown_outcome
from reinlog.tools.schemas import Invalid

RESULT_CHARACTERS = 30_000
_MOST_STORED_CHARACTERS = 100_000_000
_MOST_AT_ONCE = 32

Admitted = tuple[OpenCall, AnyTool, Json]


class Dispatcher:
    def __init__(self, session: Session, setup: Setup, deps: Any) -> None:
        self._session, self._setup, self._deps = session, setup, deps
        self._open = session.state.open
        self._tools = setup.toolbox.by_name
        self.result_limit = RESULT_CHARACTERS

    async def run_next(self) -> bool:
        """Run the next call with effects, or all the read-only calls up to it. False if a person must decide."""
        batch = list(islice(takewhile(self._is_read_only, self._open.values()), _MOST_AT_ONCE))
        batch = batch or [next(iter(self._open.values()))]
        await self._run([admitted for call in batch if (admitted := self._admit(call))])
        return not any(call.call.id in self._open for call in batch)

    async def settle(self) -> None:
        """Before a new prompt: finish what a person approved or what is safe to finish, and close the rest."""
        for call in list(self._open.values()):
            is_due = call.decision or (call.started and call.started.effect == "idempotent")
            if is_due and (admitted := self._admit(call)):
                await self._run([admitted])
        self.close("the user sent a new message first")

    def close(self, cause: str) -> None:
        for call in list(self._open.values()):
            if call.started and call.started.effect != "none":
                self._finish(call, "unknown", unknown_outcome("the run was interrupted"))
            else:
                self._finish(call, "denied" if call.question else "error", f"The call did not run: {cause}.")

    def _is_read_only(self, call: OpenCall) -> bool:
        tool = self._tools.get(call.call.name)
        return tool is None or tool.effect == "none"

    def _finish(self, call: OpenCall, status: CallStatus, text: str) -> None:
        self._session.record(ToolFinished(call.call.id, self._session.redact(text), status))

    def _admit(self, open_call: OpenCall) -> Admitted | None:
        """The call, ready to run. Otherwise it gets its result here, or waits."""
        call, started, decision = open_call.call, open_call.started, open_call.decision
        tool = self._tools.get(call.name)
        # Judged by what the tool was when it started: the agent's code may have changed since.
        if started and started.effect != "none" and not (tool and tool.effect == started.effect == "idempotent"):
            self._finish(open_call, "unknown", unknown_outcome("the run was interrupted"))
        elif decision and not decision.approved:
            self._finish(open_call, "denied", f"A person denied this call. {decision.reason}".strip())
        elif tool is None:
            known = ", ".join(islice(self._tools, 30)) or "none"
            hint = did_you_mean(call.name, self._tools)
            self._finish(open_call, "invalid", f"There is no tool {call.name!r}.{hint} The tools are: {known}.")
        elif (arguments := self._validate(open_call, tool)) is not None and not self._must_wait(open_call):
            return open_call, tool, arguments
        return None

    def _validate(self, open_call: OpenCall, tool: AnyTool) -> Json | None:
        call = open_call.call
        try:
            if call.malformed is not None:
                raise Invalid([((), f"they are not a JSON object: {call.malformed}")])
            return tool.validate(call.input)
        except Invalid as problem:
            parameters = ", ".join(tool.spec["input_schema"].get("properties", ())) or "none"
            self._finish(open_call, "invalid", f"Invalid arguments: {problem}. {tool.name} takes: {parameters}.")
            return None

    def _must_wait(self, open_call: OpenCall) -> bool:
        call = open_call.call
        unknown = self._session.state.unresolved.get(call.name)
        if unknown and not open_call.question:
            reason = f"An earlier {call.name} call ({unknown}) may or may not have taken effect. Check, then decide."
            self._session.record(ApprovalRequested(call.id, reason, unknown))
        return bool(open_call.question and not open_call.decision)

    async def _run(self, batch: list[Admitted]) -> None:
        if not batch:
            return
        session, has_effects = self._session, batch[0][1].effect != "none"
        for call, tool, _ in batch:
            session.record(ToolStarted(call.call.id, tool.effect))
        await session.commit(flush=has_effects)
        if len(batch) == 1:
            # A lone read's result rides on the commit of the next request.
            await self._execute(*batch[0], commit=has_effects)
            return
        try:
            async with asyncio.TaskGroup() as group:
                for admitted in batch:
                    group.create_task(self._execute(*admitted, commit=True))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _execute(self, open_call: OpenCall, tool: AnyTool, arguments: Json, *, commit: bool) -> None:
        session, call_id, limit = self._session, open_call.call.id, self.result_limit
        start = session.state.start
        context = ToolContext(
            session.id, call_id, start.user, self._deps, self._setup.workspace, limit, session.read_result, start.nonce
        )
        started = time.monotonic()
        status, parts = await run_tool(tool, arguments, context)
        duration_ms = round((time.monotonic() - started) * 1000)
        text, media = await session.keep(parts)
        blob = ""
        if len(text) > limit:
            blob = await session.put_blob(head_and_tail(text, _MOST_STORED_CHARACTERS).encode())
            # Far less than the limit, since every later request carries it.
            text = head_and_tail(
                text, limit // 3, f"The gap starts at offset {limit // 3 * 2 // 3}. {notices.how_to_read(call_id)}"
            )
        elif not text or text.isspace():
            text = ", ".join(one.name for one in media) or "(no output)"
        session.record(ToolFinished(call_id, text, status, media, blob, tool.polling, duration_ms))
        if commit:
            await session.commit()
