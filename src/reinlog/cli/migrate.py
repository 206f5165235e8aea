"""`reinlog migrate`."""

import sys

from reinlog.cli.sessions import with_store
from reinlog.cli.terminal import say
from reinlog.journal import Store, open_store


def migrate(source: str, target: str, /) -> None:
    """Copy a store that is not in use to an empty one, and verify the copy.

    Args:
        source: A path, or a postgresql:// or redis:// URL. It is left as it is.
        target: The same. If the copy is interrupted, run it again.
    """
    from reinlog import migration

    def show(done: int, total: int) -> None:
        if sys.stderr.isatty():
            print(f"{done / total:4.0%}", end="\r", file=sys.stderr)

    async def copy(opened: Store) -> None:
        other = open_store(target)
        try:
            copied = await migration.migrate(opened, other, show)
        finally:
            await other.close()
        counts = {
            "sessions": copied.sessions,
            "events": copied.events,
            "server records": copied.records,
            "memories": copied.memories,
        }
        say(f"Copied and verified: {', '.join(f'{name} {count:,}' for name, count in counts.items())}.")
        if copied.left:
            say(f"Redis holds only sessions, so {copied.left:,} memories and server records stay in {opened.location}.")

    with_store(source, copy)
