"""`reinlog serve`."""

import asyncio
import gc
import logging
import resource
import signal
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from reinlog.agent_file import naming, read_settings
from reinlog.checks import require_extra
from reinlog.cli.sessions import StoreFlag
from reinlog.cli.terminal import say
from reinlog.errors import ConfigError
from reinlog.models.endpoint import read_environment


def serve(
    *agent_files: Path,
    port: int = 8400,
    host: str = "127.0.0.1",
    defaults: Path | None = None,
    model: str | None = None,
    base_url: str | None = None,
    allow_host: list[str] | None = None,
    webhook: str | None = None,
    workspaces: Path | None = None,
    max_runs: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 100,
    drain_seconds: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 30,
    new_key: bool = False,
    store: StoreFlag = None,
) -> None:
    """Serve agents to the Anthropic SDK, with schedules and a web console.

    Args:
        agent_files: Agents to serve, beside those that clients create.
        port: 8400 by default; 0 takes a free one.
        host: Loopback by default.
        defaults: An agent file with the endpoint, prices, limits, rules and hooks for the agents that clients create.
        model: Outranks the agent files' model. A local: one is then open to clients too.
        base_url: A gateway's address.
        allow_host: A private host that clients' agents may reach, such as http://10.0.0.5:8080. Can be repeated.
        webhook: A URL to tell when a run ends or needs a person. It needs REINLOG_WEBHOOK_SECRET.
        workspaces: The folder for sessions' workspaces; by default beside the store.
        max_runs: How many run at once, 100 by default. The rest wait.
        drain_seconds: How long runs get after SIGTERM, 30 by default.
        new_key: Replace the generated key, if REINLOG_API_KEY is not set.
    """
    require_extra("server", "cronsim", "prometheus_client")
    from reinlog.server.app import listening
    from reinlog.server.options import Options
    from reinlog.server.services import Services

    environment = read_environment()
    options = Options(
        files=agent_files,
        defaults=defaults,
        overrides={key: value for key, value in (("model", model), ("base_url", base_url)) if value},
        store=store or _common_store([*agent_files, *filter(None, [defaults])]),
        workspaces=workspaces,
        allowed_hosts=allow_host or (),
        max_runs=max_runs,
        drain_seconds=drain_seconds,
        webhook_url=webhook,
        api_key=environment.get("REINLOG_API_KEY", "").strip(),
        webhook_secret=environment.get("REINLOG_WEBHOOK_SECRET", "").strip(),
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with suppress(ValueError, OSError):  # each stream and each model call is a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with aclosing(Services(options)) as services:
            await services.open()
            if key := await services.keys.set_up(options.api_key, renew=new_key):
                say(f"The API key, which is shown only this once: {key}", "bold")
            # A full collection stops every stream, so it leaves out what lives for good, and comes less often.
            gc.freeze()
            gc.set_threshold(5_000, 10, 50)
            async with listening(services, host, port) as bound:
                say(f"Listening on http://{f'[{host}]' if ':' in host else host}:{bound}")
                await stop.wait()
                say("Draining.")

    asyncio.run(run())


def _common_store(files: list[Path]) -> str | None:
    named = set()
    for file in files:
        with naming(file):
            named.add(read_settings(file, {})[0].get("store"))
    if len(named := named - {None}) > 1:
        raise ConfigError("The agent files name different stores, and a server has one. Choose it with --store.")
    return next(iter(named), None)
