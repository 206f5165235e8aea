"""One contract for every place of vectors: the store itself, a real Chroma server, and both products in a folder."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from double.embeddings import vector_of
from helpers import REMOTE, found, free_port, serving, texts_in

from reinlog import ConfigError, EmbeddingError, StoreError
from reinlog.memory.vectors.client import Client
from reinlog.memory.vectors.protocol import read_place

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


@contextmanager
def chroma_server(folder, port):
    command = [
        Path(sys.executable).with_name("chroma"),
        "run",
        "--path",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "ANONYMIZED_TELEMETRY": "False"}
    with serving(command, port, env=environment, stdout=subprocess.DEVNULL) as server:
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.fixture(scope="module")
def chroma_url(tmp_path_factory):
    with chroma_server(tmp_path_factory.mktemp("chroma"), free_port()) as url:
        yield url


@pytest.fixture(params=["chroma server", "chroma folder", "qdrant folder"])
def outside(request):
    product, how = request.param.split()
    return f"{product}:{request.getfixturevalue('chroma_url') if how == 'server' else 'vectors'}"


@pytest.fixture(autouse=True)
def always_ask_for_the_nearest(monkeypatch):
    monkeypatch.setattr("reinlog.memory.search.searcher._SHORTLIST", 1)
    monkeypatch.setattr("reinlog.memory.search.index.EXACT_UP_TO", 0)


async def ask(place, work):
    client = Client.share(read_place(place))
    try:
        return await client.call(work)
    finally:
        await client.release()


async def held(place, memory):
    """How many vectors the database has for the memory's own space."""
    head = await memory.engine.shelf.head(memory.space)
    name = f"reinlog-{head.recorded.id}-{head.recorded.generation}"
    return len(await ask(place, lambda vectors: vectors.nearest(name, head.key, vector_of("x"), 1000)))


async def test_the_protocol(outside):
    name, big = f"test-{os.urandom(4).hex()}", 1 << 40

    def work(vectors):
        vectors.remove(name, [1])
        yield vectors.nearest(name, 1, [1, 0], 5)
        vectors.put(name, [1, 2, big], [1, 1, 2], [[1, 0], [0.6, 0.8], [1, 0]])
        yield vectors.nearest(name, 1, [1, 0], 5), vectors.nearest(name, 2, [0, 1], 5)
        vectors.put(name, [1], [1], [[-1, 0]])
        yield vectors.nearest(name, 1, [1, 0], 1)
        vectors.remove(name, [2, 99])
        yield vectors.nearest(name, 1, [1, 0], 5)
        vectors.drop(name)
        vectors.drop(name)
        yield vectors.nearest(name, 1, [1, 0], 5)

    assert await ask(outside, lambda vectors: list(work(vectors))) == [[], ([1, 2], [big]), [2], [1], []]


async def behaves(memory, other):
    await memory.add_many(
        [{"id": n, "text": f"thing{n}", "odd": n % 2} for n in range(40)] + [{"id": "dog", "text": "dog"}]
    )
    await other.add_many([{"id": "theirs", "text": "puppy"}])
    assert await found(memory, "puppy", 1) == ["dog"]
    assert all(int(one) % 2 for one in await found(memory, "puppy", 3, where={"odd": 1}))
    await memory.add("car", id="car", replaces="dog")
    assert (await found(memory, "automobile", 1), "dog" in await found(memory, "puppy")) == (["car"], False)
    await memory.delete("car")
    assert "car" not in await found(memory, "automobile")


async def test_memory_with_vectors_in_the_store(make_memory):
    await behaves(make_memory(embedder=REMOTE), make_memory("other", REMOTE))
    assert len(await texts_in(make_memory(embedder=REMOTE))) == 40


async def test_memory_with_vectors_outside(outside, make_memory):
    memory = make_memory(embedder=REMOTE, vectors=outside)
    await behaves(memory, make_memory("other", REMOTE))
    assert await held(outside, memory) == 40


async def test_vectors_move_out_and_back_with_no_new_embedding(outside, make_memory, provider):
    await make_memory(embedder=REMOTE).add_many([{"text": f"thing{n}"} for n in range(9)])
    moved = make_memory(embedder=REMOTE, vectors=outside)
    with pytest.raises(ConfigError, match="reembed --vectors"):
        await moved.search("x")
    assert (await moved.reembed(), await held(outside, moved)) == (0, 9)
    await make_memory(embedder=REMOTE, vectors="sqlite").reembed()
    assert (await held(outside, moved), len(provider.embeddings.requests)) == (0, 1)


async def test_deleting_a_session_deletes_its_vectors(outside, make_memory, make_agent):
    memory = make_memory(embedder=REMOTE, vectors=outside)
    agent = make_agent("Noted.", memory=memory)
    await agent.run("I have a dog", session_id="s", user="u")
    assert await held(outside, memory.for_user("u")) == 2
    await agent.delete("s")
    assert await held(outside, memory.for_user("u")) == 0


async def test_a_write_while_the_server_is_down_is_kept_and_sent_later(make_memory, make_agent, tmp_path):
    port = free_port()
    memory = make_memory(embedder=REMOTE, vectors=f"chroma:http://127.0.0.1:{port}")
    with pytest.raises(StoreError, match="is saved"):
        await memory.add_many([{"text": f"thing{n}"} for n in range(40)] + [{"id": "dog", "text": "dog"}])
    agent = make_agent("ok", memory=memory)
    assert (await agent.run("dog", session_id="s")).subtype == "success"
    (recalled,) = [event for event in await agent.history("s") if event.type == "recalled"]
    assert '"dog"' in recalled.text and "words alone" in recalled.problem
    with chroma_server(tmp_path, port):
        assert await found(memory, "puppy", 1) == ["dog"]


async def test_a_chroma_collection_is_imported(chroma_url, make_memory, cli):
    from reinlog.memory.vectors.chroma import Chroma

    chroma = Chroma(read_place(f"chroma:{chroma_url}"), None)
    source = chroma._client.create_collection("faq", embedding_function=None)
    texts = [f"thing{n}" for n in range(1100)]
    source.add(texts, list(map(vector_of, texts)), [{"source": "faq.md", "time": 5, "kind": "mine"}] * 1100, texts)
    source.add(["bare"], [vector_of("x")])
    chroma.close()
    for _ in range(2):
        done = cli("memory", "import", chroma_url, "--collection", "faq", "--keep-vectors", "--embedder", "none")
        assert done.stdout == "Imported 1,100 items, and left out 1 without text.\n"
    memory = make_memory("default")
    (hit,) = await memory.search(limit=1, vector=vector_of("thing1050"))
    assert (hit.id, hit.metadata, len(await texts_in(memory))) == (
        "faq/thing1050",
        {"source": "faq.md", "time": 5, "kind": "mine"},
        1100,
    )
    assert "does not exist" in cli("memory", "import", chroma_url, "--collection", "nope").stderr


async def test_a_run_does_not_wait_for_a_database_that_hangs(make_memory, make_agent, monkeypatch):
    monkeypatch.setattr("reinlog.memory.options.Options.patience", 0.2)
    monkeypatch.setattr(Client, "call", lambda *_: asyncio.Event().wait())
    memory = make_memory(embedder=REMOTE, vectors="qdrant:vectors")
    assert (await make_agent("Noted.", memory=memory).run("I have a dog", user="u")).subtype == "success"
    assert await texts_in(memory.for_user("u")) == ["I have a dog", "Noted."]


async def test_long_vectors_are_sent_in_requests_that_a_server_takes(make_memory, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        "reinlog.memory.vectors.qdrant.Qdrant.put", lambda *sent: sizes.append(len(json.dumps(sent[-1])))
    )
    vectors = np.random.default_rng(0).normal(size=(400, 3072))
    await make_memory(vectors="qdrant:vectors").add_many(
        {"text": str(n), "vector": one} for n, one in enumerate(vectors)
    )
    assert (len(sizes), max(sizes) < 16 << 20) == (3, True)


async def test_an_interrupted_switch_of_embedder_leaves_no_old_vectors_behind(make_memory, provider):
    await (memory := make_memory(embedder=REMOTE, vectors="qdrant:vectors")).add("dog")
    provider.embeddings.faults = [None, 401]
    with pytest.raises(EmbeddingError):
        await make_memory(embedder="openai:text-embedding-3-large").reembed()
    assert await ask(memory.options.vectors, lambda vectors: vectors._client.get_collections().collections) == []


async def test_pgvector_gives_only_a_large_space_a_graph(new_store, postgres_server, make_memory, monkeypatch):
    monkeypatch.setattr("reinlog.memory.vectors.pgvector._EXACT_UP_TO", 30)
    memory = make_memory(store=(url := new_store("postgres")))
    graphs = "SELECT indexrelid FROM pg_index WHERE indisvalid AND pg_get_indexdef(indexrelid) LIKE '%hnsw%'"

    async def graphs_after(view, numbers):
        await view.add_many({"id": n, "text": "x", "vector": vector_of(str(n))} for n in numbers)
        return postgres_server.run(graphs, url)

    assert await graphs_after(memory.for_user("u"), range(20)) == await graphs_after(memory, range(20)) == []
    built = await graphs_after(memory, range(20, 40))
    assert built == await graphs_after(memory, [40])
    postgres_server.run(f"UPDATE pg_index SET indisvalid = false WHERE indexrelid = {built[0][0]}", url)  # interrupted
    assert len(await graphs_after(memory, [41])) == 1
    assert await found(memory, "", 1, vector=vector_of("41")) == ["41"]
