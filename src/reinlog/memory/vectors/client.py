"""One client for each vector database in a process, since a folder can be opened only once."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, ClassVar, TypeVar

from reinlog.checks import require_extra
from reinlog.errors import VectorsError
from reinlog.memory.vectors.protocol import Place, Vectors
from reinlog.models.endpoint import read_environment
from reinlog.text import Redactor

T = TypeVar("T")
_PACKAGES = {"chroma": "chromadb", "qdrant": "qdrant_client"}


class Client:
    _open: ClassVar[dict[Place, "Client"]] = {}
    _counting = threading.Lock()

    def __init__(self, place: Place) -> None:
        require_extra(place.product, _PACKAGES[place.product])
        self._place, self._key = place, read_environment().get(f"{place.product.upper()}_API_KEY")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="reinlog-vectors")
        self._vectors: Vectors | None = None
        self._users = 0

    @classmethod
    def share(cls, place: Place) -> "Client":
        with cls._counting:
            client = cls._open[place] = cls._open.get(place) or cls(place)
            client._users += 1
            return client

    async def call(self, work: Callable[[Any], T]) -> T:
        def run() -> T:
            product = self._place.product
            kind = getattr(import_module(f"reinlog.memory.vectors.{product}"), product.title())
            self._vectors = self._vectors or kind(self._place, self._key)
            return work(self._vectors)

        try:
            return await asyncio.wrap_future(self._thread.submit(run))
        except Exception as error:  # each client has exceptions of its own, and passes on its HTTP library's
            raise VectorsError(Redactor([self._key or ""])(f"Cannot use {self._place}: {error!s:.300}")) from None

    async def release(self) -> None:
        with self._counting:
            self._users -= 1
            if self._users:
                return
            del self._open[self._place]
        if self._vectors:
            await asyncio.wrap_future(self._thread.submit(self._vectors.close))
        self._thread.shutdown(wait=False)
