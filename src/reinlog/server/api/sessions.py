"""/v1/sessions"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from reinlog.errors import ConfigError
from reinlog.events import Json, RestartRequested
from reinlog.server.api.call import (
    Call,
    Listing,
    MetadataPatch,
    Number,
    Params,
    Route,
    given,
    patched,
    refuse_any,
    require_clients_own,
    stamps,
)
from reinlog.server.api.content import Budget, budget_view, first_delivery, usage_view
from reinlog.server.api.specs import Changes, ToolChanges, spec_view
from reinlog.server.problems import Refused
from reinlog.server.records import AgentRecord, Environment, Served, check_size, new_id, now_ms, require_active
from reinlog.server.sessions import Delivery

Title = Annotated[str, Meta(max_length=500)]
MOST_INITIAL_EVENTS = 50
NOT_ASYNC: Json = {"type": "disabled"}


class Reference(Params, tag="agent"):
    id: str
    version: Number | None = None


class _WithOverrides(Changes, tag="agent_with_overrides", kw_only=True):
    id: str
    version: Number | None = None


class Launch(Params, kw_only=True):
    """What sessions and deployments have in common."""

    metadata: MetadataPatch | None = None
    budget: Budget | UnsetType | None = UNSET
    resources: Any = None
    vault_ids: Any = None
    async_tools: Any = None

    def __post_init__(self) -> None:
        refuse_any(self, "resources", "vault_ids", async_tools=NOT_ASYNC)


class _Create(Launch, kw_only=True):
    agent: str | Reference | _WithOverrides
    environment_id: str
    title: Title | None = None
    initial_events: Annotated[list[Json], Meta(max_length=MOST_INITIAL_EVENTS)] = []


class _Update(Launch, kw_only=True):
    agent: ToolChanges | None = None
    title: Title | UnsetType | None = UNSET


class _Query(Listing, kw_only=True):
    agent_id: str | None = None
    agent_version: Number | None = None
    deployment_id: str | None = None
    order: Literal["asc", "desc"] = "desc"
    statuses: list[Literal["rescheduling", "running", "idle", "terminated"]] | None = None


async def chosen_agent(call: Call, given: str | Reference | _WithOverrides) -> AgentRecord:
    chosen = Reference(given) if isinstance(given, str) else given
    return require_active(await call.services.agents.version(chosen.id, chosen.version))


async def session_for(call: Call) -> Served:
    """A worker sees only the sessions of its environment, and with an item's token only that item's."""
    session, caller = await call.records.get(Served, call.id), call.caller
    is_others = session and caller.environment_id not in (None, session.environment_id)
    if session is None or is_others or (caller.work and caller.work.session_id != call.id):
        raise Refused(404, f"There is no session {call.id!r:.80}.")
    return session


async def view(call: Call, session: Served) -> Json:
    spec = session.spec or (await call.services.agents.of(session)).spec
    shown = {
        name: getattr(session, name)
        for name in ("id", "environment_id", "deployment_id", "metadata", "title", "status")
    }
    lived = ((session.archived_at or now_ms()) - session.created_at) / 1000
    return {
        **shown,
        **stamps(session),
        "type": "session",
        "agent": spec_view(spec) | {"id": session.agent_id, "version": session.agent_version},
        "budget": budget_view(session.budget_usd),
        "usage": usage_view(session.bill, session.active_ms),
        "stats": {"active_seconds": session.active_ms / 1000, "duration_seconds": lived},
        "async_tools": NOT_ASYNC,
        "outcome_evaluations": [],
        "resources": [],
        "vault_ids": [],
    }


async def create(call: Call) -> Json:
    body = await call.body(_Create)
    agent = await chosen_agent(call, body.agent)
    session = Served(
        id=new_id("sesn"),
        agent_id=agent.id,
        agent_version=agent.version,
        environment_id=require_active(await call.records.need(Environment, body.environment_id)).id,
        spec=body.agent.applied_to(require_clients_own(agent).spec) if isinstance(body.agent, _WithOverrides) else None,
        title=body.title,
        metadata=patched({}, body.metadata),
        budget_usd=body.budget.dollars if body.budget else None,
    )
    return await view(
        call, await call.services.sessions.create(check_size(session), await first_delivery(body.initial_events))
    )


async def update(call: Call) -> Json:
    body, before, services = await call.body(_Update), await session_for(call), call.services
    agent = await services.agents.of(before)

    def edit(session: Served) -> None:
        require_active(session).title = given(body.title, session.title)
        session.metadata = patched(session.metadata, body.metadata)
        if session.metadata.get("user") != session.user:
            raise ConfigError("metadata.user says whose session this is, and cannot change.")
        if body.budget is not UNSET:
            session.budget_usd = body.budget.dollars if body.budget else None
        if body.agent and session.is_running:
            raise Refused(409, "The session's tools cannot change while it is running.")
        if body.agent:
            session.spec = body.agent.applied_to(session.spec or require_clients_own(agent).spec)

    edit(trial := await session_for(call))
    await services.sessions.check(check_size(trial))
    session = await call.records.change(Served, call.id, edit)
    if session.budget_usd != before.budget_usd:
        status = (await services.store.session(call.id)).status
        if status in ("running", "error_max_budget_usd") or session.is_running:
            await services.sessions.deliver(call.id, Delivery([RestartRequested()]))
            session.is_running = True
    return await view(call, session)


async def retrieve(call: Call) -> Json:
    return await view(call, await session_for(call))


async def list_all(call: Call) -> Json:
    query = call.query(_Query)
    return await call.page(
        Served,
        query,
        lambda session: view(call, session),
        newest_first=query.order == "desc",
        parent=query.agent_id,
        number=query.agent_version if query.agent_id else None,
        tag=query.deployment_id,
        states=query.statuses or (None if query.include_archived else ["running", "idle"]),
    )


async def archive(call: Call) -> Json:
    return await view(call, await call.services.sessions.archive(call.id))


async def delete(call: Call) -> Json:
    await call.services.sessions.delete(call.id)
    return {"id": call.id, "type": "session_deleted"}


ROUTES = [
    Route("POST", "/sessions", create),
    Route("GET", "/sessions", list_all, has_query=True),
    Route("GET", "/sessions/{id}", retrieve, for_workers=True),
    Route("POST", "/sessions/{id}", update),
    Route("DELETE", "/sessions/{id}", delete),
    Route("POST", "/sessions/{id}/archive", archive),
]
