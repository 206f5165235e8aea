"""Keep-alive connections to one endpoint."""

import asyncio
import weakref
from collections.abc import AsyncGenerator
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.payload import Payload
from yarl import URL

_CONNECT_SECONDS = 15
_REPLY_SECONDS = 3600  # pings alone must not keep a stream open for ever


class Body(aiohttp.BytesPayload):
    """Bytes without aiohttp's warning about size: a long context is large, and writing it does not block."""

    def __init__(self, data: bytes) -> None:
        Payload.__init__(self, data, content_type="application/json")
        self._size = len(data)


def proxy_for(url: URL) -> str | None:
    """Looked up once by callers: aiohttp's trust_env would do it in a thread for every request."""
    proxy = getproxies().get(url.scheme)
    return None if url.host in ("127.0.0.1", "localhost", "::1") or not proxy or proxy_bypass(url.host or "") else proxy


class Transport:
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self.url = URL(url)
        self._headers = headers
        self._proxy = proxy_for(self.url)
        self._pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[object, None]]] = {}
        # Kept out of the garbage that an unclosed agent leaves, so that asyncio gets to close them properly.
        weakref.finalize(self, self._pools.clear).atexit = False

    async def post(self, url: URL, body: bytes, idle_seconds: float) -> aiohttp.ClientResponse:
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            keeper = _keep_pool(self._headers)
            for ended in [other for other in list(self._pools) if other.is_closed()]:
                self._pools.pop(ended, None)
            self._pools[loop] = await anext(keeper), keeper
        timeout = aiohttp.ClientTimeout(_REPLY_SECONDS, sock_connect=_CONNECT_SECONDS, sock_read=idle_seconds)
        # A redirect could carry the key to another host.
        return await self._pools[loop][0].post(
            url, data=Body(body), timeout=timeout, allow_redirects=False, proxy=self._proxy
        )

    async def close(self) -> None:
        if pool := self._pools.pop(asyncio.get_running_loop(), None):
            await pool[1].aclose()


async def _keep_pool(headers: dict[str, str]) -> AsyncGenerator[aiohttp.ClientSession, None]:
    """A generator, because asyncio closes those when their loop ends: a short script need not call aclose()."""
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=headers, cookie_jar=aiohttp.DummyCookieJar()) as pool:
        yield pool
