"""A run as OpenTelemetry spans, in the GenAI conventions. Like everything else, it is read off the journal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reinlog import events as ev
from reinlog.checks import require_extra
from reinlog.loop.session import Listener

require_extra("otel", "opentelemetry.trace")
from opentelemetry import trace  # noqa: E402


class Tracing:
    def __init__(self, *, with_content: bool) -> None:
        self._with_content = with_content
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            _export_by_environment()
        self._tracer = trace.get_tracer("reinlog")

    @contextmanager
    def watch(
        self, session_id: str, agent: str | None, definition: ev.Definition, also: Listener | None
    ) -> Iterator[Listener]:
        provider, _, model = definition.model.partition(":")
        shared = {"gen_ai.conversation.id": session_id, "gen_ai.provider.name": provider, "gen_ai.request.model": model}
        own = shared | {"gen_ai.operation.name": "invoke_agent"} | ({"gen_ai.agent.name": agent} if agent else {})
        name = f"invoke_agent {agent or ''}".strip()
        with self._tracer.start_as_current_span(name, attributes=own, record_exception=False) as root:
            spans = _Spans(self._tracer, root, shared, self._with_content)

            def listen(event: ev.LiveEvent) -> None:
                spans.add(event)
                if also:
                    also(event)

            yield listen


def _export_by_environment() -> None:
    """For a program with no provider of its own, such as the command line."""
    if not (os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return
    require_extra("otel", "opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


class _Spans:
    def __init__(self, tracer: trace.Tracer, root: trace.Span, shared: dict[str, str], with_content: bool) -> None:
        self._tracer, self._root, self._shared, self._with_content = tracer, root, shared, with_content
        self._calls: dict[str, ev.Call] = {}
        self._inputs: list[ev.Json] = []  # since the last reply: the whole history in every span would grow without end
        self._max_tokens = 0

    def add(self, event: ev.LiveEvent) -> None:
        match event:
            case ev.UserMessage() | ev.Notice():
                self._inputs.append({"role": "user", "parts": [{"type": "text", "content": event.text}]})
            case ev.GenerationStarted(definition=ev.Definition(model)):
                provider, _, name = model.partition(":")
                self._shared = self._shared | {"gen_ai.provider.name": provider, "gen_ai.request.model": name}
            case ev.ModelRequested():
                self._max_tokens = event.max_tokens
            case ev.ModelReplied():
                self._replied(event)
            case ev.ModelFailed():
                self._emit(
                    "chat",
                    self._shared["gen_ai.request.model"],
                    event,
                    self._shared,
                    {},
                    str(event.status or event.kind),
                )
            case ev.ToolFinished():
                self._finished(event)
            case ev.RunEnded():
                self._root.set_attribute("reinlog.subtype", event.subtype)
                _mark(self._root, event.subtype if event.errors else None)

    def _replied(self, reply: ev.ModelReplied) -> None:
        self._calls = {call.id: call for call in reply.calls}
        usage = reply.usage
        facts: ev.Json = {
            "gen_ai.request.max_tokens": self._max_tokens,
            "gen_ai.response.finish_reasons": [reply.stop_reason],
            "gen_ai.response.time_to_first_chunk": reply.ttft_ms / 1000,
            "gen_ai.usage.input_tokens": usage.prompt,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write + usage.cache_write_1h,
        }
        if reply.cost_usd is not None:
            facts["reinlog.cost_usd"] = float(reply.cost_usd)
        parts: list[ev.Json] = [{"type": "text", "content": reply.text}] if reply.text else []
        parts += [
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.input} for call in reply.calls
        ]
        output = [{"role": "assistant", "parts": parts, "finish_reason": reply.stop_reason}]
        content = {"gen_ai.input.messages": self._inputs, "gen_ai.output.messages": output}
        self._emit("chat", self._shared["gen_ai.request.model"], reply, self._shared | facts, content, None)
        self._inputs = []

    def _finished(self, result: ev.ToolFinished) -> None:
        call = self._calls.get(result.call_id) or ev.Call(result.call_id, "", {})  # asked for in an earlier run
        facts = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        content = {"gen_ai.tool.call.arguments": call.input, "gen_ai.tool.call.result": result.content}
        self._emit("execute_tool", call.name, result, facts, content, None if result.status == "ok" else result.status)
        self._inputs.append(
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": call.id, "response": result.content}]}
        )

    def _emit(
        self,
        operation: str,
        subject: str,
        event: ev.ModelReplied | ev.ModelFailed | ev.ToolFinished,
        facts: dict[str, Any],
        content: ev.Json,
        error: str | None,
    ) -> None:
        attributes = facts | {"gen_ai.operation.name": operation}
        if self._with_content:
            attributes |= {
                key: value if isinstance(value, str) else ev.encode(value).decode() for key, value in content.items()
            }
        kind = trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL
        parent, started = trace.set_span_in_context(self._root), (event.at - event.duration_ms) * 10**6
        span = self._tracer.start_span(f"{operation} {subject}".strip(), parent, kind, attributes, start_time=started)
        _mark(span, error)
        span.end(event.at * 10**6)


def _mark(span: trace.Span, error: str | None) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(trace.StatusCode.ERROR)
