"""Daily caps in the embedded store: what an agent has used today, and holding more."""

import sqlite3
import time
from collections.abc import Mapping

from reinlog.journal.presence import Presence
from reinlog.journal.store import LINEAGE, DailyUse, Lease

_OF_AGENT = f"instr('{LINEAGE}' || agent || '{LINEAGE}', '{LINEAGE}' || :agent || '{LINEAGE}')"


def _today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


def use(db: sqlite3.Connection, presence: Presence, lease: Lease, agent: str) -> DailyUse:
    given = {"day": _today(), "agent": agent, "session": lease.key}
    # Holds first: one that settles between the two reads is then counted twice, and not missed.
    holds = db.execute(f"SELECT day, amount, owner FROM holds WHERE session != :session AND {_OF_AGENT}", given)
    held = holds.fetchall()
    spent = db.execute(f"SELECT cost + unconfirmed FROM spend WHERE day = :day AND {_OF_AGENT}", given).fetchall()
    alive = {owner for owner in {row[2] for row in held} if owner == presence.token or presence.is_alive(owner)}
    # A call that began before midnight is paid for on the day when it ends.
    counted = [amount for day, amount, owner in held if day == given["day"] or owner in alive]
    return DailyUse(sum(counted) + sum(amount for (amount,) in spent), bool(alive))


def hold(
    db: sqlite3.Connection, presence: Presence, lease: Lease, lineage: str, amount: int, caps: Mapping[str, int]
) -> bool:
    if any(use(db, presence, lease, agent).used + amount > cap for agent, cap in caps.items()):
        return False
    db.execute("DELETE FROM holds WHERE day < date('now', '-1 day')")
    db.execute(
        "INSERT OR REPLACE INTO holds VALUES (?, ?, ?, ?, ?)", (lease.key, _today(), lineage, amount, presence.token)
    )
    return True
