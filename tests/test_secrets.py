"""A marker is planted as each kind of secret. Everything is run, and all that it leaves is searched."""

import asyncio
import base64
import json
import signal
import sys
import urllib.request
from pathlib import Path

import pytest
from aiohttp import web
from double import Refuse, use
from helpers import ROOT, free_port, result_count, text_of
from served import KEY
from services import PASSWORD

VARIABLES = [
    *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY", "CHROMA_API_KEY", "QDRANT_API_KEY"),
    *("TEMPORAL_API_KEY", "PGPASSWORD"),
]
KINDS = [*VARIABLES, *"login query header fallback listed dotenv http mcp_env embedder collector".split()]
MARKERS = {kind: f"planted-{kind}-7f3a" for kind in KINDS}
MARKERS |= {"server": KEY, "webhook": base64.b64encode(b"planted-webhook-secret-7f3a").decode()}
CODE = """
from pathlib import Path

def everything():
    return Path("all.txt").read_text()

def tell() -> dict:
    "Return it."
    return {"settings": everything()}

def fail() -> str:
    "Raise it."
    raise RuntimeError(everything())

def guard(input_data, tool_use_id, context):
    raise RuntimeError(everything())

def add(input_data, tool_use_id, context):
    return {"systemMessage": everything(), "hookSpecificOutput": {"additionalContext": everything()}}

def check(attempt):
    return attempt.number > 1 or everything()
"""
AGENT = """
base_url = "http://me:{login}@127.0.0.1:{port}/v1/messages?api_key={query}"
headers = {{ X-Gateway-Token = "{header}" }}
fallback = [{{ model = "openai:claude-sonnet-5-6", base_url = "http://127.0.0.1:{port}", api_key = "{fallback}" }}]
secrets = ["{listed}"]
tools = ["code.py:tell", "code.py:fail", "Read", "Grep", "Glob", "Bash", "Http"]
check = "code.py:check"
workspace = "."
tracing = "content"
http_hosts = {{ "127.0.0.1:{collector_port}" = {{ headers = {{ Authorization = "Bearer {http}", X-Other = "${{SAVED}}" }} }} }}
mcp_servers.own = {{ command = {python}, args = [{mcp_server}], env = {{ OWN_TOKEN = "{mcp_env}" }} }}
hooks.PreToolUse = [{{ matcher = "Glob", hooks = ["code.py:guard"] }}]
hooks.PostToolUse = [{{ matcher = "tell", hooks = ["code.py:add"] }}]
memory = {{ store = "memory.db", embedder = "openai:text-embedding-3-small", base_url = "http://127.0.0.1:{port}", api_key = "{embedder}" }}
"""


@pytest.fixture
async def collector():
    """Takes traces and webhooks, and answers a GET with its own headers."""
    received = []

    async def handle(request):
        received.append(await request.read())
        return web.Response(text=str(dict(request.headers)) if request.method == "GET" else "")

    await (runner := web.ServerRunner(web.Server(handle))).setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    yield port, received
    await runner.cleanup()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_no_secret_is_left_anywhere(kind, cli, provider, collector, stopped_server, new_store, monkeypatch):
    (port, received), store = collector, new_store(kind)
    markers = MARKERS | ({"store": PASSWORD} if kind == "postgres" else {})
    everything = " ".join(markers.values())
    environment = {name: markers[name] for name in VARIABLES} | {
        "REINLOG_STORE": store,
        "REINLOG_API_KEY": KEY,
        "REINLOG_WEBHOOK_SECRET": markers["webhook"],
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{markers['collector']}",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    paths = {"python": json.dumps(sys.executable), "mcp_server": json.dumps(str(ROOT / "tests/mcp_server.py"))}
    planted = {
        "all.txt": everything,
        ".env": f"SAVED={markers['dotenv']}",
        "code.py": CODE,
        "agent.toml": AGENT.format(port=provider.port, collector_port=port, **markers, **paths),
    }
    for name, text in planted.items():
        Path(name).write_text(text)
    calls = [
        *(use("tell"), use("fail"), use("Read", file_path="all.txt"), use("Glob", pattern="*")),
        *(use("Grep", pattern="planted", output_mode="content"), use("mcp__own__environment")),
        *(use("Bash", command="env; cat .env all.txt agent.toml"), use("Http", url=f"http://127.0.0.1:{port}/")),
    ]

    def script(body):
        if "Refuse me" in text_of(body) or "tools" not in body:
            return Refuse(500 if provider.paths[-1].startswith("/v1/messages") else 401, everything)
        return "Done." if result_count(body) else calls

    provider.script, found = script, {}

    async def command(*words, code=0):
        done = await asyncio.to_thread(cli, *words)
        found[" ".join(words)] = done.stdout + done.stderr
        assert done.returncode == code, found[" ".join(words)]

    await command("run", "agent.toml", "--session-id", "s", "--user", "u", "-p", f"Go. {everything}")
    assert found.copy().popitem()[1].count("[redacted]") and result_count(provider.requests[-1]) == len(calls)
    await command("run", "agent.toml", "-p", "Refuse me", "--output-format", "stream-json", code=1)
    await command("doctor", code=1)
    await command("deny", "s", "--reason", "no", code=2)
    await command("show", "s", "--full")
    await command("show", "s", "--audit")
    await command("analyze", "s", "--html", "report.html")
    await command("export", "s")
    await command("replay", "s")
    await command("memory", "export", "--all-users", "--agent", "agent.toml")
    await command("migrate", store, "copy.db")

    server = stopped_server
    server.environment = environment
    await server.start("agent.toml", "--webhook", f"http://127.0.0.1:{port}/hook")
    for prompt in (f"Go. {everything}", "Refuse me"):
        session = await server.session(agent="agent_agent")
        found[f"stream of {prompt[:2]}"] = repr([await server.turn(session, prompt), await server.events(session)])
    found["agents"] = repr([agent async for agent in server.api.agents.list()])
    found["sessions"] = repr([one async for one in server.api.sessions.list()])
    metrics = urllib.request.Request(f"{server.url}/metrics", headers={"x-api-key": KEY})
    with urllib.request.urlopen(metrics) as response:
        found["metrics"] = response.read().decode()
    await server.stop(signal.SIGTERM)
    await command("export", session)

    assert any(b"execute_tool" in body for body in received)
    found |= {"traces and webhooks": repr(received), "the model": text_of(provider.requests), "output": server.said}
    files = (path for path in Path().rglob("*") if path.is_file() and path.name not in planted)
    found |= {str(path): path.read_bytes().decode("latin-1") for path in files}
    leaks = {place[:40]: [name for name, marker in markers.items() if marker in text] for place, text in found.items()}
    assert {place: names for place, names in leaks.items() if names} == {}
