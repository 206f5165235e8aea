"""/v1/environments"""

from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.server.api.call import (
    Call,
    Listing,
    MetadataPatch,
    Name,
    Params,
    Route,
    given,
    patched,
    refuse_any,
    stamps,
)
from reinlog.server.api.specs import Domains
from reinlog.server.catalogue import ON_WORKERS
from reinlog.server.problems import Refused, unsupported
from reinlog.server.records import Environment, Served, new_id, require_active
from reinlog.server.schedules import DEFAULT_ENVIRONMENT
from reinlog.server.services import CLOUD
from reinlog.server.toolset import reachable

_NO_PACKAGES: Json = {"type": "packages"} | {name: [] for name in ("apt", "cargo", "gem", "go", "npm", "pip")}


class _Unrestricted(Params, tag="unrestricted"):
    pass


class _Limited(Params, tag="limited"):
    allowed_hosts: Domains | None = None
    allow_mcp_servers: bool | None = None
    allow_package_managers: bool | None = None


class _Cloud(Params, tag="cloud"):
    networking: _Unrestricted | _Limited | None = None
    packages: Json | None = None


class _SelfHosted(Params, tag="self_hosted"):
    pass


class _Body(Params):
    name: Name | None = None
    config: _Cloud | _SelfHosted | None = None
    description: Annotated[str, Meta(max_length=2048)] | UnsetType | None = UNSET
    metadata: MetadataPatch | None = None
    scope: str | None = None

    def config_over(self, earlier: Json) -> Json:
        """What an update leaves out stays as it was, so that a limit is never lifted by accident."""
        refuse_any(self, scope="organization")
        if not isinstance(self.config, _Cloud):
            return ON_WORKERS if self.config else earlier
        if any(listed for key, listed in (self.config.packages or {}).items() if key != "type"):
            raise unsupported("packages", "Install them on the server, or use a self_hosted environment.")
        if not isinstance(network := self.config.networking, _Limited):
            return CLOUD if network or earlier["type"] != "cloud" else earlier
        refuse_any(network, "allow_package_managers")
        limited = {"type": "limited", "allowed_hosts": [], "allow_mcp_servers": False, "allow_package_managers": False}
        limited |= earlier["networking"] if earlier.get("networking", {}).get("type") == "limited" else {}
        limited |= {key: value for key in limited if (value := getattr(network, key, None)) is not None}
        reachable((), [network.allowed_hosts or []])
        return {"type": "cloud", "networking": limited}


def view(environment: Environment) -> Json:
    config = environment.config | ({} if environment.is_self_hosted else {"packages": _NO_PACKAGES})
    shown = {name: getattr(environment, name) for name in ("id", "name", "description", "metadata")}
    return shown | stamps(environment) | {"type": "environment", "config": config}


async def create(call: Call) -> Json:
    body = await call.body(_Body)
    if not body.name:
        raise ConfigError("An environment needs a name.")
    environment = Environment(id=new_id("env"), name=body.name, config=body.config_over(CLOUD))
    environment.description, environment.metadata = given(body.description, None), patched({}, body.metadata)
    await call.records.add(environment)
    return view(environment)


async def update(call: Call) -> Json:
    body = await call.body(_Body)

    def edit(environment: Environment) -> None:
        if (config := body.config_over(require_active(environment).config))["type"] != environment.config["type"]:
            raise unsupported("Changing an environment's type", "Create another.")
        environment.name, environment.config = body.name or environment.name, config
        environment.description = given(body.description, environment.description)
        environment.metadata = patched(environment.metadata, body.metadata)

    return view(await call.records.change(Environment, call.id, edit))


async def retrieve(call: Call) -> Json:
    return view(await call.records.need(Environment, call.id))


async def list_all(call: Call) -> Json:
    query = call.query(Listing)
    return await call.page(Environment, query, view, states=None if query.include_archived else ["active"])


async def archive(call: Call) -> Json:
    _require_not_the_default(call)
    return view(await call.archive(Environment))


async def delete(call: Call) -> Json:
    _require_not_the_default(call)
    if any(one.environment_id == call.id for one in await call.records.find(Served, states=["running"])):
        raise Refused(409, "A session is running in this environment. Interrupt it, and wait until it is idle.")
    await call.records.remove((await call.records.need(Environment, call.id)).id)
    return {"id": call.id, "environment_id": call.id, "type": "environment_deleted"}


def _require_not_the_default(call: Call) -> None:
    if call.id == DEFAULT_ENVIRONMENT:
        raise Refused(403, "The default environment is the server's own.")


async def issue_key(call: Call) -> Json:
    if not require_active(await call.records.need(Environment, call.id)).is_self_hosted:
        raise ConfigError("Only a self_hosted environment has a key.")
    return {"type": "environment_key", "environment_id": call.id, "key": await call.services.keys.issue_for(call.id)}


ROUTES = [
    Route("POST", "/environments", create),
    Route("GET", "/environments", list_all, has_query=True),
    Route("GET", "/environments/{id}", retrieve),
    Route("POST", "/environments/{id}", update),
    Route("DELETE", "/environments/{id}", delete),
    Route("POST", "/environments/{id}/archive", archive),
    Route("POST", "/environments/{id}/key", issue_key),
]
