"""What every request to the API goes through: its key, and errors in the API's shape."""

import logging
from contextlib import nullcontext
from functools import partial
from math import inf

from aiohttp import web

from reinlog.errors import ConfigError, SessionBusyError, SessionError, StoreError
from reinlog.events import encode
from reinlog.server.api import agents, deployments, environments, events, sessions, stream, work
from reinlog.server.api.call import Call, Params, Route
from reinlog.server.keys import Caller
from reinlog.server.limits import LARGE_BODY_BYTES
from reinlog.server.problems import Refused, unsupported
from reinlog.server.records import new_id
from reinlog.server.services import Services
from reinlog.text import head_and_tail, well_formed

log = logging.getLogger("reinlog.server")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STATUSES = {ConfigError: 400, SessionBusyError: 409, SessionError: 404, StoreError: 503}


def add_routes(app: web.Application, services: Services) -> None:
    modules = (agents, work, environments, sessions, events, stream, deployments)
    for route in (route for module in modules for route in module.ROUTES):
        app.router.add_route(route.method, f"/v1{route.path}", partial(_handle, services, route))
    app.router.add_route("*", "/v1/{rest:.*}", partial(_handle, services, Route("GET", "", _unknown, has_query=True)))


def add_metrics(app: web.Application, services: Services) -> None:
    app.router.add_get("/metrics", partial(_handle, services, Route("GET", "", _metrics)))


async def _unknown(call: Call) -> None:
    raise Refused(404, f"{call.request.method} {call.request.path:.200} is not supported by this server.")


async def _metrics(call: Call) -> web.Response:
    return web.Response(body=call.services.metrics.as_text(), content_type="text/plain")


async def _identify(services: Services, request: web.Request) -> Caller:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    # A worker's client may also carry its owner's x-api-key. The narrower key is the one that counts.
    key = bearer.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
    if not key or (caller := await services.keys.identify(key)) is None:
        raise Refused(401, "The key is missing or wrong. Send it as a Bearer token or in x-api-key.")
    return caller


async def _handle(services: Services, route: Route, request: web.Request) -> web.StreamResponse:
    headers = {"request-id": new_id("req")}
    try:
        call = Call(request, services, await _identify(services, request))
        if call.caller.environment_id and not route.for_workers:
            raise Refused(403, "An environment's key is valid only for its work queue and its sessions' tools.")
        if "anthropic-workspace-id" in request.headers:
            raise unsupported("workspace_id")
        if not route.has_query:
            call.query(Params)
        is_large = (
            request.method == "POST" and request.body_exists and (request.content_length or inf) > LARGE_BODY_BYTES
        )
        async with services.large_bodies if is_large else nullcontext():
            result = await route.handler(call)
        if isinstance(result, web.StreamResponse):
            return result
        return web.Response(body=encode(result), content_type="application/json", headers=headers)
    except Exception as error:
        refused = as_refusal(error)
    kind = _TYPES.get(refused.status, "api_error" if refused.status >= 500 else "invalid_request_error")
    body = {"type": kind, "message": told(refused)} | ({"details": refused.details} if refused.details else {})
    # Requests carry no idempotency key, so the SDK must repeat only what has surely not been done.
    headers["x-should-retry"] = "true" if refused.status in (429, 503) and request.method == "GET" else "false"
    data = encode({"type": "error", "error": body, "request_id": headers["request-id"]})
    return web.Response(status=refused.status, body=data, content_type="application/json", headers=headers)


def told(refused: Refused) -> str:
    """It may quote a request, which can be long, and whose headers need not be UTF-8."""
    return well_formed(head_and_tail(str(refused), 2_000))


def as_refusal(error: Exception) -> Refused:
    if isinstance(error, Refused):
        return error
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    if status < 500:
        return Refused(status, str(error))
    log.error("A request failed: %s", error, exc_info=error if status == 500 else None)
    return Refused(status, "The server could not do this. Its log says why.")
