"""Stores that earlier releases wrote open whole, and their sessions go on. `stores/write.py` made them."""

import base64
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import redis
from double import use
from helpers import found, text_of
from services import find
from stores.write import refunds, shop

from reinlog.insight.export import from_file
from reinlog.insight.replay import replay
from reinlog.journal.schema import FORMAT_VERSION

STORES = Path(__file__).parent / "stores"
pytestmark = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
in_sql = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
in_each = pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"])


@pytest.fixture
def restored(version, kind, new_store, monkeypatch):
    folder = STORES / str(version)
    monkeypatch.setenv("REINLOG_STORE", location := new_store(kind))
    if kind == "sqlite":
        shutil.copy(folder / "journal.db", location)
    elif kind == "postgres":
        command = [find("psql"), "--set", "ON_ERROR_STOP=1", "--file", folder / "postgres.sql", location]
        subprocess.run(command, check=True, capture_output=True)
    else:
        with redis.Redis.from_url(location) as client:
            for key, dump in json.loads((folder / "redis.json").read_text()).items():
                client.restore(key, 0, base64.b64decode(dump))


@in_each
async def test_its_sessions_go_on(restored, provider, cli):
    refunds.clear()
    assert json.loads(cli("analyze", "chat", "--json").stdout)["total_cost_usd"] > 0
    assert "reader" in cli("cost", "--by", "agent").stdout
    async with shop(provider, remembers=False) as agent:
        provider.script = [use("ReadResult", call_id="log", offset=38_000), "Vâng."]
        result = await agent.run("Còn gì nữa?", session_id="chat", user="u42")
        assert (result.result, "hết bộ nhớ" in result.tool_calls[0].output) == ("Vâng.", True)
        assert all(words in text_of(provider.requests[0]) for words in ("12 Lê Lợi", "image/png", "Gọi trước khi giao"))

        provider.script = ["Another answer."]
        assert (await agent.run(session_id="fork", user="u42")).result == "Another answer."
        assert [step.state for step in (await agent.run(session_id="plan")).plan] == ["completed"]

        provider.script = ["Xong."]
        await agent.approve("waiting")
        assert (await agent.run(session_id="waiting")).result == "Xong."

        provider.script = [use("refund", order_id="B2")]
        assert (await agent.run("Again.", session_id="unknown")).subtype == "requires_action"
    assert refunds == ["A17"]


@in_sql
async def test_its_memory_is_found_and_goes_with_its_session(restored, provider):
    async with shop(provider, remembers=True) as agent:
        assert await found(agent.memory, "doi tra", 1) == ["policy"]
        private = agent.memory.for_user("u42")
        assert "Lê Lợi" in (await private.search("giao den le loi"))[0].text
        for session_id in ("chat", "fork"):
            await agent.delete(session_id)
        assert [hit async for hit in private.items()] == []


@in_sql
async def test_its_server_records_are_served(restored, provider, stopped_server):
    provider.script, server = ["Tạm biệt."], await stopped_server.start()
    (session,) = [one async for one in server.api.sessions.list()]
    assert [(one.name, one.status) async for one in server.api.deployments.list()] == [("yearly", "paused")]
    assert "Tạm biệt." in repr(await server.turn(session.id, "Hẹn gặp lại."))
    assert "Chào bạn." in text_of(provider.requests[-1])


async def test_its_export_replays(version, provider):
    async with shop(provider, remembers=True) as agent:
        assert await replay(from_file(STORES / str(version) / "chat.jsonl"), agent.setup, ignore_prompt=True) is None
