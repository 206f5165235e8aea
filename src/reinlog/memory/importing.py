"""Items from an export or from Chroma. Each import is under one cap, and can be run again."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.memory.drafts import draft_all
from reinlog.memory.memory import Memory
from reinlog.memory.vectors.client import Client
from reinlog.memory.vectors.protocol import read_place

Progress = Callable[[int], object]


async def import_export(memory: Memory, file: Path, progress: Progress) -> tuple[int, int]:
    """How many items were added, and how many had no text."""
    by_user: defaultdict[str | None, list[Json]] = defaultdict(list)
    number = 0
    try:
        for number, line in enumerate(file.read_text("utf-8-sig").split("\n"), 1):  # noqa: B007 - for the message
            if line.strip():
                item = msgspec.json.decode(line, type=dict)
                by_user[None if (user := item.pop("user", None)) is None else str(user)].append(item)
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}. For Chroma, add --collection.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{file}, line {number or 1}, is not an item in UTF-8 JSON: {error}. Nothing was added."
        ) from None
    views = {user: memory if user is None else memory.for_user(user or None) for user in by_user}
    added, meter = 0, memory.meter()
    for space, drafts in [(views[user].space, draft_all(items)) for user, items in by_user.items()]:
        await memory.engine.write_all(space, drafts, meter)
        progress(added := added + len(drafts))
    return added, 0


async def import_chroma(
    memory: Memory, address: str, collection: str, keep_vectors: bool, progress: Progress
) -> tuple[int, int]:
    """How many items were added, and how many had no text."""
    place = read_place(f"chroma:{address.removeprefix('chroma:')}")
    if not place.is_url and not os.path.exists(os.path.join(place.address, "chroma.sqlite3")):
        raise ConfigError(f"{address} is not a Chroma folder or URL.")
    client, meter, added, blank = Client.share(place), memory.meter(), 0, 0
    try:
        pages = await client.call(lambda chroma: chroma.read(collection, with_vectors=keep_vectors))
        while page := await client.call(lambda _: next(pages, None)):
            # Ids such as "id1" are unique only within their collection.
            items = [
                item | {"id": f"{collection}/{item['id']}", "kind": "document"}
                for item in page
                if (item["text"] or "").strip()
            ]
            await memory.engine.write_all(memory.space, draft_all(items), meter)
            added, blank = added + len(items), blank + len(page) - len(items)
            progress(added)
    finally:
        await client.release()
    return added, blank
