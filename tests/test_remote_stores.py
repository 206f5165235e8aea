"""What is particular to Postgres and to Redis, and moving between stores."""

import asyncio
import itertools
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import redis
from double import use
from helpers import difference, free_port, lookup, texts_in
from services import PASSWORD, Postgres, Redis

from reinlog import ConfigError, Memory, StoreError, tool
from reinlog.journal import open_store
from reinlog.journal.remote import Link

REMOTE = "openai:text-embedding-3-small"


async def test_a_run_waits_out_a_crash_of_postgres(make_agent):
    with Postgres() as server:
        done = []

        def restart() -> None:
            done.append(server.crash())
            asyncio.run_coroutine_threadsafe(asyncio.to_thread(server.start), loop)

        loop, agent = (
            asyncio.get_running_loop(),
            make_agent(use("restart"), "ok", tools=[restart], store=server.new_store()),
        )
        assert ((await agent.run("go", session_id="s")).result, len(done)) == ("ok", 1)
        await agent.aclose()


@pytest.mark.parametrize(
    ("change", "words"),
    [("UPDATE reinlog.format SET version = 99", "newer than this"), ("DROP TABLE reinlog.format", "another program's")],
)
async def test_a_schema_that_is_not_ours_is_refused(change, words, postgres_server, make_agent):
    await make_agent("ok", store=(url := postgres_server.new_store())).run("go")
    postgres_server.run(change, url)
    with pytest.raises(StoreError, match=words):
        await make_agent(store=url).run("go")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://a:{}@127.0.0.1:1/x",
        "postgresql://127.0.0.1:1/x?password={}",
        "redis://:{}@127.0.0.1:1",
        "redis://:{}@127.0.0.1:1?unknown=1",
        "redis://:a/{}@127.0.0.1:1",
        "postgres://a:b@{}@127.0.0.1:1/x",
    ],
)
def test_a_store_that_cannot_be_reached_gives_one_line_without_its_password(url, cli):
    failed = cli("sessions", "--store", url.format(PASSWORD))
    assert (failed.returncode, failed.stderr.count("\n"), PASSWORD in failed.stderr) == (2, 1, False)


@pytest.mark.parametrize("kind", ["postgres", "redis"])
async def test_a_stores_password_reaches_neither_the_model_nor_the_journal(kind, new_store, make_agent, provider):
    url = new_store(kind)
    agent = make_agent(use("leak"), "ok", tools=[tool(lambda: url, name="leak")], store=url)
    await agent.run("go", session_id="s")
    assert PASSWORD not in f"{provider.requests[-1]} {await agent.history('s')} {agent!r}"


@pytest.mark.parametrize("kind", ["postgres", "redis"])
def test_an_agent_that_was_used_before_a_fork_works_in_each_child(kind, new_store):
    script = f"""import multiprocessing, reinlog, reinlog.testing
agent = reinlog.Agent(reinlog.testing.ScriptedModel(lambda request: "ok"), store={new_store(kind)!r})
def work(n):
    return agent.run_sync("go", session_id="s").subtype
work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(work, range(4)) + [work(0)] == ["success"] * 5
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize("kind", ["postgres", "redis"])
async def test_tasks_that_first_use_a_store_together_connect_once(kind, new_store, monkeypatch):
    started, start = [], Link.start
    monkeypatch.setattr(Link, "start", lambda link, outcome: started.append(link) or start(link, outcome))
    store = open_store(new_store(kind))
    (impatient := asyncio.create_task(store.open())).get_loop().call_soon(impatient.cancel)
    await asyncio.gather(*(store.open() for _ in range(30)))
    await store.close()
    assert len(started) == 1


async def test_a_reader_that_finds_no_schema_does_not_fail_the_writer_beside_it(new_store):
    store = open_store(new_store("postgres"))
    assert await asyncio.gather(store.sessions(limit=1), store.open()) == [[], None]
    assert await store.with_mail() == []
    await store.close()


async def test_a_statement_that_fails_leaves_no_prompt_in_postgress_log(postgres_server, make_agent):
    agent = make_agent("ok", store=(url := postgres_server.new_store()))
    await agent.run("go")
    postgres_server.run("ALTER TABLE reinlog.events RENAME TO gone_away", url)
    postgres_server.run("CREATE VIEW reinlog.events AS SELECT DISTINCT * FROM reinlog.gone_away", url)
    with suppress(StoreError):
        await agent.run("my private prompt")
    log = postgres_server.log.read_text()
    assert ("INSERT INTO events" in log, "private prompt" in log) == (True, False)


@pytest.mark.parametrize("kind", [Postgres, Redis])
async def test_tls_works_and_checks_the_servers_certificate(kind, make_agent):
    with kind() as server:
        certificate, url = server.certify(), server.new_store()
        if kind is Postgres:
            server.run("ALTER SYSTEM SET ssl = on")
            server.stop()
            server.start()
            url += f"?sslmode=verify-full&sslrootcert={certificate}"
        else:
            files = {"cert-file": certificate, "key-file": certificate.with_suffix(".key"), "auth-clients": "no"}
            with redis.Redis.from_url(url) as client:
                for name, value in (files | {"port": (port := free_port())}).items():
                    client.config_set(f"tls-{name}", str(value))
            url = (
                url.replace("redis", "rediss", 1).replace(str(server.port), str(port)) + f"?ssl_ca_certs={certificate}"
            )
        agent = make_agent(use("read"), "ok", tools=[tool(lambda: "long " * 400_000, name="read")], store=url)
        assert (await agent.run("go")).result == "ok"
        await agent.aclose()
        with pytest.raises(StoreError, match="certificate"):
            await make_agent(store=url.replace("127.0.0.1", "localhost")).run("go")


async def test_redis_that_may_evict_is_refused_and_so_is_memory_in_it(make_agent, provider):
    with Redis("--maxmemory-policy", "allkeys-lru") as server:
        with pytest.raises(StoreError, match="is allkeys-lru"):
            await make_agent(store=server.new_store()).run("go")
        with pytest.raises(ConfigError, match="Redis holds only sessions"):
            await Memory(server.new_store(), embedder="none").add("a")
    assert provider.requests == []


async def test_redis_renews_a_time_to_live_on_use_and_never_counts_it_during_a_run(new_store, make_agent):
    with redis.Redis.from_url(url := new_store("redis")) as client:
        during = []

        def look() -> None:
            during.append(client.pttl("reinlog:events:s"))

        agent = make_agent("a", use("look"), "b", tools=[look], store=url, session_ttl="1h")
        await agent.run("go", session_id="s")
        first = client.pexpiretime("reinlog:events:s")
        await agent.run("again", session_id="s")
        assert (during, 0 < first < client.pexpiretime("reinlog:events:s")) == ([-1], True)
        await agent.delete("s")
        assert {key.split(b":")[1] for key in client.scan_iter()} == {b"format", b"last_key", b"days", b"spend"}


async def test_redis_that_has_lost_its_last_writes_stops_the_run(make_agent):
    with Redis("--appendonly", "no") as server, redis.Redis.from_url(url := server.new_store()) as client:

        def answer(body):
            if len(body["messages"]) == 1:
                client.save()
                return use("lookup", key="a")
            server.crash()
            server.start()
            return "ok"

        agent = make_agent(answer, tools=[lookup], store=url)
        assert "has lost events" in (await agent.run("go")).errors[0]
        await agent.aclose()


@pytest.mark.parametrize("exact_up_to", [10_000, 100])
async def test_pgvector_finds_the_nearest_in_its_own_namespace(exact_up_to, new_store, make_memory, monkeypatch):
    monkeypatch.setattr("reinlog.memory.vectors.pgvector._EXACT_UP_TO", exact_up_to)
    url, vectors = new_store("postgres"), np.random.default_rng(0).normal(size=(600, 16))
    for name in ("a", "b"):
        memory = make_memory(name, store=url)
        await memory.add_many({"text": f"{name}{n}", "id": str(n), "vector": v} for n, v in enumerate(vectors))
    await memory.delete("7")
    hits = [await make_memory("b", store=url).search("", vector=vectors[n], limit=1) for n in (3, 599, 7)]
    assert ([hit.text for hit in hits[0] + hits[1]], hits[2][0].text != "b7") == (["b3", "b599"], True)


@pytest.mark.parametrize(("old", "new"), [*itertools.permutations(["sqlite", "postgres", "redis"], 2)])
async def test_a_migrated_store_goes_on_where_the_original_stopped(
    old, new, new_store, cli, make_agent, make_memory, monkeypatch
):
    source, target, paid = new_store(old), new_store(new), []
    memories = {
        store: (store if "redis" not in (old, new) else source if old != "redis" else "m.db")
        for store in (source, target)
    }

    def agent_on(store, *script):
        tools = [
            tool(lambda: "long " * 20_000, name="read"),
            tool(lambda: paid.append(1), name="pay"),
            make_agent(name="helper"),
        ]
        memory = make_memory(store=memories[store], embedder=REMOTE)
        return make_agent(*script, tools=tools, permissions={"ask": ["pay"]}, store=store, memory=memory)

    agent = agent_on(source, "Noted.", use("read"), use("helper", prompt="look"), "seen", use("pay"), "Paid.")
    await agent.memory.add_many({"text": f"filler number {n}"} for n in range(250))
    await agent.run("I live at 12 Lê Lợi.", session_id="first", user="an")
    await agent.run("pay", session_id="s")
    await agent.approve("s")
    for _ in range(2):
        assert "Copied and verified: sessions 3," in cli("migrate", source, target).stdout
    assert cli("cost", "--json", "--store", target).stdout == cli("cost", "--json", "--store", source).stdout
    monkeypatch.setenv("REINLOG_STORE", target)
    moved = agent_on(target)
    assert ((await moved.run(session_id="s")).result, paid, await difference(moved)) == ("Paid.", [1], "")
    assert (await moved.memory.search("filler number 17"))[0].text == "filler number 17"
    assert await texts_in(moved.memory.for_user("an"))
    await moved.delete("first")
    assert await texts_in(moved.memory.for_user("an")) == []
    assert "one of the stores has been in use" in cli("migrate", source, target).stderr


async def test_migrate_refuses_a_target_with_other_sessions_and_a_source_that_is_missing(cli, make_agent):
    for name in ("a", "b"):
        await make_agent("ok", store=f"{name}.db").run("go", session_id=name)
    assert "already has other sessions" in cli("migrate", "a.db", "b.db").stderr
    assert "the same store" in cli("migrate", "a.db", "./a.db").stderr
    assert ("does not exist" in cli("migrate", "c.db", "d.db").stderr, Path("d.db").exists()) == (True, False)


@pytest.mark.parametrize("kind", [Postgres, Redis])
async def test_an_owner_is_seen_to_be_alive_again_after_its_server_restarts(kind):
    with kind() as server:
        store, other = open_store(url := server.new_store()), open_store(url)
        lease = await store.claim("s", user=None, agent=None, create=True, wait=0, on_mail=lambda: None)
        await asyncio.to_thread(server.stop)
        await asyncio.to_thread(server.start)
        async with asyncio.timeout(10):
            while (await other.session("s")).status != "running":
                await asyncio.sleep(0.05)
        await store.release(lease)
        assert (await other.session("s")).status == "interrupted"
        await asyncio.gather(store.close(), other.close())


async def test_a_session_whose_run_ended_in_an_outage_is_free_for_other_replicas_afterwards(make_agent):
    with Redis() as server:
        url = server.new_store()
        agent = make_agent(lambda body: server.stop() or "lost", store=url)
        assert "Cannot use the store" in (await agent.run("go", session_id="s")).errors[0]
        await asyncio.to_thread(server.start)
        await asyncio.sleep(1)  # the first replica shows that it is alive again
        other = make_agent("ok", store=url, busy_timeout=5)
        assert (await other.run(session_id="s")).result == "ok"
        await asyncio.gather(agent.aclose(), other.aclose())
