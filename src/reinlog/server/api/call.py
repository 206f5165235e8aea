"""One request to the API: its caller, its parameters, and pages of results."""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from reinlog.errors import ConfigError
from reinlog.events import Json, encode
from reinlog.server.api.times import iso
from reinlog.server.keys import Caller
from reinlog.server.limits import MAX_PAGE_BYTES, check_shape, read_body
from reinlog.server.problems import Refused, unsupported
from reinlog.server.records import R, Record, now_ms
from reinlog.server.services import Services

T = TypeVar("T")
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Number = Annotated[int, Meta(ge=1, lt=2**31)]
MetadataPatch = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)] | None]
_MOST_METADATA = 16


class Params(Struct, forbid_unknown_fields=True, kw_only=True):
    """A field that we do not know is refused by its name."""


class Paging(Params, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 20
    page: Annotated[str, Meta(pattern=r"^(b?[0-9]{1,15})?\Z")] = ""


class Dated(Paging, kw_only=True):
    created_at_gt: datetime | None = None
    created_at_gte: datetime | None = None
    created_at_lt: datetime | None = None
    created_at_lte: datetime | None = None

    def span(self) -> Json:
        def bounds(*given: tuple[datetime | None, int]) -> list[int]:
            return [round(at.replace(tzinfo=at.tzinfo or UTC).timestamp() * 1000) + by for at, by in given if at]

        return {
            "earliest": max(bounds((self.created_at_gt, 1), (self.created_at_gte, 0)), default=None),
            "latest": min(bounds((self.created_at_lt, -1), (self.created_at_lte, 0)), default=None),
        }


class Listing(Dated, kw_only=True):
    include_archived: bool = False


class Page:
    """One of large items is shorter than its limit."""

    def __init__(self, limit: int) -> None:
        self.data: list[msgspec.Raw] = []
        self._limit, self._bytes = limit, 0

    @property
    def is_full(self) -> bool:
        return len(self.data) >= self._limit or self._bytes >= MAX_PAGE_BYTES

    def add(self, item: Json) -> None:
        self.data.append(encoded := msgspec.Raw(encode(item)))
        self._bytes += len(encoded)


class Call:
    def __init__(self, request: web.Request, services: Services, caller: Caller) -> None:
        self.request, self.services, self.caller = request, services, caller
        self.records, self.id = services.records, request.match_info.get("id", "")

    async def body(self, shape: type[T]) -> T:
        check_shape(body := await read_body(self.request))
        try:
            return msgspec.json.decode(body or b"{}", type=shape)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ConfigError(f"The request's body is not valid: {str(error).replace('`', '')}.") from None

    def query(self, shape: type[T]) -> T:
        given, query = dict[str, Any](), self.request.query
        for key in query.keys() - {"beta"}:
            name = re.sub(r"\[(\w+)\]", r"_\1", key.removesuffix("[]"))
            given[name] = query.getall(key) if key.endswith("[]") or name in _LISTS else query[key]
        try:
            return msgspec.convert(given, shape, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"The request's query is not valid: {str(error).replace('`', '')}.") from None

    async def page(
        self, kind: type[R], paging: Paging, view: Callable[[R], Any], *, newest_first: bool = True, **query: Any
    ) -> Json:
        """A cursor is a position, so that records which come or go do not shift a page."""
        is_back, after = paging.page.startswith("b"), int(paging.page.lstrip("b")) if paging.page else None
        query |= paging.span() if isinstance(paging, Dated) else {}
        page, positions, has_more = Page(paging.limit), [], False
        async with aclosing(
            self.records.scan(kind, after=after, newest_first=newest_first != is_back, **query)
        ) as found:
            async for position, record in found:
                if has_more := page.is_full:
                    break
                page.add(await shown if isinstance(shown := view(record), Awaitable) else shown)
                positions.append(position)
        data, positions = (page.data[::-1], positions[::-1]) if is_back else (page.data, positions)
        has_next, has_previous = (True, has_more) if is_back else (has_more, after is not None)
        cursors = {"next_page": str(positions[-1]) if data and has_next else None}
        if kind.KIND == "session":
            cursors["prev_page"] = f"b{positions[0]}" if data and has_previous else None
        return {"data": data, **cursors}

    async def archive(self, kind: type[R]) -> R:
        def archive(record: Record) -> None:
            require_clients_own(record).archived_at = record.archived_at or now_ms()

        return await self.records.change(kind, self.id, archive)


_LISTS = ("types", "statuses", "event_deltas")
Handler = Callable[[Call], Awaitable[Json | web.StreamResponse | None]]


class Route(NamedTuple):
    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Handler
    for_workers: bool = False  # the handler then checks which environment's
    has_query: bool = False


def stamps(record: Record) -> Json:
    return {name: iso(getattr(record, name)) for name in ("created_at", "updated_at", "archived_at")}


def patched(metadata: dict[str, str], patch: MetadataPatch | None) -> dict[str, str]:
    merged = {key: value for key, value in {**metadata, **(patch or {})}.items() if value is not None}
    if len(merged) > _MOST_METADATA:
        raise ConfigError(f"metadata can have {_MOST_METADATA} keys.")
    return merged


def given(value: T | UnsetType, otherwise: T) -> T:
    return otherwise if value is UNSET else value


def refuse_any(params: object, *names: str, **defaults: object) -> None:
    """These fields may be left out, be empty or have their default."""
    for name, default in (dict.fromkeys(names) | defaults).items():
        if (value := getattr(params, name)) and value != default:
            raise unsupported(name if default is None else f"{name} other than {default}")


def require_clients_own(record: R) -> R:
    if getattr(record, "is_from_file", False):
        raise Refused(403, f"The {record.KIND} {record.id} comes from the server's files, and changes only there.")
    return record
