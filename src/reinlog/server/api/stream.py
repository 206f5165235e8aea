"""/v1/sessions/{id}/events/stream"""

from collections.abc import Iterable, Iterator
from contextlib import aclosing, suppress
from itertools import groupby
from typing import Literal

from aiohttp import web

from reinlog import events as ev
from reinlog.errors import ConfigError, SessionError
from reinlog.server.api.call import Call, Params, Route
from reinlog.server.api.events import journal, terminated
from reinlog.server.api.sessions import session_for
from reinlog.server.api.times import iso
from reinlog.server.api.translation import Ids, Translator
from reinlog.server.hub import Follower
from reinlog.server.records import Served, Work, now_ms

HEADERS = {"content-type": "text/event-stream", "cache-control": "no-store", "x-accel-buffering": "no"}
_PING, _PING_SECONDS = b'event: ping\ndata: {"type":"ping"}\n\n', 15


class _Query(Params):
    event_deltas: list[Literal["agent.message", "agent.thinking"]] = []


def _frames(events: Iterable[ev.Json]) -> bytes:
    # A preview has no id, so a client that comes back resumes from the last real event.
    return b"".join(
        b"%bevent: %b\ndata: %b\n\n"
        % (f"id: {event['id']}\n".encode() if "id" in event else b"", event["type"].encode(), ev.encode(event))
        for event in events
    )


async def _skip_to(call: Call, follower: Follower, translator: Translator, last_id: str | None) -> list[ev.Json]:
    """Past the client's last event, or without one to the present. Returns what is left of that journal entry."""
    async with aclosing(journal(call.services.store, call.id)) as events:
        async for event in events:
            translated, follower.seen = translator.translate(event), event.seq
            if last_id and last_id in (ids := [one["id"] for one in translated]):
                return translated[ids.index(last_id) + 1 :]
    if last_id and last_id != Ids(call.id).of("end", "0"):
        raise ConfigError(f"Last-Event-ID: the session has no event {last_id!r:.80}.")
    return []


def _translate(translator: Translator, events: list[ev.LiveEvent], *, previews: bool) -> Iterator[ev.Json]:
    for is_text, group in groupby(events, lambda event: isinstance(event, ev.TextDelta)):
        if not is_text:
            yield from (one for event in group if isinstance(event, ev.Event) for one in translator.translate(event))
        elif previews:
            yield from translator.previews(ev.TextDelta("".join(e.text for e in group if isinstance(e, ev.TextDelta))))


async def stream(call: Call) -> web.StreamResponse:
    session, wanted, services = await session_for(call), call.query(_Query).event_deltas, call.services
    work = call.caller.work or (await services.work.latest(call.id) if call.caller.environment_id else None)
    translator, response = Translator(call.id), web.StreamResponse(headers=HEADERS)
    with services.hub.follow(call.id) as follower:
        first = await _skip_to(call, follower, translator, call.request.headers.get("last-event-id"))
        follower.is_ended |= bool(session.archived_at)
        await response.prepare(call.request)
        with suppress(ConnectionError):
            with suppress(SessionError):  # it was deleted
                await response.write(_frames(first) or _PING)
                while (events := await follower.next(_PING_SECONDS)) or not follower.is_ended:
                    # After the read: a worker that has lost the session must never see a later call.
                    if work and work.state != "stopped" and await _has_stopped(call, work):
                        return response
                    frames = _frames(_translate(translator, events, previews="agent.message" in wanted))
                    if frames or not events:
                        await response.write(frames or _PING)
            await response.write(_frames(await _last_words(call)))
    return response


async def _has_stopped(call: Call, work: Work) -> bool:
    return (now := await call.records.get(Work, work.id)) is not None and now.state == "stopped"


async def _last_words(call: Call) -> list[ev.Json]:
    if (session := await call.records.get(Served, call.id)) is None:
        return [{"type": "session.deleted", "id": Ids(call.id).of("end", "1"), "processed_at": iso(now_ms())}]
    return [terminated(session)] if session.archived_at else []


ROUTES = [Route("GET", "/sessions/{id}/events/stream", stream, for_workers=True, has_query=True)]
