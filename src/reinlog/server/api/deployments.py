"""/v1/deployments and /v1/deployment_runs"""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from reinlog.checks import check_id
from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.server.api.call import (
    Call,
    Dated,
    Listing,
    Name,
    Params,
    Route,
    given,
    patched,
    require_clients_own,
    stamps,
)
from reinlog.server.api.content import budget_view, first_delivery
from reinlog.server.api.sessions import MOST_INITIAL_EVENTS, NOT_ASYNC, Launch, Reference, chosen_agent
from reinlog.server.api.times import iso
from reinlog.server.records import Cron, Deployment, DeploymentRun, Environment, check_size, new_id, require_active
from reinlog.server.schedules import session_of, set_cron, upcoming


class _Schedule(Params):
    type: Literal["cron"]
    expression: Name
    timezone: Name


class _Body(Launch, kw_only=True):
    name: Name | None = None
    agent: str | Reference | None = None
    environment_id: str | None = None
    initial_events: Annotated[list[Json], Meta(min_length=1, max_length=MOST_INITIAL_EVENTS)] | None = None
    description: Annotated[str, Meta(max_length=2048)] | UnsetType | None = UNSET
    schedule: _Schedule | UnsetType | None = UNSET


class _Query(Listing, kw_only=True):
    agent_id: str | None = None
    status: Literal["active", "paused"] | None = None


class _RunQuery(Dated, kw_only=True):
    deployment_id: str | None = None
    has_error: bool | None = None
    trigger_type: Literal["schedule", "manual"] | None = None


def _agent_view(record: Deployment | DeploymentRun) -> Json:
    return {"type": "agent", "id": record.agent_id, "version": record.agent_version}


def view(deployment: Deployment) -> Json:
    names = ("id", "name", "description", "environment_id", "initial_events", "metadata")
    shown = {name: getattr(deployment, name) for name in names} | stamps(deployment) | {"schedule": None}
    if cron := deployment.cron:
        times = {"last_run_at": iso(deployment.last_run_at), "upcoming_runs_at": [*map(iso, upcoming(deployment))]}
        shown["schedule"] = {"type": "cron", "expression": cron.expression, "timezone": cron.timezone, **times}
    by = deployment.paused_by
    return shown | {
        "type": "deployment",
        "agent": _agent_view(deployment),
        "budget": budget_view(deployment.budget_usd),
        "status": "paused" if by else "active",
        "paused_reason": by and ({"type": by} if by == "manual" else {"type": "error", "error": {"type": by}}),
        "async_tools": NOT_ASYNC,
        "resources": [],
        "vault_ids": [],
    }


def run_view(run: DeploymentRun) -> Json:
    trigger = (
        {"type": "manual"} if run.scheduled_at is None else {"type": "schedule", "scheduled_at": iso(run.scheduled_at)}
    )
    return {
        "type": "deployment_run",
        "id": run.id,
        "agent": _agent_view(run),
        "created_at": iso(run.created_at),
        "deployment_id": run.deployment_id,
        "session_id": run.session_id,
        "trigger_context": trigger,
        "error": run.error and {"type": run.error[0], "message": run.error[1]},
    }


async def _editor(call: Call, body: _Body, trial: Deployment) -> Callable[[Deployment], None]:
    """It is tried on `trial` first, so that what would fail at night fails now."""
    agent = await chosen_agent(call, body.agent) if body.agent else None
    if body.environment_id:
        require_active(await call.records.need(Environment, body.environment_id))

    def edit(deployment: Deployment) -> None:
        require_active(require_clients_own(deployment))
        for name in ("name", "environment_id", "initial_events"):
            setattr(deployment, name, getattr(body, name) or getattr(deployment, name))
        deployment.description = given(body.description, deployment.description)
        deployment.metadata = patched(deployment.metadata, body.metadata)
        if agent:
            deployment.agent_id, deployment.agent_version = agent.id, agent.version
        if body.budget is not UNSET:
            deployment.budget_usd = body.budget.dollars if body.budget else None
        if body.schedule is not UNSET:
            set_cron(deployment, Cron(body.schedule.expression, body.schedule.timezone) if body.schedule else None)

    edit(trial)
    check_size(trial)
    check_id("metadata.user", trial.metadata.get("user"))
    await call.services.sessions.check(session_of(trial, ""), await first_delivery(trial.initial_events))
    return edit


async def create(call: Call) -> Json:
    body = await call.body(_Body)
    if not (body.name and body.agent and body.environment_id and body.initial_events):
        raise ConfigError("A deployment needs a name, an agent, an environment_id and initial_events.")
    deployment = Deployment(
        id=new_id("depl"), name="", agent_id="", agent_version=0, environment_id="", initial_events=[]
    )
    await _editor(call, body, deployment)
    await call.records.add(deployment)
    return view(deployment)


async def update(call: Call) -> Json:
    edit = await _editor(call, await call.body(_Body), await call.records.need(Deployment, call.id))
    return view(await call.records.change(Deployment, call.id, edit))


async def _active(call: Call) -> Deployment:
    return require_active(await call.records.need(Deployment, call.id))


async def retrieve(call: Call) -> Json:
    return view(await call.records.need(Deployment, call.id))


async def list_all(call: Call) -> Json:
    query = call.query(_Query)
    states = [query.status] if query.status else None if query.include_archived else ["active", "paused"]
    return await call.page(Deployment, query, view, parent=query.agent_id, states=states)


async def archive(call: Call) -> Json:
    return view(await call.archive(Deployment))


async def pause(call: Call) -> Json:
    return view(await call.services.schedules.pause((await _active(call)).id))


async def unpause(call: Call) -> Json:
    return view(await call.services.schedules.unpause((await _active(call)).id))


async def run(call: Call) -> Json:
    return run_view(await call.services.schedules.run_now(await _active(call)))


async def retrieve_run(call: Call) -> Json:
    return run_view(await call.records.need(DeploymentRun, call.id))


async def list_runs(call: Call) -> Json:
    query = call.query(_RunQuery)
    states = None if query.has_error is None else ["failed" if query.has_error else "started"]
    return await call.page(
        DeploymentRun, query, run_view, parent=query.deployment_id, tag=query.trigger_type, states=states
    )


ROUTES = [
    Route("POST", "/deployments", create),
    Route("GET", "/deployments", list_all, has_query=True),
    Route("GET", "/deployments/{id}", retrieve),
    Route("POST", "/deployments/{id}", update),
    Route("POST", "/deployments/{id}/archive", archive),
    Route("POST", "/deployments/{id}/pause", pause),
    Route("POST", "/deployments/{id}/unpause", unpause),
    Route("POST", "/deployments/{id}/run", run),
    Route("GET", "/deployment_runs", list_runs, has_query=True),
    Route("GET", "/deployment_runs/{id}", retrieve_run),
]
