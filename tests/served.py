"""The real server in a process of its own, and the official SDK with every answer checked against its types."""

import asyncio
import base64
import os
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import anthropic
import pydantic
import pytest
from aiohttp import web
from helpers import free_port

KEY = "the-servers-own-key"
MODEL = "claude-sonnet-5-6"
TOOLSET = {"type": "agent_toolset_20260401"}


def text(words):
    return [{"type": "text", "text": words}]


def message(words):
    return {"type": "user.message", "content": text(words)}


def budget(cents):
    return {"type": "limit", "max_list_cost": {"amount": str(cents), "currency": "USD"}}


def custom(name, **more):
    schema = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
    return {"type": "custom", "name": name, "description": "A tool.", "input_schema": schema} | more


def kinds(events, *prefixes):
    return [
        event.type
        for event in events
        if event.type.startswith(prefixes or ("user", "agent.tool", "agent.c", "agent.m"))
    ]


def no_extras(value):
    if isinstance(value, pydantic.BaseModel):
        assert not value.model_extra, f"{type(value).__name__} has no {value.model_extra}"
        value = [getattr(value, name) for name in type(value).model_fields]
    for inner in value if isinstance(value, list) else ():
        no_extras(inner)


class StrictClient(anthropic.AsyncAnthropic):
    def _process_response_data(self, **given):
        no_extras(parsed := super()._process_response_data(**given))
        return parsed


class Server:
    def __init__(self, provider, command="serve"):
        self.command = command
        self.port, self.process, self._clients = free_port(), None, []
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "ANTHROPIC_BASE_URL": provider.url,
            "ANTHROPIC_API_KEY": "dummy-key",
            "REINLOG_API_KEY": KEY,
        }
        self.client = self.client_with(api_key=KEY)
        self.api = self.client.beta
        self.arguments, self.log = (), Path(f"server-{self.port}.log")

    def client_with(self, **key):
        self._clients.append(StrictClient(base_url=self.url, _strict_response_validation=True, max_retries=0, **key))
        return self._clients[-1]

    async def start(self, *arguments):
        self.arguments = arguments or self.arguments
        command = [
            sys.executable,
            "-W",
            "error",
            "-m",
            "reinlog",
            self.command,
            "--port",
            str(self.port),
            *self.arguments,
        ]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | self.environment, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.said = ""
        while "Listening" not in self.said:
            self.said += (line := await asyncio.to_thread(self.process.stdout.readline))
            assert line, self.log.read_text()
        return self

    async def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        await asyncio.to_thread(self.process.communicate)
        return self.process.returncode

    async def close(self):
        for client in self._clients:
            await client.close()
        if self.process and self.process.returncode is None:
            await self.stop()
        assert not self.process or not re.search("Traceback|Warning:", self.log.read_text()), self.log.read_text()

    async def session(self, *tools, agent=None, environment="env_default", definition=None, **settings):
        if agent is None:
            agent = (
                await self.api.agents.create(**{"name": "a", "model": MODEL, "tools": tools} | (definition or {}))
            ).id
        return (await self.api.sessions.create(agent=agent, environment_id=environment, **settings)).id

    async def send(self, session_id, *events):
        sent = [message(event) if isinstance(event, str) else event for event in events]
        return (await self.api.sessions.events.send(session_id, events=sent)).data

    async def turn(self, session_id, *events, **options):
        """What the stream brings, up to the next idle."""
        async with await self.api.sessions.events.stream(session_id, **options) as stream:
            await self.send(session_id, *events)
            return await until_event(stream)

    async def events(self, session_id, **query):
        return [event async for event in self.api.sessions.events.list(session_id, **query)]

    async def settled(self, session_id):
        async with asyncio.timeout(30):
            while (await self.api.sessions.retrieve(session_id)).status == "running":
                await asyncio.sleep(0.02)
        return await self.events(session_id)


@asynccontextmanager
async def receiving_webhooks():
    """It checks each signature with the SDK, and fails the first delivery."""
    secret, heard = "whsec_" + base64.b64encode(b"s" * 32).decode(), []

    async def receive(request):
        heard.append(client.beta.webhooks.unwrap(await request.text(), headers=request.headers, key=secret))
        return web.Response(status=200 if len(heard) > 1 else 500)

    (app := web.Application()).router.add_post("/hook", receive)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/hook"
    try:
        with anthropic.Anthropic(base_url=url, api_key="dummy") as client:
            yield SimpleNamespace(url=url, heard=heard, environment={"REINLOG_WEBHOOK_SECRET": secret})
    finally:
        await runner.cleanup()


@asynccontextmanager
async def logged_in(server):
    """A client for the API and the console, and the token of its forms."""
    jar = aiohttp.CookieJar(unsafe=True)
    async with aiohttp.ClientSession(server.url, headers={"x-api-key": KEY}, cookie_jar=jar) as http:
        page = await (await http.post("/login", data={"key": KEY})).text()
        yield http, re.search(r'name="token" value="(\w+)"', page)[1]


async def until_event(stream, kind="session.status_idle"):
    events = []
    async with asyncio.timeout(30):
        while not events or events[-1].type != kind:
            events.append(await anext(stream))
    return events


async def eventually(read):
    async with asyncio.timeout(30):
        while not (found := await read()):
            await asyncio.sleep(0.02)
    return found


@asynccontextmanager
async def refused(status, words=""):
    with pytest.raises(anthropic.APIStatusError, match=words or None) as caught:
        yield
    assert (caught.value.status_code, caught.value.body["type"]) == (status, "error")
    anthropic.types.ErrorResponse.model_validate(caught.value.body)
