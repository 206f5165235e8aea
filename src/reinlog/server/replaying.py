"""A served session's agent as it would be today, for a replay with no server running."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from reinlog.events import Json
from reinlog.loop.setup import Setup
from reinlog.server.options import Options
from reinlog.server.problems import Refused
from reinlog.server.records import Served
from reinlog.server.services import Services


@asynccontextmanager
async def served_setup(session_id: str, origin: Json, overrides: Json) -> AsyncIterator[Setup]:
    options = Options(
        files=[Path(origin["file"])] if origin["file"] else [],
        defaults=origin["defaults"] and Path(origin["defaults"]),
        workspaces=Path(origin["workspaces"]),
        allowed_hosts=origin["allowed_hosts"],
        overrides=origin["overrides"] | overrides,
        store=overrides.get("store"),
        records=os.environ.get("REINLOG_RECORDS"),
    )
    async with aclosing(Services(options)) as services:
        if (session := await services.records.get(Served, session_id)) is None:
            raise Refused(404, "This is a copy of a served session. Name an agent file to replay it with.")
        services.workspaces.prepare()
        async with services.sessions.agent_of(session) as (agent, _):
            yield services.catalogue.setup_for(agent, session)
