"""Memory's speed beside Chroma's, each in a folder and in this process. Prints medians.

    python bench/memory.py [query] [large] [million]

`query` needs ../shared/data/recall/. The other items are generated: 25 words from a Zipf vocabulary, and vectors of
384 numbers around 1,000 topics.
"""

import asyncio
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import chromadb
import numpy as np
from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2
from huggingface_hub import hf_hub_download
from insight import REINLOG, timed
from recall import SETS, groups

from reinlog import Memory

RNG = np.random.default_rng(0)
TOPICS = RNG.normal(size=(1000, 40)) @ (MIXING := RNG.normal(size=(40, 384)))
WORDS = np.array(["".join(letters) for letters in RNG.choice(list("abcdeghiklmnopqrstuvxy"), (50_000, 6))])
SHARES = 1 / np.arange(20, 20 + len(WORDS))


def chroma(folder, embed=None):
    client = chromadb.PersistentClient(str(folder), chromadb.Settings(anonymized_telemetry=False))
    return lambda name: client.create_collection(
        name, configuration={"hnsw": {"space": "cosine"}}, embedding_function=embed
    )


def chromas_embedder(folder):
    """Its default model, from Hugging Face rather than from its own bucket."""
    (files := folder / "onnx").mkdir()
    for name in (
        "onnx/model.onnx",
        "config.json",
        "special_tokens_map.json",
        "tokenizer_config.json",
        "tokenizer.json",
        "vocab.txt",
    ):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), files)
    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = folder
    return ONNXMiniLM_L6_V2(["CPUExecutionProvider"])


async def each(ask, questions, clock=time.perf_counter):
    """The median milliseconds, and the answers."""
    times, answers = [], []
    for question in questions:
        started = clock()
        answers.append(await answer if asyncio.iscoroutine(answer := ask(question)) else answer)
        times.append(clock() - started)
    return median(times) * 1000, answers


def row(title, ours, theirs=None, unit="ms"):
    figures = [f"{value:,.{2 if value < 100 else 0}f} {unit}" if value else "" for value in (ours, theirs)]
    ratio = f"{ours / theirs if unit == 'a second' else theirs / ours:.1f}x" if theirs else ""
    print(f"| {title} | {figures[0]} | {figures[1]} | {ratio} |", flush=True)


async def query(folder):
    embed = chromas_embedder(folder)
    create = chroma(folder / "chroma", embed)
    for name in list(SETS)[:3]:
        items, queries = next(iter(groups(name)))[1]
        texts, collection = [one["text"] for one in queries[:150]], create(name)
        embed.tokenizer.enable_padding(length=256)
        collection.add([item["id"] for item in items], documents=[item["text"] for item in items])
        async with Memory(folder, name) as memory:
            await memory.add_many(items)
            ours, _ = await each(lambda text: memory.search(text, 10), texts, time.process_time)
        for title in ("as Chroma ships", "with its padding to 256 tokens turned off"):
            embed.tokenizer.enable_padding(length=256 if "ships" in title else None)
            theirs, _ = await each(lambda text: collection.query(query_texts=[text]), texts, time.process_time)  # noqa: B023
            row(f"query CPU on {name}, {title}", ours, theirs)


def generate(count, words=25):
    texts = [
        " ".join(chosen) for chosen in WORDS[RNG.choice(len(WORDS), (count, words), p=SHARES / SHARES.sum())].tolist()
    ]
    vectors = TOPICS[RNG.integers(len(TOPICS), size=count)] + RNG.normal(size=(count, 40)) @ MIXING * 0.7
    vectors = (vectors + RNG.normal(size=(count, 384)) * 3).astype(np.float32)
    return texts, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


async def fill(memory, texts, vectors, first=0):
    items = [
        {"id": str(n), "text": text, "vector": vector, "shop": n % 100}
        for n, (text, vector) in enumerate(zip(texts, vectors, strict=True), first)
    ]
    started = time.perf_counter()
    await memory.add_many(items)
    return time.perf_counter() - started


def agreement(answers, asked, vectors):
    return 100 * mean(
        len({*map(int, ids)} & {*np.argsort(-vectors @ one)[:10]}) / 10 for ids, one in zip(answers, asked, strict=True)
    )


async def large(folder):
    (texts, vectors), (questions, asked) = generate(100_000), generate(100, 6)
    collection, started = chroma(folder / "chroma")("all"), time.perf_counter()
    for first in range(0, len(texts), 5000):
        numbers, part = range(first, first + 5000), slice(first, first + 5000)
        collection.add(list(map(str, numbers)), vectors[part], [{"shop": n % 100} for n in numbers], texts[part])
    their_rate = len(texts) / (time.perf_counter() - started)
    filtered, _ = await each(lambda vector: collection.query([vector], where={"shop": 7}), asked)
    whole, their_answers = await each(lambda vector: collection.query([vector])["ids"][0], asked)

    async with Memory(folder / "whole.db") as memory:
        row(
            "100,000 items: adding with ready vectors",
            len(texts) / await fill(memory, texts, vectors),
            their_rate,
            "a second",
        )
        ours, answers = await each(lambda vector: memory.search(limit=10, vector=vector), asked)
        row("a search of all by vector", ours, whole)
        found = agreement([[hit.id for hit in hits] for hits in answers], asked, vectors)
        print(
            f"| its share of the true nearest ten | {found:.1f}% | {agreement(their_answers, asked, vectors):.1f}% | |"
        )
        row(
            "the same with words too",
            (await each(lambda n: memory.search(questions[n], 10, vector=asked[n]), range(100)))[0],
        )
        row(
            "by vector, with a filter that 1% pass",
            (await each(lambda one: memory.search(limit=10, vector=one, where={"shop": 7}), asked))[0],
            filtered,
        )
        await memory.search("loads the model, and converts it if it is new")
    _, took, peak = timed([*REINLOG, "memory", "search", questions[0], "--store", folder / "whole.db"])
    print(f"| a cold `reinlog memory search` of all | {took:.2f} s, {peak} MB | | |")
    for shop in range(100):
        async with Memory(folder / "split.db", str(shop)) as memory:
            await fill(memory, texts[shop::100], vectors[shop::100])
    async with Memory(folder / "split.db", "7") as memory:
        row(
            "by vector, in a namespace of 1%",
            (await each(lambda vector: memory.search(limit=10, vector=vector), asked))[0],
            filtered,
        )
        row(
            "the same with words too",
            (await each(lambda n: memory.search(questions[n], 10, vector=asked[n]), range(100)))[0],
            filtered,
        )


async def million(folder):
    (questions, asked), parts, took = generate(50, 6), [], 0
    async with Memory(folder) as memory:
        for first in range(0, 1_000_000, 100_000):
            texts, vectors = generate(100_000)
            took += await fill(memory, texts, vectors, first)
            parts.append(vectors)
        row("1,000,000 items: adding with ready vectors", 1_000_000 / took, unit="a second")
        ours, answers = await each(lambda vector: memory.search(limit=10, vector=vector), asked)
        row("a search of all by vector", ours)
        found = agreement([[hit.id for hit in hits] for hits in answers], asked, np.concatenate(parts))
        print(f"| its share of the true nearest ten | {found:.1f}% | | |")
        row(
            "the same with words too",
            (await each(lambda n: memory.search(questions[n], 10, vector=asked[n]), range(50)))[0],
        )

        async def add_and_search(n):
            await memory.add(questions[n], vector=asked[n])
            await memory.search(questions[n], vector=asked[n])

        row("adding one and searching", (await each(add_and_search, range(50)))[0])
    _, took, peak = timed([*REINLOG, "memory", "search", questions[0], "--store", folder], repeats=1)
    print(f"| a cold `reinlog memory search` of all | {took:.2f} s, {peak} MB | | |")


if __name__ == "__main__":
    print("| | reinlog | Chroma | ratio |\n|---|---|---|---|")
    for part in (query, large, million):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                asyncio.run(part(Path(scratch)))
