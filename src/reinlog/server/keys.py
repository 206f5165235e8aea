"""Who is calling. Keys are kept only as hashes."""

import hmac
import secrets
from hashlib import sha256
from typing import NamedTuple

from reinlog.server.records import Credential, Environment, Records, Work

_SERVER_KEY = "key_of_the_server"


class Caller(NamedTuple):
    """The operator, unless it is a worker of one environment."""

    environment_id: str | None = None
    work: Work | None = None  # when it has used that item's token


def hashed(key: str) -> str:
    return sha256(key.encode(errors="replace")).hexdigest()


def new_key(owner_id: str) -> str:
    """It names the record that holds its hash."""
    return f"rl-{owner_id}-{secrets.token_hex(24)}"


class Keys:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.server_hash = ""

    async def set_up(self, given: str | None, *, renew: bool = False) -> str | None:
        """A key that has just been generated, to show this once."""
        if given:
            self.server_hash = hashed(given)
            return None
        if renew:
            await self._records.remove(_SERVER_KEY)
        key = new_key("server")
        is_new = await self._records.add(Credential(id=_SERVER_KEY, key_hash=hashed(key)))
        self.server_hash = (await self._records.need(Credential, _SERVER_KEY)).key_hash
        return key if is_new else None

    def is_the_servers(self, key: str) -> bool:
        return hmac.compare_digest(hashed(key), self.server_hash)

    async def identify(self, key: str) -> Caller | None:
        if self.is_the_servers(key):
            return Caller()
        owner_id = key.removeprefix("rl-").rpartition("-")[0]
        environment = await self._records.get(Environment, owner_id)
        if environment and not environment.archived_at and hmac.compare_digest(hashed(key), environment.key_hash):
            return Caller(environment.id)
        work = await self._records.get(Work, owner_id)
        if work and work.state != "stopped" and hmac.compare_digest(hashed(key), work.token_hash):
            return Caller(work.environment_id, work)
        return None

    async def issue_for(self, environment_id: str) -> str:
        """The environment's earlier key stops working."""
        await self._records.set(Environment, environment_id, key_hash=hashed(key := new_key(environment_id)))
        return key
