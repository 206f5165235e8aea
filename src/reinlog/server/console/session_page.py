"""A session's page: its timeline, what it waits for, and what a person can do about it."""

import asyncio
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any
from urllib.parse import quote

from aiohttp import web

from reinlog import events as ev
from reinlog.errors import SessionError, StoreError
from reinlog.insight.analysis import analyze
from reinlog.insight.export import from_store
from reinlog.insight.page import report_values
from reinlog.insight.readers.journal import traces_of
from reinlog.insight.trace import Reading
from reinlog.loop.family import Plan
from reinlog.loop.state import State
from reinlog.server.api.events import MOST_REASON_CHARACTERS
from reinlog.server.api.stream import HEADERS as STREAM_HEADERS
from reinlog.server.console.folds import Fold
from reinlog.server.console.timeline import Entry, Timeline
from reinlog.server.console.visit import HEADERS, TEMPLATES, Page, Visit, position, redirect
from reinlog.server.problems import Refused
from reinlog.server.records import Served
from reinlog.server.sessions import Delivery

_DEEPEST = 4


def _depths(plan: Plan) -> dict[str, int]:
    """The longest chain of steps before each."""
    before = {name: progress.step.depends_on for name, progress in plan.steps.items()}
    depths = dict.fromkeys(before, 0)
    for _ in range(_DEEPEST):
        depths = {name: max((depths[other] + 1 for other in others), default=0) for name, others in before.items()}
    return depths


async def _standing(visit: Visit, state: State) -> dict[str, Any]:
    children = [(child.start, await visit.info(key)) for key, child in list(state.children.items())[-200:]]
    inbox = await visit.services.store.inbox(visit.id)
    return {
        "info": await visit.services.store.session(visit.id),
        "served": await visit.records.get(Served, visit.id),
        "state": state,
        "children": children,
        "depths": _depths(state.prompt.plan),  # after the last wait, in which another request can advance the state
        "by_id": {start.child: info for start, info in children},
        "decided": [mail.call_id for _, mail in inbox if isinstance(mail, ev.ApprovalDecided)],
    }


async def show(visit: Visit) -> web.Response:
    if "all" in visit.request.query:
        fold = await Fold(None).catch_up(visit.services.store, visit.id)
    else:
        fold = await visit.folds.of(visit.id)
    standing = await _standing(visit, fold.state)
    render = partial(visit.render, "session.html", entries=fold.entries, is_cut=fold.is_cut, seen=fold.state.seq)
    # A fold that is kept can change, so only one of this request's own is rendered in a thread.
    return render(**standing) if fold.entries.maxlen else await asyncio.to_thread(render, **standing)


async def standing(visit: Visit) -> web.Response:
    return visit.render("standing.html", **await _standing(visit, (await visit.folds.of(visit.id)).state))


async def _resumed(visit: Visit, after: int) -> tuple[int, Timeline, bytes]:
    """Where to follow the journal from, and what the page has missed up to there."""
    fold = await visit.folds.of(visit.id)
    if fold.is_cut and fold.entries[0].event.seq > after:
        return 0, Timeline(), b""
    seq, missed = fold.state.seq, [entry for entry in fold.entries if entry.event.seq > after]
    return seq, deepcopy(fold.timeline), _entries_frame(seq, missed) if seq > after else b""


async def live(visit: Visit) -> web.StreamResponse:
    request, response = visit.request, web.StreamResponse(headers=HEADERS | STREAM_HEADERS)
    after = position(request.headers.get("last-event-id") or visit.query("after"))
    seen, timeline, missed = await _resumed(visit, after)
    with visit.services.hub.follow(visit.id) as follower, suppress(ConnectionError, SessionError, StoreError):
        follower.seen = seen
        await response.prepare(request)
        await response.write(missed or b":\n\n")
        # It ends now and then, so that the login is checked again when the browser reconnects.
        with suppress(TimeoutError):
            async with asyncio.timeout(300):
                while (events := await follower.next(1)) or not follower.is_ended:
                    await response.write(b"".join(_frame(event, timeline, after) for event in events) or b":\n\n")
    return response


def _frame(event: ev.LiveEvent, timeline: Timeline, after: int) -> bytes:
    if isinstance(event, ev.TextDelta):
        return b"event: text\ndata: %b\n\n" % ev.encode(event.text)
    if isinstance(event, ev.FromChild):
        return b"event: child\ndata: 0\n\n" if isinstance(event.event, ev.ModelReplied) else b""
    entries: list[Entry] = timeline.add(event) if isinstance(event, ev.Event) else []
    if not isinstance(event, ev.Event) or event.seq <= after:
        return b""
    return _entries_frame(event.seq, entries)


def _entries_frame(seq: int, entries: list[Entry]) -> bytes:
    html = TEMPLATES.get_template("entries.html").render(entries=entries) if entries else ""
    return b"id: %d\nevent: entries\ndata: %b\n\n" % (seq, ev.encode(html))


async def waste(visit: Visit) -> web.Response:
    recording = await from_store(visit.services.store, visit.id, with_content=False)
    report = await asyncio.to_thread(analyze, traces_of(recording), Reading(detailed=True))
    return await asyncio.to_thread(visit.render, "waste.html", session_id=visit.id, **report_values(report))


async def act(visit: Visit) -> web.Response:
    action, sessions, delivery = visit.request.match_info["action"], visit.services.sessions, Delivery()
    if action in ("approve", "deny"):
        if len(reason := visit.field("reason") * (action == "deny")) > MOST_REASON_CHARACTERS:
            raise Refused(400, f"A reason can have {MOST_REASON_CHARACTERS:,} characters.")
        decision = ev.ApprovalDecided(visit.field("call"), action == "approve", reason)
        await sessions.add_decision(delivery, visit.id, decision)
    elif action == "interrupt":
        delivery.add_interrupt()
    elif await visit.records.get(Served, visit.id) is None:
        raise Refused(400, "This session is not served here, so only its own program can go on with it.")
    elif action == "resume":
        delivery.mail.append(ev.RestartRequested())
    else:
        delivery.add_message([visit.field("message")])
    await sessions.deliver(visit.id, delivery)
    return redirect(f"/sessions/{quote(visit.id, safe='')}")


PAGES: list[tuple[str, str, Page]] = [
    ("GET", "/sessions/{id:[^/]+}", show),
    ("GET", "/sessions/{id:[^/]+}/standing", standing),
    ("GET", "/sessions/{id:[^/]+}/live", live),
    ("GET", "/sessions/{id:[^/]+}/waste", waste),
    ("POST", "/sessions/{id:[^/]+}/{action:approve|deny|interrupt|resume|message}", act),
]
