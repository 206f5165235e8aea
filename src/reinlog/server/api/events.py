"""/v1/sessions/{id}/events: sending and listing."""

import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from msgspec import Meta

from reinlog import events as ev
from reinlog.checks import convert_setting
from reinlog.errors import ConfigError
from reinlog.server.api.call import Call, Dated, Page, Params, Route, refuse_any
from reinlog.server.api.content import Blocks, Message, blocks_view, read_blocks
from reinlog.server.api.sessions import session_for
from reinlog.server.api.times import iso
from reinlog.server.api.translation import Ids, confirmation_view, message_view
from reinlog.server.problems import Refused, unsupported
from reinlog.server.records import Served, new_id, now_ms
from reinlog.server.services import Services
from reinlog.server.sessions import Delivery
from reinlog.server.toolset import WORKER_TOOLS

MOST_REASON_CHARACTERS = 10_000
_LAST_MS = 253_402_300_799_999  # of the year 9999; an offset can put a bound beyond what a date can hold


class _Interrupt(Params, tag="user.interrupt"):
    session_thread_id: str | None = None


class _Confirmation(Params, tag="user.tool_confirmation"):
    tool_use_id: str
    result: Literal["allow", "deny"]
    deny_message: Annotated[str, Meta(max_length=MOST_REASON_CHARACTERS)] | None = None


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
            await _add_result(call.services, session, delivery, event, ref)
        echoes.append(given["type"])
    await call.services.sessions.deliver(session.id, delivery)
    return {"data": [_queued(session, mail, kind) for mail, kind in zip(delivery.mail, echoes, strict=True)]}


async def _add_result(
    services: Services, session: Served, delivery: Delivery, event: _ToolResult | _CustomResult, ref: str
) -> None:
    is_workers = isinstance(event, _ToolResult)
    use_id = event.tool_use_id if isinstance(event, _ToolResult) else event.custom_tool_use_id
    # The inbox first: a result that moves from there to the journal meanwhile is then seen in one or both.
    earlier = [*(mail for _, mail in await services.store.inbox(session.id)), *delivery.mail]
    handed_out = (await services.transcripts.last(session.id)).translator.handed_out()
    awaited = {call_id for call_id, name in handed_out.items() if (name in WORKER_TOOLS) == is_workers}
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


def terminated(session: Served) -> ev.Json:
    return {
        "type": "session.status_terminated",
        "id": Ids(session.id).of("end", "0"),
        "processed_at": iso(session.archived_at),
    }


async def _numbered(services: Services, session: Served, query: _Query) -> AsyncGenerator[tuple[int, ev.Json], None]:
    """From the cursor on. Those that are processed never change or move, and the rest come last."""
    inbox = [mail for _, mail in await services.store.inbox(session.id)]
    queued = [_queued(session, mail) for mail in inbox if isinstance(mail, ev.UserMessage) and mail.ref]
    tail, is_forward = [terminated(session)] if session.archived_at else queued, query.order == "asc"
    cursor = int(query.page.lstrip("b") or 0) or (0 if is_forward else sys.maxsize)
    read = services.transcripts.forward if is_forward else services.transcripts.backward
    async with aclosing(read(session.id, cursor, tail)) as stretches:
        async for stretch in stretches:
            for position, event in [*enumerate(stretch.events, stretch.position + 1)][:: 1 if is_forward else -1]:
                if position > cursor if is_forward else position < cursor:
                    yield position, event


async def list_all(call: Call) -> ev.Json:
    session, query = await session_for(call), call.query(_Query)
    earliest, latest = (iso(bound and min(max(bound, 0), _LAST_MS)) for bound in query.span().values())
    page, last = Page(query.limit), 0
    async with aclosing(_numbered(call.services, session, query)) as events:
        async for position, event in events:
            at = event["processed_at"]
            is_in_span = not (earliest or latest) or (at and (earliest or "") <= at <= (latest or "~"))
            if is_in_span and (not query.types or event["type"] in query.types):
                if page.is_full:
                    return {"data": page.data, "next_page": str(last)}
                page.add(event)
                last = position
    return {"data": page.data, "next_page": None}


ROUTES = [
    Route("POST", "/sessions/{id}/events", send, for_workers=True),
    Route("GET", "/sessions/{id}/events", list_all, for_workers=True, has_query=True),
]
