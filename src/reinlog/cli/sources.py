"""What the reporting commands read: a stored session or a path, and the user's own prices."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from reinlog.agent_file import naming, read_table
from reinlog.budget.given import read_prices
from reinlog.budget.prices import OwnPrice
from reinlog.cli.sessions import with_store
from reinlog.errors import ConfigError, SessionError

if TYPE_CHECKING:
    from reinlog.insight.trace import Reading, Trace

PricesFlag = Annotated[Path | None, Parameter(help="A TOML file with a [prices] table, such as an agent file.")]


def price_table(path: Path) -> Any:
    with naming(path):
        if "prices" not in (table := read_table(path)):
            raise ConfigError("it has no [prices] table.")
    return table["prices"]


def own_prices(path: Path | None) -> dict[str, OwnPrice]:
    return read_prices(price_table(path) if path else {})


def is_path(source: str, store: str | None) -> bool:
    """A session wins over a folder that happens to have its name."""
    if os.path.isfile(source):
        return True
    try:
        with_store(store, lambda opened: opened.session(source))
    except SessionError as error:
        if os.path.exists(source):
            return True
        raise SessionError(f"There is no file or folder {source!r}. {error}") from None
    return False


def read_traces(source: str, store: str | None, reading: "Reading") -> Iterator["Trace"]:
    from reinlog.insight import export, readers

    if is_path(source, store):
        return readers.read_path(Path(source), reading)
    return readers.journal.traces_of(
        with_store(store, lambda opened: export.from_store(opened, source, with_content=False))
    )
