"""`reinlog serve` and `reinlog worker`."""

import asyncio
import gc
import logging
import os
import resource
import signal
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from reinlog.agent_file import naming, read_settings
from reinlog.checks import require_extra
from reinlog.cli.sessions import StoreFlag
from reinlog.cli.terminal import Exit, say
from reinlog.errors import ConfigError
from reinlog.models.endpoint import read_environment

if TYPE_CHECKING:
    from reinlog.server.services import Services


@Parameter(name="*")
@dataclass
class Flags:
    host: str = "127.0.0.1"
    """Loopback by default."""
    defaults: Path | None = None
    """An agent file with the endpoint, prices, limits, rules and hooks for the agents that clients create."""
    model: str | None = None
    """Outranks the agent files' model. A local: one is then open to clients too."""
    base_url: str | None = None
    """A gateway's address."""
    allow_host: list[str] | None = None
    """A private host that clients' agents may reach, such as http://10.0.0.5:8080. Can be repeated."""
    webhook: str | None = None
    """A URL to tell when a run ends or needs a person. It needs REINLOG_WEBHOOK_SECRET."""
    workspaces: Path | None = None
    """The folder for sessions' workspaces; by default beside the store."""
    max_runs: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 100
    """How many run at once, 100 by default. The rest wait."""
    drain_seconds: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 30
    """How long runs get after SIGTERM, 30 by default."""
    temporal: str | None = None
    """HOST:PORT[/NAMESPACE] of the Temporal that hands runs to workers; else REINLOG_TEMPORAL."""
    store: StoreFlag = None
    records: str | None = None
    """A file or Postgres for agents, schedules and keys, beside a Redis store; else REINLOG_RECORDS."""


def serve(*agent_files: Path, port: int = 8400, new_key: bool = False, flags: Flags | None = None) -> Exit:
    """Serve agents to the Anthropic SDK, with schedules and a web console.

    Args:
        agent_files: Agents to serve, beside those that clients create.
        port: 8400 by default; 0 takes a free one.
        new_key: Replace the generated key, if REINLOG_API_KEY is not set.
    """
    return _run(agent_files, flags or Flags(), port, is_worker=False, new_key=new_key)


def worker(*agent_files: Path, port: int = 0, flags: Flags | None = None) -> Exit:
    """Run the sessions of servers that were started with --temporal. Give it the same files and flags.

    Args:
        agent_files: As for the servers.
        port: For /health and /metrics; a free one by default.
    """
    return _run(agent_files, flags or Flags(), port, is_worker=True, new_key=False)


def _services(agent_files: Sequence[Path], flags: Flags, is_worker: bool) -> "Services":
    from reinlog.server.options import Options
    from reinlog.server.services import Services

    environment = read_environment()
    options = Options(
        files=agent_files,
        defaults=flags.defaults,
        overrides={key: value for key, value in (("model", flags.model), ("base_url", flags.base_url)) if value},
        store=flags.store or _common_store([*agent_files, *filter(None, [flags.defaults])]),
        records=flags.records or os.environ.get("REINLOG_RECORDS"),
        temporal=flags.temporal,
        workspaces=flags.workspaces,
        allowed_hosts=flags.allow_host or (),
        max_runs=flags.max_runs,
        drain_seconds=flags.drain_seconds,
        webhook_url=flags.webhook,
        api_key=environment.get("REINLOG_API_KEY", "").strip(),
        webhook_secret=environment.get("REINLOG_WEBHOOK_SECRET", "").strip(),
        temporal_key=environment.get("TEMPORAL_API_KEY", "").strip(),
    )
    if not options.temporal:
        if is_worker:
            raise ConfigError(
                "A worker needs --temporal ADDRESS. Without Temporal, `reinlog serve` runs sessions itself."
            )
        return Services(options)
    from reinlog.server.fleet.member import Member
    from reinlog.server.fleet.worker import Runner

    return Runner(options) if is_worker else Member(options)


def _run(agent_files: Sequence[Path], flags: Flags, port: int, *, is_worker: bool, new_key: bool) -> Exit:
    flags.temporal = flags.temporal or os.environ.get("REINLOG_TEMPORAL")
    if is_worker or flags.temporal:
        require_extra("temporal", "temporalio", "psycopg")
    require_extra("server", "cronsim", "prometheus_client")
    from reinlog.server.app import listening

    host = flags.host
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with suppress(ValueError, OSError):  # each stream and each model call is a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def run() -> Exit:
        async with aclosing(_services(agent_files, flags, is_worker)) as services:
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, services.should_stop.set)
            await services.open()
            if key := await services.keys.set_up(services.options.api_key, renew=new_key):
                say(f"The API key, which is shown only this once: {key}", "bold")
            # A full collection stops every stream, so it leaves out what lives for good, and comes less often.
            gc.freeze()
            gc.set_threshold(5_000, 10, 50)
            async with listening(services, host, port) as bound:
                say(f"Listening on http://{f'[{host}]' if ':' in host else host}:{bound}")
                await services.should_stop.wait()
                say("Draining.")
        return Exit.FAILED if services.has_failed else Exit.SUCCESS

    return asyncio.run(run())


def _common_store(files: list[Path]) -> str | None:
    named = set()
    for file in files:
        with naming(file):
            named.add(read_settings(file, {})[0].get("store"))
    if len(named := named - {None}) > 1:
        raise ConfigError("The agent files name different stores, and a server has one. Choose it with --store.")
    return next(iter(named), None)
