"""Memory on large inputs, in SQLite and in Postgres. Prints one run of each command. Needs the tests' Postgres.

    python bench/documents.py [folder] [table] [users] [pgvector] [sqlite | postgres]

There is no embedder, whose time would hide the rest. `pgvector` adds ready vectors of 384 numbers.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from insight import HERE, REINLOG, timed
from memory import agreement, each, fill, generate

from reinlog import Memory

sys.path.insert(0, str(HERE.parent / "tests"))
from services import Postgres


def command(store, *arguments, expect=""):
    output, took, peak = timed([*REINLOG, "memory", *arguments, "--store", store, "--embedder", "none"], repeats=1)
    assert expect.encode() in output, output[:300]
    return f"{took:.2f} s, {peak} MB", output


def folder(scratch, store):
    (docs := scratch / "docs").mkdir()
    texts = generate(10_000, 240)[0]
    for number, text in enumerate(texts):
        (docs / f"{number}.md").write_text(f"# Số {number}\n## Một\n{text[:840]}\n## Hai\n{text[840:]}\n")
    yield "adding 10,000 documents", command(store, "add", docs, expect="20,000 passages")[0]
    yield "again, unchanged", command(store, "add", docs, expect="10,000 unchanged")[0]
    (docs / "7.md").write_text("# Đổi trả\nTrong 14 ngày.\n## Phí\nKhông.")
    yield "again, with one changed", command(store, "add", docs, expect="9,999 unchanged")[0]
    yield "searching them", command(store, "search", "doi tra", expect="7.md")[0]
    took, exported = command(store, "export")
    yield "exporting them", took
    (file := scratch / "export.jsonl").write_bytes(exported)
    yield "importing that over them", command(store, "import", file, expect="20,000")[0]
    yield "forgetting them", command(store, "forget", "--source", "docs", expect="20,000")[0]


def table(scratch, store):
    texts = generate(10_000, 26)[0]
    rows = (f"SP{n:06},Áo số {n % 997},{n % 500}000,{texts[n % 10_000]}\n" for n in range(240_000))
    (file := scratch / "table.csv").write_text("Mã,Tên,Giá,Mô tả\n" + "".join(rows))
    yield "adding a CSV file of 50 MB and 240,000 rows", command(store, "add", file, expect="240,000 passages")[0]
    yield "searching it", command(store, "search", "SP123456", expect="record 123457")[0]


def users(scratch, store):
    texts = generate(30_000, 12)[0]
    lines = (json.dumps({"text": text, "user": f"u{number // 3}"}) for number, text in enumerate(texts))
    (file := scratch / "users.jsonl").write_text("\n".join(lines))
    yield "importing 10,000 users' memories", command(store, "import", file, expect="30,000")[0]

    async def search():
        async with Memory(store, embedder="none") as memory:
            return (await each(lambda n: memory.for_user(f"u{n}").search(texts[3 * n]), range(0, 10_000, 20)))[0]

    yield "a first search for one of them", f"{asyncio.run(search()):.2f} ms"
    yield "exporting them all", command(store, "export", "--all-users", expect="u9999")[0]
    yield "forgetting them all", command(store, "forget", "--all", "--all-users", expect="30,000")[0]


def pgvector(scratch, store):
    async def measure(count):
        (texts, vectors), asked = generate(count), generate(50)[1]
        async with Memory(store, str(count), embedder="none") as memory:
            rate = count / await fill(memory, texts, vectors)
            took, answers = await each(lambda vector: memory.search(limit=10, vector=vector), asked)
        found = agreement([[hit.id for hit in hits] for hits in answers], asked, vectors)
        return f"{rate:,.0f} a second; {took:.1f} ms, finding {found:.0f}% of the nearest ten"

    for count in (10_000, 25_000):
        yield f"adding {count:,} items with vectors; a search", asyncio.run(measure(count))


def chosen(names):
    return [name for name in names if name in sys.argv] or names


def run(part, kind, postgres):
    with tempfile.TemporaryDirectory() as scratch:
        return dict(globals()[part](Path(scratch), postgres.new_store() if kind == "postgres" else f"{scratch}/m.db"))


if __name__ == "__main__":
    kinds, started = chosen(["sqlite", "postgres"]), time.perf_counter()
    print(f"| | {' | '.join(kinds)} |\n|---|{'---|' * len(kinds)}")
    with Postgres(needs_vectors=True) as postgres:
        for part in chosen(["folder", "table", "users", "pgvector"]):
            columns = [run(part, kind, postgres) for kind in kinds]
            for title in columns[0]:
                print(f"| {title} | {' | '.join(column[title] for column in columns)} |", flush=True)
    print(f"\nIn {time.perf_counter() - started:.0f} s.")
