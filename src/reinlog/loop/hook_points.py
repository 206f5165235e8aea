"""Where hooks meet the loop: what each is told, and what its answer does. Every answer goes in the journal."""

import os
from typing import Any

from msgspec import UNSET

from reinlog.events import (
    Call,
    JournalEvent,
    Json,
    Notice,
    PolicyDecided,
    RunEnded,
    ToolFinished,
    UserMessage,
)
from reinlog.loop import notices
from reinlog.loop.session import Session
from reinlog.loop.verdict import MOST_RETRIES, failure
from reinlog.policy.hooks import Answer, Hooks
from reinlog.tools.outcome import as_json


def describe(answer: Answer) -> str:
    return f"hook {answer.hook}{' ' if answer.failed else ': '}{answer.reason}".removesuffix(": ")


class HookPoints:
    def __init__(self, session: Session, hooks: Hooks) -> None:
        self._session, self._hooks = session, hooks

    @property
    def _agent_type(self) -> str:
        start = self._session.as_child
        return "" if start is None else start.name if start.role == "subagent" else start.role

    async def _fire(self, event: str, subject: str | None, **fields: Any) -> list[Answer]:
        session = self._session
        # A child's start and stop are its parent's to judge.
        hooks = self._hooks.parent if event.startswith("Subagent") else self._hooks
        if not hooks or not hooks.apply_to(event, subject):
            return []
        await session.commit()  # a hook may take a while
        fields |= {"agent_id": session.id, "agent_type": self._agent_type} if session.as_child else {}
        answers = await hooks.fire(event, session.root_id, subject, fields)
        for answer in answers:
            changed = answer.input is not None or answer.output is not UNSET
            said: list[tuple[Any, str]] = [
                (answer.decision, describe(answer)),
                (
                    changed and "change",
                    f"hook {answer.hook} changed the {'output' if answer.input is None else 'input'}",
                ),
                (answer.message and "note", f"hook {answer.hook}: {answer.message}"),
                (answer.halt and "halt", f"hook {answer.hook}: {answer.halt}"),
            ]
            for decision, reason in said:
                if decision:
                    session.record(
                        PolicyDecided(event, decision, session.redact(reason), fields.get("tool_use_id", ""))
                    )
        return answers

    def _notices(self, texts: list[str]) -> list[Notice]:
        return [notices.notice("hook", self._session.redact(text)) for text in texts if text]

    async def submit(self, message: UserMessage) -> list[JournalEvent] | str:
        """The message and what hooks add to it; or why it is blocked, and then it is not stored."""
        answers = await self._fire("UserPromptSubmit", None, prompt=message.text)
        if not self._session.state.prompt.seq:
            answers += await self._fire("SubagentStart", self._agent_type)
        for answer in answers:
            if answer.decision == "deny" or answer.halt:
                reason = describe(answer._replace(reason=answer.halt or answer.reason))
                return self._session.redact(f"The prompt was blocked by {reason}")
        return [message, *self._notices([answer.context for answer in answers])]

    async def before_tool(self, call: Call, *, is_first_time: bool) -> list[Answer]:
        answers = await self._fire(
            "PreToolUse", call.name, tool_name=call.name, tool_input=call.input, tool_use_id=call.id
        )
        for notice in self._notices([answer.context for answer in answers if is_first_time]):
            self._session.record(notice)
        return answers

    async def after_tool(self, call: Call, input: Json, result: ToolFinished) -> str | None:
        """The text to show in place of the result, if any."""
        status, text, duration_ms = result.status, result.content, result.duration_ms
        event = "PostToolUse" if status == "ok" else "PostToolUseFailure"
        if not self._hooks.apply_to(event, call.name):
            return None
        response = {"stdout": text, "stderr": "", "interrupted": False} if call.name == "Bash" else text
        outcome = {"tool_response": response} if status == "ok" else {"error": text, "is_interrupt": False}
        fields = {"tool_name": call.name, "tool_input": input, "tool_use_id": call.id, "duration_ms": duration_ms}
        answers = await self._fire(event, call.name, **fields, **outcome)
        feedback = [answer.reason for answer in answers if answer.decision == "deny" and not answer.failed]
        for notice in self._notices([*feedback, *(answer.context for answer in answers)]):
            self._session.record(notice)
        if status == "ok" and any(answer.failed for answer in answers):
            # It may be the hook that takes customers' data out of results.
            return "The call succeeded, but its output is withheld because a hook that checks it failed."
        replaced = [answer.output for answer in answers if answer.output is not UNSET]
        return self._session.redact(_output_text(replaced[-1])) if replaced else None

    async def before_stop(self, ending: RunEnded) -> RunEnded | Notice:
        tries = self._session.state.prompt.notices["stop_hook"]
        active = self._session.state.prompt.was_sent_back
        fields: Json = {"stop_hook_active": active, "last_assistant_message": ending.result or ""}
        answers = await self._fire("Stop", None, **fields)
        answers += await self._fire("SubagentStop", self._agent_type, **fields, agent_transcript_path=os.devnull)
        objections = [answer for answer in answers if answer.decision == "deny" or answer.context]
        if not objections or any(answer.halt for answer in answers):
            return ending
        if tries >= MOST_RETRIES or any(answer.failed for answer in objections):
            reasons = "; ".join(map(describe, objections))
            return failure(self._session.redact(f"The answer was not accepted by {reasons}"))
        texts = (answer.reason or answer.context or "go on with the task." for answer in objections)
        return notices.notice("stop_hook", self._session.redact(" ".join(texts)))

    async def before_compaction(self) -> bool:
        """Whether to go ahead."""
        answers = await self._fire("PreCompact", "auto", trigger="auto", custom_instructions=None)
        return not any(answer.decision == "deny" for answer in answers)


def _output_text(output: Any) -> str:
    """From any of the shapes that the SDK's tools have: text, Bash's streams, or content blocks."""
    if isinstance(output, dict) and isinstance(output.get("stdout"), str):
        return "\n".join(filter(None, (output["stdout"], str(output.get("stderr") or ""))))
    blocks = output.get("content") if isinstance(output, dict) else output
    if isinstance(blocks, list) and all(isinstance(block, dict) and block.get("type") == "text" for block in blocks):
        return "\n".join(str(block.get("text", "")) for block in blocks)
    return output if isinstance(output, str) else as_json(output)
