"""An exported session that was edited or damaged gets a difference or a clear error."""

import json
from contextlib import suppress
from pathlib import Path

from helpers import lookup, recording
from mutations import damaged_lines, rounds

from reinlog import Agent, ConfigError
from reinlog.insight.export import from_file
from reinlog.insight.replay import replay
from reinlog.testing import ScriptedModel, call


def team():
    reader = Agent(ScriptedModel([call("lookup", key="x" * 40_000), "found"]), name="reader", tools=[lookup])
    script = [[call("lookup", key="a"), call("reader", prompt="look")], "done"]
    return Agent(ScriptedModel(script, priced_as="claude-sonnet-5-6"), tools=[lookup, reader])


async def test_a_damaged_export_is_refused_or_differs():
    path, differences = Path("run.jsonl"), 0
    async with team() as agent:
        await agent.run("go", session_id="s")
        records = [json.loads(line) for line in (await recording()).lines()]
        for rng in rounds(200):
            path.write_bytes(damaged_lines(records, rng))
            with suppress(ConfigError):
                differences += bool(await replay(from_file(path), agent.setup))
    assert differences
