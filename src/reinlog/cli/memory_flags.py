"""The flags that every `reinlog memory` command takes, and the memory that they name."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from cyclopts import Parameter

from reinlog.agent_file import load_memory
from reinlog.cli.sources import PricesFlag, price_table
from reinlog.events import Json
from reinlog.memory import Memory

T = TypeVar("T")


@Parameter(name="*")
@dataclass
class MemoryFlags:
    agent: Path | None = None
    """Take the settings from this agent file. Other flags outrank it."""
    namespace: str | None = None
    """The namespace, "default" by default."""
    user: str | None = None
    """This user's private memory in place of shared knowledge; a search covers both. "" is runs without a user."""
    store: str | None = None
    """Where memory is kept; else REINLOG_STORE; else ./.reinlog/."""
    embedder: str | None = None
    """local:HF_REPO, openai:NAME or none. By default the store's, or else a local multilingual model."""
    base_url: str | None = None
    """The address of an openai: embedder."""
    vectors: str | None = None
    """sqlite, chroma:URL or qdrant:URL. A folder can stand for the URL."""
    max_budget_usd: float | None = None
    """The cap on what an openai: embedder may cost, 5 by default."""
    prices: PricesFlag = None


def with_memory(flags: MemoryFlags | None, work: Callable[[Memory], Awaitable[T]]) -> T:
    given: Json = {key: value for key, value in vars(flags or MemoryFlags()).items() if value is not None}
    file, user = given.pop("agent", None), given.pop("user", None)
    given |= {"prices": price_table(given["prices"])} if "prices" in given else {}

    async def run() -> T:
        async with load_memory(file, **given) if file else Memory(**given) as memory:
            return await work(memory if user is None else memory.for_user(user or None))

    return asyncio.run(run())
