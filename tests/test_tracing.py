import asyncio
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from double import Refuse, use
from helpers import lookup
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


@pytest.mark.parametrize("tracing", [False, True, "content"])
async def test_spans_follow_the_conventions_and_hold_content_only_when_asked(tracing, spans, make_agent, quick_retries):
    script = [Refuse(529, "PRIVATE"), use("lookup", key="PRIVATE"), "PRIVATE answer"]
    result = await make_agent(*script, tools=[lookup], name="shop", tracing=tracing).run(
        "PRIVATE prompt", session_id="s"
    )
    if not tracing:
        assert spans() == ()
        return
    *children, root = spans()
    assert [span.name for span in spans()] == ["chat claude-sonnet-5-6"] * 2 + [
        "execute_tool lookup",
        "chat claude-sonnet-5-6",
        "invoke_agent shop",
    ]
    assert {span.parent.span_id for span in children} == {root.context.span_id}
    assert (children[0].attributes["error.type"], root.attributes["gen_ai.conversation.id"]) == ("529", "s")
    assert (
        sum(span.attributes.get("gen_ai.usage.output_tokens", 0) for span in children) == result.usage["output_tokens"]
    )
    assert ["PRIVATE" in span.to_json() for span in spans()] == [False, *[tracing == "content"] * 3, False]


async def test_the_command_line_exports_over_otlp(cli, provider, tmp_path, monkeypatch):
    names = []

    async def collect(request):
        export = ExportTraceServiceRequest.FromString(await request.read())
        names.extend(
            span.name for resource in export.resource_spans for scope in resource.scope_spans for span in scope.spans
        )
        return web.Response()

    (tmp_path / "night.toml").write_text("tracing = true")
    provider.script = ["ok"]
    async with RawTestServer(collect, host="127.0.0.1") as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.port}")
        await asyncio.to_thread(cli, "run", "night.toml", "-p", "go")
    assert names == ["chat claude-sonnet-5-6", "invoke_agent night"]


def test_heavy_packages_are_not_loaded_until_they_are_used():
    script = "import sys, reinlog; reinlog.Agent(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "reinlog.agent" in loaded
    assert not {"opentelemetry", "mcp", "jinja2", "PIL", "psycopg", "reinlog.insight"} & set(loaded)
