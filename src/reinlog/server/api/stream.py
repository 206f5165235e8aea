"""/v1/sessions/{id}/events/stream"""

from collections.abc import Iterable, Iterator
from contextlib import aclosing, suppress
from itertools import groupby
from typing import Literal

from aiohttp import web

from reinlog import events as ev
from reinlog.errors import ConfigError, SessionError, StoreError
from reinlog.server.api.call import Call, Params, Route
from reinlog.server.api.events import terminated
from reinlog.server.api.sessions import session_for
from reinlog.server.api.times import iso
from reinlog.server.api.transcripts import Stretch
from reinlog.server.api.translation import Ids, Translator
from reinlog.server.problems import Refused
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


async def _start(call: Call, last_id: str | None) -> Stretch:
    """With what it has after the client's last event. Without one, the stream starts at the present."""
    async with aclosing(call.services.transcripts.backward(call.id)) as stretches:
        async for stretch in stretches:
            if not last_id or last_id == Ids(call.id).of("end", "0"):
                return stretch._replace(events=[])
            if last_id in (ids := [one["id"] for one in stretch.events]):
                return stretch._replace(events=stretch.events[ids.index(last_id) + 1 :])
    raise ConfigError(f"Last-Event-ID: the session has no event {last_id!r:.80}.")


def _translate(translator: Translator, events: list[ev.LiveEvent], *, previews: bool) -> Iterator[ev.Json]:
    for is_text, group in groupby(events, lambda event: isinstance(event, ev.TextDelta)):
        if not is_text:
            yield from (one for event in group if isinstance(event, ev.Event) for one in translator.translate(event))
        elif previews:
            yield from translator.previews(ev.TextDelta("".join(e.text for e in group if isinstance(e, ev.TextDelta))))


async def stream(call: Call) -> web.StreamResponse:
    session, wanted, services = await session_for(call), call.query(_Query).event_deltas, call.services
    work = call.caller.work or (await services.work.latest(call.id) if call.caller.environment_id else None)
    response = web.StreamResponse(headers=HEADERS)
    with services.hub.follow(call.id) as follower:
        start = await _start(call, call.request.headers.get("last-event-id"))
        follower.seen, translator, first = start.seq, start.translator, _frames(start.events)
        del start  # a stream can be open for days
        if first and await _has_lost(call, work):
            raise Refused(403, "The work item has stopped.")
        follower.is_ended |= bool(session.archived_at)
        # Once frames have gone out, an error can only end the stream. A client then comes back with its last id.
        with suppress(ConnectionError, StoreError):
            await response.prepare(call.request)
            with suppress(SessionError):  # it was deleted
                await response.write(first or _PING)
                while (events := await follower.next(_PING_SECONDS)) or not follower.is_ended:
                    # After the read: a worker that has lost the session must never see a later call.
                    if await _has_lost(call, work):
                        return response
                    frames = _frames(_translate(translator, events, previews="agent.message" in wanted))
                    if frames or not events:
                        await response.write(frames or _PING)
            await response.write(_frames(await _last_words(call)))
    return response


async def _has_lost(call: Call, work: Work | None) -> bool:
    if work is None or work.state == "stopped":
        return False
    return (now := await call.records.get(Work, work.id)) is not None and now.state == "stopped"


async def _last_words(call: Call) -> list[ev.Json]:
    if (session := await call.records.get(Served, call.id)) is None:
        return [{"type": "session.deleted", "id": Ids(call.id).of("end", "1"), "processed_at": iso(now_ms())}]
    return [terminated(session)] if session.archived_at else []


ROUTES = [Route("GET", "/sessions/{id}/events/stream", stream, for_workers=True, has_query=True)]
