"""Passing requests on and replies back, byte for byte, and recording them on the way."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from reinlog import events as ev
from reinlog.budget.prices import OwnPrice, find_tariff
from reinlog.errors import ConfigError, StoreError
from reinlog.insight.proxy.caps import OverCap, SharedCap, with_limit
from reinlog.insight.proxy.conversation import Conversation, echo_of
from reinlog.insight.proxy.conversations import Conversations
from reinlog.insight.proxy.requests import Body, decode_body, unbounded_part
from reinlog.journal import Store
from reinlog.loop.settlement import INTERRUPTED, Settlement
from reinlog.models.anthropic import AnthropicAssembler
from reinlog.models.endpoint import Endpoint
from reinlog.models.faults import ModelFault, fault_from_error
from reinlog.models.frames import UNREADABLE, Assembler, loads
from reinlog.models.openai_reply import OpenAIAssembler
from reinlog.models.transport import Body as Payload
from reinlog.models.transport import proxy_for
from reinlog.text import CREDENTIAL_NAME, url_secrets

MAX_REQUEST_BYTES = 64 << 20
_ROUTES = {"/messages": "anthropic", "/chat/completions": "openai"}
_FOR_ONE_HOP = {"host", "connection", "keep-alive", "transfer-encoding", "content-length", "upgrade", "te", "expect"}
_FOR_ONE_HOP |= {"accept-encoding", "content-encoding", "proxy-authorization"}
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=15)  # the client's own timeout governs the rest


class _Tap:
    """Reads a reply as it passes. Whatever goes wrong with that, the bytes still pass."""

    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        self.fault: ModelFault | None = None
        self.status = 0
        self._error = b""
        self.on_end: Callable[[], object] | None = None

    def end(self) -> None:
        if settle := self.on_end:
            self.on_end = None
            settle()

    def feed(self, chunk: bytes) -> None:
        if self.status >= 300:
            self._error += chunk[: 1 << 16] if len(self._error) < 1 << 16 else b""
        elif self.fault is None:
            self.attempt(lambda: self.assembler.feed(chunk))
            if self.assembler.closed or self.fault:
                self.end()

    def attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except ModelFault as fault:
            self.fault = fault
        except UNREADABLE:
            self.fault = ModelFault("transient", "The reply could not be read.", lost=True)

    def refusal(self) -> ModelFault:
        try:
            return fault_from_error(loads(self._error), self.status)
        except UNREADABLE:
            return fault_from_error(f"HTTP {self.status}", self.status)


class Proxy:
    def __init__(
        self,
        store: Store,
        upstreams: Mapping[str, Endpoint],
        cap: SharedCap,
        prices: Mapping[str, OwnPrice],
        name: str,
        report: Callable[[str, ev.ModelReplied | ev.ModelFailed | str], object],
    ) -> None:
        self._upstreams, self._cap, self._prices, self._report = upstreams, cap, prices, report
        self._conversations = Conversations(store, name)
        self._tariff = cache(lambda format, model: find_tariff(model, upstreams[format].shown_url, prices))
        self._targets = {format: (URL(one.url), proxy_for(URL(one.url))) for format, one in upstreams.items()}

    async def start(self, port: int) -> int:
        self._tariff("anthropic", "claude")  # loads the prices now, not during the first request
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), timeout=_TIMEOUT
        )
        self._releasing = asyncio.create_task(self._conversations.release_idle())
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=5)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, "127.0.0.1", port).start()
        except (OSError, OverflowError) as error:
            await self.close()
            raise ConfigError(f"Cannot listen on 127.0.0.1:{port}: {error}. Choose another with --port.") from None
        return int(self._runner.addresses[0][1])

    async def close(self) -> None:
        await self._runner.cleanup()
        self._releasing.cancel()
        await self._client.close()
        await self._conversations.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if "origin" in request.headers:  # any web page could otherwise spend the cap, or fill the store
            return _error(403, "The proxy takes no requests from web pages.")
        route, data = request.path.removeprefix("/v1"), await request.read()
        format = _ROUTES.get(route) if request.method == "POST" else None
        if format is None:
            if request.method == "POST" and not route.endswith("/count_tokens"):
                if self._cap.is_set:
                    return self._refuse(f"The cost of {request.path} cannot be bounded, so it is refused under a cap.")
                self._report("", f"A request to {request.path} was passed on unrecorded.")
            format = "anthropic" if "anthropic-version" in request.headers else "openai"
            return await self._forward(request, format, route, data, None)
        try:
            return await self._record(request, format, route, data)
        except ConfigError as problem:
            return self._refuse(f"A request with {problem} is refused under a cap.")
        except OverCap as problem:
            return self._refuse(str(problem))
        except StoreError as problem:
            return self._refuse(str(problem), 503)

    def _refuse(self, message: str, status: int = 402) -> web.Response:
        self._report("", message)
        return _error(status, message)

    async def _record(self, request: web.Request, format: str, route: str, data: bytes) -> web.StreamResponse:
        secrets = [value.rpartition(" ")[2] for name, value in request.headers.items() if CREDENTIAL_NAME.search(name)]
        secrets += url_secrets(request.path_qs) + self._upstreams[format].secrets
        conversation = None
        try:
            body = decode_body(data)
            conversation = await self._conversations.find(body, hash(data), secrets)
            await conversation.take_request(format, body)
            call = await self._reserve(format, body, data, conversation)
        except BaseException as error:
            if conversation:
                self._conversations.put_back(conversation, hash(data))
            if isinstance(error, ConfigError) or not isinstance(error, UNREADABLE):
                raise
            if self._cap.is_set:
                return _error(400, f"The proxy cannot read this request, so it cannot bound its cost: {error}")
            self._report("", f"A request was passed on unrecorded, because it could not be read: {error}")
            return await self._forward(request, format, route, data, None)
        tap = _Tap((AnthropicAssembler if format == "anthropic" else OpenAIAssembler)(lambda text: None))
        # Settled with the reply's last frame, not at the connection's end: the next request may follow at once.
        tap.on_end = lambda: self._settle(call, tap, hash(data))
        try:
            if self._cap.is_set:  # the reservation must outlive a crash
                tap.fault = ModelFault("fatal", "The store could not be written.")
                await conversation.session.commit()
                tap.fault, data = None, with_limit(data, body, call.reserved.max_tokens)
            return await self._forward(request, format, route, data, tap)
        finally:
            tap.end()
            try:
                await asyncio.shield(conversation.session.commit())
            except StoreError as problem:
                self._report("", str(problem))

    async def _reserve(self, format: str, body: Body, data: bytes, conversation: Conversation) -> "_Call":
        state, tariff = conversation.session.state, self._tariff(format, body.model)
        assert state.history.definition is not None
        if self._cap.is_set and (part := unbounded_part(body, state.history.definition)):
            raise ConfigError(part)
        size, price = conversation.size(body, len(data), exact=self._cap.is_set), tariff.now()
        reserved = await self._cap.reserve(state.ledger, price, size, body, data)
        conversation.session.record(reserved)
        return _Call(
            conversation, reserved, size.estimate, Settlement(state, reserved, price, tariff.own, self._prices)
        )

    def _settle(self, call: "_Call", tap: _Tap, request_hash: int) -> None:
        conversation, outcome = call.conversation, None
        if tap.status >= 300:
            tap.fault = tap.refusal()

        def read() -> None:
            nonlocal outcome
            reply = tap.assembler.finish()
            sent_ids, echo = echo_of(reply.content)
            outcome = call.settlement.replied(reply, call.estimate)
            if outcome.estimated and self._cap.is_set:  # unreported thinking may have used the whole reservation
                outcome.unconfirmed_usd = max(
                    ev.ZERO, (call.reserved.reserved_usd or ev.ZERO) - (outcome.cost_usd or ev.ZERO)
                )
            outcome.content = loads(conversation.session.redact(ev.encode(outcome.content).decode()))
            conversation.take_reply(outcome, sent_ids, echo)

        if tap.fault is None:
            tap.attempt(read)
        settled: ev.ModelReplied | ev.ModelFailed | None = outcome
        if settled is None:
            fault, usage, is_final = tap.fault or INTERRUPTED, None, False
            with suppress(*UNREADABLE):
                usage, is_final = tap.assembler.reported()
            settled = call.settlement.failed(fault, usage, is_final)
            settled.message = conversation.session.redact(settled.message)
            conversation.session.record(settled)
        self._cap.settle(call.reserved, settled)
        self._conversations.put_back(conversation, None if outcome else request_hash)
        self._report(conversation.session.id, settled)

    async def _forward(
        self, request: web.Request, format: str, route: str, data: bytes, tap: _Tap | None
    ) -> web.StreamResponse:
        endpoint, (target, proxy) = self._upstreams[format], self._targets[format]
        base = target.path.removesuffix("/messages").removesuffix("/chat/completions")
        url = target.with_path(base + route).with_query([*target.query.items(), *request.query.items()])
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
            if tap and not tap.assembler.closed:
                tap.fault = tap.fault or ModelFault("transient", message, lost=not never_sent)
            if response is None:
                return _error(502, message, may_retry=True)
            if request.transport:  # or the client would take half a reply for a whole one
                request.transport.close()
        return response


class _Call(NamedTuple):
    conversation: Conversation
    reserved: ev.ModelRequested
    estimate: int
    settlement: Settlement


def _error(status: int, message: str, *, may_retry: bool = False) -> web.Response:
    """In a shape that the SDKs of both formats read."""
    error = {"type": "billing_error" if status == 402 else "api_error", "message": f"reinlog proxy: {message}"}
    headers = {"x-should-retry": str(may_retry).lower()}
    return web.json_response({"type": "error", "error": error}, status=status, headers=headers)
