"""This process's connections to a Redis store, and the sign that it is alive."""

import logging
import os
import time
from collections.abc import Callable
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
        self._subscriber: Any = None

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
        channel = client.pubsub()
        channel.subscribe(**{f"reinlog:owner:{self.token}": lambda message: None})
        channel.get_message(timeout=10)
        self._subscriber = channel.run_in_thread(1, daemon=True, exception_handler=lambda *failure: time.sleep(0.2))

    def is_alive(self, client: Any, token: str) -> bool:
        return bool(client.pubsub_numsub(f"reinlog:owner:{token}")[0][1])

    def close(self) -> None:
        if self.threads.are_ours:
            if self._subscriber:
                self._subscriber.stop()
                try:
                    self._client.publish(f"reinlog:owner:{self.token}", "")  # wakes it
                    self._subscriber.join(2)
                except (RedisError, RuntimeError):  # the server is gone, or this is that thread
                    pass
            self._client.close()
