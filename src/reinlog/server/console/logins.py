"""Logins to the console, and telling its own forms from another site's."""

import hmac
import secrets

from aiohttp import web

from reinlog.server.keys import Keys, hashed
from reinlog.server.records import Credential, Records, now_ms

COOKIE, SECONDS = "reinlog_login", 12 * 3600


class Logins:
    def __init__(self, records: Records, keys: Keys) -> None:
        self._records, self._keys = records, keys

    async def begin(self, key: str) -> str | None:
        """The cookie's value, if the key is right."""
        if not self._keys.is_the_servers(key.strip()):
            return None
        for old in await self._records.find(Credential, latest=now_ms() - SECONDS * 1000):
            if old.id.startswith("login_"):
                await self._records.remove(old.id)
        token = secrets.token_urlsafe(32)
        await self._records.add(Credential(id=_id_of(token), key_hash=self._keys.server_hash))
        return token

    async def is_valid(self, token: str) -> bool:
        """A new key ends every login."""
        login = await self._records.get(Credential, _id_of(token))
        return bool(login and login.key_hash == self._keys.server_hash and now_ms() - login.created_at < SECONDS * 1000)

    async def end(self, token: str) -> None:
        await self._records.remove(_id_of(token))


def _id_of(token: str) -> str:
    return f"login_{hashed(token)}"


def form_token(token: str) -> str:
    return hashed(f"form {token}")


def has_form_token(token: str, given: object) -> bool:
    return hmac.compare_digest(hashed(form_token(token)), hashed(str(given)))


def is_from_another_site(request: web.Request) -> bool:
    """Another port of this host is another site too, although it shares our cookies."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.host
