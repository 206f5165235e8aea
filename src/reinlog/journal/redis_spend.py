"""Spend and daily caps in Redis: a hash of totals for each day, and one of what sessions hold."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.json import decode

from reinlog.events import encode
from reinlog.journal import daily
from reinlog.journal.redis_link import RedisLink
from reinlog.journal.store import LINEAGE, DailyUse, Lease, SpendKey, Spent

_HOLDS = "reinlog:holds"


def amounts(key: SpendKey, spent: Spent) -> dict[str, str]:
    return {encode([*key, name]).decode(): f"{amount:d}" for name, amount in spent._asdict().items() if amount}


def _spend_on(client: Any, day: str) -> list[tuple[SpendKey, Spent]]:
    totals: defaultdict[SpendKey, dict[str, int]] = defaultdict(dict)
    for field, amount in client.hgetall(f"reinlog:spend:{day}").items():
        *key, name = decode(field)
        totals[SpendKey(*key)][name] = int(amount)
    return [(key, Spent(**values)) for key, values in totals.items()]


def spend_since(client: Any, since: str) -> list[tuple[SpendKey, Spent]]:
    days = sorted(day.decode() for day in client.smembers("reinlog:days"))
    return [entry for day in days if day >= since for entry in _spend_on(client, day)]


def add_missing_spend(client: Any, spend: Sequence[tuple[SpendKey, Spent]]) -> None:
    pipeline = client.pipeline()
    for key, spent in spend:
        pipeline.sadd("reinlog:days", key.day)
        for field, amount in amounts(key, spent).items():
            pipeline.hsetnx(f"reinlog:spend:{key.day}", field, amount)
    pipeline.execute()


def _holds(client: Any) -> dict[int, daily.Hold]:
    return {int(key): decode(body, type=daily.Hold) for key, body in client.hgetall(_HOLDS).items()}


def use(client: Any, link: RedisLink, lease: Lease, agent: str) -> DailyUse:
    held = [hold for key, hold in _holds(client).items() if key != lease.key and agent in hold.agent.split(LINEAGE)]
    today = _spend_on(client, daily.today())
    spent = [one.cost + one.unconfirmed for key, one in today if agent in key.agent.split(LINEAGE)]
    return daily.count(held, spent, lambda owner: owner == link.token or link.is_alive(owner))


def hold(client: Any, link: RedisLink, lease: Lease, lineage: str, amount: int, caps: Mapping[str, int]) -> bool:
    def attempt(watching: Any) -> bool:
        if any(use(watching, link, lease, agent).used + amount > cap for agent, cap in caps.items()):
            return False
        old = [key for key, hold in _holds(watching).items() if hold.day < daily.today(1)]
        watching.multi()
        if old:
            watching.hdel(_HOLDS, *old)
        watching.hset(_HOLDS, str(lease.key), encode(daily.Hold(daily.today(), lineage, amount, link.token)))
        return True

    return bool(client.transaction(attempt, _HOLDS, value_from_callable=True))
