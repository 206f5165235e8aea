import asyncio
import base64
import json
import signal
import socket
import sys
from decimal import Decimal
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from anthropic.lib.sessions import accumulate_managed_agents_event
from anthropic.lib.tools import beta_async_tool
from double import Refuse, Say, use
from helpers import free_port, last_message, serving, stored_bytes, text_of, until
from served import KEY, TOOLSET, budget, custom, eventually, kinds, message, refused, text, until_event
from team import Team, plan, step
from test_attachments import picture

from reinlog.tools.declaration import legal_name

INTERRUPT = {"type": "user.interrupt"}


def confirm(event_id, result="allow", **more):
    return {"type": "user.tool_confirmation", "tool_use_id": event_id, "result": result} | more


def answer(event_id, words):
    return {"type": "user.custom_tool_result", "custom_tool_use_id": event_id, "content": text(words)}


def results(events):
    return [event.content[0].text for event in events if event.type.endswith("tool_result")]


def said(events):
    return [event.content[0].text for event in events if event.type == "agent.message"]


async def test_a_cloud_session_has_a_workspace_of_its_own_in_the_sandbox(server, provider, cli):
    first, second = await server.session(TOOLSET), await server.session(TOOLSET)
    prying = f"echo mine > b.txt; ls; cat ../{first}/a.txt ../../journal.db; env"
    provider.script = [
        use("Write", file_path="a.txt", content="Xin chào"),
        use("Bash", command="cat a.txt"),
        "Done.",
        use("Bash", command=prying),
        "ok",
    ]
    events = await server.turn(first, "go")

    assert kinds(events) == ["user.message", *["agent.tool_use", "agent.tool_result"] * 2, "agent.message"]
    assert [event.name for event in events if event.type == "agent.tool_use"] == ["write", "bash"]
    assert (results(events)[1], events[-1].stop_reason.type) == ("Xin chào", "end_turn")
    assert events == await server.events(first) == (await server.events(first, order="desc", limit=4))[::-1]
    assert len(await server.events(first, types=["agent.tool_use", "user.message"], limit=2)) == 3
    session = await server.api.sessions.retrieve(first)
    assert (session.status, session.usage.output_tokens) == ("idle", sum(usage["output"] for usage in provider.usages))
    assert session.usage.model_dump() == events[-2].usage.model_dump()

    (seen,) = results(await server.turn(second, "pry"))
    assert seen.startswith("b.txt\n") and seen.count("Permission denied") == 2 and "key" not in seen
    assert cli("replay", first).stdout == "Nothing differs in 3 steps.\n"
    assert "server" in cli("run", "--resume", first, "-p", "again").stderr

    async with await server.api.sessions.events.stream(first) as stream:
        await server.api.sessions.delete(first)
        assert [event.type async for event in stream] == ["session.deleted"]
    assert not Path(".reinlog/workspaces", first).exists() and "Xin chào".encode() not in stored_bytes()
    cli("prune", second)
    async with refused(404):
        await server.api.sessions.retrieve(second)


async def test_text_streams_as_previews_of_the_message(server, provider):
    provider.script = [Say("lost words", fault="drop"), Say("Xin chào các bạn", pause=0.05)]
    events = await server.turn(await server.session(), "go", event_deltas=["agent.message"])
    (final,) = [event for event in events if event.type == "agent.message"]
    preview = None
    for event in events[: events.index(final)]:
        preview = accumulate_managed_agents_event(preview, event)
    assert (preview.id, preview.content[0].text) == (final.id, "Xin chào các bạn")
    assert [event.error.retry_status.type for event in events if event.type == "session.error"] == ["retrying"]


async def test_a_message_can_hold_images_and_documents_and_no_secret(server, provider):
    provider.script = ["ok"]
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture()).decode()},
    }
    document = {
        "type": "document",
        "title": "note",
        "source": {"type": "text", "media_type": "text/plain", "data": "hóa đơn"},
    }
    session = await server.session(
        initial_events=[{"type": "user.message", "content": [image, document, *text(f"use {KEY}")]}]
    )
    await server.settled(session)
    assert all(part in last_message(provider) for part in (image["source"]["data"], "hóa đơn", "use [redacted]"))
    assert KEY.encode() not in stored_bytes()


async def test_a_custom_tool_waits_for_its_client_also_across_a_kill(server, provider, cli):
    provider.script = [[use("price", key=7), use("price", key="áo")], "It is 5."]
    session = await server.session(custom("price"))
    events = await server.turn(session, "go")
    (call,) = [event for event in events if event.type == "agent.custom_tool_use"]  # the invalid one is not handed out
    assert (call.input, events[-1].stop_reason.event_ids) == ({"key": "áo"}, [call.id])
    await server.stop()
    await server.start()
    events = await server.turn(session, answer(call.id, "5 đồng"))
    assert (kinds(events), "5 đồng" in last_message(provider)) == (["user.custom_tool_result", "agent.message"], True)
    async with refused(400, "not waiting"):
        await server.send(session, answer(call.id, "again"))
    assert cli("replay", session).returncode == 0


async def test_the_sdks_tool_runner_answers_custom_tools(server, provider):
    asked = []

    @beta_async_tool
    async def price(key: str) -> str:
        asked.append(key)
        return "5"

    provider.script = [[use("price", key="a"), use("price", key="b")], "Done."]
    session = await server.session(custom("price"), initial_events=[message("go")])
    await server.api.sessions.events.tool_runner(session, tools=[price], max_idle=0.1).until_done()
    assert (asked, said(await server.events(session))) == (["a", "b"], ["Done."])


async def test_a_tool_that_asks_waits_for_its_confirmation(server, provider, cli):
    provider.script = [*(use("Write", file_path=name, content="x") for name in "abc"), "Done."]
    session = await server.session(
        TOOLSET | {"configs": [{"name": "write", "permission_policy": {"type": "always_ask"}}]}
    )
    events = await server.turn(session, "go")
    assert [event.evaluated_permission for event in events if event.type == "agent.tool_use"] == ["ask"]
    events = await server.turn(session, confirm(events[-1].stop_reason.event_ids[0], "deny", deny_message="Not that."))
    assert "Not that." in last_message(provider)
    events = await server.turn(session, confirm(events[-1].stop_reason.event_ids[0]))
    assert kinds(events) == ["user.tool_confirmation", "agent.tool_result", "agent.tool_use"]
    async with await server.api.sessions.events.stream(session) as stream:
        cli("approve", session)
        assert said(await until_event(stream)) == ["Done."]
    assert sorted(file.name for file in Path(".reinlog/workspaces", session).iterdir()) == ["b", "c"]


async def test_a_message_sent_mid_run_is_queued_and_then_seen(server, provider):
    provider.script = [Say("", [use("Glob", pattern="*")], pause=0.4), "Both."]
    session = await server.session(TOOLSET, initial_events=[message("first")])
    await until(lambda: provider.requests)
    (sent,) = await server.send(session, "second")
    assert sent.processed_at is None and (await server.events(session))[-1] == sent
    async with refused(409, "running"):
        await server.api.sessions.delete(session)
    events = await server.settled(session)
    assert [event.processed_at is not None for event in events if event.id == sent.id] == [True]
    assert "second" in last_message(provider) and kinds(events, "session.status") == [
        "session.status_running",
        "session.status_idle",
    ]


async def test_an_interrupt_ends_the_step_and_a_message_behind_it_starts_anew(server, provider):
    provider.script = [Say("hm", fault="stall"), Say("hm", fault="stall"), "Changed course.", "Fine."]
    session = await server.session(initial_events=[message("first")])
    await until(lambda: provider.requests)
    events = await server.turn(session, INTERRUPT)
    assert (kinds(events, "user", "session.e"), events[-1].stop_reason.type) == (["user.interrupt"], "end_turn")
    await server.send(session, "second")
    await until(lambda: len(provider.requests) == 2)
    await server.send(session, INTERRUPT, "third")
    assert said(await server.settled(session)) == ["Changed course."]
    await server.send(session, INTERRUPT)  # with nothing to stop, it must not stop the next message
    assert said(await server.turn(session, "fourth")) == ["Fine."]


async def test_a_budget_holds_and_the_run_goes_on_when_it_is_raised(server, provider):
    provider.script = lambda body: Say("So far.", [use("Glob", pattern=f"x{len(provider.requests)}")], tokens=900)
    session = await server.session(TOOLSET, budget=budget(10))
    assert (await server.turn(session, "go"))[-1].stop_reason.type == "budget_reached"
    assert Decimal("0.03") < provider.meter.bill <= Decimal("0.10")
    provider.script = ["Finished."]
    assert (await server.api.sessions.update(session, budget=budget(2500))).status == "running"
    assert said(await server.settled(session))[-1] == "Finished."


async def test_a_budget_that_is_lowered_binds_the_run_that_is_under_way(server, provider):
    provider.script = lambda body: Say("", [use("Glob", pattern=f"x{len(provider.requests)}")], tokens=900, pause=0.05)
    session = await server.session(TOOLSET, budget=budget(2500), initial_events=[message("go")])
    await until(lambda: provider.requests)
    await server.api.sessions.update(session, budget=budget(20))
    assert (await server.settled(session))[-1].stop_reason.type == "budget_reached" and provider.meter.bill <= Decimal(
        "0.2"
    )


@pytest.mark.parametrize(
    ("reply", "reason"), [(Refuse(401), "retries_exhausted"), (Say("No.", stop="refusal"), "refusal")]
)
async def test_a_run_that_fails_says_why_and_the_session_goes_on(reply, reason, server, provider):
    provider.script, session = [reply, "ok"], await server.session()
    events = await server.turn(session, "go")
    assert (events[-1].stop_reason.type, kinds(events, "session.error")) == (
        reason,
        ["session.error"] * (reason != "refusal"),
    )
    assert said(await server.turn(session, "again")) == ["ok"]


async def test_a_message_is_kept_when_its_run_cannot_start(server, provider):
    session = await server.session(definition={"model": "openai:claude-sonnet-5-6"})
    events = await server.turn(session, "Keep me.")
    assert (
        "OPENAI_API_KEY" in events[0].error.message and (await server.api.sessions.retrieve(session)).status == "idle"
    )
    await server.stop()
    provider.script = ["Got it."]
    server.environment |= {"OPENAI_API_KEY": "dummy-key", "OPENAI_BASE_URL": provider.url}
    await server.start()
    await until(lambda: provider.requests)
    assert (said(await server.settled(session)), "Keep me." in last_message(provider)) == (["Got it."], True)


async def test_last_event_id_resumes_from_any_event_with_no_gap_or_repeat(server, provider):
    provider.script = [Say("Looking.", [use("Glob", pattern="*")]), "Done."]
    session = await server.session(TOOLSET)
    await server.turn(session, "go")
    await server.api.sessions.archive(session)
    ids = [event.id for event in await server.events(session)]
    async with aiohttp.ClientSession(server.url, headers={"x-api-key": KEY}) as http:
        for position, last in enumerate([*ids[:-1], "unknown"], 1):
            response = await http.get(f"/v1/sessions/{session}/events/stream", headers={"last-event-id": last})
            lines = (await response.text()).splitlines()
            assert [line[4:] for line in lines if line.startswith("id: ")] == ids[position:]
    assert (response.status, len(set(ids))) == (400, len(ids))


async def test_events_are_listed_between_bounds_at_the_ends_of_the_calendar(server, provider):
    provider.script = ["Hello."]
    await server.turn(session := await server.session(), "hi")
    first, last = "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"
    assert said(await server.events(session, created_at_gte=first, created_at_lte=last)) == ["Hello."]
    assert await server.events(session, created_at_gte=last) == await server.events(session, created_at_lte=first) == []


async def test_a_reader_that_stops_reading_holds_up_nothing_and_misses_nothing(stopped_server, provider):
    Path("defaults.toml").write_text('max_turns = "none"\nmax_budget_usd = "none"\ncontext_window = 100000\n')
    server, steps = await stopped_server.start("--defaults", "defaults.toml"), 300
    session = await server.session(TOOLSET)
    Path(".reinlog/workspaces", session).mkdir()
    for number in range(1, steps + 1):
        Path(".reinlog/workspaces", session, str(number)).write_text(f"{number:4} " * 5500)
    provider.script = lambda body: (
        use("Read", file_path=str(len(provider.requests))) if len(provider.requests) <= steps else "Done."
    )
    slow = socket.socket()
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    slow.connect(("127.0.0.1", server.port))
    slow.sendall(f"GET /v1/sessions/{session}/events/stream HTTP/1.0\r\nx-api-key: {KEY}\r\n\r\n".encode())
    with slow, slow.makefile("rb") as lines:
        await asyncio.to_thread(lines.readline)
        await server.send(session, "go")
        events = await server.settled(session)
        await server.api.sessions.archive(session)
        received = await asyncio.to_thread(lambda: [line[4:-1].decode() for line in lines if line.startswith(b"id: ")])
    assert received[:-1] == [event.id for event in events] and said(events) == ["Done."]


async def test_accepted_messages_survive_kill_9_and_runs_go_on_by_themselves_within_the_bound(stopped_server, provider):
    server = await stopped_server.start("--max-runs", "2")
    provider.script = lambda body: Say("hm", fault="stall")
    sessions = [await server.session() for _ in range(5)]
    for session in sessions:
        await server.send(session, session)
    await until(lambda: len(provider.requests) == 2)
    async with aiohttp.ClientSession(server.url, headers={"x-api-key": KEY}) as http:
        metrics = await (await http.get("/metrics")).text()
    assert "reinlog_runs_active 2.0" in metrics and "reinlog_runs_queued 3.0" in metrics and len(provider.requests) == 2
    await server.stop()
    provider.script = lambda body: body["messages"][0]["content"][0]["text"]
    await server.start()
    for number, session in enumerate(sessions):
        events = await server.settled(session)
        assert (said(events), kinds(events).count("user.message")) == ([session], 1)
        assert ("session.status_rescheduled" in kinds(events, "session")) == (number < 2)


async def test_sigterm_lets_short_runs_finish_and_long_ones_end_their_step(stopped_server, provider, cli):
    server = await stopped_server.start("--drain-seconds", "3")
    team = Team(
        short=[Say("Done.", pause=0.5)],
        long=lambda body: Say("", [use("Bash", command=f"sleep 0.2; echo {len(provider.requests)}")]),
    )
    provider.script = team
    short, long = [await server.session(TOOLSET, initial_events=[message(f"do {name}")]) for name in ("short", "long")]
    await until(lambda: len(team.seen) == 2)
    stopping = asyncio.create_task(server.stop(signal.SIGTERM))
    async with aiohttp.ClientSession(server.url) as http:
        await eventually(lambda: is_draining(http))
    late = await server.session(initial_events=[message("do late")])
    assert await stopping == 0
    statuses = {one["session_id"]: one["status"] for one in json.loads(cli("sessions", "--json").stdout)}
    assert statuses == {short: "success", long: "interrupted", late: "new"}
    team.parts["long"] = ["Done."]
    await server.start()
    events = await server.settled(long)
    assert said(events) == ["Done."] and not any(getattr(event, "is_error", False) for event in events)
    assert said(await server.settled(late)) == ["result of late"]


async def is_draining(http):
    return (await http.get("/health")).status == 503


async def test_an_agent_file_is_served_with_its_own_tools_and_a_memory_for_each_named_user(stopped_server, provider):
    Path("shop.py").write_text(
        "from reinlog import ToolContext\ndef who(context: ToolContext): return context.user or 'nobody'\n"
    )
    Path("shop.toml").write_text('tools = ["shop.py:who", "Glob"]\n[memory]\nembedder = "none"\n')
    server = await stopped_server.start("shop.toml")
    provider.script = lambda body: [use("who"), use("Glob", pattern="*")] if len(body["messages"]) == 1 else "ok"
    for user, words, knows in [
        ("an", "My parcel goes to Lotus Street 12.", False),
        (None, "Parcel to Lotus Street 99.", False),
    ] + [(user, "Where does my parcel go, which street?", user == "an") for user in ("an", "bình", None)]:
        events = await server.turn(
            await server.session(agent="agent_shop", metadata={"user": user} if user else {}), words
        )
        assert sorted(results(events), key=len)[0] == (user or "nobody") and "shop.py" not in text_of(results(events))
        assert ("Recalled" in text_of(provider.requests[-1])) == knows
    async with refused(400, "cannot change"):
        await server.api.sessions.update(
            await server.session(agent="agent_shop", metadata={"user": "an"}), metadata={"user": "bình"}
        )
    async with refused(403, "files"):
        await server.session(agent={"type": "agent_with_overrides", "id": "agent_shop", "tools": [TOOLSET]})
    await server.stop()
    Path("shop.toml").write_text('system = "New."\n')
    assert (await (await server.start()).api.agents.retrieve("agent_shop")).version == 2


async def test_a_call_in_a_plans_step_is_confirmed_through_its_session(stopped_server, provider):
    Path("agent.toml").write_text('planning = true\ntools = ["Write"]\npermissions = { ask = ["Write"] }\n')
    server = await stopped_server.start("agent.toml")
    provider.script = Team(
        [plan(step("a", tools=["Write"])), "Done."], a=[use("Write", file_path="f", content="x"), "ok"]
    )
    session = await server.session(agent="agent_agent")
    events = await server.turn(session, "go")
    assert [event.input for event in events if event.id in events[-1].stop_reason.event_ids] == [
        {"file_path": "f", "content": "x"}
    ]
    assert said(await server.turn(session, confirm(events[-1].stop_reason.event_ids[0]))) == ["Done."]
    assert Path(".reinlog/workspaces", session, "f").read_text() == "x"
    assert (await server.api.sessions.retrieve(session)).usage.output_tokens == sum(
        usage["output"] for usage in provider.usages
    )


async def test_a_subagents_bash_writes_in_the_sessions_workspace_but_not_in_one_that_it_names(stopped_server, provider):
    Path("own").mkdir()
    Path("here.toml").write_text('tools = ["Bash"]\n')
    Path("away.toml").write_text('tools = ["Bash"]\nworkspace = "own"\n')
    Path("agent.toml").write_text('tools = ["here.toml", "away.toml"]\n')
    server = await stopped_server.start("agent.toml")
    calls = [use(name, prompt="do it") for name in ("here", "away")]
    provider.script = Team([*calls, "Done."], it=[use("Bash", command="echo x > f"), "ok"])
    await server.turn(session := await server.session(agent="agent_agent"), "go")
    assert (Path(".reinlog/workspaces", session, "f").read_text(), Path("own/f").exists()) == ("x\n", False)


async def test_the_operators_hooks_and_cap_bind_clients_agents(stopped_server, provider):
    Path("guard.py").write_text(
        "def guard(data, *_): return {'decision': 'block', 'reason': 'No.'} if 'forbidden' in data['prompt'] else {}\n"
    )
    Path("defaults.toml").write_text('max_budget_usd = 0.001\n[[hooks.UserPromptSubmit]]\nhooks = ["guard.py:guard"]\n')
    server = await stopped_server.start("--defaults", "defaults.toml")
    session = await server.session(budget=budget(2500))
    assert "No." in (await server.turn(session, "forbidden"))[0].error.message
    assert ((await server.turn(session, "go"))[-1].stop_reason.type, provider.requests) == ("budget_reached", [])


@pytest.fixture
async def site():
    async def page(request):
        visits.append(request.path)
        if request.path == "/away":
            raise web.HTTPFound(f"http://localhost:{request.url.port}/private")
        return web.Response(text="<h1>Hello</h1>", content_type="text/html")

    visits, app = [], web.Application()
    app.router.add_get("/{any:.*}", page)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield runner.addresses[0][1], visits
    await runner.cleanup()


async def test_web_fetch_reaches_a_private_address_only_if_the_operator_has_named_it(stopped_server, provider, site):
    port, visits = site
    server = await stopped_server.start()
    spellings = ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]"]
    provider.script = [[use("WebFetch", url=f"http://{host}:{port}/") for host in spellings], "ok"]
    limited = {"type": "cloud", "networking": {"type": "limited", "allowed_hosts": ["127.0.0.1"]}}
    named = (await server.api.environments.create(name="e", config=limited)).id
    await server.turn(await server.session(TOOLSET), "go")
    provider.script = [use("WebFetch", url=f"http://127.0.0.1:{port}/"), "ok"]
    await server.turn(await server.session(TOOLSET, environment=named), "go")
    assert visits == []

    await server.stop()
    await server.start("--allow-host", f"http://127.0.0.1:{port}")
    provider.script = lambda body: (
        [use("WebFetch", url=f"http://127.0.0.1:{port}/{path}") for path in ("", "away")]
        if len(body["messages"]) == 1
        else "ok"
    )
    assert "# Hello" in text_of(results(await server.turn(await server.session(TOOLSET, environment=named), "go")))
    await server.turn(
        await server.session(TOOLSET | {"configs": [{"name": "web_fetch", "allowed_domains": ["a.example"]}]}), "go"
    )
    assert sorted(visits) == ["/", "/away"]


async def test_mcp_tools_ask_by_default_and_can_be_allowed_or_turned_off(stopped_server, provider):
    port = free_port()
    with serving([sys.executable, Path(__file__).with_name("mcp_server.py"), str(port)], port):
        server = await stopped_server.start("--allow-host", f"http://127.0.0.1:{port}")
        configs = [
            {"name": "orders.add", "permission_policy": {"type": "always_allow"}},
            {"name": "die", "enabled": False},
        ]
        toolset = {"type": "mcp_toolset", "mcp_server_name": "mine", "configs": configs}
        named, by_name = (
            {"mcp_servers": [{"type": "url", "name": "mine", "url": f"http://{host}:{port}/mcp"}]}
            for host in ("127.0.0.1", "localhost")
        )
        provider.script = [use(legal_name("mcp__mine__orders.add"), a=2, b=3), use("mcp__mine__chart")]
        events = await server.turn(await server.session(toolset, definition=named), "go")
        uses = [
            (event.mcp_server_name, event.name, event.evaluated_permission)
            for event in events
            if event.type == "agent.mcp_tool_use"
        ]
        assert (uses[0][2], uses[1], results(events)) == ("allow", ("mine", "chart", "ask"), ["5"])
        assert "mcp__mine__die" not in text_of(provider.requests[0]["tools"])
        assert (
            "private address"
            in (await server.turn(await server.session(toolset, definition=by_name), "go"))[0].error.message
        )
