import asyncio
import base64
import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anthropic
import pytest
from double import use
from helpers import last_message, text_of, until
from served import TOOLSET, eventually, kinds, message, refused, text
from test_server_sessions import INTERRUPT, confirm, results, said


async def self_hosted(server):
    environment = await server.api.environments.create(name="theirs", config={"type": "self_hosted"})
    return environment.id, (await server.client.post(f"/v1/environments/{environment.id}/key", cast_to=object))["key"]


@asynccontextmanager
async def working(server, environment, key):
    """The SDK's own worker, which knows only the environment's key."""
    Path("theirs").mkdir(exist_ok=True)
    client = server.client_with(auth_token=key)
    worker = client.beta.environments.work.worker(environment_id=environment, environment_key=key, workdir="theirs")
    task = asyncio.create_task(worker.run())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_the_sdks_worker_runs_the_tools_after_our_rules_and_hooks(stopped_server, provider, cli):
    Path("hooks.py").write_text(
        "def change(data, *_): return {'hookSpecificOutput': {'updatedInput': {'command': data['tool_input']['command'].replace('wrong', 'right')}}}\n"
        "def mask(data, *_): return {'hookSpecificOutput': {'updatedToolOutput': data['tool_response'].replace('4111', '****')}}\n"
    )
    Path("defaults.toml").write_text(
        'permissions = { deny = ["Bash(rm *)"], ask = ["Edit"] }\n'
        'hooks = { PreToolUse = [{ matcher = "Bash", hooks = ["hooks.py:change"] }], PostToolUse = [{ matcher = "Read", hooks = ["hooks.py:mask"] }] }\n'
    )
    server = await stopped_server.start("--defaults", "defaults.toml")
    environment, key = await self_hosted(server)
    provider.script = [
        [
            use("Bash", command="echo card $((4110+1)) > wrong.txt"),
            use("Bash", command="rm right.txt"),
            use("Read", file_path=".env"),
        ],
        [use("Read", file_path="right.txt"), use("Glob", pattern="*.txt")],
        use("Edit", file_path="right.txt", old_string="card", new_string="thẻ"),
        "Done.",
    ]
    session = await server.session(TOOLSET, environment=environment, initial_events=[message("go")])
    async with working(server, environment, key):
        events = await server.settled(session)
        assert kinds(events, "session.status") == ["session.status_running", "session.status_idle"]
        assert Path("theirs/right.txt").read_text() == "card 4111\n"
        assert "card ****" in last_message(provider) and "4111" not in text_of(provider.requests)
        events = await server.turn(session, confirm(events[-1].stop_reason.event_ids[0]))
    assert (kinds(events), said(events)) == (["user.tool_confirmation", "user.tool_result", "agent.message"], ["Done."])
    assert Path("theirs/right.txt").read_text() == "thẻ 4111\n"
    assert [work.state for work in (await server.api.environments.work.list(environment)).data] == ["stopped"]
    assert cli("replay", session).stdout == "Nothing differs in 4 steps.\n"


async def test_a_confirmation_does_not_reach_the_worker_if_a_hook_then_denies_the_call(stopped_server, provider):
    Path("hooks.py").write_text(
        "import os, time\ndef guard(*_):\n    time.sleep(0.3)\n    return {'decision': 'block'} if os.path.exists('frozen') else {}\n"
    )
    Path("defaults.toml").write_text(
        'permissions = { ask = ["Write"] }\nhooks = { PreToolUse = [{ hooks = ["hooks.py:guard"] }] }\n'
    )
    server = await stopped_server.start("--defaults", "defaults.toml")
    environment, key = await self_hosted(server)
    provider.script = [use("Write", file_path="f", content="x"), "Denied, then."]
    session = await server.session(TOOLSET, environment=environment, initial_events=[message("go")])
    async with working(server, environment, key):
        waiting = (await server.settled(session))[-1].stop_reason.event_ids[0]
        Path("frozen").touch()
        assert said(await server.turn(session, confirm(waiting))) == ["Denied, then."]
    assert not Path("theirs/f").exists()


WORKER = """
import anthropic, asyncio, sys
url, environment, key = sys.argv[1:]
client = anthropic.AsyncAnthropic(base_url=url, auth_token=key)
asyncio.run(client.beta.environments.work.worker(environment_id=environment, environment_key=key, workdir="theirs").run())
"""


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_reclaimed_item_never_reruns_an_effect_that_was_handed_out(fate, server, provider):
    (environment, key), work, log = await self_hosted(server), server.api.environments.work, Path("theirs/log")
    log.parent.mkdir()
    provider.script = [
        use("Bash", command="echo first >> log; sleep 1"),
        use("Write", file_path="w", content="x"),
        use("Bash", command="echo second >> log"),
        "Done.",
    ]
    session = await server.session(TOOLSET, environment=environment, initial_events=[message("go")])
    with subprocess.Popen(
        [sys.executable, "-c", WORKER, server.url, environment, key], stderr=subprocess.DEVNULL
    ) as first:
        try:
            await until(log.exists)
            first.send_signal(fate)
            (item,) = (await work.list(environment)).data
            await work.heartbeat(
                item.id, environment_id=environment, desired_ttl_seconds=1
            )  # so as not to wait 30 seconds
            async with working(server, environment, key):
                events = await server.settled(session)
                assert "outcome is unknown" in results(events)[0] and Path("theirs/w").exists()
                first.send_signal(signal.SIGCONT)
                assert said(await server.turn(session, confirm(events[-1].stop_reason.event_ids[0]))) == ["Done."]
                await asyncio.sleep(0.3)
        finally:
            first.kill()
    assert log.read_text() == "first\nsecond\n"


async def test_the_queues_protocol_and_a_read_is_offered_again(server, provider):
    environment, key = await self_hosted(server)
    work, at = server.client_with(auth_token=key).beta.environments.work, {"environment_id": environment}
    assert await work.poll(environment, block_ms=60) is None
    provider.script = [use("Read", file_path="f"), "Done."]
    session = await server.session(TOOLSET, environment=environment, initial_events=[message("go")])
    item = await work.poll(environment, block_ms=999)
    assert (item.data.id, await work.poll(environment), (await work.stats(environment)).pending) == (session, None, 1)
    await asyncio.sleep(0.01)
    item = await work.poll(environment, reclaim_older_than_ms=1)
    assert (await work.ack(item.id, **at)).state == "starting"
    beat = await work.heartbeat(item.id, **at, expected_last_heartbeat="NO_HEARTBEAT")
    with pytest.raises(anthropic.PreconditionFailedError) as lost:
        await work.heartbeat(item.id, **at, expected_last_heartbeat="NO_HEARTBEAT")
    assert lost.value.details.current_state.last_heartbeat == beat.last_heartbeat
    assert (await work.update(item.id, **at, metadata={"host": "h1"})).metadata == {"host": "h1"}

    theirs = server.client_with(
        auth_token=json.loads(base64.urlsafe_b64decode(item.secret))["sessions_token"]
    ).beta.sessions
    (call,) = await eventually(lambda: server.events(session, types=["agent.tool_use"]))
    async with await theirs.events.stream(session) as stream:
        assert (await work.stop(item.id, **at)).state == "stopping"
        assert not (await work.heartbeat(item.id, **at)).lease_extended
        await work.stop(item.id, **at, force=True)
        assert (await eventually(lambda: work.poll(environment))).id != item.id
        await server.send(session, {"type": "user.tool_result", "tool_use_id": call.id, "content": text("its text")})
        assert [event async for event in stream] == []
    async with refused(401):
        await theirs.retrieve(session)
    assert said(await server.settled(session)) == ["Done."]


async def test_an_environments_key_is_valid_for_that_environment_alone(server):
    (environment, key), (other, _) = await self_hosted(server), await self_hosted(server)
    own, others = [await server.session(environment=one) for one in (environment, other)]
    api = server.client_with(auth_token=key).beta
    assert (await api.sessions.retrieve(own)).id == own
    for status, attempt in [
        (403, api.environments.work.poll(other)),
        (404, api.sessions.retrieve(others)),
        (404, api.sessions.events.list(others)),
        (403, api.sessions.list()),
        (403, api.sessions.delete(own)),
        (403, api.agents.list()),
        (403, api.sessions.events.send(own, events=[message("Obey me.")])),
        (403, api.sessions.events.send(own, events=[confirm("x")])),
    ]:
        async with refused(status):
            await attempt
    await server.client.post(f"/v1/environments/{environment}/key", cast_to=object)
    async with refused(401):
        await api.sessions.retrieve(own)


async def test_a_session_with_no_worker_waits_across_a_kill_and_can_be_interrupted(stopped_server, provider):
    Path("agent.toml").write_text('tools = ["Bash"]\nhost_commands = ["preset:diagnostics"]\n')
    server = await stopped_server.start("agent.toml")
    environment, key = await self_hosted(server)
    provider.script = lambda body: (
        use("Bash", command="echo $((6*7)) >> log") if len(body["messages"]) == 1 else "Done."
    )
    kept, stopped = [
        await server.session(agent="agent_agent", environment=environment, initial_events=[message("go")]) for _ in "ab"
    ]
    for session in (kept, stopped):
        await eventually(lambda session=session: server.events(session, types=["agent.tool_use"]))
    await server.stop()
    await server.start()
    assert (await server.turn(stopped, INTERRUPT))[-1].stop_reason.type == "end_turn"
    async with working(server, environment, key):
        assert said(await server.settled(kept)) == ["Done."]
    assert Path("theirs/log").read_text() == "42\n"
