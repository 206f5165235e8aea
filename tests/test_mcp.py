import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from double import use
from helpers import free_port, is_running, last_message, serving, until, use_tools

from reinlog import Agent, ConfigError, load_agent
from reinlog.testing import ScriptedModel, call
from reinlog.tools.declaration import legal_name

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
OWN = {"own": {"command": SERVER[0], "args": SERVER[1:]}}


async def test_the_mcp_projects_reference_server_from_the_usual_json(provider):
    servers = {"time": {"command": sys.executable, "args": ["-m", "mcp_server_time", "--local-timezone", "UTC"]}}
    Path("mcp.json").write_text("\ufeff" + json.dumps({"mcpServers": servers}))
    Path("a.toml").write_text('mcpServers = "mcp.json"')
    convert = {"source_timezone": "UTC", "time": "02:14", "target_timezone": "Asia/Ho_Chi_Minh"}
    turn = [
        use("mcp__time__convert_time", **convert),
        use("mcp__time__get_current_time", timezone="Mars"),
        use("mcp__time__convert_time"),
    ]
    provider.script = [turn, "done"]
    async with load_agent("a.toml", base_url=provider.url, api_key="dummy") as agent:
        made = (await agent.run("go")).tool_calls
    assert ([one.status for one in made], "T09:14:00+07:00" in made[0].output) == (["ok", "error", "invalid"], True)


async def test_names_become_legal_and_rules_know_the_real_ones(make_agent, provider, monkeypatch):
    monkeypatch.setenv("OTHER_PASSWORD", "MARKER-inherited")
    add, long_1, long_2 = (
        legal_name(f"mcp__own__{name}") for name in ("orders.add", "long" * 20 + "1", "long" * 20 + "2")
    )
    turn = [
        use(add, a=1, b=2),
        use(add, a=13, b=0),
        use(long_1),
        use(long_2),
        use("mcp__own__environment"),
        use("mcp__own__chart"),
    ]
    servers = {"own": OWN["own"] | {"env": {"SHOP_TOKEN": "MARKER-given"}}}
    agent = make_agent(turn, "done", mcp_servers=servers, permissions={"deny": ["mcp__own__orders.add(a:13)"]})
    made = (await agent.run("go")).tool_calls
    assert [one.output for one in made[:4]] == ["3", "Denied: deny rule mcp__own__orders.add(a:13)", "1", "2"]
    assert "'SHOP_TOKEN': '[redacted]'" in made[4].output
    assert ("MARKER" in last_message(provider), "image/png" in last_message(provider)) == (False, True)
    assert add == "mcp__own__orders_add_" + add[-8:] == legal_name("mcp__own__orders.add")


async def test_a_server_that_dies_fails_the_open_call_and_is_started_again():
    async def kill_while_idle() -> None:
        pid = int(json.dumps(model.requests[-1]["messages"][-1]["content"][0]["content"]).split()[0][1:])
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not is_running(pid))

    turns = [call("mcp__own__die"), call("mcp__own__environment"), call("kill_while_idle"), call("mcp__own__chart")]
    model = ScriptedModel([*turns, "done"])
    async with Agent(model, tools=[kill_while_idle], mcp_servers=OWN) as agent:
        assert [made.status for made in (await agent.run("go")).tool_calls] == ["unknown", "ok", "ok", "ok"]


@pytest.mark.parametrize("ending", ["asyncio.run(agent.aclose())", "", "os.kill(os.getpid(), 9)"])
async def test_no_process_is_left_behind(ending):
    script = f"""import asyncio, os, reinlog, reinlog.testing as t
agent = reinlog.Agent(t.ScriptedModel([t.call("mcp__own__pids"), "ok"]), mcp_servers={OWN})
async def main():
    print((await agent.run("go")).tool_calls[0].output, flush=True)
    {ending.replace("asyncio.run", "await ")}
asyncio.run(main())"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (len(done.stdout.split()), done.stderr) == (2, "")
    await until(lambda: not any(map(is_running, done.stdout.split())))


async def test_streamable_http_with_headers_and_a_restart():
    port = free_port()
    servers = {
        "own": {
            "type": "http",
            "url": f"http://127.0.0.1:{port}/mcp",
            "headers": {"Authorization": "Bearer MARKER-token"},
        }
    }
    script = [
        call("mcp__own__environment"),
        call("mcp__own__die"),
        call("mcp__own__chart"),
        "down",
        call("mcp__own__chart"),
        "up",
    ]
    async with Agent(ScriptedModel(script), mcp_servers=servers) as agent:
        with serving([*SERVER, str(port)], port, stderr=subprocess.DEVNULL):
            made = (await agent.run("go")).tool_calls
        assert [one.status for one in made] == ["ok", "unknown", "error"]
        assert "'authorization': 'Bearer [redacted]'" in made[0].output
        with serving([*SERVER, str(port)], port, stderr=subprocess.DEVNULL):
            assert (await agent.run("go")).tool_calls[0].status == "ok"


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ({"command": "no-such-program"}, "cannot start no-such-program"),
        (
            {"command": "sh", "args": ["-c", "echo bad key $MY_KEY >&2"], "env": {"MY_KEY": "MARKER-key"}},
            r"bad key \[redacted\]",
        ),
        ({"url": "http://127.0.0.1:PORT/mcp"}, "Cannot connect to the MCP server x"),
        ({}, "either a command or"),
        ({"type": "sse", "url": "http://127.0.0.1:PORT"}, "'sse'"),
    ],
)
async def test_a_server_that_cannot_start_is_a_wrong_setting(server, words):
    with pytest.raises(ConfigError, match=words):
        await use_tools([], mcp_servers={"x": json.loads(json.dumps(server).replace("PORT", str(free_port())))})


def raw(*settings):
    return {"command": sys.executable, "args": [str(Path(__file__).with_name("raw_mcp_server.py")), *settings]}


@contextmanager
def raw_over(path):
    """Over stdio, or over HTTP at a path."""
    if not path:
        yield raw()
        return
    port = free_port()
    with serving([sys.executable, *raw(f"port={port}")["args"]], port, stderr=subprocess.DEVNULL):
        yield {"url": f"http://127.0.0.1:{port}{path}"}


async def ask_raw(server, **arguments):
    return (await use_tools([call("mcp__raw__t0", **arguments)], mcp_servers={"raw": server})).tool_calls[0]


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
async def test_every_page_of_tools_is_listed_in_every_version(version):
    result = await use_tools([call("mcp__raw__t119")], mcp_servers={"raw": raw("tools=120", f"version={version}")})
    assert result.tool_calls[0].output == "x"


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("tools=5001", "over 5,000 tools"),
        ("endless=1", "1,000 pages"),
        ("version=1999", "1999"),
        ("schema=7", "did not list"),
    ],
)
async def test_a_list_of_tools_that_cannot_be_used(setting, words):
    with pytest.raises(ConfigError, match=words):
        await use_tools([], mcp_servers={"raw": raw(setting)})


@pytest.mark.parametrize("path", ["", "/json", "/events"])
async def test_a_large_result_arrives_and_one_past_the_limit_has_an_unknown_outcome(path, monkeypatch):
    monkeypatch.setattr("reinlog.tools.mcp_connection.MAX_MESSAGE_BYTES", 3 << 20)
    with raw_over(path) as server:
        assert [(await ask_raw(server, bytes=size << 20)).status for size in (2, 4)] == ["ok", "unknown"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ({"answer": {"result": {"content": [{"type": "text", "text": "Paid, but not in the promised shape."}]}}}, "ok"),
        ({"answer": {"result": {"content": [{"type": "image", "data": "a", "mimeType": "image/png"}]}}}, "ok"),
        ({"answer": {"result": {"content": 7}}}, "unknown"),
        ({"answer": {"neither": 1}}, "unknown"),
        ({"answer": {"error": {"code": -32602, "message": "No such order."}}}, "error"),
        ({"status": 504}, "unknown"),
        ({"status": 429}, "error"),
    ],
)
async def test_a_call_that_may_have_been_made_is_never_reported_as_failed(arguments, status):
    with raw_over("/json") as server:
        assert (await ask_raw(server, **arguments)).status == status


async def test_a_refused_token_is_named_by_its_status():
    with raw_over("/locked") as server, pytest.raises(ConfigError, match="HTTP 401"):
        await ask_raw(server)


async def test_a_key_among_the_arguments_is_redacted():
    server = {
        "command": "sh",
        "args": ["-c", 'echo "bad $1 $2" >&2', "--api-key", "MARKER-key", "--token=MARKER-token"],
    }
    with pytest.raises(ConfigError, match=r"bad \[redacted\] --token=\[redacted\]"):
        await ask_raw(server)
