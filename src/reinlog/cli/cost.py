"""`reinlog cost`."""

import sys
import time
from collections.abc import Sequence
from csv import writer
from datetime import date
from typing import Any

from reinlog.budget.money import format_dollars
from reinlog.budget.prices import find_tariff
from reinlog.checks import duration_ms
from reinlog.cli.analyze import print_caveats
from reinlog.cli.sessions import StoreFlag, with_store
from reinlog.cli.sources import PricesFlag, own_prices, read_traces
from reinlog.cli.tables import print_table
from reinlog.cli.terminal import print_json, say
from reinlog.errors import ConfigError

_TOKENS = {
    "INPUT": "input_tokens",
    "CACHED": "cache_read_input_tokens",
    "WRITTEN": "cache_creation_input_tokens",
    "OUTPUT": "output_tokens",
}


def cost(
    source: str | None = None,
    /,
    *,
    by: str | None = None,
    since: str | None = None,
    compare: str | None = None,
    json: bool = False,
    csv: bool = False,
    model: str | None = None,
    prices: PricesFlag = None,
    store: StoreFlag = None,
) -> None:
    """Show spend by day, agent, model and tool.

    Args:
        source: A session, or a file or folder of other logs. By default, the whole store.
        by: One table by these, such as day,model. By default there is a table for each of the four.
        since: A day in UTC, such as 2027-01-01, or an age, such as 30d.
        compare: Also price the same tokens on this model.
        json: Print JSON.
        csv: Print CSV.
        model: The model of a recorder file.
    """
    from reinlog.insight import costs
    from reinlog.insight.trace import Reading

    chosen: Any = (by or "").replace(",", " ").split()
    if not set(chosen) <= set(costs.DIMENSIONS) or (json and csv):
        raise ConfigError(
            "Give --json or --csv, not both." if json and csv else "--by takes day, agent, model and tool."
        )
    given = own_prices(prices)
    other = (
        find_tariff(compare.removeprefix("anthropic:").removeprefix("openai:"), own_prices=given).now()
        if compare
        else None
    )
    if compare and other is None:
        raise ConfigError(f"No price is known for {compare!r}. Give it with --prices.")
    reading, first_day = Reading(model, given, detailed=False), _first_day(since)
    if source is None:
        spend = with_store(store, lambda opened: opened.spend())
    else:
        spend = costs.spend_in(read_traces(source, store, reading))
    spend = [(key, spent) for key, spent in spend if key.day >= first_day]

    (total,) = costs.tabulate(spend, [], other)
    unpriced, skipped = sorted({key.model for key, spent in spend if spent.unpriced}), dict(+reading.skipped)
    if csv:
        columns = chosen or list(costs.DIMENSIONS)
        rows = [map(_spreadsheet_cell, row.values()) for row in costs.tabulate(spend, columns, other)]
        writer(sys.stdout).writerows([[*dict.fromkeys(columns), *total], *rows])
        for what, count in skipped.items():
            say(f"Skipped {what}: {count:,}.", to=sys.stderr)
        return
    tables = {"rows": chosen} if chosen else {f"by_{name}": [name] for name in costs.DIMENSIONS}
    saving = costs.cascade_saving(spend)
    if json:
        head = {"total_cost_usd": total["cost_usd"], "total": total, "unpriced_models": unpriced, "skipped": skipped}
        print_json(
            head
            | {"cascade": saving}
            | {title: costs.tabulate(spend, columns, other) for title, columns in tables.items()}
        )
        return
    for columns in tables.values() if spend else ():
        header = [*map(str.upper, columns), "CALLS", *_TOKENS, "COST", *[f"ON {compare}"] * bool(other)]
        print_table(
            [header, *(_line(row, columns) for row in costs.tabulate(spend, columns, other))], range(len(columns))
        )
        say("")
    lost = f", and up to {format_dollars(total['unconfirmed_cost_usd'])} unconfirmed" * bool(
        total["unconfirmed_cost_usd"]
    )
    instead = f"; on {compare}, {format_dollars(total['compared_cost_usd'])}" if other else ""
    paid = "at least " * bool(unpriced) + format_dollars(total["priced_cost_usd"])
    say(f"{total['calls']:,} model calls cost {paid}{lost}{instead}.", "bold")
    if saving:
        saved, wasted, net = (format_dollars(abs(amount)) for amount in saving.values())
        say(
            f"The cascade {'saved' if saving['net_usd'] >= 0 else 'lost'} {net}: {saved} less than its strongest "
            f"model on what cheaper ones finished, and {wasted} spent on attempts that had to move up."
        )
    print_caveats(unpriced, skipped)


def _first_day(since: str | None) -> str:
    try:
        return date.fromisoformat(since).isoformat() if since else ""
    except ValueError:
        age = duration_ms("--since, if not a day such as 2027-01-01,", since or "") / 1000
        return time.strftime("%Y-%m-%d", time.gmtime(max(0, time.time() - age)))


def _line(row: dict[str, Any], columns: Sequence[str]) -> list[str]:
    counts = (f"{row[name]:,}" for name in ("calls", *_TOKENS.values()))
    dollars = (format_dollars(row[name]) for name in ("cost_usd", "compared_cost_usd") if name in row)
    return [*(row[name] or "-" for name in columns), *counts, *dollars]


def _spreadsheet_cell(value: object) -> object:
    """A name that starts like a formula stays text, and small sums are not written with an exponent."""
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value
