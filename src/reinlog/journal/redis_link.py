"""This process's connections to a Redis store, and the sign that it is alive."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any, TypeVar

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from reinlog.journal.location import Url
from reinlog.journal.remote import Threads, unusable
from reinlog.journal.schema import FORMAT_VERSION, check_version

T = TypeVar("T")
log = logging.getLogger("reinlog")


class Link:
    def __init__(self, url: Url) -> None:
        self._url, self.threads, self.token = url, Threads(), os.urandom(8).hex()
        try:
            # No retries: a message whose answer was lost would be posted twice.
            options = {"socket_timeout": 30, "socket_connect_timeout": 10, "retry": Retry(NoBackoff(), 0)}
            self._client: Any = Redis.from_url(url.with_password, protocol=2, **options)
        except (ValueError, TypeError) as error:
            raise unusable(url, error) from None
        self.script = self._client.register_script((files(__package__) / "redis.lua").read_bytes())
        self._stopped, self._channel = threading.Event(), self._client.pubsub()
        self._keeper = threading.Thread(target=self._stay, name="reinlog-presence", daemon=True)

    async def call(self, work: Callable[[Any], T]) -> T:
        try:
            return await self.threads.run(lambda: work(self._client))
        except RedisError as error:
            raise unusable(self._url, error) from None

    def start(self, client: Any) -> None:
        server = client.info()
        if (policy := server.get("maxmemory_policy")) != "noeviction":
            cause = f"its maxmemory-policy is {policy}, which could drop part of a journal. Set it to noeviction"
            raise unusable(self._url, cause)
        if server.get("cluster_enabled"):
            raise unusable(self._url, "Redis Cluster is not supported")
        if not server.get("aof_enabled"):
            log.warning("%s has appendonly off, so a crash of Redis loses all since its last snapshot.", self._url)
        client.setnx("reinlog:format", FORMAT_VERSION)
        check_version(self._url, int(client.get("reinlog:format")))
        # An owner is alive for as long as its channel has a subscriber.
        self._channel.subscribe(f"reinlog:owner:{self.token}")
        self._channel.get_message(timeout=10)
        self._keeper.start()

    def _stay(self) -> None:
        while not self._stopped.wait(0.5):
            with suppress(RedisError):
                self._channel.get_message()  # which subscribes again after a lost connection

    def is_alive(self, client: Any, token: str) -> bool:
        return bool(client.pubsub_numsub(f"reinlog:owner:{token}")[0][1])

    def close(self) -> None:
        if self.threads.are_ours:
            self._stopped.set()
            if self._keeper.is_alive() and self._keeper is not threading.current_thread():
                self._keeper.join()
            self._channel.close()
            self._client.close()
