"""This process's connections to a Redis store, and the sign that it is alive."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any, TypeVar

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from reinlog.journal.location import Url
from reinlog.journal.remote import Link, unusable
from reinlog.journal.schema import FORMAT_VERSION, check_version

T = TypeVar("T")
log = logging.getLogger("reinlog")


class RedisLink(Link):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self.token = os.urandom(8).hex()
        try:
            # No retries: a message whose answer was lost would be posted twice.
            options = {"socket_timeout": 30, "socket_connect_timeout": 10, "retry": Retry(NoBackoff(), 0)}
            self._client: Any = Redis.from_url(url.with_password, protocol=2, **options)
            self.script = self._client.register_script((files(__package__) / "redis.lua").read_bytes())
        except (RedisError, ValueError, TypeError) as error:
            raise unusable(url, error) from None
        self._channel = self._client.pubsub()

    async def call(self, work: Callable[[Any], T]) -> T:
        try:
            return await self.run(lambda: work(self._client))
        except RedisError as error:
            raise unusable(self.url, error) from None

    def _connect(self) -> None:
        try:
            self._check(self._client.info())
            self._client.setnx("reinlog:format", FORMAT_VERSION)
            check_version(self.url, int(self._client.get("reinlog:format")))
            # An owner is alive for as long as its channel has a subscriber.
            self._channel.subscribe(f"reinlog:owner:{self.token}")
            self._channel.get_message(timeout=10)
        except (RedisError, ValueError, TypeError) as error:  # the URL's options are first read here
            raise unusable(self.url, error) from None

    def _check(self, server: dict[str, Any]) -> None:
        if (policy := server.get("maxmemory_policy")) != "noeviction":
            cause = f"its maxmemory-policy is {policy}, which could drop part of a journal. Set it to noeviction"
            raise unusable(self.url, cause)
        if server.get("cluster_enabled"):
            raise unusable(self.url, "Redis Cluster is not supported")
        if not server.get("aof_enabled"):
            log.warning("%s has appendonly off, so a crash of Redis loses all since its last snapshot.", self.url)

    def _keep_alive(self) -> None:
        with suppress(RedisError):
            while self._channel.get_message():  # which subscribes again after a lost connection
                pass
            self._channel.ping()  # or a firewall could drop the idle connection unnoticed

    def is_alive(self, token: str) -> bool:
        return bool(self._client.pubsub_numsub(f"reinlog:owner:{token}")[0][1])

    def _disconnect(self) -> None:
        self._channel.close()
        self._client.close()
