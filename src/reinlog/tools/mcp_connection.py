"""A connection to an MCP server, over stdio or streamable HTTP."""

import asyncio
import logging
import os
import socket
import tempfile
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Annotated, Any, Literal, TextIO

import httpx2
import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from msgspec import Meta, Struct

from reinlog.errors import ToolError
from reinlog.events import Json
from reinlog.models.frames import loads
from reinlog.policy.jail import helper_command
from reinlog.policy.network import CheckingResolver
from reinlog.text import Redactor

CONNECT_SECONDS = 60  # npx and uvx may download the server first
MAX_MESSAGE_BYTES = 64 << 20
_LOG_BYTES = 8192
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


class Connection:
    """The client lives in a task of its own, since it must be closed by the task that opened it."""

    def __init__(self, settings: ServerSettings, redact: Redactor) -> None:
        self._redact = redact
        self.client: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._hold(settings))

    async def _hold(self, settings: ServerSettings) -> None:
        with tempfile.TemporaryFile("a+") as log:
            try:
                async with AsyncExitStack() as stack:
                    async with asyncio.timeout(CONNECT_SECONDS):
                        transport = await _transport(settings, log, stack)
                        # A result that does not fit its schema is still the result of a call that has been made.
                        client = await stack.enter_async_context(mcp.Client(transport, validate_tool_results=False))
                    self.client.set_result(client)
                    await asyncio.Event().wait()
            except Exception as error:
                if not self.client.done():
                    start = max(0, os.fstat(log.fileno()).st_size - _LOG_BYTES)
                    said = self._redact(os.pread(log.fileno(), _LOG_BYTES, start).decode(errors="replace"))[-500:]
                    self.client.set_exception(ToolError(f"{self._redact(describe(error))} {said}".strip()))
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


def _limit_body(response: httpx2.Response) -> None:
    """The package limits an event, but reads a plain answer whole, whatever it unpacks to."""
    chunks = response.aiter_bytes

    async def limited(chunk_size: int | None = None) -> AsyncGenerator[bytes, None]:
        room = MAX_MESSAGE_BYTES
        async with aclosing(chunks(chunk_size)) as source:
            async for chunk in source:
                if (room := room - len(chunk)) < 0:
                    raise httpx2.ReadError(f"the answer has over {MAX_MESSAGE_BYTES >> 20} MB")
                yield chunk

    response.aiter_bytes = limited  # type: ignore[method-assign]


async def _check(response: httpx2.Response, log: TextIO) -> None:
    """The package reports every bad status in the same words, though some say that a call may have been made."""
    kind, status, request = response.headers.get("content-type", "").lower(), response.status_code, response.request
    if not kind.startswith("text/event-stream"):
        _limit_body(response)
    if status >= 400:
        log.truncate(0)
        print(f"The last status was HTTP {status}.", file=log, flush=True)
    is_verdict = status < 500 or status == 503 or (status == 500 and kind.startswith("application/json"))
    if not is_verdict and request.method == "POST" and loads(await request.aread()).get("method") == "tools/call":
        raise httpx2.RemoteProtocolError(f"HTTP {status}")


async def _transport(settings: ServerSettings, log: TextIO, stack: AsyncExitStack) -> Any:
    if settings.url:
        timeout = httpx2.Timeout(30, read=settings.timeout + 30)
        if settings.public_only:  # now too, because the client hides why a request failed
            await _public_address(httpx2.URL(settings.url))
        guard: Json = {"transport": _PublicTransport(), "trust_env": False} if settings.public_only else {}
        hooks: Json = {"response": [partial(_check, log=log)]}
        client = httpx2.AsyncClient(headers=settings.headers, timeout=timeout, event_hooks=hooks, **guard)
        return streamable_http_client(
            settings.url,
            http_client=await stack.enter_async_context(client),
            keep_open_on_network_error=True,
            max_sse_event_size=MAX_MESSAGE_BYTES,
        )
    # The package passes on only harmless variables. The tether ends the server even if we are killed.
    python, *tether = helper_command("tether")
    arguments = [*tether, str(MAX_MESSAGE_BYTES), settings.command, *settings.args]
    return stdio_client(
        mcp.StdioServerParameters(command=python, args=arguments, env=settings.env, cwd=settings.cwd), log
    )


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{str(error).rstrip('.') or type(error).__name__}."
