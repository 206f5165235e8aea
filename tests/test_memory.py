"""Memory as a store: items, spaces, filters, history and deletion."""

import asyncio
import json
import random
import subprocess
import sys
import time
import unicodedata
from datetime import datetime, timedelta

import pytest
from double.embeddings import vector_of
from helpers import found, stored_bytes, texts_in

from reinlog import ConfigError, Memory

WORDS = "áo quần giày mũ đỏ xanh vàng giao nhanh chậm red shirt ships late 红 衣 服".split()


async def test_an_item_comes_back_with_its_metadata(make_memory):
    memory = make_memory()
    item = {
        "id": 1,
        "text": "Giao đến 12 Lê Lợi",
        "speaker": "An",
        "session": 3,
        "time": "2027-01-02T09:00",
        "shop": "Huế",
    }
    assert await memory.add_many([item, {"text": "Something else"}]) == ["1", await memory.add("Something else")]
    (hit,) = await memory.search("le loi")
    assert (hit.id, hit.text, hit.kind, hit.score > 0) == ("1", item["text"], "turn", True)
    assert hit.metadata == {"speaker": "An", "session": 3, "time": "2027-01-02T09:00", "shop": "Huế"}
    assert hit.citation == "session 3, An, 2027-01-02"
    assert len(await texts_in(memory)) == 2


async def test_reading_an_empty_memory_finds_nothing_and_makes_no_store(make_memory, tmp_path):
    memory = make_memory(embedder="auto")
    assert (await memory.search("x"), await texts_in(memory), await memory.delete("a"), await memory.clear()) == (
        [],
        [],
        0,
        0,
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"text": " "}, "Item 2: its text is missing"),
        ("just text", "must be a dict"),
        ({"text": "x" * 100_001}, "add_files"),
        ({"text": "x", "time": "last week"}, "2027-01-02T09:00"),
        ({"text": "x", "kind": "note"}, "fact, turn, document"),
        ({"text": "x", "metadata": [1]}, "must be a dict"),
        ({"text": "x", "owner": object()}, "Item 2"),
        ({"text": "x", "id": "a\nb"}, "printable"),
        ({"text": "x", "id": "ữ" * 400}, "1,000 bytes"),
        ({"text": "x", "deep": json.loads("[" * 100 + "]" * 100)}, "nested more than 100"),
        ({"text": "x", "long": "x" * 100_000}, "metadata has over"),
        ({"text": "x", "vector": [float("nan")]}, "finite"),
        ({"text": "x", "vector": [1e300]}, "finite"),
        ({"text": "x", "vector": [1] * 16_001}, "up to 16,000"),
        ({"text": "x", "replaces": "nothing"}, "not in this memory"),
    ],
)
async def test_a_bad_item_is_named_and_nothing_is_added(bad, words, make_memory):
    memory = make_memory()
    with pytest.raises(ConfigError, match=words):
        await memory.add_many([{"text": "fine"}, bad])
    assert await texts_in(memory) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"namespace": ""},
        {"embedder": "bge"},
        {"vectors": "pinecone:x"},
        {"vectors": "chroma:http://me:pw@host"},
        {"api_key": "k"},
        {"recall_tokens": -1},
    ],
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Memory(**settings)


@pytest.mark.parametrize("query", ["?!", "the of and", "\ud800", "😀", '" OR 1=1 --', "a" * 50_000, "\0"])
async def test_any_text_is_a_query(query, make_memory):
    memory = make_memory()
    await memory.add_many([{"text": "plain words"}, {"text": "said \ud800 so", "speaker": "Bình"}, {"text": "..."}])
    assert await memory.search(query, only_relevant=True) == []


async def test_no_query_filter_or_id_crosses_a_namespace_or_a_user(make_memory):
    names = ["shop", "Shop", "shop%", "shop' OR ''='", "user:", "sh_p"]
    views = {
        (name, user): make_memory(name) if user == "shared" else make_memory(name).for_user(user)
        for name in names
        for user in ("shared", None, "None", "a", "a ")
    }
    for key, view in views.items():
        await view.add(f"secret {key}", id="same", mark=str(key), vector=[1, 2])
    for (name, user), view in views.items():
        for options in ({}, {"vector": [1, 2]}, {"where": {"$or": [{"mark": {"$ne": ""}}, {"namespace": "shop"}]}}):
            assert {hit.metadata["mark"] for hit in await view.search("secret", 100, **options)} == {
                str((name, user)),
                str((name, "shared")),
            }
        assert [hit.text for hit in await view.history("same")] == await texts_in(view) == [f"secret {(name, user)}"]
    for view in views.values():
        assert await view.delete("same") == 1


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"lang": "vi"}, "a"),
        ({"city": unicodedata.normalize("NFD", "Huế")}, "a"),
        ({"price": {"$gte": 5, "$lt": 20}}, "a"),
        ({"price": {"$ne": 5}}, "bc"),
        ({"tags": "sale"}, "ab"),
        ({"tags": {"$nin": ["new"]}}, "bc"),
        ({"$or": [{"lang": "vi"}, {"stock": True}]}, "ab"),
        ({"stock": 1}, "c"),
        ({"lang": {"$exists": False}, "kind": "fact"}, "c"),
        ({"time": {"$gt": datetime(2026, 6, 1)}}, "b"),
        ({'a."b': "odd"}, "c"),
        ({}, "abc"),
    ],
)
async def test_a_filter_selects_the_same_for_search_list_and_delete(where, expected, make_memory):
    memory = make_memory()
    await memory.add("item", id="a", lang="vi", price=5, tags=["sale", "new"], city="Huế", time="2026-01-01")
    await memory.search("item", where=where)  # so that the rest is caught up with
    await memory.add("item", id="b", lang="en", price=20.0, tags=["sale"], stock=True, time=datetime(2026, 7, 1))
    await memory.add("item", id="c", metadata={"price": "cheap", "stock": 1, 'a."b': "odd"})
    assert (
        sorted(await found(memory, "item", where=where))
        == [hit.id async for hit in memory.items(where=where)]
        == list(expected)
    )
    assert not where or await memory.delete(where=where) == len(expected)


@pytest.mark.parametrize(
    "where",
    [
        {"a": {"$gte": None}},
        {"a": {"$like": 1}},
        {"$or": []},
        {"$or": [{}]},
        {"$not": {}},
        "a=1",
        {"a": {"$in": 1}},
        {"a": object()},
    ],
)
async def test_a_wrong_filter_is_refused_and_deletes_nothing(where, make_memory):
    memory = make_memory()
    await memory.add("item", a=1)
    with pytest.raises(ConfigError, match="where"):
        await memory.delete(where=where)
    assert await texts_in(memory) == ["item"]


async def test_a_replaced_fact_is_not_found_but_stays_in_the_history(make_memory):
    memory = make_memory()
    first = await memory.add("Địa chỉ: Huế")
    assert await found(memory, "dia chi") == [first]
    second = await memory.add("Địa chỉ: Vinh", replaces=first)
    third = await memory.add("Địa chỉ: Huế", replaces=second)
    assert await memory.add("Địa chỉ: Huế", replaces=second) == third  # a retry
    assert await found(memory, "dia chi") == [third]
    assert [(hit.id, bool(hit.replaced_at)) for hit in await memory.history(first)] == [
        (first, True),
        (second, True),
        (third, False),
    ]

    copy = make_memory("copy")
    await copy.add_many([item async for item in memory.export()])
    assert [item async for item in copy.export()] == [item async for item in memory.export()]
    assert await found(copy, "dia chi") == [third]
    assert (await memory.delete(third), await memory.history(first)) == (3, [])


async def test_of_racing_replacements_one_wins(make_memory):
    await make_memory().add("size M", id="size")
    outcomes = await asyncio.gather(
        *(make_memory().add(f"size {n}", replaces="size") for n in range(6)), return_exceptions=True
    )
    assert sum(isinstance(outcome, ConfigError) for outcome in outcomes) == 5
    assert len(await texts_in(make_memory())) == 1


async def test_deletion_by_source_and_age_leaves_no_trace_in_the_files(make_memory):
    memory, old = make_memory(), datetime.now() - timedelta(days=40)
    await memory.add_many(
        [
            {"text": "marker-one", "source": "docs/a.md"},
            {"text": "stays", "source": "docs2/a.md"},
            {"text": "marker-two", "time": old},
        ]
    )
    with pytest.raises(ConfigError, match="clear"):
        await memory.delete()
    assert (await memory.delete([]), await memory.delete(source="docs"), await memory.delete(older_than="30d")) == (
        0,
        1,
        1,
    )
    assert await texts_in(memory) == ["stays"]
    assert b"marker-" not in stored_bytes()


async def test_composed_and_decomposed_text_give_the_same_results(make_memory):
    results = []
    for stored, asked in [("NFC", "NFC"), ("NFD", "NFC"), ("NFC", "NFD")]:
        memory = make_memory(stored + asked, "openai:text-embedding-3-small")
        await memory.add_many(
            [
                {"text": unicodedata.normalize(stored, text), "speaker": unicodedata.normalize(stored, "Hoà")}
                for text in ("đổi trả hàng", "đợi trà", "tiền")
            ]
        )
        results.append(
            [
                (hit.id, hit.text, round(hit.score, 2))
                for hit in await memory.search(unicodedata.normalize(asked, "Hoà đổi trả"))
            ]
        )
    assert results[0] == results[1] == results[2]
    assert results[0][0][1] == "đổi trả hàng"


@pytest.mark.parametrize("seed", range(8))
async def test_a_cache_that_catches_up_ranks_as_a_new_one_does(seed, make_memory, monkeypatch):
    monkeypatch.setattr("reinlog.memory.shelf.changes._MOST_REMOVALS_KEPT", 12)
    rng, writer, reader, expected = random.Random(seed), make_memory(), make_memory(), {}
    for _ in range(40):
        if expected and rng.random() < 0.3:
            gone = rng.sample(sorted(expected), min(3, len(expected)))
            await writer.delete(gone)
            expected = {key: text for key, text in expected.items() if key not in gone}
        for _ in range(rng.randrange(4)):
            key, text = str(rng.randrange(40)), " ".join(rng.choices(WORDS, k=rng.randrange(1, 7)))
            extra = rng.choice(
                [{}, {"session": rng.randrange(2), "speaker": "An"}, {"replaces": key} if key in expected else {}]
            )
            expected[await writer.add(text, id=key, vector=vector_of(text), odd=int(key) % 2, **extra)] = text
        query = " ".join(rng.choices(WORDS, k=2))
        options = {"vector": vector_of(query), "where": rng.choice([None, {"odd": 1}])}
        async with Memory(namespace="shop") as fresh:
            ours, theirs = [await memory.search(query, 100, **options) for memory in (reader, fresh)]
        assert {hit.id: hit.score for hit in ours} == pytest.approx({hit.id: hit.score for hit in theirs}, abs=1e-5)
        assert {hit.id: hit.text for hit in ours} == {
            key: text for key, text in expected.items() if int(key) % 2 or not options["where"]
        }


async def test_a_large_space_is_searched_by_codes_and_across_blocks(make_memory, monkeypatch):
    monkeypatch.setattr("reinlog.memory.search.index.EXACT_UP_TO", 1000)
    memory, texts = make_memory(), {n: f"topic{n} subject{n % 7}" for n in range(0, 70_000, 50)}
    await memory.add_many(
        {"id": n, "text": texts.get(n, "filler"), "n": n % 300, "vector": vector_of(texts[n]) if n in texts else None}
        for n in range(70_000)
    )
    for n in (50, 65_500, 65_550, 69_950):
        assert await found(memory, f"topic{n}", 1) == await found(memory, "", 1, vector=vector_of(texts[n])) == [str(n)]
        assert await found(memory, "", 1, vector=vector_of(texts[n]), where={"n": {"$in": [n % 300, 0]}}) == [str(n)]
        await memory.delete(str(n))
        assert str(n) not in await found(memory, f"topic{n}", vector=vector_of(texts[n]))


WRITER = """
import asyncio, itertools, sys
from reinlog import Memory

async def main(name):
    memory, last = Memory(namespace="shop", embedder="none"), None
    for n in itertools.count():
        await memory.add_many([{"id": f"{name}-{n}-{k}", "text": f"word{name}x{n}"} for k in range(3)])
        last = await memory.add(f"version {n}", writer=name, replaces=last)
        print(n, flush=True)

asyncio.run(main(sys.argv[1]))
"""


async def test_killed_writers_lose_no_acknowledged_write_and_leave_no_half(make_memory):
    rng, memory, acknowledged = random.Random(0), make_memory(), {}
    for turn in range(4):
        writers = {
            f"{turn}w{n}": subprocess.Popen([sys.executable, "-c", WRITER, f"{turn}w{n}"], stdout=subprocess.PIPE)
            for n in range(3)
        }
        for name, writer in writers.items():
            with writer:
                first = writer.stdout.readline()
                assert len(await memory.search(f"word{name}x0")) == 3  # seen from another process at once
                time.sleep(rng.random() / 20)
                writer.kill()
                acknowledged[name] = len((first + writer.stdout.read()).split())
    ids = {hit.id async for hit in memory.items()}
    for name, count in acknowledged.items():
        assert {f"{name}-{n}-{k}" for n in range(count) for k in range(3)} <= ids
        assert sum(one.startswith(f"{name}-") for one in ids) % 3 == 0
        assert await texts_in(memory, where={"writer": name}) in ([f"version {count - 1}"], [f"version {count}"])


async def test_a_deletion_by_another_process_is_seen_by_the_next_search(make_memory, cli):
    memory = make_memory("default")
    await memory.add("đổi trả", id="a")
    assert await found(memory, "doi tra") == ["a"]
    assert json.loads(cli("memory", "search", "doi", "--json").stdout)[0]["text"] == "đổi trả"
    assert cli("memory", "forget", "a").stdout == "Deleted 1 item.\n"
    assert await found(memory, "doi tra") == []
    assert cli("memory", "forget", "a").returncode == 1


async def test_a_tone_mark_after_a_line_break_stays_apart_from_its_escape(make_memory):
    memory, note = make_memory(), "a\n\u0303"
    await memory.add("áo", id="1", note=note)
    assert [hit.metadata for hit in await memory.search("ao", where={"note": note})] == [{"note": note}]


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"$or": [{"a": n} for n in range(1001)]}, "over 1,000 conditions"),
        ({"a": {"$in": ["x" * 1000] * 5000}}, "larger than 4 MB"),
        (json.loads('{"$and": [' * 51 + "{}" + "]}" * 51), "nested more than 100"),
    ],
)
async def test_a_filter_has_limits(where, words, make_memory):
    with pytest.raises(ConfigError, match=words):
        await make_memory().search("x", where=where)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_all_users_of_one_namespace_at_once(kind, new_store, make_memory, monkeypatch):
    monkeypatch.setattr("reinlog.memory.shelf.sql._PAGE", 2)
    store = new_store(kind)
    memory, other, watcher = (make_memory(name, store=store) for name in ("shop", "other", "shop"))
    for view in [view for one in ("a", "b", None) for view in (memory.for_user(one), other.for_user(one))] + [memory]:
        await view.add_many({"id": name, "text": "áo", "source": name} for name in "xyz")
    owners = [item.get("user", "shared") async for item in memory.export(all_users=True)]
    assert owners == [owner for owner in ("a", "b", "", "shared") for _ in range(3)]
    assert len(await found(watcher.for_user("b"), "ao", 9)) == 6
    assert (await memory.delete("x", all_users=True), await memory.delete(source="y", all_users=True)) == (4, 4)
    assert await found(watcher.for_user("b"), "ao", 9) == ["z", "z"]
    assert (await memory.clear(all_users=True), await memory.users(), await other.clear(all_users=True)) == (4, [], 9)
    with pytest.raises(ConfigError, match="not both"):
        await memory.for_user("a").clear(all_users=True)
