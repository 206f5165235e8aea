"""Deleting what memory derived from sessions and users that are gone."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from reinlog.checks import check_id
from reinlog.errors import StoreError
from reinlog.journal import Store, open_backend
from reinlog.journal.location import Url, locate_linked
from reinlog.memory.shelf import Shelf
from reinlog.memory.shelf.values import owner_of


@asynccontextmanager
async def _erasing(location: str) -> AsyncIterator[Shelf]:
    from reinlog.memory.vectors.mirror import Mirror

    shelf = Shelf(open_backend(locate_linked(location)))
    mirror = Mirror(shelf)
    try:
        yield shelf
        await shelf.scrub()
        await mirror.send()
    finally:
        await mirror.close()
        await shelf.close()


async def erase_orphans(store: Store) -> None:
    """Follows every deletion of sessions. If it is interrupted, the next run finishes it."""
    pending = await store.erasures()
    for location in {one.store for one in pending}:
        here = [one for one in pending if one.store == location]
        async with _erasing(location) as shelf:
            await shelf.erase_origins([one.origin for one in here])
        await store.erased(here)
        if "://" not in location and not os.path.exists(location):
            raise StoreError(
                f"The memory store {location} is gone. If it was moved, it still holds what came from these sessions."
            )


async def delete_user(store: Store, user: str, memory: Path | Url | None = None) -> int:
    """Their sessions, and their private memory in every namespace. Says how many sessions."""
    deleted = await store.delete_user(check_id("user", user) or "")
    in_sql = [place for place in (store.location, memory) if place and not (isinstance(place, Url) and place.is_redis)]
    known = {one.store for one in await store.erasures()} | set(map(str, in_sql))
    for location in known:
        async with _erasing(location) as shelf:
            await shelf.erase_spaces([head.key for head in (await shelf.heads(owner=owner_of(user))).values()])
    await erase_orphans(store)
    return deleted
