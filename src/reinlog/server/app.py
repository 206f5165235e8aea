"""The server from start to stop."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from reinlog.errors import ConfigError, ReinlogError
from reinlog.server.api.routes import add_metrics, add_routes
from reinlog.server.console.pages import add_console
from reinlog.server.services import Services

log = logging.getLogger("reinlog.server.http")
# aiohttp answers a malformed request with a 400, and would also log a traceback that quotes it, perhaps with its key.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


@web.middleware
async def _finish_changes(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A client that hangs up ends its stream or its read at once, but must not leave a change half made."""
    return await (handler(request) if request.method == "GET" else asyncio.shield(handler(request)))


def make_app(services: Services) -> web.Application:
    async def health(request: web.Request) -> web.Response:
        try:
            await services.store.with_mail()
            status = "draining" if services.queue.is_draining else "ok"
        except ReinlogError:
            status = "store unavailable"
        return web.json_response({"status": status}, status=200 if status == "ok" else 503)

    async def count(request: web.Request, response: web.StreamResponse) -> None:
        services.metrics.requests.labels(response.status).inc()

    app = web.Application(middlewares=[_finish_changes])
    app.router.add_get("/health", health)
    app.on_response_prepare.append(count)
    add_metrics(app, services)
    if services.serves_clients:
        add_routes(app, services)
        add_console(app, services)
    return app


@asynccontextmanager
async def listening(services: Services, host: str, port: int) -> AsyncIterator[int]:
    """Gives the port. On the way out it drains, and goes on accepting messages for the next start meanwhile."""
    runner = web.AppRunner(
        make_app(services),
        access_log=None,
        logger=log,
        shutdown_timeout=1,
        handler_cancellation=True,
        auto_decompress=False,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except (OSError, OverflowError) as error:
            raise ConfigError(f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}.") from None
        await services.start()
        yield runner.addresses[0][1]
    finally:
        await services.drain()
        await runner.cleanup()
