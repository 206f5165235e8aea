import asyncio
import time
from pathlib import Path

import pytest
from double import Say, use
from helpers import until
from test_store import sql

from reinlog import SessionBusyError, SessionError, ToolContext, tool

STORE = ".reinlog/journal.db"
fetch = tool(lambda key: f"MARKER-{key} " * 9000, name="fetch", read_only=True)


def on_disk():
    """Not for use while this process has the store open: closing the file would drop its locks."""
    return b"".join(path.read_bytes() for path in Path(".reinlog").glob("journal.db*") if path.is_file())


async def test_deleting_removes_only_what_no_other_session_uses_and_never_breaks_a_fork(make_agent, provider):
    script = [use("fetch", key="shared") | {"id": "c1"}, use("fetch", key="own"), "done"]
    agent = make_agent(*script, use("ReadResult", call_id="c1", offset=90_000), "ok", tools=[fetch])
    await agent.run("go", session_id="s")
    fork = await agent.fork("s", at=1)
    await agent.delete("s")
    with pytest.raises(SessionError):
        await agent.history("s")
    assert "MARKER-shared" in (await agent.run(session_id=fork)).tool_calls[1].output
    await agent.aclose()
    assert b"MARKER-own" not in on_disk()
    await agent.delete(fork)
    await agent.aclose()
    assert b"MARKER" not in on_disk()


async def test_a_fork_has_its_own_idempotency_keys_and_never_shares_a_waiting_call(make_agent):
    def key(context: ToolContext) -> str:
        return context.idempotency_key

    same_id = use("key") | {"id": "same"}
    agent = make_agent(same_id, "a", same_id, "b", tools=[key])
    first = await agent.run("go", session_id="s")
    assert (await agent.run(session_id=await agent.fork("s", at=0))).tool_calls[0].output != first.tool_calls[0].output
    await make_agent(use("key"), tools=[key], permissions={"ask": ["key"]}).run("go", session_id="w")
    with pytest.raises(SessionError, match="fork at step 0"):
        await agent.fork("w", at=1)


async def test_prune_keeps_new_running_and_waiting_sessions_and_the_cost_totals(cli, make_agent, provider):
    agent = make_agent(
        use("fetch", key="old"),
        "a",
        "b",
        use("fetch", key="ask"),
        Say("x", fault="stall"),
        tools=[fetch],
        permissions={"ask": ["fetch(key:ask)"]},
    )
    for name in ("old", "new", "waiting"):
        await agent.run("go", session_id=name)
    running = asyncio.create_task(agent.run("go", session_id="running"))
    await until(lambda: len(provider.requests) == 5)
    sql("UPDATE sessions SET updated_at = updated_at - 8 * 86400000 WHERE id != 'new'", STORE)
    totals = cli("cost", "--json").stdout
    assert cli("prune", "--older-than", "7d").stdout == "Deleted 1 session.\n"
    assert (sql("SELECT id FROM sessions ORDER BY key", STORE), sql("SELECT * FROM blobs", STORE)) == (
        [("new",), ("waiting",), ("running",)],
        [],
    )
    assert cli("cost", "--json").stdout == totals
    with pytest.raises(SessionBusyError):
        await agent.delete("running")
    assert [cli("prune", *words).returncode for words in (["waiting"], ["nothing"], [], ["--older-than", "7"])] == [
        0,
        2,
        2,
        2,
    ]
    await agent.cancel("running")
    await running


async def test_prune_gives_the_space_back(cli, make_agent):
    agent = make_agent(*(use("fetch", key=str(n)) for n in range(20)), "done", tools=[fetch])
    await agent.run("go")
    await agent.aclose()
    before = len(on_disk())
    cli("prune", "--older-than", "0s")
    assert len(on_disk()) < before / 10


async def test_a_time_to_live_is_renewed_by_use_and_then_ends_the_session(make_agent, provider):
    agent = make_agent(lambda body: "ok", session_ttl="1h")
    for name in ("s", "other"):
        await agent.run("first", session_id=name)
    await make_agent().run("kept", session_id="for ever")
    sql("UPDATE sessions SET expires_at = expires_at - 3000000", STORE)
    await agent.run("second", session_id="s")
    assert sql("SELECT expires_at FROM sessions WHERE id = 's'", STORE)[0][0] > (time.time() + 3500) * 1000
    sql("UPDATE sessions SET expires_at = expires_at - 3700000", STORE)
    await agent.run("third", session_id="s")
    assert (len(provider.requests[-1]["messages"]), sql("SELECT id FROM sessions ORDER BY key", STORE)) == (
        1,
        [("for ever",), ("s",)],
    )
