"""Whatever memory, the reports and the proxy are given ends in a result or in one of our errors."""

import json
import operator
from contextlib import suppress
from datetime import date
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from helpers import ROOT, texts_in
from mutations import altered, damaged, damaged_lines, rounds
from test_analyze import recorder, transcript
from test_documents import CSV, read
from test_proxy import HELLO, TOOLS, proxy  # noqa: F401 - a fixture

from reinlog import ReinlogError
from reinlog.events import encode
from reinlog.insight.analysis import analyze
from reinlog.insight.costs import DIMENSIONS, spend_in, tabulate
from reinlog.insight.page import render_page
from reinlog.insight.readers import read_path
from reinlog.insight.trace import Reading
from reinlog.memory.importing import import_export
from reinlog.memory.search.dates import spans_in
from reinlog.memory.search.filters import Column, Filter

LOGS = {
    "transcript": lambda: [*transcript(), {"type": "system", "subtype": "compact_boundary"}],
    "recorder": lambda: [recorder((30,) * 4), recorder(())],
    "export": lambda: list(map(json.loads, (ROOT / "examples/invoice/loop.jsonl").read_text().splitlines()[:14])),
}


@pytest.mark.parametrize("kind", LOGS)
def test_a_log(kind):
    records, reported = LOGS[kind](), 0
    for rng in rounds(30):
        Path("log.jsonl").write_bytes(damaged_lines(records, rng))
        reading = Reading("gpt-4o", detailed=True)
        with suppress(ReinlogError):
            traces = list(read_path(Path("log.jsonl"), reading))
            report = analyze(traces, reading)
            assert 0 <= report.wasted_usd <= report.priced_cost_usd
            assert encode([report, render_page(report), tabulate(spend_in(traces), DIMENSIONS, None)])
            reported += 1
    assert reported


async def test_an_import(make_memory):
    memory, first = make_memory(), {"id": "a", "text": "cỡ M", "metadata": {"tags": ["x"]}, "vector": [1, 2]}
    items = [first, {"text": "L", "replaces": "a"}, {"text": "M", "user": "u", "speaker": "An", "time": "2027-01-02"}]
    for rng in rounds(30):
        Path("m.jsonl").write_bytes(damaged_lines(items, rng))
        try:
            count = await import_export(memory, Path("m.jsonl"), lambda done: None)
        except ReinlogError:
            count = 0
        await memory.for_user("u").search("M tháng 1", where={"tags": {"$ne": "y"}})
        assert (
            len([item async for item in memory.export(all_users=True)]) == await memory.clear(all_users=True) <= count
        )
    assert await texts_in(memory) == []


DOCUMENTS = {
    ".csv": "sep=,\nBảng giá\n" + CSV,
    ".md": "---\na: b\n---\n# A\n## B\nx\n\n| a | b |\n|---|---|\n| 1 |\n\n- a\n  > b\n\n```\nc\n```\n***\nD\n==\n",
    ".html": "<h1>A</h1><ol start=2><li>b<table><tr><td colspan=2>c<td>d</table><pre>e</pre>",
    ".json": {"a": [{"b": {"c": [1, "d"]}}, [2]], "e": {"f": "g " * 600}},
    ".jsonl": [{"a": 1}, {"b": [{"c": 2}]}],
}


@pytest.mark.parametrize("suffix", DOCUMENTS)
def test_a_document(suffix):
    sample, passages = DOCUMENTS[suffix], 0
    for rng in rounds(30):
        data = (
            sample.encode()
            if isinstance(sample, str)
            else damaged_lines(sample if suffix == ".jsonl" else [sample], rng)
        )
        with suppress(ValueError, RecursionError):  # which is reported as the reason why it cannot be read
            for text, place in read(suffix, damaged(damaged(data, rng), rng)):
                passages += 1
                assert text.strip() and len(text) < 1300 and len(encode(place)) < 2100
    assert passages


VALUES = [None, True, False, 0, 1, 1.0, 2.5, "", "1", "a", "b", [], ["a"], [1, "b"], [True], [["a"]], {"x": 1}]
ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def is_same(one, other):
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def meets(value, name, wanted):
    if name in ORDERS:
        return type(value) in ([str] if isinstance(wanted, str) else [int, float]) and ORDERS[name](value, wanted)
    if name == "$exists":
        return (value is not None) == bool(wanted)
    own = [value, *value] if isinstance(value, list) else [value]
    is_among = any(is_same(one, other) for one in own for other in (wanted if name.endswith("in") else [wanted]))
    return is_among != name.startswith("$n")


def passes(item, where):
    return all(
        {"$and": all, "$or": any}[key](passes(item, one) for one in condition)
        if key in ("$and", "$or")
        else all(
            meets(item.get(key), *test)
            for test in (condition if isinstance(condition, dict) and condition else {"$eq": condition}).items()
        )
        for key, condition in where.items()
    )


def some_filter(rng, depth=2):
    if depth and rng.random() < 0.4:
        return {rng.choice(["$and", "$or"]): [some_filter(rng, depth - 1) for _ in range(rng.randrange(1, 4))]}
    names = rng.sample(["$eq", "$ne", "$in", "$nin", "$exists", *ORDERS], rng.randrange(3))
    tests = {name: rng.sample(VALUES, 3) if name.endswith("in") else rng.choice(VALUES) for name in names}
    return {key: tests or rng.choice(VALUES) for key in rng.sample("pqr", rng.randrange(1, 3))}


def test_a_filter_agrees_with_a_plain_reading_of_it():
    items, compared = [{"p": p, "q": q} for p in VALUES for q in VALUES[::3]], 0
    columns = {key: Column(None, [item.get(key) for item in items]) for key in "pqr"}
    for rng in rounds(30):
        with suppress(ReinlogError):
            Filter(altered(some_filter(rng), rng))
        with suppress(ReinlogError):
            assert Filter(where := some_filter(rng)).passes(columns).tolist() == [passes(one, where) for one in items]
            compared += 1
    assert compared


def test_dates_in_a_query():
    pieces = "0 1 12 13 29 31 99 ٣ ² 2024 1900 / - . , tháng ngày năm hôm qua mười hai chạp in may sept ſep of 3rd 年 月 日 十 二 九 上个月"
    for rng in rounds(30):
        text = "".join(piece + rng.choice(["", " "]) for piece in rng.choices(pieces.split(), k=30))
        assert all(first <= last for first, last in spans_in(text, [1, 2024, 9999], date(2027, 1, 1)))


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PAPER = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
USE = {"type": "tool_use", "id": "t", "name": "lookup", "input": {"key": 1}}
CALL = {"id": "t", "function": {"name": "lookup", "arguments": "{}"}}
EXCHANGES = {
    "/v1/messages": (
        [
            {"role": "assistant", "content": [USE]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": [IMAGE]}]},
        ],
        {"type": "message", "content": [{"type": "text", "text": "a"}, USE], "stop_reason": "tool_use"},
        {"input_tokens": 5, "output_tokens": 5},
    ),
    "/v1/chat/completions": (
        [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "t", "content": "a"}],
        {"choices": [{"message": {"content": "a", "tool_calls": [CALL]}, "finish_reason": "tool_calls"}]},
        {"prompt_tokens": 5, "completion_tokens": 5},
    ),
}


@pytest.mark.parametrize("cap", [None, 1_000_000])
async def test_a_proxied_request_and_its_reply(cap, proxy):  # noqa: F811
    async def upstream(request):
        return web.Response(body=answer)

    (app := web.Application(client_max_size=1 << 30)).router.add_post("/{path:.*}", upstream)
    async with TestServer(app) as server:
        proxy.upstream = str(server.make_url(""))
        await proxy.start(total=cap)
        for rng in rounds(30):
            route, (messages, reply, usage) = rng.choice(list(EXCHANGES.items()))
            first = HELLO | {"tools": TOOLS, "system": "Help.", "thinking": {"budget_tokens": 1024}}
            for body in (
                first,
                first | {"messages": [*first["messages"], *messages, *[{"content": [PAPER]}] * (rng.random() < 0.1)]},
            ):
                sent, answer = (
                    damaged_lines([one], rng) if rng.random() < 0.6 else json.dumps(one).encode()
                    for one in (body, reply | {"usage": usage})
                )
                status, passed = await proxy.post(sent, route)
                assert (status, passed) == (200, answer) or (cap and status in (400, 402))
                assert proxy.proxy._cap._held == 0
        assert (await proxy.report()).steps
