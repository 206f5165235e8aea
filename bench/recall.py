"""How well memory finds things, through its public interface. Needs ../shared/data/recall/.

    python bench/recall.py [--embedder none] [--store URL]

"Recalled" is what a run would be shown. Unrelated messages are everyday chat and questions about other things.
"""

import argparse
import asyncio
import json
import tempfile
import tomllib
from collections import defaultdict
from itertools import chain
from pathlib import Path
from statistics import mean

from reinlog import Memory
from reinlog.text import plain

HERE = Path(__file__).resolve().parent
DATA = HERE.parent.parent / "shared/data/recall"
SETS = {"locomo": 10} | {f"xquad-{name}": 1 for name in ("en", "vi", "zh", "vi-nodiacritics", "vi-en")}
MESSAGES = tomllib.loads((HERE / "shop_messages.toml").read_text())
RECALLED = 6


def load(name, part):
    return [json.loads(line) for line in (DATA / name / f"{part}.jsonl").read_text().splitlines()]


def groups(name):
    """Each group's items and queries."""
    grouped = defaultdict(lambda: ([], []))
    for place, part in enumerate(("corpus", "queries")):
        for record in load(name, part):
            grouped[record["group"]][place].append(record)
    return grouped.items()


def found(query, hits):
    return len({hit.id for hit in hits} & set(query["relevant"])) / len(query["relevant"])


def bare(text):
    return plain(text.lower())


def elsewhere(name):
    """Messages that have nothing to do with a set, in its questions' language."""
    language = "zh" if "zh" in name else "vi" if "vi" in name else "en"
    texts = MESSAGES["unrelated"][language]
    if language == "en":
        texts = texts + [query["text"] for query in load("xquad-en" if name == "locomo" else "locomo", "queries")[::4]]
    texts = texts + [text for text in MESSAGES["related"] if language == "vi" and plain(text) != text]
    return list(map(bare, texts)) if "nodia" in name else texts


def recall_cases(name):
    """Items, related queries, unrelated messages and near misses. Those are about XQuAD articles that are left out."""
    if name == "locomo":
        return [(*group, elsewhere(name), []) for _, group in groups(name)]
    kept = {item["id"]: item for item in load(name, "corpus") if int(item["id"][1:].partition("p")[0]) % 2}
    queries = load(name, "queries")
    misses = [query["text"] for query in queries if query["relevant"][0] not in kept]
    return [
        (list(kept.values()), [query for query in queries if query["relevant"][0] in kept], elsewhere(name), misses)
    ]


async def shop_case(memory, spell):
    await memory.add_files(HERE.parent / "examples/orders/knowledge")
    items = [hit async for hit in memory.items()]
    related = [
        {"text": spell(text), "relevant": [next(hit.id for hit in items if clue in hit.text)]}
        for text, clue in MESSAGES["related"].items()
    ]
    unrelated = [
        *chain(*MESSAGES["unrelated"].values()),
        *(query["text"] for query in load("xquad-vi", "queries")[::8]),
    ]
    return related, list(map(spell, unrelated)), []


async def judge(memory, related, *others):
    """What is found without and with the test of relevance; and for each other message, whether nothing is."""
    shares = [
        [found(q, await memory.search(q["text"], RECALLED, only_relevant=only)) for q in related] for only in (0, 1)
    ]
    return shares + [[not await memory.search(text, only_relevant=True) for text in texts] for texts in others]


def report(name, judged):
    columns = [list(chain(*parts)) for parts in zip(*judged, strict=True)]
    print(f"| {name} | {' | '.join(f'{100 * mean(column):.1f}' if column else '-' for column in columns)} |")


async def main(folder, embedder):
    print("| set | recall |\n|---|---|")
    for name, depth in SETS.items():
        shares = []
        for group, (items, queries) in groups(name):
            async with Memory(folder, f"{name}/{group}", embedder=embedder) as memory:
                await memory.add_many(items)
                shares += [found(query, await memory.search(query["text"], depth)) for query in queries]
        print(f"| {name}, at {depth} | {100 * mean(shares):.1f} |")
    print(f"\n| set | related: in the best {RECALLED} | recalled | unrelated: silent | near misses: silent |")
    print("|---|---|---|---|---|")
    for name in SETS:
        judged = []
        for number, (items, *messages) in enumerate(recall_cases(name)):
            async with Memory(folder, f"{name}/{number}", embedder=embedder) as memory:
                await memory.add_many(items)
                judged.append(await judge(memory, *messages))
        report(name, judged)
    async with Memory(folder, "shop", embedder=embedder) as memory:
        for name, spell in (("the shop", str), ("the shop, without diacritics", bare)):
            report(name, [await judge(memory, *await shop_case(memory, spell))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", default="auto")
    parser.add_argument("--store", help="an empty Postgres database")
    with tempfile.TemporaryDirectory() as scratch:
        options = parser.parse_args()
        asyncio.run(main(options.store or scratch, options.embedder))
