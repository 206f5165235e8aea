"""Long journals, shared folders, and things that are deleted under a session."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import pytest
from double import use
from served import KEY, TOOLSET, custom, eventually, logged_in, message, refused, text
from test_server_sessions import INTERRUPT

from reinlog import Agent
from reinlog.server.api import transcripts
from reinlog.server.app import listening
from reinlog.server.options import Options
from reinlog.server.services import Services
from reinlog.testing import ScriptedModel


@pytest.fixture
def in_process(stopped_server, monkeypatch):
    for name, value in stopped_server.environment.items():
        monkeypatch.setenv(name, value)

    @asynccontextmanager
    async def serving(**options):
        async with aclosing(Services(Options(**options))) as services:
            await services.open()
            await services.keys.set_up(KEY)
            async with listening(services, "127.0.0.1", stopped_server.port):
                yield stopped_server, services

    return serving


@pytest.mark.parametrize("stretch", [1, 7])
async def test_pages_and_streams_from_bookmarks_equal_one_reading_from_the_start(
    stretch, in_process, provider, monkeypatch
):
    provider.script = [[use("Glob", pattern=f"{n}*"), use("look", key=str(n))] for n in range(3)] + ["Done."]
    async with in_process() as (server, _):
        events = await server.turn(session := await server.session(TOOLSET, custom("look")), "go")
        monkeypatch.setattr(transcripts, "STRETCH", stretch)
        while calls := getattr(events[-1].stop_reason, "event_ids", None):
            result = {"type": "user.custom_tool_result", "custom_tool_use_id": calls[0], "content": text("seen")}
            events += await server.turn(session, result)
        for limit in (3, 1000):
            assert await server.events(session, limit=limit) == events
            assert await server.events(session, limit=limit, order="desc") == events[::-1]
        for at in range(0, len(events) - 1, 4):
            headers = {"last-event-id": events[at].id}
            async with await server.api.sessions.events.stream(session, extra_headers=headers) as stream:
                assert [await anext(stream) for _ in events[at + 1 :]] == events[at + 1 :]


async def test_the_console_does_not_show_a_deleted_session_in_place_of_its_namesake(in_process):
    async with in_process() as (server, _), logged_in(server) as (http, _):
        for words in ("The first.", "The second."):
            async with Agent(ScriptedModel([words])) as agent:
                await agent.run("go", session_id="s")
                for page in ("", "/live?after=2"):
                    async with asyncio.timeout(10), http.get(f"/sessions/s{page}") as reply:
                        assert (await reply.content.readuntil(words.encode())).endswith(words.encode())
                assert ("first" in await (await http.get("/sessions/s")).text()) == ("first" in words)
                await agent.delete("s")


async def test_the_sweep_removes_only_the_workspaces_of_its_own_store(in_process, provider):
    provider.script = [use("Write", file_path="kept.txt", content="x"), "ok"]
    async with in_process(store="a.db") as (server, _):
        await server.turn(session := await server.session(TOOLSET), "go")
    async with in_process(store="b.db") as (_, services):
        await services.sessions.sweep()
    assert Path(f"workspaces/{session}/kept.txt").exists()
    async with in_process(store="a.db") as (_, services):
        await services.store.delete(session)
        await services.sessions.sweep()
    assert list(Path("workspaces").rglob("sesn_*")) == []


async def test_a_session_can_be_stopped_and_deleted_whatever_happens_to_its_environment(in_process, provider):
    provider.script = [use("Bash", command="true")]
    async with in_process() as (server, services):
        environment = (await server.api.environments.create(name="e", config={"type": "self_hosted"})).id
        session = await server.session(TOOLSET, environment=environment, initial_events=[message("go")])
        await eventually(lambda: server.events(session, types=["agent.tool_use"]))
        async with refused(409, "is running"):
            await server.api.environments.delete(environment)
        await services.records.remove(environment)  # as when a session starts during its deletion
        async with refused(400, "has been deleted"):
            await server.send(session, "again")
        assert "has been deleted" in str(await server.turn(session, INTERRUPT))
        await server.settled(session)
        await server.api.sessions.delete(session)
