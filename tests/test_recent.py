"""A long session's state is kept between prompts. That must never show, except in what is read."""

import random

import pytest
from double import use
from helpers import lookup, text_of

from reinlog.loop import recent


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setattr(recent, "_FEWEST_EVENTS", 1)
    monkeypatch.setattr("reinlog.loop.ownership.recent", cache := recent.Recent())
    return cache


async def test_a_new_prompt_reads_only_what_is_new(make_agent, monkeypatch):
    agent, read = make_agent(lambda body: "ok"), []
    events = agent._store.events

    async def counting(*args, **options):
        read.append(len(found := await events(*args, **options)))
        return found

    monkeypatch.setattr(agent._store, "events", counting)
    for _ in range(5):
        await agent.run("go", session_id="s")
    assert read == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("seed", range(4))
async def test_the_model_is_sent_the_same_with_and_without_it(seed, model, make_agent, provider, kept):
    async def chat(session_id, *, forgets):
        rng, first = random.Random(seed), len(provider.raw)
        settings = {"model": model, "tools": [lookup], "context_window": 4_000}
        agents = [make_agent(**settings), make_agent(**settings), make_agent(**settings, system="Be brief.")]
        for number in range(25):
            calls = [use("lookup", key="đ" * 500) | {"id": f"c{number}"}] * rng.randint(0, 1)
            provider.script = lambda body, calls=calls: calls.pop() if calls and "tools" in body else "ok"
            if forgets:
                kept._entries.clear()
            result = await rng.choices(agents, [8, 1, 1])[0].run(f"prompt {number}", session_id=session_id)
            for call in result.tool_calls:
                call.input.clear()  # a result is the caller's own
        return provider.raw[first:]

    assert await chat("a", forgets=False) == await chat("b", forgets=True)


async def test_it_takes_in_what_another_process_added(make_agent, provider, cli):
    agent = make_agent(lambda body: "ok")
    await agent.run("first", session_id="s")
    assert cli("run", "--session-id", "s", "-p", "second").returncode == 0
    await agent.run("third", session_id="s")
    assert "second" in text_of(provider.requests[-1])


async def test_a_session_that_was_deleted_is_not_remembered(make_agent, provider, cli):
    agent = make_agent(lambda body: "ok")
    await agent.run("my address", session_id="s")
    await agent.delete("s")
    assert cli("run", "--session-id", "s", "-p", "another").returncode == 0
    await agent.run("go on", session_id="s")
    assert "my address" not in text_of(provider.requests[-1])


async def test_the_oldest_go_when_it_is_full(make_agent, kept, monkeypatch):
    monkeypatch.setattr(recent, "_MOST_BYTES", 30_000)
    agent = make_agent(lambda body: "ok")
    for session_id in "abcd":
        await agent.run("go", session_id=session_id)
    assert [session_id for _, session_id in kept._entries] == ["c", "d"]
