"""/v1/environments/{id}/work"""

import base64
from typing import Annotated

from msgspec import Meta

from reinlog.events import Json, encode
from reinlog.server.api.call import Call, MetadataPatch, Paging, Params, Route, patched
from reinlog.server.api.times import iso
from reinlog.server.problems import Refused
from reinlog.server.records import Environment, Work

_TIMES = ("created_at", "acknowledged_at", "started_at", "stop_requested_at", "stopped_at")


class _Poll(Params):
    block_ms: Annotated[int, Meta(ge=0, le=999)] = 0
    reclaim_older_than_ms: Annotated[int, Meta(ge=0)] = 5_000


class _Heartbeat(Params):
    expected_last_heartbeat: str | None = None
    desired_ttl_seconds: Annotated[int, Meta(ge=1, le=3600)] | None = None


class _Stop(Params):
    force: bool = False


class _Update(Params):
    metadata: MetadataPatch


def view(work: Work) -> Json:
    shown = {name: getattr(work, name) for name in ("id", "environment_id", "state", "metadata")}
    shown |= {name: iso(getattr(work, name)) for name in _TIMES} | {"latest_heartbeat_at": iso(work.heartbeat_at)}
    return shown | {"type": "work", "data": {"type": "session", "id": work.session_id}, "secret": None}


async def _require_queue(call: Call) -> None:
    if call.caller.environment_id not in (None, call.id) or call.caller.work:
        raise Refused(403, "This key is not valid for that environment's queue.")
    if not (await call.records.need(Environment, call.id)).is_self_hosted:
        raise Refused(400, "Only a self_hosted environment has a work queue.")


async def _item(call: Call) -> Work:
    work_id, caller = call.request.match_info["work_id"], call.caller
    if caller.environment_id not in (None, call.id) or (caller.work and caller.work.id != work_id):
        raise Refused(403, "This key is not valid for that work item.")
    if (work := await call.records.get(Work, work_id)) is None or work.environment_id != call.id:
        raise Refused(404, f"The environment has no work item {work_id!r:.80}.")
    return work


async def poll(call: Call) -> Json | None:
    await _require_queue(call)
    query = call.query(_Poll)
    if (found := await call.services.work.poll(call.id, query.block_ms, query.reclaim_older_than_ms)) is None:
        return None
    return view(found[0]) | {"secret": base64.urlsafe_b64encode(encode({"sessions_token": found[1]})).decode()}


async def acknowledge(call: Call) -> Json:
    return view(await call.services.work.acknowledge((await _item(call)).id))


async def heartbeat(call: Call) -> Json:
    query = call.query(_Heartbeat)

    def lease(work: Work) -> Json:
        return {"last_heartbeat": iso(work.heartbeat_at), "state": work.state, "ttl_seconds": work.ttl_seconds}

    def check(work: Work) -> None:
        if query.expected_last_heartbeat not in (None, iso(work.heartbeat_at) or "NO_HEARTBEAT"):
            details = {
                "error_code": "heartbeat_precondition_failed",
                "current_state": lease(work) | {"lease_extended": False},
            }
            raise Refused(412, "Another worker holds this work item.", details)

    work = await call.services.work.beat((await _item(call)).id, check, query.desired_ttl_seconds)
    last = iso(work.heartbeat_at or work.updated_at)
    return lease(work) | {"type": "work_heartbeat", "lease_extended": work.state == "active", "last_heartbeat": last}


async def stop(call: Call) -> Json:
    return view(await call.services.work.stop((await _item(call)).id, force=(await call.body(_Stop)).force))


async def retrieve(call: Call) -> Json:
    return view(await _item(call))


async def update(call: Call) -> Json:
    patch, work_id = (await call.body(_Update)).metadata, (await _item(call)).id
    return view(
        await call.records.change(Work, work_id, lambda one: setattr(one, "metadata", patched(one.metadata, patch)))
    )


async def list_all(call: Call) -> Json:
    await _require_queue(call)
    return await call.page(Work, call.query(Paging), view, parent=call.id)


async def stats(call: Call) -> Json:
    await _require_queue(call)
    queued = await call.records.find(Work, parent=call.id, states=["queued"], newest_first=False)
    pending, oldest = sum(bool(work.delivered_at) for work in queued), iso(queued[0].created_at) if queued else None
    counts = {"depth": len(queued) - pending, "pending": pending, "oldest_queued_at": oldest, "workers_polling": None}
    return counts | {"type": "work_queue_stats"}


_QUEUE, _ITEM = "/environments/{id}/work", "/environments/{id}/work/{work_id}"
ROUTES = [
    Route("GET", _QUEUE, list_all, for_workers=True, has_query=True),
    Route("GET", f"{_QUEUE}/poll", poll, for_workers=True, has_query=True),
    Route("GET", f"{_QUEUE}/stats", stats, for_workers=True),
    Route("GET", _ITEM, retrieve, for_workers=True),
    Route("POST", _ITEM, update, for_workers=True),
    Route("POST", f"{_ITEM}/ack", acknowledge, for_workers=True),
    Route("POST", f"{_ITEM}/heartbeat", heartbeat, for_workers=True, has_query=True),
    Route("POST", f"{_ITEM}/stop", stop, for_workers=True),
]
