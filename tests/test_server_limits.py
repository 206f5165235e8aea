"""What is too large, too deep or malformed gets a quick refusal, and leaves the server as it was."""

import asyncio
import gzip
import io
import json
import random
import resource
from contextlib import aclosing

import aiohttp
import pytest
from double import use
from helpers import until
from mutated_requests import make_things, send_mutations
from served import KEY, MODEL, custom, message, refused

from reinlog.server import hub
from reinlog.server.app import listening
from reinlog.server.limits import MAX_BODY_BYTES, MAX_BODY_DEPTH, MAX_BODY_VALUES, check_shape
from reinlog.server.options import Options
from reinlog.server.services import Services


def looks_when_asked(body):
    return use("look", key="k") if body["messages"][-1]["content"][0].get("text") == "look" else "ok"


async def test_no_mutated_request_gets_a_500_or_breaks_a_session(server, provider):
    provider.script = looks_when_asked
    ids = await make_things(server)
    answers = await send_mutations(server, ids, random.Random(1), 900)
    assert [said for status, said in answers if status >= 500] == []
    assert {200, 303, 400, 404} <= {status for status, _ in answers}
    await server.settled(ids["session"])
    assert (await server.turn(ids["session"], "go"))[-1].stop_reason.type == "end_turn"


def with_schema(schema):
    return json.dumps({"name": "a", "model": MODEL, "tools": [custom("t", input_schema="HERE")]}).replace(
        '"HERE"', schema
    )


async def test_oversized_requests_are_refused_by_a_server_with_little_memory(server):
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (500 << 20,) * 2)

    async def endless():
        for _ in range(40):
            yield b" " * (1 << 20)

    session, form = await server.session(), {"content-type": "application/x-www-form-urlencoded"}
    launch = {"agent": "x", "environment_id": "env_default", "initial_events": [message("a")] * 51}
    cases = [
        (413, "bytes", "/v1/agents", endless(), {}),
        (415, "compressed", "/v1/agents", gzip.compress(bytes(50 << 20), 1), {"content-encoding": "gzip"}),
        (400, "values", "/v1/agents", with_schema(f"[{'{},' * 10_000_000}0]"), {}),
        (400, "values", "/v1/agents", '"' * (MAX_BODY_BYTES - 1), {}),
        (400, "nested", "/v1/agents", with_schema('{"not":' * 500 + "{}" + "}" * 500), {}),
        (413, "8 MB", "/v1/agents", with_schema(json.dumps({"description": "x" * (9 << 20)})), {}),
        (400, "initial_events", "/v1/sessions", json.dumps(launch), {}),
        (400, "characters", f"/v1/sessions/{session}/events", json.dumps({"events": [message("x" * 11_000_000)]}), {}),
        (400, "8190", f"/v1/agents?page={'1' * 9000}", "", {}),
        (400, "8190", "/v1/agents", "", {"x-api-key": "k" * 9000}),
        (400, "own forms", "/login", "a=1&" * 100, form),
        (400, "own forms", "/login", b"key=\xff", form),
    ]
    async with aiohttp.ClientSession(server.url, headers={"x-api-key": KEY}) as http:
        for status, words, path, body, headers in cases:
            data = aiohttp.BytesIOPayload(io.BytesIO(body.encode())) if isinstance(body, str) else body
            reply = await http.post(path, data=data, headers=headers)
            assert (reply.status, words in await reply.text()) == (status, True), (path[:50], await reply.text())
    assert await server.events(session) == []


def test_the_shape_of_a_body_is_judged_outside_its_strings():
    check_shape(json.dumps(['\\"[{,\\' * MAX_BODY_VALUES, "\\"] * 2).encode())
    check_shape(b"[" * MAX_BODY_DEPTH + b"]" * MAX_BODY_DEPTH)
    with pytest.raises(ValueError, match="nested"):
        check_shape(b'["\\\\",' + b"[" * MAX_BODY_DEPTH)


async def test_a_page_of_large_agents_is_shorter_and_none_is_skipped(server):
    schema = {"type": "object", "properties": {"k": {"description": "x" * (3 << 19)}}}
    tools = [custom(name, input_schema=schema) for name in "abcd"]
    made = [(await server.api.agents.create(name="a", model=MODEL, tools=tools)).id for _ in range(4)]
    first = await server.api.agents.list()
    assert (len(first.data), [agent.id async for agent in first]) == (3, made[::-1])


async def test_streams_are_limited_and_one_that_is_closed_frees_its_place_at_once(stopped_server, monkeypatch):
    monkeypatch.setattr(hub, "MAX_STREAMS", 1)
    server = stopped_server
    async with aclosing(Services(Options())) as services:
        await services.open()
        await services.keys.set_up(KEY)
        async with listening(services, "127.0.0.1", server.port):
            session = await server.session()
            async with await server.api.sessions.events.stream(session), refused(429, "open streams"):
                await server.api.sessions.events.stream(session)
            async with asyncio.timeout(10):  # sooner than a ping would find out
                await until(lambda: not services.hub.count)
