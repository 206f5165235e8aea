"""/v1/sessions/{id}/events: sending and listing."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from msgspec import Meta

from reinlog import events as ev
from reinlog.checks import convert_setting
from reinlog.errors import ConfigError
from reinlog.journal import Store
from reinlog.loop.state import State
from reinlog.server.api.call import Call, Dated, Params, Route, refuse_any
from reinlog.server.api.content import Blocks, Message, blocks_view, read_blocks
from reinlog.server.api.sessions import session_for
from reinlog.server.api.times import iso
from reinlog.server.api.translation import Ids, Translator, confirmation_view, message_view
from reinlog.server.hub import PAGE
from reinlog.server.problems import Refused, unsupported
from reinlog.server.records import Served, new_id, now_ms
from reinlog.server.sessions import Delivery
from reinlog.server.toolset import WORKER_TOOLS

_LAST_MS = 253_402_300_799_999  # of the year 9999; an offset can put a bound beyond what a date can hold


class _Interrupt(Params, tag="user.interrupt"):
    session_thread_id: str | None = None


class _Confirmation(Params, tag="user.tool_confirmation"):
    tool_use_id: str
    result: Literal["allow", "deny"]
    deny_message: Annotated[str, Meta(max_length=10_000)] | None = None


class _Result(Params, kw_only=True):
    content: Blocks | None = None
    is_error: bool | None = None


class _ToolResult(_Result, tag="user.tool_result", kw_only=True):
    tool_use_id: str


class _CustomResult(_Result, tag="user.custom_tool_result", kw_only=True):
    custom_tool_use_id: str


_Sent = Message | _Interrupt | _Confirmation | _ToolResult | _CustomResult


class _Send(Params):
    events: Annotated[list[ev.Json], Meta(min_length=1, max_length=100)]


class _Query(Dated, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000
    order: Literal["asc", "desc"] = "asc"
    types: list[str] | None = None


async def send(call: Call) -> ev.Json:
    """All or nothing."""
    session, delivery, echoes = await session_for(call), Delivery(), []
    for given in (await call.body(_Send)).events:
        if given.get("type") in ("user.define_outcome", "system.message"):
            raise unsupported(given["type"])
        event, ref = convert_setting("events", given, _Sent), new_id("sevt")
        if call.caller.environment_id and not isinstance(event, _Result):
            raise Refused(403, "A worker's key can send only tools' results.")
        if isinstance(event, Message):
            delivery.add_message(await read_blocks(event.content), ref)
        elif isinstance(event, _Interrupt):
            refuse_any(event, "session_thread_id")
            delivery.add_interrupt(ref)
        elif isinstance(event, _Confirmation):
            call_id, is_allowed = Ids(session.id).call_in(event.tool_use_id), event.result == "allow"
            decision = ev.ApprovalDecided(call_id, is_allowed, event.deny_message or "", ref=ref)
            await call.services.sessions.add_decision(delivery, session.id, decision)
        else:
            await _add_result(call.services.store, session, delivery, event, ref)
        echoes.append(given["type"])
    await call.services.sessions.deliver(session.id, delivery)
    return {"data": [_queued(session, mail, kind) for mail, kind in zip(delivery.mail, echoes, strict=True)]}


async def _add_result(
    store: Store, session: Served, delivery: Delivery, event: _ToolResult | _CustomResult, ref: str
) -> None:
    is_workers = isinstance(event, _ToolResult)
    use_id = event.tool_use_id if isinstance(event, _ToolResult) else event.custom_tool_use_id
    # The inbox first: a result that moves from there to the journal meanwhile is then seen in one or both.
    earlier = [*(mail for _, mail in await store.inbox(session.id)), *delivery.mail]
    handed_out = State(await store.events(session.id)).handed_out()
    awaited = {one.call.id for one in handed_out if (one.call.name in WORKER_TOOLS) == is_workers}
    awaited -= {mail.call_id for mail in earlier if isinstance(mail, ev.ToolAnswered)}
    if (call_id := Ids(session.id).call_in(use_id)) not in awaited:
        raise ConfigError(f"The call {use_id!r:.200} is not waiting for this kind of result.")
    text, media = delivery.keep(await read_blocks(event.content or []))
    delivery.mail.append(
        ev.ToolAnswered(call_id, text, "error" if event.is_error else "ok", media, ref=ref, at=now_ms())
    )


def _queued(session: Served, mail: ev.Mail, kind: str = "") -> ev.Json:
    ids, shown = Ids(session.id), {"type": kind, "id": mail.ref}
    if isinstance(mail, ev.UserMessage):
        shown = message_view(mail)
    elif isinstance(mail, ev.ApprovalDecided):
        shown = confirmation_view(ids, mail)
    elif isinstance(mail, ev.ToolAnswered):
        use = {kind.removeprefix("user.").replace("_result", "_use_id"): ids.of_call(mail.call_id)}
        return {
            **shown,
            **use,
            "content": blocks_view(mail.content, mail.media),
            "is_error": mail.status != "ok",
            "processed_at": None,
        }
    return {**shown, "processed_at": None}


async def journal(store: Store, session_id: str) -> AsyncGenerator[ev.JournalEvent, None]:
    """In pages, so that a long session is never in memory at once."""
    seen = 0
    while events := await store.events(session_id, after=seen, limit=PAGE):
        for event in events:
            yield event
        if len(events) < PAGE:
            return
        seen += PAGE
        await asyncio.sleep(0)


def terminated(session: Served) -> ev.Json:
    return {
        "type": "session.status_terminated",
        "id": Ids(session.id).of("end", "0"),
        "processed_at": iso(session.archived_at),
    }


async def _all_events(store: Store, session: Served) -> AsyncGenerator[ev.Json, None]:
    """Those that are processed never change or move, and the rest come last."""
    queued = {
        mail.ref: mail for _, mail in await store.inbox(session.id) if isinstance(mail, ev.UserMessage) and mail.ref
    }
    translator = Translator(session.id)
    async for event in journal(store, session.id):
        queued.pop(event.ref, None)
        for translated in translator.translate(event):
            yield translated
    for last in [terminated(session)] if session.archived_at else [_queued(session, mail) for mail in queued.values()]:
        yield last


async def list_all(call: Call) -> ev.Json:
    session, query = await session_for(call), call.query(_Query)
    earliest, latest = (iso(bound and min(max(bound, 0), _LAST_MS)) for bound in query.span().values())
    cursor, is_forward, position = int(query.page.lstrip("b") or 0), query.order == "asc", 0
    found: deque[tuple[int, ev.Json]] = deque(maxlen=query.limit + 1)
    async with aclosing(_all_events(call.services.store, session)) as events:
        async for event in events:
            position += 1
            if (is_forward and len(found) > query.limit) or (not is_forward and position == cursor):
                break
            at = event["processed_at"]
            is_in_span = not (earliest or latest) or (at and (earliest or "") <= at <= (latest or "~"))
            if (
                (position > cursor or not is_forward)
                and is_in_span
                and event["type"] in (query.types or [event["type"]])
            ):
                found.append((position, event))
    page = list(found if is_forward else reversed(found))
    following = str(page[query.limit - 1][0]) if len(page) > query.limit else None
    return {"data": [event for _, event in page[: query.limit]], "next_page": following}


ROUTES = [
    Route("POST", "/sessions/{id}/events", send, for_workers=True),
    Route("GET", "/sessions/{id}/events", list_all, for_workers=True, has_query=True),
]
