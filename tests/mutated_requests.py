"""Requests that are nearly right, for every route of a server that the test has started."""

import asyncio
import copy
import json
import re
from urllib.parse import quote

import yarl
from served import MODEL, TOOLSET, budget, custom, logged_in, message, text

ODD = [
    *(None, True, 0, -1, 1, 2**31, 2**63, 10**30, 1.5, 1e308, [], {}, [[]], [None], [{}], {"type": None}, {"type": []}),
    *(
        "",
        " ",
        "\0",
        "a\0b",
        "\ud800",
        "é" * 300,
        "x" * 5000,
        "../..",
        "%",
        "*",
        "a\nb",
        "²",
        "٣",
        "-1",
        "b1",
        "9" * 30,
    ),
    *("true", "text", "custom", "local:x", ":", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"),
    *(
        "*/0 * * * *",
        "* * L * 5L",
        "0 0 31 2 *",
        "1-0 * * * *",
        "0 0 * * 1#9",
        "0 0 LW * *",
        "Asia",
        "{{ 1 }}",
        "[",
        "(?",
    ),
]
_DATES = dict.fromkeys(("created_at[gte]", "created_at[lt]"), "2027-01-01T00:00:00Z")
_LIST = {"limit": 2, "page": "1", "include_archived": "true"} | _DATES
_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
_BLOCKS = [
    *text("go"),
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": _PIXEL}},
    {"type": "document", "source": {"type": "text", "data": "words"}, "title": "t", "context": "c"},
    {"type": "search_result", "source": "s", "title": "t", "content": text("found")},
]
# No MCP server: a mutated address could be anyone's.
_TOOLS = [custom("look"), TOOLSET | {"configs": [{"name": "web_fetch", "allowed_domains": ["a.example"]}]}]
_AGENT = {"name": "a", "model": {"id": MODEL, "effort": "low"}, "system": "s", "tools": _TOOLS, "metadata": {"k": "v"}}
_ENVIRONMENT = {
    "name": "e",
    "config": {"type": "cloud", "networking": {"type": "limited", "allowed_hosts": ["a.example"]}},
}


def requests(ids):
    """Each is a method, a path, a query and a body. The console's bodies are forms."""
    agent, environment, session, deployment, queue, call = (
        ids[name] for name in ("agent", "environment", "session", "deployment", "queue", "call")
    )
    launch = {
        "agent": {"type": "agent", "id": agent, "version": 1},
        "environment_id": environment,
        "budget": budget(90),
    }
    launch |= {"metadata": {"user": "u"}, "initial_events": [message("go")]}
    nightly = launch | {"name": "n", "schedule": {"type": "cron", "expression": "0 2 29 2 *", "timezone": "UTC"}}
    overrides = {"type": "agent_with_overrides", "id": agent, "system": "s", "tools": _TOOLS}
    events, work = f"/v1/sessions/{session}/events", f"/v1/environments/{queue}/work"
    sent = [
        {"type": "user.message", "content": _BLOCKS},
        {"type": "user.interrupt"},
        {"type": "user.tool_confirmation", "tool_use_id": call, "result": "deny", "deny_message": "no"},
        {"type": "user.custom_tool_result", "custom_tool_use_id": call, "content": _BLOCKS, "is_error": False},
        {"type": "user.tool_result", "tool_use_id": call},
    ]
    bodies = [
        *((path, _AGENT) for path in ("/v1/agents", f"/v1/agents/{agent}")),
        *((path, _ENVIRONMENT) for path in ("/v1/environments", f"/v1/environments/{environment}")),
        *((path, nightly) for path in ("/v1/deployments", f"/v1/deployments/{deployment}")),
        *(("/v1/sessions", launch | more) for more in ({"title": "t"}, {"agent": overrides})),
        (
            f"/v1/sessions/{session}",
            {"title": "t", "budget": budget(500), "metadata": {"k": None}, "agent": {"tools": _TOOLS}},
        ),
        *((events, {"events": [event]}) for event in sent),
        *((f"/v1/deployments/{deployment}/{action}", {}) for action in ("pause", "unpause", "run")),
        *((f"/v1/{kind}/{ids['spare'][kind]}/archive", {}) for kind in ids["spare"]),
        (f"/v1/environments/{queue}/key", {}),
        (f"{work}/{ids['work']}", {"metadata": {"k": "v"}}),
        *((f"{work}/{ids['work']}/{action}", {"force": False}) for action in ("ack", "stop")),
        ("/sessions", {"agent": agent, "environment": environment, "message": "go"}),
        *(
            (f"/sessions/{session}/{action}", {"call": "c", "reason": "r", "message": "go"})
            for action in ("approve", "deny", "interrupt", "resume", "message")
        ),
        *((f"/schedules/{deployment}/{action}", {}) for action in ("pause", "unpause", "run")),
    ]
    queries = [
        *((f"/v1/{kind}", _LIST) for kind in ("agents", "environments")),
        ("/v1/sessions", _LIST | {"agent_id": agent, "agent_version": 1, "statuses[]": "idle", "deployment_id": "d"}),
        ("/v1/deployments", _LIST | {"agent_id": agent, "status": "active"}),
        ("/v1/deployment_runs", {"deployment_id": deployment, "has_error": "false", "trigger_type": "manual"}),
        (f"/v1/agents/{agent}", {"version": 1}),
        (f"/v1/agents/{agent}/versions", {"limit": 1, "page": "1"}),
        (events, {"limit": 2, "page": "3", "order": "desc", "types[]": "user.message"} | _DATES),
        (f"{events}/stream", {"event_deltas[]": "agent.message"}),
        (work, {"limit": 1}),
        (f"{work}/poll", {"block_ms": 0, "reclaim_older_than_ms": 1}),
        *(
            (path, {})
            for path in (
                f"{work}/stats",
                f"{work}/{ids['work']}",
                "/v1/deployment_runs/x",
                "/health",
                "/metrics",
                "/spend",
            )
        ),
        *((f"/v1/{kind}s/{ids[kind]}", {}) for kind in ("session", "environment", "deployment")),
        ("/", {"search": "go", "status": "error", "before": session}),
        ("/login", {"next": "/"}),
        ("/schedules", {"before": 5}),
        *((f"/sessions/{session}{page}", {"after": 1, "all": ""}) for page in ("", "/standing", "/live", "/waste")),
    ]
    return [
        *(("POST", path, {}, body) for path, body in bodies),
        (
            "POST",
            f"{work}/{ids['work']}/heartbeat",
            {"expected_last_heartbeat": "NO_HEARTBEAT", "desired_ttl_seconds": 60},
            {},
        ),
        *(("GET", path, query, None) for path, query in queries),
        *(("DELETE", f"/v1/{kind}/{ids['spare'][kind]}", {}, None) for kind in ("sessions", "environments")),
    ]


def mutated(rng, value):
    """With one part replaced, dropped or repeated."""
    if not (isinstance(value, (dict, list)) and value) or rng.random() < 0.08:
        return copy.deepcopy(rng.choice(ODD))
    value, roll = copy.copy(value), rng.random()
    key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
    if roll < 0.08:
        del value[key]
    elif roll < 0.16 and isinstance(value, list):
        value.append(value[key])
    elif roll < 0.16:
        value[str(rng.choice(ODD))] = value[key]
    else:
        value[key] = mutated(rng, value[key])
    return value


def _escaped(value):
    return quote(str(value), safe="", errors="surrogatepass")


def _pairs(fields):
    return (
        "&".join(f"{_escaped(k)}={_escaped(v)}" for k, v in fields.items())
        if isinstance(fields, dict)
        else _escaped(fields)
    )


async def make_things(server):
    api = server.api
    agent = (await api.agents.create(name="a", model=MODEL, tools=[custom("look")])).id
    environment, queue, spare = [
        (await api.environments.create(name="e", config={"type": kind})).id
        for kind in ("cloud", "self_hosted", "cloud")
    ]
    session = await server.session(agent=agent, metadata={"user": "u"})
    call = (await server.turn(session, "look"))[-1].stop_reason.event_ids[0]
    await server.turn(await server.session(agent=agent, environment=queue), "go")
    launch = {"name": "d", "agent": agent, "environment_id": environment, "initial_events": [message("go")]}
    deployments = [(await api.deployments.create(**launch)).id for _ in range(2)]
    ids = {"agent": agent, "environment": environment, "session": session, "queue": queue, "call": call}
    spares = {"sessions": await server.session(agent=agent), "environments": spare, "deployments": deployments[1]}
    spares["agents"] = (await api.agents.create(name="spare", model=MODEL)).id
    return ids | {"deployment": deployments[0], "work": (await api.environments.work.poll(queue)).id, "spare": spares}


async def send_mutations(server, ids, rng, count):
    """The statuses, each with the request that got it."""
    answers, known = [], requests(ids)
    async with logged_in(server) as (http, token):
        for _ in range(count):
            (method, path, query, body), headers, roll = rng.choice(known), {}, rng.random()
            if roll < 0.1:
                path = re.sub(r"[a-z]+_[0-9a-f]{24}", lambda _: _escaped(rng.choice(ODD)), path, count=1)
            elif roll < 0.2:
                headers = {rng.choice(["last-event-id", "origin", "content-type"]): _escaped(rng.choice(ODD))[:999]}
            elif roll < 0.95:
                query, body = (query, mutated(rng, body)) if body else (mutated(rng, query), body)
            data = None if method != "POST" else json.dumps(body)
            if data and not path.startswith("/v1"):
                data = f"token={token}&{_pairs(body)}"
                headers = {"content-type": "application/x-www-form-urlencoded"} | headers
            url = yarl.URL(f"{path}?{_pairs(query)}", encoded=True)
            async with (
                asyncio.timeout(20),
                http.request(method, url, data=data, headers=headers, allow_redirects=False) as reply,
            ):
                answer = "" if reply.content_type == "text/event-stream" else await reply.text()
                answers.append(
                    (reply.status, f"{method} {url.raw_path_qs:.300} {data or '':.1500} {headers} -> {answer:.200}")
                )
        return answers
