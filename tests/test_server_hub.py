import random

import pytest
from helpers import lookup

from reinlog import Agent
from reinlog.journal import open_store
from reinlog.server import hub
from reinlog.testing import ScriptedModel, call


@pytest.mark.parametrize("seed", range(10))
async def test_however_it_falls_behind_a_follower_gets_every_event_once_and_holds_few(seed, monkeypatch):
    monkeypatch.setattr(hub, "_MOST_BUFFERED", 8)
    monkeypatch.setattr(hub, "PAGE", 5)
    rng, store, received = random.Random(seed), open_store(), []
    followed, script = hub.Hub(store), [[f"text {n}", call("lookup", key=str(n))] for n in range(30)]
    with followed.follow("s") as follower:
        async with Agent(ScriptedModel([*script, "done"]), tools=[lookup]) as agent:
            async for event in agent.stream("go", session_id="s"):
                if event.type != "result" and rng.random() < 0.95:  # the rest is as from another process
                    followed.publish("s", event)
                assert len(follower._buffer) <= 8
                if rng.random() < seed / 20:
                    received += await follower.next(0)
            followed.end("s")
            while events := await follower.next(0):
                received += events
            assert [event for event in received if event.type != "text_delta"] == await agent.history("s")
    await store.close()
