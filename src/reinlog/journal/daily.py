"""Daily caps: what an agent has used today, and holding more."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from reinlog.journal.backend import Connection, Owners
from reinlog.journal.store import LINEAGE, DailyUse, Lease

_OF_AGENT = f"instr('{LINEAGE}' || agent || '{LINEAGE}', '{LINEAGE}' || :agent || '{LINEAGE}') > 0"


class Hold(NamedTuple):
    day: str
    agent: str
    amount: int
    owner: str


def today(days_ago: int = 0) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(time.time() - days_ago * 86_400))


def count(held: list[Hold], spent: Iterable[int], is_alive: Callable[[str], bool]) -> DailyUse:
    alive, day = set(filter(is_alive, {hold.owner for hold in held})), today()
    # A call that began before midnight is paid for on the day when it ends.
    return DailyUse(
        sum(hold.amount for hold in held if hold.day == day or hold.owner in alive) + sum(spent), bool(alive)
    )


def use(db: Connection, presence: Owners, lease: Lease, agent: str) -> DailyUse:
    given = {"day": today(), "agent": agent, "session": lease.key}
    # Holds first: one that settles between the two reads is then counted twice, and not missed.
    query = f"SELECT {', '.join(Hold._fields)} FROM holds WHERE session != :session AND {_OF_AGENT}"
    held = [Hold(*row) for row in db.execute(query, given)]
    spent = db.execute(f"SELECT cost + unconfirmed FROM spend WHERE day = :day AND {_OF_AGENT}", given).fetchall()
    return count(held, (row[0] for row in spent), lambda owner: owner == presence.token or presence.is_alive(owner, db))


def hold(db: Connection, presence: Owners, lease: Lease, lineage: str, amount: int, caps: Mapping[str, int]) -> bool:
    db.lock("holds")
    if any(use(db, presence, lease, agent).used + amount > cap for agent, cap in caps.items()):
        return False
    db.execute("DELETE FROM holds WHERE day < ? OR session = ?", (today(1), lease.key))
    db.execute("INSERT INTO holds VALUES (?, ?, ?, ?, ?)", (lease.key, today(), lineage, amount, presence.token))
    return True
