"""Calling a store's server from any event loop, through its blocking client."""

import asyncio
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

from reinlog.errors import StoreError
from reinlog.journal.location import Url
from reinlog.text import Redactor, one_line

T = TypeVar("T")
MOST_CONNECTIONS = 8
_KEEP_ALIVE_SECONDS = 0.5


def unusable(url: Url, cause: object) -> StoreError:
    return StoreError(f"Cannot use the store {url}: {one_line(Redactor(url.secrets)(str(cause)), 300).rstrip('.')}.")


class Link(ABC):
    """One process's connections, and its sign to other processes that it is alive."""

    def __init__(self, url: Url) -> None:
        self.url, self._process, self._stopped = url, os.getpid(), threading.Event()
        self._pool = ThreadPoolExecutor(MOST_CONNECTIONS, thread_name_prefix="reinlog-store")
        self._keeper = threading.Thread(target=self._stay, name="reinlog-presence", daemon=True)

    @abstractmethod
    def _connect(self) -> None: ...

    @abstractmethod
    def _keep_alive(self) -> None:
        """Give the sign again if its connection was lost."""

    @abstractmethod
    def _disconnect(self) -> None: ...

    def start(self, outcome: "Future[None]") -> None:
        def start() -> None:
            try:
                self._connect()
            except BaseException as error:
                self.close()
                outcome.set_exception(error)
            else:
                self._keeper.start()
                outcome.set_result(None)

        self._pool.submit(start)

    def _stay(self) -> None:
        while not self._stopped.wait(_KEEP_ALIVE_SECONDS):
            self._keep_alive()

    async def run(self, work: Callable[[], T]) -> T:
        """A cancel waits for the work, so that nothing lands in the store after its caller has moved on."""
        running = asyncio.get_running_loop().run_in_executor(self._pool, work)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            with suppress(Exception):
                await running
            raise

    def close(self, *, wait: bool = False) -> None:
        if self._process != os.getpid():  # after a fork, the parent's sockets must be left alone
            return
        self._pool.shutdown(wait)
        self._stopped.set()
        if self._keeper.is_alive() and self._keeper is not threading.current_thread():
            self._keeper.join()
        self._disconnect()


L = TypeVar("L", bound=Link)


class OpenOnce(Generic[L]):
    """A link for each process. All who ask while it connects share that one attempt, and its failure."""

    def __init__(self) -> None:
        self._links: dict[int, tuple[L, Future[None]]] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._links)

    async def get(self, make: Callable[[], L]) -> L:
        known = self._links.get(process := os.getpid())
        if known is None or _has_failed(known[1]):
            with self._lock:
                if (known := self._links.get(process)) is None or _has_failed(known[1]):
                    link, outcome = known = make(), Future[None]()
                    outcome.set_running_or_notify_cancel()  # so that no one waiter can cancel it
                    link.start(outcome)
                    self._links[process] = known
        link, outcome = known
        if not outcome.done():
            await asyncio.wrap_future(outcome)
        outcome.result()
        return link

    async def close(self) -> None:
        if known := self._links.pop(os.getpid(), None):
            await asyncio.to_thread(known[0].close, wait=True)


def _has_failed(outcome: "Future[None]") -> bool:
    return outcome.done() and outcome.exception() is not None


def _close_all(links: dict[int, tuple[L, "Future[None]"]]) -> None:
    for link, _ in links.values():
        link.close()
