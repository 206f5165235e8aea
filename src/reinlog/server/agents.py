"""Agents' versions, and the records of those that come from files."""

from reinlog.agent import Agent
from reinlog.events import Json, encode
from reinlog.server.problems import Refused
from reinlog.server.records import AgentRecord, EarlierVersion, Records, Served, now_ms
from reinlog.server.toolset import OWN_NAMES

_MOST_CACHED_BYTES = 16 << 20
ALLOW: Json = {"type": "always_allow"}


class Agents:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._versions: dict[tuple[str, int], AgentRecord] = {}
        self._cached_bytes = 0

    async def version(self, agent_id: str, number: int | None) -> AgentRecord:
        """The latest, if no number is given."""
        latest = await self._records.need(AgentRecord, agent_id)
        if number in (None, latest.version):
            return latest
        if (earlier := await self._records.get(EarlierVersion, f"{agent_id}@{number}")) is None:
            raise Refused(404, f"The agent {agent_id} has versions 1 to {latest.version}, and no version {number}.")
        earlier.agent.archived_at = latest.archived_at
        return earlier.agent

    async def of(self, session: Served) -> AgentRecord:
        if (key := (session.agent_id, session.agent_version)) not in self._versions:
            agent = await self.version(*key)
            if self._cached_bytes > _MOST_CACHED_BYTES:
                self._versions, self._cached_bytes = {}, 0
            self._cached_bytes += len(encode(agent))
            self._versions[key] = agent
        return self._versions[key]

    async def revise(self, agent: AgentRecord, spec: Json, metadata: dict[str, str]) -> AgentRecord:
        """A change that changes nothing makes no version."""
        if (spec, metadata) == (agent.spec, agent.metadata):
            return agent

        def advance(latest: AgentRecord) -> None:
            if latest.version != agent.version:
                raise outdated(latest, agent.version)
            latest.spec, latest.metadata, latest.version = spec, metadata, agent.version + 1

        await self._records.add(EarlierVersion(id=f"{agent.id}@{agent.version}", agent=agent))
        return await self._records.change(AgentRecord, agent.id, advance)

    async def register(self, files: dict[str, Agent]) -> None:
        """An agent whose file is no longer served is archived, until it is served again."""
        for agent_id, agent in files.items():
            if not await self._records.add(AgentRecord(id=agent_id, spec=(spec := _spec_of(agent)), is_from_file=True)):
                await self.revise(await self._records.set(AgentRecord, agent_id, archived_at=None), spec, {})
        async for _, known in self._records.scan(AgentRecord, states=["active"]):
            if known.is_from_file and known.id not in files:
                await self._records.set(AgentRecord, known.id, archived_at=now_ms())


def outdated(agent: AgentRecord, given: int) -> Refused:
    return Refused(409, f"The agent is at version {agent.version}, not {given}. Read it again.")


def _spec_of(agent: Agent) -> Json:
    """As much of a file's agent as the API's shape can hold."""
    setup = agent.setup
    configs = [
        {"type": name, "name": name, "enabled": True, "permission_policy": ALLOW}
        for name, own in OWN_NAMES.items()
        if own in setup.toolbox.by_name
    ]
    default = {"enabled": False, "permission_policy": ALLOW}
    return {
        "name": agent.name,
        "description": agent.description,
        "model": {"id": setup.models.cascade[0].id.removeprefix("anthropic:")},
        "system": agent.system and setup.redact(agent.system),
        "tools": [{"type": "agent_toolset_20260401", "configs": configs, "default_config": default}] * bool(configs),
        "mcp_servers": [],
    }
