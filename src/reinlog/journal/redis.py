"""Sessions in Redis, for services with many replicas. Each change is one step of redis.lua."""

import asyncio
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from hashlib import sha256
from typing import Any, TypeVar

from msgspec.json import decode

from reinlog.errors import SessionError, StaleOwnerError
from reinlog.events import JournalEvent, Json, Mail, decode_mail, encode
from reinlog.journal import daily
from reinlog.journal.leases import (
    Claim,
    Leases,
    no_content,
    of_another_user,
    only_with_parent,
    still_running,
    taken_over,
)
from reinlog.journal.location import Url
from reinlog.journal.redis_link import Link
from reinlog.journal.remote import unusable
from reinlog.journal.store import (
    LINEAGE,
    Copy,
    DailyUse,
    Erasure,
    Lease,
    SessionInfo,
    SpendKey,
    Spent,
    Tally,
    read_events,
    searchable,
)

T = TypeVar("T")
_PAGE = 500
_HOLDS = "reinlog:holds"


def _totals(at: int, tally: Tally) -> dict[str, str]:
    values = {"updated_at": at, "status": tally.status, "title": tally.title, "turns": tally.turns}
    values |= {"cost_usd": tally.cost_usd, "expires_at": tally.expires_at}
    return {name: "" if value is None else str(value) for name, value in values.items()}


def _new(status: str, **names: str | None) -> dict[str, str]:
    now = int(time.time() * 1000)
    return _totals(now, Tally(status, "", 0, None)) | {"created_at": str(now)} | {k: v for k, v in names.items() if v}


def _amounts(key: SpendKey, spent: Spent) -> dict[str, str]:
    return {encode([*key, name]).decode(): f"{amount:d}" for name, amount in spent._asdict().items() if amount}


def _spend_on(client: Any, day: str) -> list[tuple[SpendKey, Spent]]:
    amounts: defaultdict[SpendKey, dict[str, int]] = defaultdict(dict)
    for field, amount in client.hgetall(f"reinlog:spend:{day}").items():
        *key, name = decode(field)
        amounts[SpendKey(*key)][name] = int(amount)
    return [(key, Spent(**values)) for key, values in amounts.items()]


def _texts(values: Iterable[bytes]) -> list[str]:
    return [value.decode() for value in values]


class RedisStore(Leases):
    def __init__(self, url: Url) -> None:
        super().__init__()
        self.location = url
        self._link: Link | None = None
        self._close: Callable[[], object] = lambda: None

    async def _open(self) -> Link:
        if not (self._link and self._link.threads.are_ours):
            link = Link(self.location)
            try:
                await link.call(link.start)
                if not (self._link and self._link.threads.are_ours):  # or else another task was quicker
                    self._link, self._close = link, weakref.finalize(self, link.close)
            finally:
                if self._link is not link:
                    link.close()
        return self._link

    async def open(self) -> None:
        await self._open()

    async def close(self) -> None:
        await super().close()
        self._link = None
        await asyncio.to_thread(self._close)

    async def _call(self, work: Callable[[Any], T]) -> T:
        return await (await self._open()).call(work)

    def _run(self, link: Link, step: str, session_id: str, given: Json, data: Sequence[bytes] = ()) -> list[Any]:
        answer = link.script(args=[step, int(time.time() * 1000), link.token, session_id, encode(given), *data])
        match answer := [part.decode() if isinstance(part, bytes) else part for part in answer]:
            case ["missing"]:
                raise self._missing(session_id)
            case ["stale"]:
                raise taken_over(given["fields"]["parent"] if step == "claim" else session_id)
            case ["child", parent]:
                raise only_with_parent(session_id, parent, "runs" if step == "claim" else "is deleted")
            case ["user"]:
                raise of_another_user(session_id)
            case ["running", running]:
                raise still_running(running)
            case ["lost"]:
                raise unusable(self.location, f"it has lost events of session {session_id!r}. Set appendfsync always")
        return list(answer)

    async def _step(self, step: str, of: Lease | str, data: Sequence[bytes] = (), **given: Any) -> list[Any]:
        if isinstance(of, Lease):
            given, of = given | {"key": str(of.key), "epoch": str(of.epoch)}, of.session_id
        link, session_id = await self._open(), of
        return await link.call(lambda client: self._run(link, step, session_id, given, data))

    def _missing(self, session_id: str) -> SessionError:
        return SessionError(f"There is no session {session_id!r} in {self.location}.")

    async def _post(
        self,
        step: str,
        session_id: str,
        mail: Sequence[Mail],
        blobs: Sequence[bytes],
        events: Sequence[JournalEvent] = (),
        **given: Any,
    ) -> None:
        given |= {"mail": [encode(one).decode() for one in mail], "digests": [sha256(one).hexdigest() for one in blobs]}
        await self._step(
            step, session_id, [*blobs, *map(encode, events)], runs_here=self._runs_here(session_id), **given
        )

    async def create(
        self, session_id: str, *, user: str | None, agent: str | None, mail: Sequence[Mail], blobs: Sequence[bytes]
    ) -> None:
        await self._post("create", session_id, mail, blobs, fields=_new("new", user=user, agent=agent))

    async def _take(self, claim: Claim) -> bool:
        lease, user, agent, create, parent = claim
        given = {
            "fields": _new("running", user=user, agent=agent, parent=parent.session_id if parent else None),
            "create": create,
        }
        given |= {"parent_key": str(parent.key), "parent_epoch": str(parent.epoch)} if parent else {}

        def take(client: Any) -> bool:
            _, *granted = self._run(link, "claim", lease.session_id, given)
            if granted:
                lease.key, lease.epoch = map(int, granted)
            return bool(granted)

        link = await self._open()
        return lease.session_id not in self._leases and await link.call(take)

    async def _give_up(self, lease: Lease) -> None:
        with suppress(StaleOwnerError):
            await self._step("release", lease)

    async def evict(self, session_id: str) -> None:
        await self._step("evict", session_id)

    async def append(
        self, lease: Lease, events: Sequence[JournalEvent], tally: Tally, *, mail_upto: int = 0, flush: bool = False
    ) -> None:
        spent = [{"seq": seq, "day": key.day, "amounts": _amounts(key, spent)} for seq, key, spent in tally.spent]
        given: Json = {"first": events[0].seq, "fields": _totals(events[-1].at, tally), "spent": spent}
        await self._step(
            "append", lease, [*map(encode, events)], ends_hold=tally.ends_hold, mail_upto=mail_upto, **given
        )

    async def events(self, session_id: str, *, after: int = 0, limit: int = 1 << 60) -> list[JournalEvent]:
        events: list[JournalEvent] = []

        def page(client: Any) -> list[bytes]:
            start, count = after + len(events) + 1, min(_PAGE, limit - len(events))
            entries = (
                client.pipeline()
                .exists(f"reinlog:session:{session_id}")
                .xrange(f"reinlog:events:{session_id}", start, count=count)
                .execute()
            )
            if not entries[0]:
                raise self._missing(session_id)
            return [fields[b"e"] for _, fields in entries[1]]

        while len(events) < limit:
            events += read_events(self.location, session_id, bodies := await self._call(page))
            if len(bodies) < _PAGE:
                break
        return events

    async def post(self, session_id: str, *mail: Mail, blobs: Sequence[bytes] = ()) -> None:
        await self._post("post", session_id, mail, blobs)
        self._announce_mail(session_id)

    async def drop_mail(self, lease: Lease, upto: int) -> None:
        with suppress(StaleOwnerError):
            await self._step("drop_mail", lease, mail_upto=upto)

    async def with_mail(self) -> list[str]:
        return _texts(await self._call(lambda client: client.smembers("reinlog:with_mail")))

    async def inbox(self, session_id: str) -> list[tuple[int, Mail]]:
        entries = await self._call(lambda client: client.xrange(f"reinlog:inbox:{session_id}"))
        return [(int(number.removesuffix(b"-0")), decode_mail(fields[b"m"])) for number, fields in entries]

    async def put_blob(self, lease: Lease, data: bytes) -> str:
        await self._step("put_blobs", lease, [data], digests=[digest := sha256(data).hexdigest()])
        return digest

    async def get_blob(self, session_id: str, digest: str) -> bytes:
        if (data := await self._call(lambda client: client.hget(f"reinlog:blobs:{session_id}", digest))) is None:
            raise no_content(session_id, digest)
        return bytes(data)

    async def share_blobs(self, lease: Lease, source_id: str, digests: Iterable[str]) -> None:
        held = await self._call(lambda client: client.hkeys(f"reinlog:blobs:{source_id}"))
        for digest in set(digests).intersection(_texts(held)):  # copied, since each session expires by itself
            await self.put_blob(lease, await self.get_blob(source_id, digest))

    async def _infos(self, ids: Sequence[str]) -> list[SessionInfo]:
        def read(client: Any) -> list[SessionInfo]:
            pipeline = client.pipeline(transaction=False)
            for session_id in ids:
                pipeline.hgetall(f"reinlog:session:{session_id}")
            return [info(client, one, found) for one, found in zip(ids, pipeline.execute(), strict=True) if found]

        def info(client: Any, session_id: str, found: dict[bytes, bytes]) -> SessionInfo:
            row = dict(zip(_texts(found), _texts(found.values()), strict=True))
            status, owner = row["status"], row.get("owner", "")
            if status == "running" and not (
                self._runs_here(session_id) if owner == link.token else link.is_alive(client, owner)
            ):
                status = "interrupted"
            times, cost = (
                (int(row["created_at"]), int(row["updated_at"])),
                Decimal(row["cost_usd"]) if row["cost_usd"] else None,
            )
            return SessionInfo(
                session_id,
                row.get("user"),
                row.get("agent"),
                *times,
                status,
                row["title"],
                int(row["turns"]),
                cost,
                row.get("parent"),
            )

        link = await self._open()
        return await link.call(read)

    async def session(self, session_id: str) -> SessionInfo:
        if not (found := await self._infos([session_id])):
            raise self._missing(session_id)
        return found[0]

    async def _page(self, index: str, below: float) -> tuple[list[str], float]:
        """The newest first, and where the next page starts."""
        found = await self._call(
            lambda client: client.zrevrangebyscore(index, f"({below}", "-inf", 0, _PAGE, withscores=True)
        )
        return _texts(name for name, _ in found), found[-1][1] if found else 0

    async def sessions(
        self, *, limit: int, user: str | None = None, search: str = "", status: str = "", before: str = ""
    ) -> list[SessionInfo]:
        def passes(info: SessionInfo) -> bool:
            is_found = searchable(search) in searchable(info.title) or search in (
                info.session_id,
                info.user,
                info.agent,
            )
            return is_found and info.status.replace("interrupted", "running").startswith(status)

        below = await self._call(lambda client: client.zscore("reinlog:all", before)) if before else float("inf")
        found: list[SessionInfo] = []
        while below and len(found) < limit:
            ids, below = await self._page(f"reinlog:of_user:{user}" if user else "reinlog:tops", below)
            found += filter(passes, await self._infos(ids))
        return found[:limit]

    async def spend(self, *, since: str = "") -> list[tuple[SpendKey, Spent]]:
        def read(client: Any) -> list[tuple[SpendKey, Spent]]:
            days = sorted(day for day in _texts(client.smembers("reinlog:days")) if day >= since)
            return [entry for day in days for entry in _spend_on(client, day)]

        return await self._call(read)

    def _use(self, link: Link, client: Any, lease: Lease, agent: str) -> DailyUse:
        holds = [decode(body, type=daily.Hold) for key, body in client.hgetall(_HOLDS).items() if int(key) != lease.key]
        spent = [
            one.cost + one.unconfirmed
            for key, one in _spend_on(client, daily.today())
            if agent in key.agent.split(LINEAGE)
        ]
        held = [hold for hold in holds if agent in hold.agent.split(LINEAGE)]
        return daily.count(held, spent, lambda owner: owner == link.token or link.is_alive(client, owner))

    async def daily_use(self, lease: Lease, agent: str) -> DailyUse:
        link = await self._open()
        return await link.call(lambda client: self._use(link, client, lease, agent))

    async def hold(self, lease: Lease, lineage: str, amount: int, caps: Mapping[str, int]) -> bool:
        def hold(client: Any) -> bool:
            if any(self._use(link, client, lease, agent).used + amount > cap for agent, cap in caps.items()):
                return False
            holds = client.hgetall(_HOLDS)
            client.multi()
            if old := [key for key, body in holds.items() if decode(body, type=daily.Hold).day < daily.today(1)]:
                client.hdel(_HOLDS, *old)
            client.hset(_HOLDS, str(lease.key), encode(daily.Hold(daily.today(), lineage, amount, link.token)))
            return True

        link = await self._open()
        return bool(await link.call(lambda client: client.transaction(hold, _HOLDS, value_from_callable=True)))

    async def _delete(self, ids: Sequence[str], **given: Any) -> int:
        sessions = {session_id: self._runs_here(session_id) for session_id in ids}
        return int((await self._step("delete", ids[0], sessions=sessions, **given))[1]) if ids else 0

    async def delete(self, session_id: str) -> None:
        if not await self._delete([session_id]):
            raise self._missing(session_id)

    async def prune(self, before: int) -> int:
        deleted, below = 0, float("inf")
        while below:
            ids, below = await self._page("reinlog:tops", below)
            deleted += await self._delete(ids, before=before)
        return deleted

    async def delete_user(self, user: str) -> int:
        return await self._delete(
            _texts(await self._call(lambda client: client.zrange(f"reinlog:of_user:{user}", 0, -1)))
        )

    async def link_memory(self, lease: Lease, origin: str, store: str) -> None:
        await self._step("link", lease, link=encode(Erasure(origin, store)).decode())

    async def _links(self, key: str) -> list[Erasure]:
        return sorted(decode(one, type=Erasure) for one in await self._call(lambda client: client.smembers(key)))

    async def erasures(self) -> list[Erasure]:
        return await self._links("reinlog:erasures")

    async def erased(self, done: Sequence[Erasure]) -> None:
        if done:
            await self._call(lambda client: client.srem("reinlog:erasures", *map(encode, done)))

    async def session_ids(self) -> list[str]:
        ids = _texts(await self._call(lambda client: client.zrange("reinlog:all", 0, -1)))
        return [info.session_id for at in range(0, len(ids), _PAGE) for info in await self._infos(ids[at : at + _PAGE])]

    async def copy_out(self, session_id: str) -> Copy:
        info, mail = await self.session(session_id), [one for _, one in await self.inbox(session_id)]
        expires_at = await self._call(lambda client: client.hget(f"reinlog:session:{session_id}", "expires_at"))
        stored = await self._call(lambda client: client.hgetall(f"reinlog:blobs:{session_id}"))
        blobs, links = (
            {digest.decode(): data for digest, data in stored.items()},
            await self._links(f"reinlog:links:{session_id}"),
        )
        return Copy(info, int(expires_at) if expires_at else None, await self.events(session_id), mail, blobs, links)

    async def copy_in(self, copy: Copy) -> None:
        info = copy.info
        fields = _new("", user=info.user, agent=info.agent, parent=info.parent, created_at=str(info.created_at))
        fields |= _totals(info.updated_at, copy.tally)
        links = [encode(link).decode() for link in copy.links]
        await self._post(
            "create", info.session_id, copy.mail, [*copy.blobs.values()], copy.events, fields=fields, links=links
        )

    async def copy_spend_in(self, spend: Sequence[tuple[SpendKey, Spent]]) -> None:
        def write(client: Any) -> None:
            pipeline = client.pipeline()
            for key, spent in spend:
                pipeline.sadd("reinlog:days", key.day)
                for field, amount in _amounts(key, spent).items():
                    pipeline.hsetnx(f"reinlog:spend:{key.day}", field, amount)
            pipeline.execute()

        await self._call(write)
