"""Tools from MCP servers, over stdio or streamable HTTP."""

import asyncio
import base64
import logging
import socket
import tempfile
import weakref
from contextlib import AsyncExitStack
from typing import Annotated, Any, Literal, TextIO
from urllib.parse import urlsplit

import httpx2
import mcp
import mcp_types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from msgspec import Meta, Struct

from reinlog.checks import convert_setting
from reinlog.errors import ConfigError, ToolError
from reinlog.events import Json, encode
from reinlog.policy.jail import helper_command
from reinlog.policy.network import CheckingResolver
from reinlog.text import CREDENTIAL_NAME, Redactor, url_secrets
from reinlog.tools.attachments import Attachment
from reinlog.tools.definition import AnyTool, Tool, legal_name

_CONNECT_SECONDS = 60  # npx and uvx may download the server first
_PING_SECONDS = 2
logging.getLogger("mcp").addHandler(logging.NullHandler())  # failures are reported with the call


class ServerSettings(Struct, forbid_unknown_fields=True):
    type: Literal["stdio", "http", "streamable-http"] | None = None
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    timeout: Annotated[float, Meta(gt=0)] = 120
    disabled: bool = False
    public_only: bool = False  # refuse a url that leads to a private address


class _Connection:
    """The client lives in a task of its own, since it must be closed by the task that opened it."""

    def __init__(self, settings: ServerSettings) -> None:
        self.client: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._hold(settings))

    async def _hold(self, settings: ServerSettings) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                async with AsyncExitStack() as stack:
                    async with asyncio.timeout(_CONNECT_SECONDS):
                        client = await stack.enter_async_context(mcp.Client(await _transport(settings, log, stack)))
                    self.client.set_result(client)
                    await asyncio.Event().wait()
            except Exception as error:
                if not self.client.done():
                    log.seek(0)
                    self.client.set_exception(ToolError(f"{_describe(error)} {log.read()[-500:]}".strip()))
            finally:
                self.client.cancel()

    async def close(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])


async def _public_address(url: httpx2.URL) -> str:
    found = await CheckingResolver(allow_private=False).resolve(url.raw_host.decode(), url.port or 0, socket.AF_UNSPEC)
    return min(found, key=lambda result: result["family"])["host"]  # IPv4 if there is one


class _PublicTransport(httpx2.AsyncHTTPTransport):
    """Connects to the very address that it has checked, at each request and redirect."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            url = request.url.copy_with(host=await _public_address(request.url))
        except (ToolError, OSError) as error:
            raise httpx2.ConnectError(str(error)) from None
        extensions = {**request.extensions, "sni_hostname": request.url.raw_host.decode()}
        pinned = httpx2.Request(
            request.method, url, headers=request.headers, stream=request.stream, extensions=extensions
        )
        return await super().handle_async_request(pinned)


async def _transport(settings: ServerSettings, log: TextIO, stack: AsyncExitStack) -> Any:
    if settings.url:
        timeout = httpx2.Timeout(30, read=settings.timeout + 30)
        if settings.public_only:  # now too, because the client hides why a request failed
            await _public_address(httpx2.URL(settings.url))
        guard: Json = {"transport": _PublicTransport(), "trust_env": False} if settings.public_only else {}
        client = await stack.enter_async_context(httpx2.AsyncClient(headers=settings.headers, timeout=timeout, **guard))
        return streamable_http_client(settings.url, http_client=client, keep_open_on_network_error=True)
    # The package passes on only harmless variables. The tether ends the server even if we are killed.
    python, *tether = helper_command("tether")
    arguments = [*tether, settings.command, *settings.args]
    return stdio_client(
        mcp.StdioServerParameters(command=python, args=arguments, env=settings.env, cwd=settings.cwd), log
    )


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{str(error).rstrip('.') or type(error).__name__}."


def _drop(connections: dict[asyncio.AbstractEventLoop, _Connection]) -> None:
    for loop, connection in connections.items():
        if not loop.is_closed():
            loop.call_soon_threadsafe(connection.task.cancel)


class McpServer:
    def __init__(self, name: str, config: Json) -> None:
        self._name = name
        self._settings = settings = convert_setting(f"mcp_servers[{name!r}]", config, ServerSettings)
        if bool(settings.command) == bool(settings.url) or (
            settings.url and urlsplit(settings.url).scheme not in ("http", "https")
        ):
            raise ConfigError(f"mcp_servers: {name} needs either a command or an http(s) url.")
        given = [*settings.env.items(), *settings.headers.items()]
        self.secrets = [value.rpartition(" ")[2] for key, value in given if CREDENTIAL_NAME.search(key)]
        self.secrets += [
            s for text in (settings.url, *settings.args, *settings.env.values()) for s in url_secrets(text)
        ]
        self._connections: dict[asyncio.AbstractEventLoop, _Connection] = {}
        weakref.finalize(self, _drop, self._connections)

    async def _connect(self) -> tuple[_Connection, mcp.Client]:
        loop = asyncio.get_running_loop()
        for key in [key for key, one in list(self._connections.items()) if one.task.done()]:
            self._connections.pop(key, None)
        if loop not in self._connections or self._connections[loop].task.cancelling():
            self._connections[loop] = _Connection(self._settings)
        connection = self._connections[loop]
        try:
            return connection, await asyncio.shield(connection.client)
        except ToolError as error:
            raise ToolError(Redactor(self.secrets)(f"Cannot connect to the MCP server {self._name}: {error}")) from None

    async def tools(self) -> dict[str, AnyTool]:
        """By their full names, which may be illegal for a model."""
        if self._settings.disabled:
            return {}
        listed: list[mcp_types.Tool] = []
        try:
            async with asyncio.timeout(2 * _CONNECT_SECONDS):
                _, client = await self._connect()
                cursor = None
                while True:
                    page = await client.list_tools(cursor=cursor)
                    listed += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except ToolError as error:
            raise ConfigError(str(error)) from None
        except (mcp.MCPError, TimeoutError) as error:
            raise ConfigError(f"The MCP server {self._name} did not list its tools: {_describe(error)}") from None
        names = {f"mcp__{self._name}__{tool.name}": tool for tool in sorted(listed, key=lambda tool: tool.name)}
        return {name: self._wrap(name, tool) for name, tool in names.items()}

    def _wrap(self, name: str, tool: mcp_types.Tool) -> AnyTool:
        async def call(**arguments: Any) -> list[str | Attachment] | str:
            return await self._call(tool.name, arguments)

        hints = tool.annotations or mcp_types.ToolAnnotations()
        return Tool(
            call,
            name=legal_name(name),
            description=tool.description or "",
            schema={"type": "object"} | tool.input_schema,
            read_only=bool(hints.read_only_hint),
            idempotent=bool(hints.idempotent_hint),
            timeout=self._settings.timeout,
            retries=0,
        )

    async def _call(self, name: str, arguments: Json) -> list[str | Attachment] | str:
        connection, client = await self._connect()
        if not await _is_alive(client):  # it died while idle, which must not count as a call with an unknown outcome
            await connection.close()
            connection, client = await self._connect()
        try:
            result = await client.call_tool(name, arguments)
        except ConnectionClosedError:
            await connection.close()
            raise ConnectionError(f"the MCP server {self._name} went away") from None
        except mcp.MCPError as error:
            raise ToolError(str(error)) from None
        parts = [_part(block) for block in result.content]
        if not parts and result.structured_content is not None:
            parts = [encode(result.structured_content).decode()]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ToolError(text or "The tool failed.")
        return parts if any(isinstance(part, Attachment) for part in parts) else text

    async def close(self) -> None:
        if connection := self._connections.pop(asyncio.get_running_loop(), None):
            await connection.close()


async def _is_alive(client: mcp.Client) -> bool:
    try:
        await client.session.send_request(mcp_types.PingRequest(), mcp_types.EmptyResult, _PING_SECONDS)
    except (ConnectionClosedError, SessionNotFoundError):
        return False
    except mcp.MCPError:
        pass  # busy, or on a version without ping
    return True


def _part(block: Any) -> str | Attachment:
    inner = getattr(block, "resource", block)
    if isinstance(text := getattr(inner, "text", None), str):
        return text
    if block.type in ("image", "resource"):
        return Attachment(
            base64.b64decode(getattr(inner, "data", None) or inner.blob), str(getattr(inner, "uri", "image"))
        )
    return f"[{block.type}: {getattr(block, 'uri', None) or getattr(block, 'mime_type', '')}]"
