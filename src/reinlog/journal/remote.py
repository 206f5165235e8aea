"""Calling a store's server from any event loop, through its blocking client."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from reinlog.errors import StoreError
from reinlog.journal.location import Url
from reinlog.text import Redactor, one_line

T = TypeVar("T")
MOST_CONNECTIONS = 8


def unusable(url: Url, cause: object) -> StoreError:
    return StoreError(f"Cannot use the store {url}: {one_line(Redactor(url.secrets)(str(cause)), 300).rstrip('.')}.")


class Threads:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MOST_CONNECTIONS, thread_name_prefix="reinlog-store")
        self._process = os.getpid()

    @property
    def are_ours(self) -> bool:
        """Not after a fork: the parent's threads are gone, and its sockets must be left alone."""
        return self._process == os.getpid()

    async def run(self, work: Callable[[], T]) -> T:
        """A cancel waits for the work, so that nothing lands in the store after its caller has moved on."""
        running = asyncio.get_running_loop().run_in_executor(self._pool, work)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            with suppress(Exception):
                await running
            raise

    def stop(self) -> None:
        self._pool.shutdown()
