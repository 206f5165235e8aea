"""Taking a client's requests: which are recorded, which pass unrecorded, and which are refused."""

import asyncio
from collections.abc import Callable, Mapping
from functools import lru_cache

from aiohttp import web

from reinlog import events as ev
from reinlog.budget.prices import OwnPrice, find_tariff
from reinlog.errors import ConfigError, StoreError
from reinlog.insight.json_size import MAX_VALUES, has_too_many_values
from reinlog.insight.proxy.caps import OverCap, SharedCap, with_limit
from reinlog.insight.proxy.conversation import Conversation
from reinlog.insight.proxy.conversations import Conversations
from reinlog.insight.proxy.requests import Body, decode_body, unbounded_part
from reinlog.insight.proxy.tap import Tap
from reinlog.insight.proxy.upstream import MAX_HEADER_BYTES, Upstreams, error_response
from reinlog.journal import Store
from reinlog.loop.settlement import Settlement
from reinlog.models.endpoint import Endpoint
from reinlog.models.faults import ModelFault
from reinlog.models.frames import UNREADABLE
from reinlog.text import CREDENTIAL_NAME, url_secrets

MAX_REQUEST_BYTES = 64 << 20
_ROUTES = {"/messages": "anthropic", "/chat/completions": "openai"}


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
        self._endpoints, self._cap, self._prices, self._report = upstreams, cap, prices, report
        self._conversations = Conversations(store, name)
        self._tariff = lru_cache(1024)(lambda format, model: find_tariff(model, upstreams[format].shown_url, prices))

    async def start(self, port: int) -> int:
        self._tariff("anthropic", "claude")  # loads the prices now, not during the first request
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._upstream = Upstreams(self._endpoints)
        self._releasing = asyncio.create_task(self._conversations.release_idle())
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, max_field_size=MAX_HEADER_BYTES, shutdown_timeout=5
        )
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
        await self._upstream.close()
        await self._conversations.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if "origin" in request.headers:  # any web page could otherwise spend the cap, or fill the store
            return error_response(403, "The proxy takes no requests from web pages.")
        try:
            route, data = request.path.removeprefix("/v1"), await request.read()
        except web.HTTPRequestEntityTooLarge:
            return self._refuse(f"The request is larger than {MAX_REQUEST_BYTES >> 20} MB.", 413)
        except web.RequestPayloadError:
            return self._refuse("The request's body cannot be decoded.", 400)
        format = _ROUTES.get(route) if request.method == "POST" else None
        if format is None:
            if request.method == "POST" and not route.endswith("/count_tokens"):
                if self._cap.is_set:
                    return self._refuse(f"The cost of {request.path} cannot be bounded, so it is refused under a cap.")
                self._report("", f"A request to {request.path} was passed on unrecorded.")
            format = "anthropic" if "anthropic-version" in request.headers else "openai"
            return await self._upstream.forward(request, format, data)
        if has_too_many_values(data):
            return self._refuse(f"The request holds over {MAX_VALUES:,} JSON values.", 413)
        try:
            return await self._record(request, format, data)
        except ConfigError as problem:
            return self._refuse(f"A request with {problem} is refused under a cap.")
        except OverCap as problem:
            return self._refuse(str(problem))
        except StoreError as problem:
            return self._refuse(str(problem), 503)

    def _refuse(self, message: str, status: int = 402) -> web.Response:
        self._report("", message)
        return error_response(status, message)

    async def _record(self, request: web.Request, format: str, data: bytes) -> web.StreamResponse:
        secrets = [value.rpartition(" ")[2] for name, value in request.headers.items() if CREDENTIAL_NAME.search(name)]
        secrets += url_secrets(request.path_qs) + self._endpoints[format].secrets
        conversation = None
        try:
            body = decode_body(data)
            conversation = await self._conversations.find(body, hash(data), secrets)
            await conversation.take_request(format, body)
            tap, reserved = await self._reserve(format, body, data, conversation)
        except BaseException as error:
            if conversation:
                self._conversations.put_back(conversation, hash(data))
            if isinstance(error, ConfigError) or not isinstance(error, UNREADABLE):
                raise
            if self._cap.is_set:
                return error_response(400, f"The proxy cannot read this request, so it cannot bound its cost: {error}")
            self._report("", f"A request was passed on unrecorded, because it could not be read: {error}")
            return await self._upstream.forward(request, format, data)
        try:
            if self._cap.is_set:  # the reservation must outlive a crash
                tap.fault = ModelFault("fatal", "The store could not be written.")
                await conversation.session.commit()
                tap.fault = ModelFault("fatal", "The request is not UTF-8.")
                try:
                    data, tap.fault = with_limit(format, data, body, reserved.max_tokens), None
                except UNREADABLE:
                    return error_response(400, "The request is not UTF-8.")
            return await self._upstream.forward(request, format, data, tap)
        finally:
            tap.end()
            try:
                await asyncio.shield(conversation.session.commit())
            except StoreError as problem:
                self._report("", str(problem))

    async def _reserve(
        self, format: str, body: Body, data: bytes, conversation: Conversation
    ) -> tuple[Tap, ev.ModelRequested]:
        state, tariff, cap = conversation.session.state, self._tariff(format, body.model), self._cap
        assert state.history.definition is not None
        if cap.is_set and (part := unbounded_part(body, state.history.definition)):
            raise ConfigError(part)
        size, price = await conversation.size(body, len(data), exact=cap.is_set), tariff.now()
        reserved = await cap.reserve(state.ledger, price, size, body, data)
        conversation.session.record(reserved)

        def settle(outcome: ev.ModelReplied | ev.ModelFailed) -> None:
            cap.settle(reserved, outcome)
            self._conversations.put_back(conversation, hash(data) if isinstance(outcome, ev.ModelFailed) else None)
            self._report(conversation.session.id, outcome)

        settlement = Settlement(state, reserved, price, tariff.own, self._prices)
        held = reserved.reserved_usd if cap.is_set else None
        return Tap(format, conversation, settlement, size.estimate, held, settle), reserved
