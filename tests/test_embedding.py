"""Embedders: their cost, their faults, and never mixing two."""

import json

import pytest
from helpers import REMOTE, found, texts_in

from reinlog import ConfigError, EmbeddingError, Memory

OTHER = "openai:text-embedding-3-large"


async def test_texts_are_batched_embedded_once_and_billed(make_memory, provider, cli):
    memory, items = make_memory(embedder=REMOTE), [{"id": n, "text": f"thing{n}"} for n in range(200)]
    await memory.add_many([*items, {"id": "dog", "text": "dog"}, {"text": "ớ " * 40_000}])
    assert len(provider.embeddings.requests) == 3
    await make_memory(embedder=REMOTE).add_many([item | {"seen": True} for item in items])
    assert await found(memory, "puppy", 1) == await found(memory, "puppy", 1) == ["dog"]
    assert len(provider.embeddings.requests) == 4
    report = json.loads(cli("cost", "--json").stdout)
    assert (report["total_cost_usd"], report["total"]["unconfirmed_cost_usd"]) == (
        pytest.approx(float(provider.meter.bill)),
        0,
    )


@pytest.mark.parametrize("reports_usage", [True, False])
async def test_the_cap_holds_and_what_was_added_before_it_stays(reports_usage, make_memory, provider, quick_retries):
    provider.meter.bytes_per_token, provider.embeddings.reports_usage, provider.embeddings.faults = (
        1,
        reports_usage,
        ["drop", 529],
    )
    memory = make_memory(embedder=REMOTE, max_budget_usd=0.001)
    with pytest.raises(EmbeddingError, match="max_budget_usd"):
        await memory.add_many([{"text": f"{n} " + "字" * 30} for n in range(2000)])
    assert 0.0005 < provider.meter.bill <= 0.001
    assert 0 < len(await texts_in(memory)) < 2000


def test_a_cap_needs_a_price(make_memory):
    with pytest.raises(ConfigError, match="prices="):
        make_memory(embedder="openai:house-model", max_budget_usd=1)
    assert make_memory(embedder="openai:house-model", max_budget_usd=1, prices={"house-model": {"input": 0.1}})


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (401, "api_key"),
        (404, "model name"),
        ({"data": []}, "0 vectors"),
        ({"error": {"message": "no quota", "code": 402}}, "no quota"),
    ],
)
async def test_a_failure_is_named_without_the_key(fault, words, make_memory, provider):
    provider.embeddings.faults = [fault]
    with pytest.raises(EmbeddingError, match=words) as raised:
        await make_memory(embedder=REMOTE, api_key="sk-marker-123").add("text")
    assert "marker" not in str(raised.value)


async def test_a_store_refuses_a_second_embedder_until_it_is_embedded_anew(make_memory, provider):
    old, new = make_memory(embedder=REMOTE), make_memory("other", OTHER)
    await old.add_many([{"id": "dog", "text": "dog"}, {"id": "car", "text": "car"}])
    await old.for_user("u").add("bird")
    assert await found(old, "puppy", 1) == ["dog"]
    for attempt in (new.add("x"), new.search("x"), make_memory(embedder="auto").search("x")):
        with pytest.raises(ConfigError, match="reinlog memory reembed"):
            await attempt
    with pytest.raises(ConfigError, match="64 numbers"):
        await old.add("x", vector=[1, 2])

    provider.embeddings.faults = [401]
    with pytest.raises(EmbeddingError):
        await new.reembed()
    assert await found(old, "automobile", 1) == ["car"]
    provider.embeddings.faults = [None, None, 401]
    with pytest.raises(EmbeddingError):
        await new.reembed()
    assert (await new.reembed(), await new.reembed()) == (1, 0)
    assert await found(make_memory(embedder=OTHER), "puppy", 1) == ["dog"]
    with pytest.raises(ConfigError, match="large"):
        await old.search("dog")


async def test_the_command_switches_to_the_local_model_and_the_store_then_says_which(make_memory, cli, local_embedder):
    await make_memory().add_many([{"id": "cat", "text": "Con mèo đang ngủ"}, {"text": "Giá xăng tăng"}])
    assert cli("memory", "reembed", "--embedder", local_embedder).stdout == "Embedded 2 items.\n"
    async with Memory(namespace="shop") as memory:
        assert await found(memory, "a sleeping kitten", 1) == ["cat"]


async def test_a_folder_that_is_no_model_is_refused(make_memory, tmp_path):
    with pytest.raises(ConfigError, match=r"config\.json"):
        await make_memory(embedder=f"local:{tmp_path}").add("text")
