"""/v1/agents"""

from typing import Annotated, Any

from msgspec import UNSET, Meta, UnsetType

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.journal import LINEAGE
from reinlog.server.agents import outdated
from reinlog.server.api.call import (
    Call,
    Listing,
    MetadataPatch,
    Name,
    Number,
    Page,
    Paging,
    Params,
    Route,
    given,
    patched,
    refuse_any,
    require_clients_own,
    stamps,
)
from reinlog.server.api.specs import BLANK, Changes, spec_view
from reinlog.server.catalogue import ON_WORKERS
from reinlog.server.records import AgentRecord, check_size, new_id, require_active


class _Body(Changes, kw_only=True):
    name: Name | UnsetType = UNSET
    description: Annotated[str, Meta(max_length=2048)] | UnsetType | None = UNSET
    metadata: MetadataPatch | None = None
    version: Number | None = None
    multiagent: Any = None
    execution_identity: Any = None


class _Version(Params):
    version: Number | None = None


def view(agent: AgentRecord) -> Json:
    return (
        spec_view(agent.spec) | stamps(agent) | {"id": agent.id, "version": agent.version, "metadata": agent.metadata}
    )


async def _checked(call: Call, body: _Body, earlier: Json) -> Json:
    refuse_any(body, "multiagent", execution_identity={"type": "service_account"})
    spec = body.applied_to(earlier) | {"name": given(body.name, earlier.get("name", ""))}
    spec["description"] = given(body.description, earlier["description"]) or None
    if not spec["name"] or "model" not in spec:
        raise ConfigError("An agent needs a name and a model.")
    if LINEAGE in spec["name"] or not spec["name"].isprintable():
        raise ConfigError(f"An agent's name must be printable, and without {LINEAGE!r}.")
    check_size(AgentRecord(id="", spec=spec))
    async with call.services.catalogue.agent(None, spec, ON_WORKERS):  # which asks the least of this machine
        return spec


async def create(call: Call) -> Json:
    body = await call.body(_Body)
    agent = AgentRecord(id=new_id("agent"), spec=await _checked(call, body, BLANK), metadata=patched({}, body.metadata))
    await call.records.add(agent)
    return view(agent)


async def update(call: Call) -> Json:
    body = await call.body(_Body)
    agent = require_active(require_clients_own(await call.records.need(AgentRecord, call.id)))
    if body.version and body.version != agent.version:
        raise outdated(agent, body.version)
    spec = await _checked(call, body, agent.spec)
    return view(await call.services.agents.revise(agent, spec, patched(agent.metadata, body.metadata)))


async def retrieve(call: Call) -> Json:
    return view(await call.services.agents.version(call.id, call.query(_Version).version))


async def list_all(call: Call) -> Json:
    query = call.query(Listing)
    return await call.page(AgentRecord, query, view, states=None if query.include_archived else ["active"])


async def versions(call: Call) -> Json:
    query, latest = call.query(Paging), (await call.records.need(AgentRecord, call.id)).version
    first = min(int(query.page.lstrip("b") or latest), latest)
    page = Page(query.limit)
    while (number := first - len(page.data)) and not page.is_full:
        page.add(view(await call.services.agents.version(call.id, number)))
    return {"data": page.data, "next_page": str(number) if number else None}


async def archive(call: Call) -> Json:
    return view(await call.archive(AgentRecord))


ROUTES = [
    Route("POST", "/agents", create),
    Route("GET", "/agents", list_all, has_query=True),
    Route("GET", "/agents/{id}", retrieve, has_query=True),
    Route("POST", "/agents/{id}", update),
    Route("POST", "/agents/{id}/archive", archive),
    Route("GET", "/agents/{id}/versions", versions, has_query=True),
]
