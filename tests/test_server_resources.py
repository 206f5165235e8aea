import asyncio
import re
import signal
from datetime import timedelta
from pathlib import Path

import aiohttp
import pytest
from helpers import stored_bytes
from served import KEY, MODEL, TOOLSET, budget, custom, message, refused, text


async def test_agents_have_versions_and_a_session_keeps_its_own(server, provider):
    agents = server.api.agents
    first = await agents.create(
        name="Trợ lý",
        model={"id": MODEL, "effort": "low"},
        system="One.",
        tools=[TOOLSET],
        metadata={"a": "1", "b": "2"},
    )
    session = await server.session(agent=first.id)
    second = await agents.update(first.id, version=1, system="Two.", metadata={"a": None})
    assert (second.version, second.metadata, second.tools, second.model.effort.type) == (
        2,
        {"b": "2"},
        first.tools,
        "low",
    )
    assert (await agents.update(first.id, system="Two.")).version == 2
    async with refused(409, "at version 2"):
        await agents.update(first.id, version=1, system="Late.")
    assert [one.system async for one in agents.versions.list(first.id, limit=1)] == ["Two.", "One."]
    assert (await agents.retrieve(first.id, version=1)).system == "One."

    overridden = {"type": "agent_with_overrides", "id": first.id, "system": "Three.", "tools": []}
    provider.script = lambda body: "ok"
    for session_id in (session, await server.session(agent=first.id), await server.session(agent=overridden)):
        await server.turn(session_id, "hi")
    assert [(body["system"][0]["text"], "tools" in body) for body in provider.requests] == [
        ("One.", True),
        ("Two.", True),
        ("Three.", False),
    ]
    assert provider.requests[0]["output_config"] == {"effort": "low"}

    assert (await agents.archive(first.id)).archived_at
    assert [len((await agents.list(include_archived=both)).data) for both in (False, True)] == [0, 1]
    async with refused(400, "archived"):
        await server.session(agent=first.id)
    assert (await server.turn(session, "still here"))[-1].stop_reason.type == "end_turn"


async def test_of_racing_updates_to_one_version_only_one_wins(server):
    agent = await server.api.agents.create(name="a", model=MODEL)
    updates = (server.api.agents.update(agent.id, version=1, system=str(n)) for n in range(8))
    results = await asyncio.gather(*updates, return_exceptions=True)
    assert sorted(getattr(result, "status_code", 200) for result in results) == [200] + [409] * 7


async def test_environments(server):
    environments = server.api.environments
    limited = {"type": "cloud", "networking": {"type": "limited", "allowed_hosts": ["a.example"]}}
    made = await environments.create(name="one", config=limited, description="d")
    changed = await environments.update(made.id, name="two", config={"type": "cloud"}, metadata={"k": "v"})
    assert (changed.name, changed.description, changed.config) == ("two", "d", made.config)
    assert await environments.retrieve(made.id) == changed
    await environments.archive(made.id)
    assert [one.id async for one in environments.list()] == ["env_default"]
    async with refused(400, "archived"):
        await server.session(environment=made.id)
    await environments.delete(made.id)
    async with refused(404, "no environment"):
        await environments.retrieve(made.id)


async def test_sessions_are_listed_in_pages_both_ways_and_filtered(server):
    sessions, agent = server.api.sessions, await server.api.agents.create(name="a", model=MODEL)
    ids = [await server.session(agent=agent.id, title=str(n)) for n in range(5)]
    other = await server.session()

    async def listed(**query):
        return [one.id async for one in sessions.list(limit=2, **query)]

    assert (await listed(), await listed(agent_id=agent.id, order="asc")) == ([other, *ids[::-1]], ids)
    first = await sessions.list(limit=2)
    await server.session()  # which must not shift the pages
    second = await first.get_next_page()
    assert (first.prev_page, [one.id for one in second.data]) == (None, [ids[3], ids[2]])
    assert [one.id for one in (await sessions.list(limit=2, page=second.prev_page)).data] == [other, ids[4]]
    assert await listed(agent_id=agent.id, agent_version=2) == await listed(statuses=["running"]) == []
    newest = (await sessions.retrieve(ids[4])).created_at
    assert await listed(agent_id=agent.id, created_at_gt=newest) == []
    assert await listed(agent_id=agent.id, created_at_lt=newest + timedelta(seconds=1)) == ids[::-1]

    assert (await sessions.update(ids[0], title="renamed", metadata={"k": "v"})).title == "renamed"
    assert (await sessions.archive(ids[0])).status == "terminated"
    assert (ids[0] in await listed(), await listed(statuses=["terminated"])) == (False, [ids[0]])
    async with refused(400, "archived"):
        await server.send(ids[0], "hello?")


def with_tool(**config):
    return {"tools": [TOOLSET | {"configs": [config]}]}


def with_server(url):
    return {
        "mcp_servers": [{"type": "url", "name": "m", "url": url}],
        "tools": [{"type": "mcp_toolset", "mcp_server_name": "m"}],
    }


async def test_what_is_not_supported_or_not_safe_is_refused_by_name(server):
    api, session = server.api, await server.session()
    agent = (await api.sessions.retrieve(session)).agent.id
    for definition, words in [
        (with_tool(name="web_search"), "web_search"),
        (with_tool(name="bash", permission_policy={"type": "auto"}), "auto"),
        (with_tool(name="web_fetch", max_content_tokens=5), "max_content_tokens"),
        ({"skills": [{"type": "anthropic", "skill_id": "xlsx"}]}, "skills"),
        ({"multiagent": {"type": "coordinator", "agents": [agent]}}, "multiagent"),
        ({"execution_identity": {"type": "aws_role", "role_arn": "x"}}, "execution_identity"),
        ({"model": {"id": MODEL, "speed": "fast"}}, "speed"),
        ({"model": "local:some/repo"}, "operator"),
        ({"workspace_id": "w"}, "workspace_id"),
        ({"extra_body": {"base_url": "http://127.0.0.1:1"}}, "base_url"),
        ({"extra_body": {"host_commands": ["id"]}}, "host_commands"),
        ({"extra_body": {"tools": ["tools.py:run"]}}, "tools"),
        ({"mcp_servers": [{"type": "stdio", "name": "m", "command": "id"}]}, "stdio"),
        ({"mcp_servers": with_server("https://a.example")["mcp_servers"]}, "mcp_toolset"),
        (with_server(server.url), "public"),
        (with_server(f"http://2130706433:{server.port}"), "public"),
        (with_server("file:///x"), "http"),
        ({"tools": [custom("bash")]}, "built-in"),
        ({"tools": [custom("a"), custom("a")]}, "two tools"),
        ({"tools": [custom("a", input_schema={"type": "object", "$ref": server.url})]}, "never fetched"),
        ({"metadata": {str(n): "v" for n in range(17)}}, "16 keys"),
    ]:
        async with refused(400, words):
            await api.agents.create(**{"name": "a", "model": MODEL} | definition)
    for settings, words in [
        ({"resources": [{"type": "file", "file_id": "f"}]}, "resources"),
        ({"vault_ids": ["v"]}, "vault_ids"),
        ({"async_tools": {"type": "enabled"}}, "async_tools"),
        ({"initial_events": [{"type": "user.define_outcome"}]}, "define_outcome"),
        ({"definition": {"model": "openai:house-model"}, "budget": budget(100)}, "price"),
    ]:
        async with refused(400, words):
            await server.session(**settings)
    for event, words in [
        ({"type": "system.message", "content": text("x")}, "system.message"),
        ({"type": "user.message", "content": [{"type": "image", "source": {"type": "url", "url": server.url}}]}, "url"),
        ({"type": "user.message", "content": [{"type": "image", "source": {"type": "base64", "data": "?"}}]}, "base64"),
        (message(" "), "empty"),
        ({"type": "user.tool_confirmation", "tool_use_id": "x", "result": "allow"}, "not waiting"),
        ({"type": "user.custom_tool_result", "custom_tool_use_id": "x"}, "not waiting"),
    ]:
        async with refused(400, words):
            await server.send(session, "All or nothing.", event)
    assert await server.events(session) == []
    async with refused(400, "packages"):
        await api.environments.create(name="e", config={"type": "cloud", "packages": {"pip": ["x"]}})
    async with refused(400, "memory_store_id"):
        await api.sessions.list(memory_store_id="m")
    async with refused(404, "/v1/vaults is not supported"):
        await api.vaults.list()


async def test_a_key_is_always_needed_and_bad_requests_get_quick_clear_answers(server):
    assert (await server.client_with(auth_token=KEY).beta.agents.list()).data == []
    async with refused(401):
        await server.client_with(api_key="wrong").beta.agents.list()
    async with aiohttp.ClientSession(server.url) as http:
        assert [(await http.get(path)).status for path in ("/health", "/metrics", "/v1/agents", "/v1/nothing")] == [
            200,
            401,
            401,
            401,
        ]
        http.headers["x-api-key"] = KEY
        for body in (b"{", b"\xff", b"[]", b'{"name": "\\ud800"}', b'{"skills": ' + b"[" * 100_000):
            assert (await http.post("/v1/agents", data=body)).status == 400
        for path in (
            "/v1/agents?limit=0",
            "/v1/agents?page=x",
            "/v1/sessions?created_at[gt]=soon",
            "/v1/environments/env_default?x=1",
        ):
            assert (await http.get(path)).status == 400
        assert (await http.get("/v1/sessions/%00%ff")).status == 404
        assert 'reinlog_http_requests_total{status="401"} 4' in await (await http.get("/metrics")).text()

        async def endless():
            for _ in range(40):
                yield b" " * (1 << 20)

        assert (await http.post("/v1/agents", data=endless())).status == 413
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(
        f"POST /v1/agents HTTP/1.1\r\nhost: x\r\nx-api-key: {KEY}\r\ncontent-length: 999999999\r\n\r\n".encode()
    )
    assert b" 413 " in await reader.readline()  # before any of the body has come
    writer.close()


async def test_without_a_key_one_is_made_shown_once_and_not_stored(stopped_server):
    server = stopped_server
    del server.environment["REINLOG_API_KEY"]
    key = re.search(r"once: (\S+)", (await server.start()).said)[1]
    assert await server.stop(signal.SIGTERM) == 0
    assert "once" not in (await server.start()).said and key.encode() not in stored_bytes()
    await server.client_with(api_key=key).beta.agents.list()
    await server.stop()
    assert key not in (await server.start("--new-key")).said and "once" in server.said
    async with refused(401):
        await server.client_with(api_key=key).beta.agents.list()


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("modle = 1", ["agent.toml"], "Did you mean 'model'"),
        ('[[schedules]]\ncron = "61 * * * *"\ntimezone = "UTC"\nprompt = "x"', ["agent.toml"], "Bad minute"),
        ('[[schedules]]\ncron = "0 2 * * *"\ntimezone = "Hanoi"\nprompt = "x"', ["agent.toml"], "not a time zone"),
        ('host_commands = ["id"]', ["--defaults", "agent.toml"], "cannot be a default"),
        ("", ["--webhook", "http://127.0.0.1:1"], "REINLOG_WEBHOOK_SECRET"),
        ("", ["agent.toml", "agent.toml"], "also named"),
    ],
)
def test_it_does_not_start_on_wrong_settings(content, flags, words, cli):
    Path("agent.toml").write_text(content)
    done = cli("serve", "--port", "0", *flags)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
