"""Telling another system how a run has ended. Signed as Standard Webhooks, and sent at least once."""

import asyncio
import base64
import hmac
import logging
from contextlib import suppress

import aiohttp
from yarl import URL

from reinlog.errors import ConfigError
from reinlog.events import Json, RunEnded, encode
from reinlog.models.transport import proxy_for
from reinlog.server.api.times import iso
from reinlog.server.records import Notification, Records, new_id, now_ms

log = logging.getLogger("reinlog.server")
_TYPES = {"requires_action": "session.requires_action", "error_max_budget_usd": "session.budget_reached"}
_LONGEST_WAIT_MS, _KEEP_MS = 3_600_000, 3 * 86_400_000
_AT_ONCE, _MOST_ROUNDS, _SECONDS = 50, 100, 15


def _checked(text: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text)).scheme in ("http", "https") and url.host and url.port:
            return url
    raise ConfigError("--webhook must be an http(s) URL.")


class Webhooks:
    def __init__(self, records: Records, url: str | None, secret: str | None) -> None:
        self._records, self._url = records, _checked(url) if url else None
        try:
            self._key = base64.b64decode((secret or "").removeprefix("whsec_"), validate=True)
        except ValueError:
            self._key = b""
        if url and len(self._key) < 24:
            raise ConfigError("--webhook needs REINLOG_WEBHOOK_SECRET. Make one with: openssl rand -base64 32")

    async def run_ended(self, session_id: str, ending: RunEnded) -> None:
        data = {"type": _TYPES.get(ending.subtype, "session.status_idled"), "id": session_id, "session_id": session_id}
        await self.add(data | {"subtype": ending.subtype}, ending.seq)

    async def add(self, data: Json, occasion: object = None) -> None:
        if self._url:
            data |= {"organization_id": "reinlog", "workspace_id": "default"}
            await self._records.add(Notification(id=new_id("event", data["id"], occasion), data=data))

    async def send_due(self) -> None:
        for _ in range(_MOST_ROUNDS):
            query: Json = {"number_up_to": now_ms(), "newest_first": False, "limit": _AT_ONCE}
            if not (self._url and (due := await self._records.find(Notification, **query))):
                return
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_SECONDS)) as client:
                await asyncio.gather(*(self._send(client, self._url, one) for one in due))

    async def _send(self, client: aiohttp.ClientSession, url: URL, one: Notification) -> None:
        body = encode({"type": "event", "id": one.id, "created_at": iso(one.created_at), "data": one.data})
        sent = now_ms() // 1000
        signature = base64.b64encode(hmac.digest(self._key, f"{one.id}.{sent}.".encode() + body, "sha256")).decode()
        headers = {"webhook-id": one.id, "webhook-timestamp": str(sent), "webhook-signature": f"v1,{signature}"}
        headers["content-type"] = "application/json"
        try:
            async with client.post(
                url, data=body, headers=headers, allow_redirects=False, proxy=proxy_for(url)
            ) as reply:
                problem = "" if reply.status < 300 else f"HTTP {reply.status}"
        except (aiohttp.ClientError, OSError) as error:
            problem = type(error).__name__  # its message may hold the URL's token
        is_too_old = now_ms() - one.created_at > _KEEP_MS
        if problem:
            log.warning("The webhook %s failed (%s), and is %s.", one.id, problem, "dropped" if is_too_old else "kept")
        if not problem or is_too_old:
            await self._records.remove(one.id)
        else:
            wait = min(1000 * 2**one.attempts, _LONGEST_WAIT_MS)
            await self._records.set(Notification, one.id, attempts=one.attempts + 1, due_at=now_ms() + wait)
