"""Items from an export or from Chroma. Each import is under one cap, and can be run again."""

import asyncio
import os
from codecs import BOM_UTF8
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO

import msgspec

from reinlog.checks import check_id
from reinlog.errors import ConfigError
from reinlog.memory.drafts import Drafter
from reinlog.memory.memory import Memory
from reinlog.memory.shelf import Draft
from reinlog.memory.shelf.values import owner_of
from reinlog.memory.vectors.client import Client
from reinlog.memory.vectors.protocol import read_place
from reinlog.memory.writing import Progress

MAX_IMPORT_BYTES, MAX_LINE_BYTES = 1 << 30, 2 << 20


async def import_export(memory: Memory, file: Path, progress: Progress) -> int:
    """Nothing is added until every line has been checked. Says how many items there are."""
    try:
        with open(file, "rb") as opened:
            drafts = await asyncio.to_thread(_read_export, memory, opened)
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}. For Chroma, add --collection.") from None
    await memory.writer().write_all(memory.namespace, drafts, progress)
    return sum(map(len, drafts.values()))


def _read_export(memory: Memory, file: BinaryIO) -> dict[str, list[Draft]]:
    """By their owners."""
    if os.fstat(file.fileno()).st_size > MAX_IMPORT_BYTES:
        raise ConfigError(
            f"{file.name} is larger than {MAX_IMPORT_BYTES >> 30} GB. Split it, and import the parts in order."
        )
    drafter, drafts = Drafter(), defaultdict(list)
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        name = f"{file.name}, line {number}"
        if len(line) > MAX_LINE_BYTES:
            raise ConfigError(
                f"{name}, is longer than {MAX_LINE_BYTES >> 20} MB. Give one item a line. Nothing was added."
            )
        if not (line := line.removeprefix(BOM_UTF8).strip()):
            continue
        try:
            item = msgspec.json.decode(line, type=dict)
            user = msgspec.convert(item.pop("user", None), str | int | None)
            owner = memory.space.owner if user is None else owner_of(check_id("user", str(user) or None))
        except (ValueError, RecursionError) as error:
            problem = str(error).rstrip(".")
            raise ConfigError(f"{name}, is not an item in UTF-8 JSON: {problem}. Nothing was added.") from None
        drafts[owner].append(drafter.draft(item, name))
    drafter.finish()
    return drafts


async def import_chroma(
    memory: Memory, address: str, collection: str, keep_vectors: bool, progress: Progress
) -> tuple[int, int]:
    """How many items were added, and how many had no text."""
    place = read_place(f"chroma:{address.removeprefix('chroma:')}")
    if not place.is_url and not os.path.exists(os.path.join(place.address, "chroma.sqlite3")):
        raise ConfigError(f"{address} is not a Chroma folder or URL.")
    client, writer, added, blank = Client.share(place), memory.writer(), 0, 0
    try:
        pages = await client.call(lambda chroma: chroma.read(collection, with_vectors=keep_vectors))
        while page := await client.call(lambda _: next(pages, None)):
            drafter, outcome = Drafter(), f"{added:,} items were added before it."
            # Ids such as "id1" are unique only within their collection.
            drafts = [
                drafter.draft(
                    item | {"id": f"{collection}/{item['id']}", "kind": "document"}, f"{item['id']!r:.80}", outcome
                )
                for item in page
                if (item["text"] or "").strip()
            ]
            drafter.finish()
            await writer.write_all(memory.namespace, {memory.space.owner: drafts})
            added, blank = added + len(drafts), blank + len(page) - len(drafts)
            progress(added)
    finally:
        await client.release()
    return added, blank
