"""A journal as the API's events. It is a fold, so every reader derives the same events with the same ids."""

from collections.abc import Iterator
from urllib.parse import quote, unquote

from reinlog import events as ev
from reinlog.budget.ledger import Ledger
from reinlog.loop import replies
from reinlog.server.api.content import blocks_view, budget_view, usage_view
from reinlog.server.api.times import iso
from reinlog.server.toolset import API_NAMES, WORKER_TOOLS

_ERRORS = {429: "model_rate_limited_error", 529: "model_overloaded_error", 402: "billing_error"}


class Ids:
    def __init__(self, session_id: str) -> None:
        self._prefix = f"sevt_{session_id[-12:]}_"

    def of(self, position: object, part: str) -> str:
        return f"{self._prefix}{position}_{part}"

    def of_call(self, call_id: str) -> str:
        return self.of("call", quote(call_id, safe=""))

    def call_in(self, event_id: str) -> str:
        return unquote(event_id.removeprefix(self.of("call", ""))) if event_id.startswith(self.of("call", "")) else ""


class _Call:
    def __init__(self, name: str, input: ev.Json) -> None:
        self.name, self.input = name, input
        self.kind = ""  # set once it has been announced
        self.is_asked = self.is_handed_out = False
        self.withheld: ev.ApprovalDecided | None = None


class Translator:
    def __init__(self, session_id: str) -> None:
        self._ids, self._ledger = Ids(session_id), Ledger()
        self._calls: dict[str, _Call] = {}  # the open ones
        self._below: dict[str, list[ev.PendingCall]] = {}  # those of children that wait
        self._announced_below: set[str] = set()
        self._request = self._active_ms = 0
        self._is_previewed = self._is_in_a_run = self._is_shown_running = self._is_cancelled = False
        self._refusal: ev.Json | None = None
        self._budget: ev.Json | None = None
        self._last_status: int | None = None

    def handed_out(self) -> dict[str, str]:
        """The tool of each call whose result has to be sent to us."""
        return {call_id: call.name for call_id, call in self._calls.items() if call.is_handed_out}

    def previews(self, delta: ev.TextDelta) -> Iterator[ev.Json]:
        message_id = self._ids.of(self._request, "message")
        if not self._is_previewed:
            self._is_previewed = True
            yield {"type": "event_start", "event": {"type": "agent.message", "id": message_id}}
        content = {"type": "content_delta", "index": 0, "content": {"type": "text", "text": delta.text}}
        yield {"type": "event_delta", "event_id": message_id, "delta": content}

    def translate(self, event: ev.JournalEvent) -> list[ev.Json]:
        self._ledger.apply(event)
        made = list(self._translate(event))
        at = iso(event.at) if made else None
        for number, one in enumerate(made):
            one["id"], one["processed_at"] = one.get("id") or self._ids.of(event.seq, str(number)), at
        return made

    def _translate(self, event: ev.JournalEvent) -> Iterator[ev.Json]:  # noqa: C901 - one flat case for each kind
        match event:
            case ev.ModelRequested():
                self._request, self._is_previewed = event.seq, False
                yield {"type": "span.model_request_start", "id": self._ids.of(event.seq, "request")}
            case ev.ModelReplied():
                yield from self._replied(event)
            case ev.ToolStarted():
                yield from self._started(event)
            case ev.ToolFinished():
                yield from self._finished(event)
            case ev.ModelFailed():
                self._last_status = event.status or 500
                yield self._span_end(event)
                if event.retry_in is not None:
                    yield self._error(event.message, "retrying")
            case ev.RunStarted():
                if self._is_in_a_run:
                    yield {"type": "session.status_rescheduled"}
                if self._is_in_a_run or not self._is_shown_running:
                    yield {"type": "session.status_running"}
                self._is_in_a_run = self._is_shown_running = True
                self._budget, self._refusal = budget_view(event.max_session_usd), None
            case ev.UserMessage():
                self._below = self._below if event.mid_run else {}
                yield message_view(event)
            case ev.CancelRequested():
                self._is_cancelled, self._below = self._is_in_a_run, {}
                yield {"type": "user.interrupt", "id": event.ref}
            case ev.PolicyDecided():
                yield from self._decided_by_policy(event)
            case ev.ApprovalRequested():
                self._calls[event.call_id].is_asked = True
                yield from self._announce(event.call_id, "ask", is_external=event.external)
            case ev.ApprovalDecided() if (
                event.approved and (call := self._calls.get(event.call_id)) and not call.is_handed_out
            ):
                call.withheld = event  # a worker would take it for its cue, before rules and hooks have had their say
            case ev.ApprovalDecided():
                yield self._confirmation(event)
            case ev.GenerationStarted(reason="compaction" | "overflow"):
                yield {"type": "agent.thread_context_compacted"}
            case ev.ChildEnded():
                self._below[event.child] = event.pending
            case ev.RunEnded():
                yield from self._ended(event)

    def _decided_by_policy(self, event: ev.PolicyDecided) -> Iterator[ev.Json]:
        if event.stage == "call" and event.input is not None:
            self._calls[event.call_id].input = event.input
        elif event.stage == "UserPromptSubmit" and event.decision in ("deny", "halt"):
            self._last_status = None
            yield self._error(f"The message was blocked by {event.reason}", "exhausted")
            if not self._is_shown_running:
                yield {"type": "session.status_idle", "stop_reason": {"type": "refusal"}, "stop_details": None}

    def _replied(self, reply: ev.ModelReplied) -> Iterator[ev.Json]:
        self._calls |= {call.id: _Call(call.name, call.input) for call in reply.calls}
        self._last_status, self._refusal = None, None
        if reply.stop_reason == "refusal":
            self._refusal = {
                "type": "refusal",
                "explanation": (reply.extra.get("stop_details") or {}).get("explanation"),
            }
        if reply.purpose != "summary" and reply.stop_reason not in replies.DROPPED:
            if any("thinking" in block.get("type", "") for block in reply.content):
                yield {"type": "agent.thinking"}
            if text := reply.text:
                yield {
                    "type": "agent.message",
                    "id": self._ids.of(self._request, "message"),
                    "content": blocks_view(text),
                }
        yield self._span_end(reply)

    def _span_end(self, outcome: ev.ModelReplied | ev.ModelFailed) -> ev.Json:
        return {
            "type": "span.model_request_end",
            "model_request_start_id": self._ids.of(self._request, "request"),
            "is_error": isinstance(outcome, ev.ModelFailed),
            "model_usage": (outcome.usage or ev.Usage()).as_anthropic(),
        }

    def _error(self, message: str, retry: str) -> ev.Json:
        kind = _ERRORS.get(self._last_status, "model_request_failed_error") if self._last_status else "unknown_error"
        return {"type": "session.error", "error": {"type": kind, "message": message, "retry_status": {"type": retry}}}

    def _announce(self, call_id: str, permission: str, *, is_external: bool = False) -> Iterator[ev.Json]:
        """Only once policy has spoken. A custom call that was refused is not shown as one, or a client might run it."""
        if (call := self._calls[call_id]).kind:
            return
        use = {"id": self._ids.of_call(call_id), "name": API_NAMES.get(call.name, call.name), "input": call.input}
        call.kind = "custom_tool" if is_external and call.name not in WORKER_TOOLS else "tool"
        if call.name.startswith("mcp__"):
            call.kind, (use["mcp_server_name"], _, use["name"]) = (
                "mcp_tool",
                call.name.removeprefix("mcp__").partition("__"),
            )
        yield use | {"type": f"agent.{call.kind}_use", "evaluated_permission": permission}

    def _started(self, event: ev.ToolStarted) -> Iterator[ev.Json]:
        yield from self._announce(event.call_id, "allow", is_external=event.external)
        call = self._calls[event.call_id]
        if call.is_asked:
            yield self._confirmation(call.withheld or ev.ApprovalDecided(event.call_id, True))
        call.is_asked, call.withheld, call.is_handed_out = False, None, event.external

    def _finished(self, result: ev.ToolFinished) -> Iterator[ev.Json]:
        yield from self._announce(result.call_id, "deny")
        call, use_id = self._calls.pop(result.call_id), self._ids.of_call(result.call_id)
        shown = {
            "id": result.ref,
            "content": blocks_view(result.content, result.media),
            "is_error": result.status != "ok",
        }
        # A ref means that the result was sent to us.
        kind = call.kind if result.ref or call.kind == "mcp_tool" else "tool"
        yield shown | {"type": f"{'user' if result.ref else 'agent'}.{kind}_result", f"{kind}_use_id": use_id}
        if call.withheld:
            yield self._confirmation(call.withheld)

    def _confirmation(self, decision: ev.ApprovalDecided) -> ev.Json:
        return confirmation_view(self._ids, decision)

    def _ended(self, ending: ev.RunEnded) -> Iterator[ev.Json]:
        was_cancelled, self._is_cancelled, self._is_in_a_run = self._is_cancelled, False, False
        self._active_ms += ending.duration_ms
        idle: ev.Json = {"type": "session.status_idle", "stop_reason": {"type": "end_turn"}, "stop_details": None}
        if ending.subtype == "requires_action":
            yield from self._announce_below()
            waiting = [call.call_id for calls in self._below.values() for call in calls]
            waiting += [key for key, call in self._calls.items() if call.is_asked or call.kind == "custom_tool"]
            if not waiting:
                return  # only for a worker, which is part of running
            idle["stop_reason"] = {"type": "requires_action", "event_ids": [*map(self._ids.of_call, waiting)]}
        elif ending.subtype == "error_max_budget_usd":
            idle["stop_reason"] = {"type": "budget_reached"}
        elif self._refusal and ending.errors:
            idle |= {"stop_reason": {"type": "refusal"}, "stop_details": self._refusal}
        elif ending.errors and not was_cancelled:
            yield self._error(" ".join(ending.errors), "exhausted")
            idle["stop_reason"] = {"type": "retries_exhausted"}
        self._is_shown_running, self._last_status = False, None
        yield {
            "type": "session.usage",
            "usage": usage_view(self._ledger.session.as_bill(), self._active_ms),
            "budget": self._budget,
        }
        yield idle

    def _announce_below(self) -> Iterator[ev.Json]:
        for call in (call for calls in self._below.values() for call in calls):
            if call.call_id not in self._announced_below:
                self._announced_below.add(call.call_id)
                # Under our own name, which no worker takes for one of its tools.
                use = {"id": self._ids.of_call(call.call_id), "name": call.name, "input": call.input}
                yield use | {"type": "agent.tool_use", "evaluated_permission": "ask"}


def message_view(message: ev.UserMessage) -> ev.Json:
    return {"type": "user.message", "id": message.ref, "content": blocks_view(message.text, message.media)}


def confirmation_view(ids: Ids, decision: ev.ApprovalDecided) -> ev.Json:
    return {
        "type": "user.tool_confirmation",
        "id": decision.ref,
        "tool_use_id": ids.of_call(decision.call_id),
        "result": "allow" if decision.approved else "deny",
        "deny_message": decision.reason or None,
    }
