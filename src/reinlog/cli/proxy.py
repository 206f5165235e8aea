"""`reinlog proxy`."""

import asyncio
import signal
import sys

from reinlog.budget.money import format_dollars
from reinlog.cli.sessions import StoreFlag
from reinlog.cli.sources import PricesFlag, own_prices
from reinlog.cli.terminal import say
from reinlog.events import ModelFailed, ModelReplied
from reinlog.journal import open_store
from reinlog.models.endpoint import resolve_endpoint
from reinlog.settings import Settings, read_caps
from reinlog.text import one_line


def proxy(
    *,
    port: int = 8788,
    upstream: str | None = None,
    max_budget_usd: float | None = None,
    max_session_usd: float | None = None,
    name: str = "proxy",
    prices: PricesFlag = None,
    store: StoreFlag = None,
) -> None:
    """Record, and optionally cap, any agent that can be given a base URL.

    Args:
        port: On 127.0.0.1; 8788 by default. 0 picks a free one.
        upstream: A gateway's base URL. By default, Anthropic's and OpenAI's own.
        max_budget_usd: A cap on everything that passes until the proxy stops.
        max_session_usd: A cap on each conversation.
        name: The agent's name in reports.
    """
    from reinlog.insight.proxy.caps import SharedCap
    from reinlog.insight.proxy.server import Proxy

    caps = read_caps(Settings(max_budget_usd=max_budget_usd, max_session_usd=max_session_usd))
    # Not from ANTHROPIC_BASE_URL, which may well point here.
    upstreams = {format: resolve_endpoint(format, upstream, None, {}, {}) for format in ("anthropic", "openai")}
    given, opened = own_prices(prices), open_store(store)

    async def serve() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await opened.open()
        server = Proxy(opened, upstreams, SharedCap(caps.prompt, caps.session), given, name, _report)
        url = f"http://127.0.0.1:{await server.start(port)}"
        say(f"Listening on {url}\nANTHROPIC_BASE_URL={url}  OPENAI_BASE_URL={url}/v1")
        await stop.wait()
        await server.close()
        await opened.close()

    asyncio.run(serve())


def _report(session_id: str, what: ModelReplied | ModelFailed | str) -> None:
    if isinstance(what, ModelReplied):
        tools = ", ".join(call.name for call in what.calls) or what.stop_reason
        line = f"{what.usage.prompt:,} in · {what.usage.output:,} out · {format_dollars(what.cost_usd)} · {tools}"
    else:
        line = what if isinstance(what, str) else what.message
    say(one_line(f"{session_id} {line}", 300), "dim" if isinstance(what, ModelReplied) else "yellow", to=sys.stderr)
