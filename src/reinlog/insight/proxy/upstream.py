"""Passing a request on and its reply back, byte for byte."""

from collections.abc import Mapping

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from reinlog.insight.proxy.tap import Tap
from reinlog.models.endpoint import Endpoint
from reinlog.models.faults import ModelFault
from reinlog.models.transport import Body as Payload
from reinlog.models.transport import proxy_for

MAX_HEADER_BYTES = 64 << 10  # a company's sign-in token can pass aiohttp's 8 KB
_FOR_ONE_HOP = {"host", "connection", "keep-alive", "transfer-encoding", "content-length", "upgrade", "te", "expect"}
_FOR_ONE_HOP |= {"accept-encoding", "content-encoding", "proxy-authorization"}
_ERROR_TYPES = {400: "invalid_request_error", 402: "billing_error", 403: "permission_error", 413: "request_too_large"}
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=15)  # the client's own timeout governs the rest


class Upstreams:
    """By wire format."""

    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = endpoints
        self._targets = {format: (URL(one.url), proxy_for(URL(one.url))) for format, one in endpoints.items()}
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_TIMEOUT,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def close(self) -> None:
        await self._client.close()

    async def forward(
        self, request: web.Request, format: str, data: bytes, tap: Tap | None = None
    ) -> web.StreamResponse:
        endpoint, (target, proxy) = self._endpoints[format], self._targets[format]
        base = target.raw_path.removesuffix("/messages").removesuffix("/chat/completions")
        url = target.with_path(base + request.rel_url.raw_path.removeprefix("/v1"), encoded=True)
        url = url.with_query([*target.query.items(), *request.query.items()])
        headers = CIMultiDict((k, v) for k, v in request.headers.items() if k.lower() not in _FOR_ONE_HOP)
        headers["accept-encoding"] = "identity"
        if login := endpoint.headers.get("authorization"):  # from the upstream's URL
            headers["authorization"] = login
        response = None
        try:
            async with self._client.request(
                request.method,
                url,
                headers=headers,
                data=Payload(data) if data else None,
                allow_redirects=False,
                proxy=proxy,
            ) as upstream:
                passed = CIMultiDict((k, v) for k, v in upstream.headers.items() if k.lower() not in _FOR_ONE_HOP)
                response = web.StreamResponse(status=upstream.status, headers=passed)
                if tap:
                    tap.status = upstream.status
                await response.prepare(request)
                while chunk := await upstream.content.readany():
                    try:
                        await response.write(chunk)
                    finally:
                        if tap:
                            tap.feed(chunk)
        except (aiohttp.ClientError, OSError) as error:
            never_sent = isinstance(error, (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError))
            message = f"The proxy {'cannot reach' if never_sent else 'lost its connection to'} {endpoint.shown_url}."
            if tap:
                tap.fault = tap.fault or ModelFault("transient", message, lost=not never_sent)
            if response is None:
                return error_response(502, message, may_retry=True)
            if request.transport:  # or the client would take half a reply for a whole one
                request.transport.close()
        return response


def error_response(status: int, message: str, *, may_retry: bool = False) -> web.Response:
    """In a shape that the SDKs of both formats read."""
    error = {"type": _ERROR_TYPES.get(status, "api_error"), "message": f"reinlog proxy: {message}"}
    headers = {"x-should-retry": str(may_retry).lower()}
    return web.json_response({"type": "error", "error": error}, status=status, headers=headers)
