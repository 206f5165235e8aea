"""The `Http` tool."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from reinlog.checks import convert_setting
from reinlog.errors import ConfigError, ToolError
from reinlog.events import Effect, Json, encode
from reinlog.html import to_markdown
from reinlog.policy.network import CheckingResolver, Host, HostSettings, Method, find_host
from reinlog.policy.workspace import Workspace
from reinlog.settings import Settings
from reinlog.text import CREDENTIAL_NAME, one_line
from reinlog.tools.attachments import Attachment
from reinlog.tools.definition import Assessment, Tool

MAX_BODY_BYTES = 10 << 20
_SECONDS = 30
_MOST_REDIRECTS = 5
_MOST_ELEMENTS = 1_000_000
_LONGEST_HEADER = 1 << 16  # large sites send policies of more than the 8 KB that aiohttp takes
_EFFECTS: dict[str, Effect] = {"POST": "once", "PATCH": "once", "PUT": "idempotent", "DELETE": "idempotent"}
# These would send the request somewhere else, or as another method, than was checked.
_NOT_THE_MODELS = re.compile(
    r"host|content-length|transfer-encoding|connection|upgrade|proxy-.*|.*(method|forward|original|rewrite).*", re.I
)
_HARMLESS_HEADER = re.compile(r"accept(-\w+)?|content-type|user-agent|host|.*-version", re.I)
_SHOWN_HEADERS = ("content-type", "server", "retry-after", "link", "location", "etag")


def for_named_hosts(settings: Settings, workspace: Workspace) -> "Http":
    named = settings.http_hosts if isinstance(settings.http_hosts, dict) else {e: {} for e in settings.http_hosts}
    if not named:
        raise ConfigError('Http needs http_hosts, such as ["status.example.com"].')
    return Http([Host(entry, convert_setting("http_hosts", given, HostSettings)) for entry, given in named.items()])


class Http(Tool[..., object]):
    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        listed = ", ".join(f"{host.entry} ({' '.join(host.settings.methods)})" for host in self._hosts[:50])
        description = (
            f"Make an HTTP request. Credentials are added for you, and HTML comes back as text. Hosts: {listed}."
        )
        super().__init__(self.request, name="Http", description=description, timeout=_SECONDS, retries=1)
        headers = [pair for host in self._hosts for pair in host.settings.headers.items()]
        self.secrets = [value.rpartition(" ")[2] for name, value in headers if not _HARMLESS_HEADER.fullmatch(name)]

    def assess(self, arguments: Json) -> Assessment:
        effect = _EFFECTS.get(arguments["method"], "none")
        try:
            host = find_host(self._hosts, _parse(arguments["url"]), arguments["method"])
        except ToolError as refusal:
            return Assessment(effect, str(refusal), refused=True)
        return Assessment(effect, f"named in http_hosts: {host.entry}")

    async def request(
        self,
        url: str,
        method: Method = "GET",
        headers: dict[str, str] | None = None,
        body: str | dict[str, Any] | list[Any] | None = None,
    ) -> str | list[str | Attachment]:
        target, own_headers = _parse(url), CIMultiDict(headers or {})
        if forbidden := next(filter(_NOT_THE_MODELS.fullmatch, own_headers), None):
            raise ToolError(f"The {forbidden} header cannot be set.")
        if isinstance(body, (dict, list)) or (body or "").lstrip().startswith(("{", "[")):
            own_headers.setdefault("content-type", "application/json")
        data = body.encode() if isinstance(body, str) else None if body is None else encode(body)
        for _ in range(_MOST_REDIRECTS + 1):
            response, content = await self._send(method, target, own_headers, data)
            location = response.headers.get("location")
            keeps_method = response.status in (307, 308) or method in ("GET", "HEAD")
            # After a change has been made, the answer is reported as it is: a failing next hop must not hide it.
            if response.status not in (301, 302, 303, 307, 308) or not location or not keeps_method:
                return await _show(response, content, everything=method in ("HEAD", "OPTIONS"))
            following = target.join(_parse(location))
            if following.host != target.host or following.port != target.port:
                own_headers = CIMultiDict((k, v) for k, v in own_headers.items() if not CREDENTIAL_NAME.search(k))
            try:
                find_host(self._hosts, following, method)
            except ToolError as refusal:
                raise ToolError(
                    f"HTTP {response.status} redirects to {following}, which is not followed: {refusal}"
                ) from None
            target = following
        raise ToolError(f"More than {_MOST_REDIRECTS} redirects; the last was to {target}.")

    async def _send(
        self, method: str, url: URL, own_headers: "CIMultiDict[str]", data: bytes | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        host = find_host(self._hosts, url, method)
        headers = CIMultiDict({"user-agent": "reinlog"})
        headers.update(own_headers)
        headers.update(host.settings.headers)
        # A connection of its own: one that was checked for another host or user is never reused, nor are cookies.
        connector = aiohttp.TCPConnector(resolver=CheckingResolver(allow_private=host.may_be_private), force_close=True)
        try:
            async with (
                aiohttp.ClientSession(
                    connector=connector, max_field_size=_LONGEST_HEADER, max_line_size=_LONGEST_HEADER
                ) as client,
                client.request(method, url, headers=headers, data=data, allow_redirects=False) as response,
            ):
                content = bytearray()
                while len(content) <= MAX_BODY_BYTES and (chunk := await response.content.readany()):
                    content += chunk
                return response, bytes(content)
        except aiohttp.ClientSSLError as error:
            raise ToolError(str(error)) from None
        except aiohttp.ClientResponseError as error:  # the request has arrived, so it may have had its effect
            raise ConnectionError(f"the answer is not valid HTTP: {one_line(error.message, 200)}") from None


def _parse(text: str) -> URL:
    try:
        return URL(text.strip())
    except ValueError as error:
        raise ToolError(f"{text!r:.200} is not a URL: {error}.") from None


async def _show(response: aiohttp.ClientResponse, content: bytes, *, everything: bool) -> str | list[str | Attachment]:
    lines = [f"HTTP {response.status} {response.reason or ''} from {response.url}"]
    for name, value in response.headers.items():
        if name.lower() in _SHOWN_HEADERS or (everything and not CREDENTIAL_NAME.search(name)):
            lines.append(f"{name.lower()}: {value}")
    if is_cut := len(content) > MAX_BODY_BYTES:
        lines.append(f"[Only the first {MAX_BODY_BYTES >> 20} MB were read.]")
    head, kind = "\n".join(lines), response.content_type
    if (
        response.ok
        and content
        and not is_cut
        and (kind == "application/pdf" or kind.startswith("image/"))
        and "svg" not in kind
    ):
        return [head, Attachment(content, response.url.name or "download")]
    content = content[:MAX_BODY_BYTES]
    if "html" in kind and content.count(b"<") - content.count(b"</") > _MOST_ELEMENTS:
        text = f"[A page of over {_MOST_ELEMENTS:,} elements, which is too many to read.]"
    elif "html" in kind:
        text = await asyncio.to_thread(to_markdown, content, response.charset)
    elif b"\0" in content[:1024] and not response.charset:
        text = f"[{len(content)} bytes that are not text]"
    else:
        text = content.decode(response.get_encoding() if response.charset else "utf-8-sig", "replace")
    if not response.ok:
        raise ToolError(f"{head}\n\n{text}".strip())
    return f"{head}\n\n{text}".strip()
