"""The server from start to stop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from reinlog.errors import ConfigError, ReinlogError
from reinlog.server.api.routes import add_metrics, add_routes
from reinlog.server.console.pages import add_console
from reinlog.server.options import MAX_BODY_BYTES
from reinlog.server.services import Services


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

    app = web.Application(client_max_size=MAX_BODY_BYTES)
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
    runner = web.AppRunner(make_app(services), access_log=None, shutdown_timeout=1)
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
