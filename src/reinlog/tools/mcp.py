"""Tools from MCP servers."""

import asyncio
import base64
import re
import weakref
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import mcp
import mcp_types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from reinlog.checks import convert_setting
from reinlog.errors import ConfigError, ToolError
from reinlog.events import Json, encode
from reinlog.text import CREDENTIAL_NAME, Redactor, url_secrets
from reinlog.tools.attachments import Attachment
from reinlog.tools.declaration import legal_name
from reinlog.tools.definition import AnyTool, Tool
from reinlog.tools.mcp_connection import CONNECT_SECONDS, Connection, ServerSettings, describe

_PING_SECONDS = 2
_MOST_TOOLS, _MOST_PAGES = 5_000, 1_000
_UNREADABLE = ("Failed to parse JSON", "SSE stream", "Unexpected content type", "server answered a request with 202")
_SECRET_OPTION = re.compile(r"(?:^|\0)--[\w-]*(?:key|token|secret|password)[=\0]([^\0]+)", re.I)


def _drop(connections: dict[asyncio.AbstractEventLoop, Connection]) -> None:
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
        self.secrets += _SECRET_OPTION.findall("\0".join(settings.args))
        self._connections: dict[asyncio.AbstractEventLoop, Connection] = {}
        weakref.finalize(self, _drop, self._connections)

    async def _connect(self) -> tuple[Connection, mcp.Client]:
        loop = asyncio.get_running_loop()
        for key in [key for key, one in list(self._connections.items()) if one.task.done()]:
            self._connections.pop(key, None)
        if loop not in self._connections or self._connections[loop].task.cancelling():
            self._connections[loop] = Connection(self._settings, Redactor(self.secrets))
        connection = self._connections[loop]
        try:
            return connection, await asyncio.shield(connection.client)
        except ToolError as error:
            raise ToolError(f"Cannot connect to the MCP server {self._name}: {error}") from None

    async def tools(self) -> dict[str, AnyTool]:
        """By their full names, which may be illegal for a model."""
        if self._settings.disabled:
            return {}
        try:
            async with asyncio.timeout(2 * CONNECT_SECONDS):
                listed = await self._list()
        except ToolError as error:
            raise ConfigError(str(error)) from None
        except (mcp.MCPError, ValidationError, TimeoutError) as error:
            problem = Redactor(self.secrets)(describe(error))[:500]
            raise ConfigError(f"The MCP server {self._name} did not list its tools: {problem}") from None
        names = {f"mcp__{self._name}__{tool.name}": tool for tool in sorted(listed, key=lambda tool: tool.name)}
        return {name: self._wrap(name, tool) for name, tool in names.items()}

    async def _list(self) -> list[mcp_types.Tool]:
        _, client = await self._connect()
        listed: list[mcp_types.Tool] = []
        cursor = None
        for _page in range(_MOST_PAGES):
            page = await client.list_tools(cursor=cursor)
            if len(listed := listed + page.tools) > _MOST_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return listed
        raise ToolError(f"The MCP server {self._name} lists over {_MOST_TOOLS:,} tools or {_MOST_PAGES:,} pages.")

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
        except (mcp.MCPError, ValidationError) as error:
            if isinstance(error, mcp.MCPError) and not _is_lost(error):
                raise ToolError(str(error)) from None
            # Other calls may still be using the connection. If it is dead, the next one finds that out.
            cause = error.__cause__ if isinstance(error, ConnectionClosedError) and error.__cause__ else error
            problem = Redactor(self.secrets)(describe(cause))[:200].rstrip(".")
            raise ConnectionError(f"the MCP server {self._name} gave no usable answer ({problem})") from None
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


def _is_lost(error: mcp.MCPError) -> bool:
    """Whether this is the package's report of a missing or unreadable answer, and not the server's own refusal."""
    return isinstance(error, ConnectionClosedError) or error.message.startswith(_UNREADABLE)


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
        with suppress(ValueError):
            data = base64.b64decode(inner.data if block.type == "image" else inner.blob)
            return Attachment(data, str(getattr(inner, "uri", "image")))
    return f"[{block.type}: {getattr(block, 'uri', None) or getattr(block, 'mime_type', '')}]"
