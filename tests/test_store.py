import asyncio
import resource
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from double import use
from helpers import lookup

from reinlog import StoreError, tool


def sql(statement, path="journal.db"):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


async def test_a_stale_owner_calls_neither_a_tool_nor_the_model(make_agent, provider):
    ran = []

    def taken_over(body):
        sql("UPDATE sessions SET epoch = epoch + 1")
        return use("act")

    result = await make_agent(taken_over, tools=[tool(lambda: ran.append(1), name="act")], store="journal.db").run("go")
    assert ("taken over" in result.errors[0], ran, len(provider.requests)) == (True, [], 1)


async def test_a_lock_held_elsewhere_is_waited_for_without_blocking_the_loop(make_agent):
    agent = make_agent("a", "b", store="journal.db")
    await agent.run("go")
    with closing(sqlite3.connect("journal.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        running = asyncio.create_task(agent.run("go"))
        await asyncio.sleep(0.1)
        assert not running.done()
    assert (await running).result == "b"


async def test_the_log_is_checkpointed_while_sessions_run(make_agent, monkeypatch):
    monkeypatch.setattr("reinlog.journal.database._COMMITS_PER_CHECKPOINT", 20)
    agent = make_agent(lambda body: "ok", store="journal.db")
    for _ in range(30):
        await asyncio.gather(*(agent.run("go") for _ in range(5)))
    assert Path("journal.db-wal").stat().st_size < 2_000_000
    assert sql("SELECT count(*) FROM sessions WHERE status = 'success'") == [(150,)]


def test_processes_that_start_at_once_share_one_new_store_and_one_session():
    script = """import reinlog, reinlog.testing
agent = reinlog.Agent(reinlog.testing.ScriptedModel(lambda request: "ok"), store="new/journal.db")
for n in range(10):
    assert agent.run_sync("go", session_id="s").subtype == "success"
"""
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert sql("SELECT turns FROM sessions", "new/journal.db") == [(40,)]
    assert list(Path("new/journal.db-owners").iterdir()) == []


BAD_STORES = {
    "damaged or is not a reinlog store": lambda: Path("journal.db").write_text("my notes " * 100),
    "another program's database": lambda: sql("CREATE TABLE orders (id)"),
    "newer than this reinlog's": lambda: [sql("PRAGMA user_version = 99")],
}


@pytest.mark.parametrize("words", BAD_STORES)
async def test_a_file_that_is_not_our_store_is_refused_and_left_alone(words, make_agent, provider):
    BAD_STORES[words]()
    before = Path("journal.db").read_bytes()
    with pytest.raises(StoreError, match=words):
        await make_agent(store="journal.db").run("go")
    assert (Path("journal.db").read_bytes(), provider.requests) == (before, [])


@pytest.mark.parametrize("limit", [150_000, 230_000, 400_000])
def test_a_full_disk_gives_one_message_and_loses_nothing(limit, cli, provider, tmp_path):
    (tmp_path / "big.txt").write_text("".join(f"line {n} of the file\n" for n in range(20_000)))
    provider.script = lambda body: (
        use("Read", file_path="big.txt", offset=len(body["messages"]), limit=300)
        if len(body["messages"]) < 40
        else "ok"
    )

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    full = cli("run", "-p", "go", "--tools", "Read", "--session-id", "s", "-q", preexec_fn=fill_disk)
    assert (full.returncode, len(full.stderr.splitlines()), "disk may be full" in full.stderr) == (1, 1, True)
    assert cli("run", "--resume", "s").stdout == "ok\n"
    assert len(provider.requests) <= 22


@pytest.mark.parametrize(("location", "file"), [("sqlite:///a.db", "a.db"), ("runs/", "runs/journal.db"), ("~/b", "b")])
async def test_a_store_is_named_by_a_path_a_url_or_the_environment(location, file, make_agent, monkeypatch):
    monkeypatch.setenv("REINLOG_STORE", location)
    await make_agent(use("lookup", key="a"), "ok", tools=[lookup]).run("go")
    assert sql("SELECT turns FROM sessions", file) == [(2,)]


def test_an_agent_that_was_used_before_a_fork_works_in_each_child():
    script = """import multiprocessing, reinlog
from reinlog.testing import ScriptedModel, call
def act() -> None: ...
agent = reinlog.Agent(ScriptedModel(lambda r: "ok" if "tool_result" in str(r["messages"][-1]) else call("act")), tools=[act])
def work(n):
    return agent.run_sync("go", session_id="s").subtype
work(0)
with multiprocessing.get_context("fork").Pool(3) as pool:
    assert pool.map(work, range(6)) + [work(0)] == ["success"] * 7
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert sql("SELECT turns FROM sessions", ".reinlog/journal.db") == [(16,)]
