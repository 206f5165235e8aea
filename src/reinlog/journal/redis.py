"""Sessions in Redis, for services with many replicas. Each change is one step of redis.lua."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from hashlib import sha256
from typing import Any, TypeVar

from msgspec.json import decode

from reinlog.errors import StaleOwnerError
from reinlog.events import JournalEvent, Json, Mail, decode_mail, encode
from reinlog.journal import redis_spend
from reinlog.journal.leases import (
    Claim,
    Leases,
    no_content,
    no_session,
    of_another_user,
    only_with_parent,
    still_running,
    taken_over,
)
from reinlog.journal.location import Url
from reinlog.journal.redis_link import RedisLink
from reinlog.journal.remote import OpenOnce, unusable
from reinlog.journal.store import (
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
PAGE = 500
_SEARCHED_PER_STEP = 2_000  # Redis serves nobody else meanwhile
_INFO = (*SessionInfo.__struct_fields__[1:], "owner")


def _totals(at: int, tally: Tally) -> dict[str, str]:
    values = {"updated_at": at, "status": tally.status, "title": tally.title, "turns": tally.turns}
    values |= {"cost_usd": tally.cost_usd, "expires_at": tally.expires_at, "words": searchable(tally.title)}
    return {name: "" if value is None else str(value) for name, value in values.items()}


def _new(status: str, **names: str | None) -> dict[str, str]:
    now = int(time.time() * 1000)
    return _totals(now, Tally(status, "", 0, None)) | {"created_at": str(now)} | {k: v for k, v in names.items() if v}


def _texts(values: Iterable[bytes]) -> list[str]:
    return [value.decode() for value in values]


class RedisStore(Leases):
    def __init__(self, url: Url) -> None:
        super().__init__()
        self.location, self._link = url, OpenOnce[RedisLink]()

    async def _open(self) -> RedisLink:
        return await self._link.get(lambda: RedisLink(self.location))

    async def open(self) -> None:
        await self._open()

    async def close(self) -> None:
        await super().close()
        await self._link.close()

    async def call(self, work: Callable[[Any], T]) -> T:
        return await (await self._open()).call(work)

    def _run(self, link: RedisLink, step: str, session_id: str, given: Json, data: Sequence[bytes] = ()) -> list[Any]:
        answer = link.script(args=[step, int(time.time() * 1000), link.token, session_id, encode(given), *data])
        match answer := [part.decode() if isinstance(part, bytes) else part for part in answer]:
            case ["missing"]:
                raise no_session(session_id, self.location)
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

    async def step(self, step: str, of: Lease | str, data: Sequence[bytes] = (), /, **given: Any) -> list[Any]:
        if isinstance(of, Lease):
            given, of = given | {"key": str(of.key), "epoch": str(of.epoch)}, of.session_id
        link, session_id = await self._open(), of
        return await link.call(lambda client: self._run(link, step, session_id, given, data))

    async def _send(
        self, step: str, session_id: str, mail: Sequence[Mail], blobs: Sequence[bytes], **given: Any
    ) -> None:
        given |= {"mail": [encode(one).decode() for one in mail], "digests": [sha256(one).hexdigest() for one in blobs]}
        await self.step(step, session_id, blobs, runs_here=self._runs_here(session_id), **given)

    async def create(
        self, session_id: str, *, user: str | None, agent: str | None, mail: Sequence[Mail], blobs: Sequence[bytes]
    ) -> None:
        await self._send("create", session_id, mail, blobs, fields=_new("new", user=user, agent=agent))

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
            await self.step("release", lease)

    async def evict(self, session_id: str) -> None:
        await self.step("evict", session_id)

    async def append(
        self, lease: Lease, events: Sequence[JournalEvent], tally: Tally, *, mail_upto: int = 0, flush: bool = False
    ) -> None:
        spent = [
            {"seq": seq, "day": key.day, "amounts": redis_spend.amounts(key, spent)} for seq, key, spent in tally.spent
        ]
        given: Json = {"first": events[0].seq, "fields": _totals(events[-1].at, tally), "spent": spent}
        await self.step(
            "append", lease, [*map(encode, events)], ends_hold=tally.ends_hold, mail_upto=mail_upto, **given
        )

    async def events(self, session_id: str, *, after: int = 0, limit: int = 1 << 60) -> list[JournalEvent]:
        events: list[JournalEvent] = []

        def page(client: Any) -> list[bytes]:
            start, count = after + len(events) + 1, min(PAGE, limit - len(events))
            entries = (
                client.pipeline()
                .exists(f"reinlog:session:{session_id}")
                .xrange(f"reinlog:events:{session_id}", start, count=count)
                .execute()
            )
            if not entries[0]:
                raise no_session(session_id, self.location)
            return [fields[b"e"] for _, fields in entries[1]]

        while len(events) < limit:
            events += read_events(self.location, session_id, bodies := await self.call(page))
            if len(bodies) < PAGE:
                break
        return events

    async def _post(self, session_id: str, mail: Sequence[Mail], blobs: Sequence[bytes]) -> None:
        await self._send("post", session_id, mail, blobs)

    async def drop_mail(self, lease: Lease, upto: int) -> None:
        with suppress(StaleOwnerError):
            await self.step("drop_mail", lease, mail_upto=upto)

    async def with_mail(self) -> list[str]:
        return _texts(await self.call(lambda client: client.smembers("reinlog:with_mail")))

    async def inbox(self, session_id: str) -> list[tuple[int, Mail]]:
        entries = await self.call(lambda client: client.xrange(f"reinlog:inbox:{session_id}"))
        return [(int(number.removesuffix(b"-0")), decode_mail(fields[b"m"])) for number, fields in entries]

    async def put_blob(self, lease: Lease, data: bytes) -> str:
        await self.step("put_blobs", lease, [data], digests=[digest := sha256(data).hexdigest()])
        return digest

    async def get_blob(self, session_id: str, digest: str) -> bytes:
        if (data := await self.call(lambda client: client.hget(f"reinlog:blobs:{session_id}", digest))) is None:
            raise no_content(session_id, digest)
        return bytes(data)

    async def share_blobs(self, lease: Lease, source_id: str, digests: Iterable[str]) -> None:
        held = await self.call(lambda client: client.hkeys(f"reinlog:blobs:{source_id}"))
        for digest in set(digests).intersection(_texts(held)):  # copied, since each session expires by itself
            await self.put_blob(lease, await self.get_blob(source_id, digest))

    async def _infos(self, ids: Sequence[str]) -> list[SessionInfo]:
        def info(name: bytes, values: list[bytes | None]) -> SessionInfo:
            session_id, texts = name.decode(), [(value or b"").decode() for value in values]
            user, agent, created_at, updated_at, status, title, turns, cost, parent, owner = texts
            if status == "running" and not (
                self._runs_here(session_id) if owner == link.token else link.is_alive(owner)
            ):
                status = "interrupted"
            totals = int(created_at), int(updated_at), status, title, int(turns), Decimal(cost) if cost else None
            return SessionInfo(session_id, user or None, agent or None, *totals, parent or None)

        link, given = await self._open(), {"ids": ids, "names": _INFO}
        return await link.call(lambda client: [info(*row) for row in self._run(link, "read", "", given)[1:]])

    async def session(self, session_id: str) -> SessionInfo:
        if not (found := await self._infos([session_id])):
            raise no_session(session_id, self.location)
        return found[0]

    async def existing(self, ids: Sequence[str]) -> list[str]:
        return _texts(name for name, _ in (await self.step("read", "", ids=ids, names=["key"]))[1:])

    async def _find(self, index: str, below: str, count: int, **tests: str) -> tuple[list[str], str]:
        """Those that pass among so many, the newest first, and where to go on."""
        _, below, *ids = await self.step("find", "", index=index, below=below, count=count, **tests)
        return ids, below

    async def sessions(
        self, *, limit: int, user: str | None = None, search: str = "", status: str = "", before: str = ""
    ) -> list[SessionInfo]:
        below = await self.call(lambda client: client.hget(f"reinlog:session:{before}", "key")) if before else b"+inf"
        index, below = f"reinlog:of_user:{user}" if user else "reinlog:tops", (below or b"").decode()
        found: list[SessionInfo] = []
        while below and (wanted := limit - len(found)) > 0:
            count = _SEARCHED_PER_STEP if search or status else min(wanted, PAGE)
            ids, below = await self._find(index, below, count, search=search, words=searchable(search), status=status)
            found += await self._infos(ids[:wanted]) if ids else ()
        return found

    async def spend(self, *, since: str = "") -> list[tuple[SpendKey, Spent]]:
        return await self.call(lambda client: redis_spend.spend_since(client, since))

    async def daily_use(self, lease: Lease, agent: str) -> DailyUse:
        link = await self._open()
        return await link.call(lambda client: redis_spend.use(client, link, lease, agent))

    async def hold(self, lease: Lease, lineage: str, amount: int, caps: Mapping[str, int]) -> bool:
        link = await self._open()
        return await link.call(lambda client: redis_spend.hold(client, link, lease, lineage, amount, caps))

    async def _delete(self, ids: Sequence[str], **given: Any) -> int:
        sessions = {session_id: self._runs_here(session_id) for session_id in ids}
        return int((await self.step("delete", ids[0], sessions=sessions, **given))[1]) if ids else 0

    async def delete(self, session_id: str) -> None:
        if not await self._delete([session_id]):
            raise no_session(session_id, self.location)

    async def prune(self, before: int) -> int:
        deleted, below = 0, "+inf"
        while below:
            ids, below = await self._find("reinlog:tops", below, PAGE)
            deleted += await self._delete(ids, before=before)
        return deleted

    async def delete_user(self, user: str) -> int:
        return await self._delete(
            _texts(await self.call(lambda client: client.zrange(f"reinlog:of_user:{user}", 0, -1)))
        )

    async def link_memory(self, lease: Lease, origin: str, store: str) -> None:
        await self.step("link", lease, link=encode(Erasure(origin, store)).decode())

    async def erasures(self) -> list[Erasure]:
        links = await self.call(lambda client: client.smembers("reinlog:erasures"))
        return sorted(decode(link, type=Erasure) for link in links)

    async def erased(self, done: Sequence[Erasure]) -> None:
        if done:
            await self.call(lambda client: client.srem("reinlog:erasures", *map(encode, done)))
