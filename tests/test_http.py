"""Every name resolves through a stub, and every address that is connected to is loopback."""

import asyncio
import gzip
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from helpers import free_port, use_tool, use_tools

from reinlog import Agent, ConfigError
from reinlog.policy.network import is_public
from reinlog.testing import call

PAGE = "<title>Shop</title><style>p{}</style><script>evil()</script><h1>Bảo trì</h1><p>See <a href='/status'>the_status</a></p>"


@pytest.fixture(autouse=True)
def stub_resolver(monkeypatch):
    async def look_up(host, port, family):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    monkeypatch.setattr("reinlog.policy.network.look_up", look_up)


@pytest.fixture
async def site():
    async def handle(request):
        server.seen.append((request.method, request.host.partition(":")[0], request.headers, await request.text()))
        match request.path:
            case "/redirect":
                return web.Response(
                    status=int(request.query.get("status", 302)), headers={"location": request.query["to"]}
                )
            case "/loop":
                return web.Response(status=302, headers={"location": "/loop"})
            case "/drop":
                request.transport.close()
            case "/slow":
                await asyncio.sleep(60)
            case "/page":
                return web.Response(body=PAGE.encode(), content_type="text/html")
            case "/bomb":
                return web.Response(body=gzip.compress(b"a" * 200_000_000, 1), headers={"content-encoding": "gzip"})
            case "/crowded":
                return web.Response(text="<p>" * 1_000_001, content_type="text/html")
            case "/deep":
                return web.Response(text="<div>" * 5000 + "<p>The end", content_type="text/html")
            case "/legacy":
                return web.Response(body="<meta charset=gbk><p>维护中".encode("gbk"), content_type="text/html")
            case "/garbled":
                request.transport.write(b"Not HTTP\r\n\r\n")
            case "/policy":
                return web.Response(text="fine", headers={"content-security-policy": "a" * 20_000})
            case "/echo":
                return web.Response(text=str(dict(request.headers)), headers={"set-cookie": "session=1"})
        return web.Response(text="fine", status=int(request.query.get("status", 200)))

    async with RawTestServer(handle, host="127.0.0.1") as server:
        server.seen = []
        yield server


async def fetch(hosts, url, **arguments):
    return await use_tool("Http", {"http_hosts": hosts}, url=url, **arguments)


@pytest.mark.parametrize(
    "url",
    [
        "http://other.test:PORT/",
        "http://shop.test.evil.test:PORT/",
        "http://evilshop.test:PORT/",
        "http://shop.test:PORT@other.test:PORT/",
        "http://user:pass@shop.test:PORT/",
        "http://shop.test:1/",
        "http://127.0.0.1:PORT/",
        "http://2130706433:PORT/",
        "http://localhost:PORT/",
        "file:///no/such/file",
        "shop.test",
        "http://[",
    ],
)
async def test_only_named_hosts_are_reached_also_by_redirect(url, site):
    hosts = {f"{name}:{site.port}": {"private": True} for name in ("shop.test", "*.shop.test")}
    url = url.replace("PORT", str(site.port))
    assert (await fetch(hosts, url)).status == "denied"
    assert site.seen == []
    if "://" in url:
        made = await fetch(hosts, f"http://www.SHOP.test:{site.port}/redirect?to={url}")
        assert (made.status, len(site.seen)) == ("error", 1)


async def test_a_name_that_resolves_to_a_private_address_needs_to_be_marked(site):
    made = await fetch([f"shop.test:{site.port}"], f"http://shop.test:{site.port}/")
    assert ("private address 127.0.0.1" in made.output, site.seen) == (True, [])
    hosts = [f"127.0.0.1:{site.port}", f"shop.test:{site.port}"]
    made = await fetch(hosts, f"http://127.0.0.1:{site.port}/redirect?to=http://shop.test:{site.port}/")
    assert ("private address" in made.output, len(site.seen)) == (True, 1)


def test_which_addresses_are_public():
    private = "10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1%eth0 fd00::1"
    wrapped = "::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert not any(map(is_public, f"{private} {wrapped}".split()))
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]))


async def test_credentials_go_to_their_own_host_only_and_the_model_never_sees_them(site):
    hosts = {f"api.test:{site.port}": {"private": True, "headers": {"Authorization": "Bearer MARKER-token"}}}
    hosts[f"cdn.test:{site.port}"] = {"private": True}
    turns = [
        call("Http", url=f"http://api.test:{site.port}/echo", headers={"authorization": "mine", "X-Trace": "1"}),
        call(
            "Http",
            url=f"http://api.test:{site.port}/redirect?to=http://cdn.test:{site.port}/echo",
            headers={"Cookie": "a=b"},
        ),
        call("Http", url=f"http://api.test:{site.port}/", headers={"Host": "admin.test"}),
        call("Http", url=f"http://api.test:{site.port}/", headers={"X-Note": "a\r\nX-Evil: b"}),
    ]
    result = await use_tools(turns, tools=["Http"], http_hosts=hosts)
    sent = [(host, headers.getall("authorization", []), "cookie" in headers) for _, host, headers, _ in site.seen]
    assert sent == [
        ("api.test", ["Bearer MARKER-token"], False),
        ("api.test", ["Bearer MARKER-token"], True),
        ("cdn.test", [], False),
    ]
    assert [made.status for made in result.tool_calls] == ["ok", "ok", "error", "error"]
    assert "Bearer [redacted]" in result.tool_calls[0].output


async def test_credentials_for_a_public_host_need_https():
    assert (await fetch({"api.test": {"headers": {"x-key": "MARKER-key"}}}, "http://api.test/")).status == "denied"


@pytest.mark.parametrize(
    ("method", "attempts", "status"),
    [("GET", 4, "error"), ("PUT", 4, "unknown"), ("POST", 1, "unknown"), ("PATCH", 1, "unknown")],
)
async def test_only_idempotent_methods_are_retried(method, attempts, status, site, quick_retries):
    host = f"127.0.0.1:{site.port}"
    assert (await fetch([host], f"http://{host}/", method="POST")).status == "denied"
    made = await fetch({host: {"methods": [method]}}, f"http://{host}/drop", method=method)
    assert (made.status, len(site.seen)) == (status, attempts)


async def test_a_post_is_sent_once_as_json_and_its_redirect_is_reported(site):
    host = f"127.0.0.1:{site.port}"
    made = await fetch(
        {host: {"methods": ["POST"]}}, f"http://{host}/redirect?status=303&to=/done", method="POST", body={"tên": 1}
    )
    ((_, _, headers, body),) = site.seen
    assert (headers["content-type"], body, "location: /done" in made.output) == ("application/json", '{"tên":1}', True)


async def test_a_post_whose_answer_cannot_be_read_has_an_unknown_outcome(site):
    host = f"127.0.0.1:{site.port}"
    assert (await fetch({host: {"methods": ["POST"]}}, f"http://{host}/garbled", method="POST")).status == "unknown"


async def test_a_refused_connection_is_an_ordinary_error():
    host = f"127.0.0.1:{free_port()}"
    assert (await fetch({host: {"methods": ["POST"]}}, f"http://{host}/", method="POST")).status == "error"


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/page", "ok", "Shop\n\n# Bảo trì\n\nSee [the_status](/status)"),
        ("/?status=502", "error", "HTTP 502 Bad Gateway"),
        ("/bomb", "ok", "Only the first 10 MB"),
        ("/crowded", "ok", "over 1,000,000 elements"),
        ("/deep", "ok", "The end"),
        ("/legacy", "ok", "维护中"),
        ("/policy", "ok", "fine"),
        ("/slow", "error", "timed out"),
        ("/loop", "error", "More than 5 redirects"),
    ],
)
async def test_answers_and_limits(path, status, words, site, monkeypatch):
    monkeypatch.setattr("reinlog.tools.http._SECONDS", 0.2 if path == "/slow" else 30)
    made = await fetch([f"127.0.0.1:{site.port}"], f"http://127.0.0.1:{site.port}{path}")
    assert (made.status, words in made.output, "evil" in made.output) == (status, True, False)


@pytest.mark.parametrize(
    "hosts", [[], ["*"], ["a.test/path"], ["ftp://a.test"], {"a.test": {"method": ["GET"]}}, "a.test"]
)
def test_wrong_hosts_are_refused(hosts):
    with pytest.raises(ConfigError, match="http_hosts"):
        Agent(tools=["Http"], http_hosts=hosts)
