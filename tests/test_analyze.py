import csv
import io
import itertools
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import genai_prices
import pytest
from double import Refuse, Say, use
from helpers import ROOT, SHARED, lookup, needs_shared, refusal_under_memory_cap, trace_of
from pydantic import BaseModel

from reinlog import ConfigError, ToolError, tool
from reinlog.budget.prices import find_tariff
from reinlog.events import Usage, encode
from reinlog.insight.analysis import analyze
from reinlog.insight.costs import spend_in, tabulate
from reinlog.insight.readers import read_path
from reinlog.insight.trace import Reading
from reinlog.journal import open_store

LOOP = ROOT / "examples/invoice/loop.jsonl"
TRANSCRIPTS = SHARED / "data/transcripts"


@tool(read_only=True, polling=True)
def check(field: str) -> str:
    raise ToolError(f"missing field {field}")


@tool(read_only=True)
def dump(key: str) -> str:
    return key + " data" * 4000


async def report(agent):
    return analyze([trace_of("s", await agent.history("s"))], Reading(detailed=True))


def report_on(path, model=None):
    reading = Reading(model, detailed=True)
    return analyze(read_path(Path(path), reading), reading)


def found(analysis):
    return [(finding.kind, finding.steps) for finding in analysis.findings]


def cost_of(analysis, numbers):
    return pytest.approx(sum(step.cost_usd for step in analysis.steps if step.step in numbers))


async def test_a_healthy_run_has_no_findings_and_its_totals_are_the_results(make_agent):
    agent = make_agent(*(use("lookup", key=str(n)) for n in range(12)), "done", tools=[lookup])
    result = await agent.run("go " * 2000, session_id="s")
    analysis = await report(agent)
    assert (analysis.findings, analysis.total_cost_usd, analysis.usage) == ([], result.total_cost_usd, result.usage)


@pytest.mark.parametrize("period", [1, 2, 3])
async def test_a_loop_is_pinned_to_its_first_step_and_priced_from_its_second_round(period, make_agent):
    poll = tool(lookup.function, name="poll", read_only=True, polling=True)
    cycle = [use("poll", key=str(n % period)) for n in range(18)]
    agent = make_agent(use("poll", key="x"), use("poll", key="y"), *cycle, use("poll", key="z"), "done", tools=[poll])
    await agent.run("go", session_id="s")
    analysis = await report(agent)
    assert found(analysis) == [("loop", list(range(3, 21)))]
    assert analysis.findings[0].cost_usd == cost_of(analysis, range(3 + period, 21))


async def test_the_same_error_for_different_arguments_is_a_loop(make_agent):
    agent = make_agent(*(use("check", field=f"f{n}") for n in range(17)), "done", tools=[check])
    await agent.run("go", session_id="s")
    assert found(await report(agent)) == [("loop", list(range(1, 18)))]


class Total(BaseModel):
    total: int


async def test_retries_repeated_reads_and_failures(make_agent, quick_retries):
    script = [
        use("lookup", kye="a"),
        use("lookup", key="a"),
        use("lookup", key="b"),
        [use("lookup", key="a"), use("lookup", key="c")],
    ]
    script += [Refuse(529), Say("lost", fault="drop"), use("check", field="x"), "no JSON", '{"total": 1}']
    agent = make_agent(*script, tools=[lookup, check], output=Total)
    result = await agent.run("go", session_id="s")
    analysis = await report(agent)
    expected = [
        ("failed_call", [5]),
        ("failed_call", [5]),
        ("repeated_read", [4]),
        ("validation_retry", [1]),
        ("validation_retry", [6]),
    ]
    assert sorted(found(analysis)) == expected
    assert next(f.cost_usd * 2 for f in analysis.findings if f.kind == "repeated_read") == cost_of(analysis, [4])
    assert analysis.findings[-1].unconfirmed_cost_usd == result.unconfirmed_cost_usd > 0


async def test_a_cache_miss_names_what_changed_and_costs_what_a_hit_would_have_saved(make_agent, provider):
    for system in ("Policy. " * 2000 + "\nIt is 02:14.", "Policy. " * 2000 + "\nIt is 02:15."):
        await make_agent(Say("ok", think=False), system=system).run("go", session_id="s")
    (finding,) = (await report(make_agent())).findings
    assert ("'It is 02:14.' became 'It is 02:15.'" in finding.title, finding.steps) == (True, [2])
    assert finding.cost_usd == pytest.approx(provider.usages[0]["cache_write"] * (2.5 - 0.1) / 1e6)


async def test_without_caching_the_waste_is_what_caching_would_have_saved(make_agent, provider):
    bills = []
    for caches in (True, False):
        provider.meter.caches = caches
        agent = make_agent(*(use("lookup", key=str(n)) for n in range(20)), "done", tools=[lookup], store=f"{caches}/")
        bills.append((await agent.run("go " * 9000, session_id="s")).total_cost_usd)
    (finding,) = (await report(agent)).findings
    assert ("caching is not used" in finding.title, finding.cost_usd) == (
        True,
        pytest.approx(bills[1] - bills[0], rel=0.02),
    )


async def test_a_large_result_costs_what_later_calls_paid_to_carry_it(make_agent):
    agent = make_agent(
        use("dump", key="k"), *(use("lookup", key=str(n)) for n in range(10)), "done", tools=[dump, lookup]
    )
    await agent.run("go", session_id="s")
    (finding,) = (await report(agent)).findings
    assert (finding.kind, finding.steps) == ("large_result", [1])
    assert finding.cost_usd == pytest.approx(20_000 / 3.5 * 10 * 0.1 / 1e6, rel=0.03)


@pytest.mark.parametrize("seed", range(15))
async def test_no_dollar_is_counted_twice_and_every_report_agrees(seed, make_agent, provider, quick_retries):
    rng = random.Random(seed)
    provider.meter.caches = rng.random() < 0.7
    moves = [
        use("lookup", key="a"),
        use("lookup", bad=1),
        use("check", field="f"),
        use("dump", key="a"),
        use("dump", key="b"),
    ]
    script = [
        rng.choice([*moves, *moves, rng.sample(moves, 2), Refuse(500), Say("x", fault="drop")]) for _ in range(40)
    ]
    script = [step for move in script for step in [move] * rng.choice([1, 1, 4])]
    turns, tools = (
        itertools.chain(script, itertools.repeat("done")),
        [tool(t.function, read_only=True, polling=True) for t in (lookup, check, dump)],
    )
    for number in range(4):
        agent = make_agent(lambda body: next(turns), tools=tools, system=str(number), max_turns=15, max_budget_usd=None)
        await agent.run("go", session_id="s")
    analysis = await report(agent)
    assert len({finding.kind for finding in analysis.findings}) > 2
    assert sum(finding.cost_usd for finding in analysis.findings) == pytest.approx(analysis.wasted_usd)
    assert all(0 <= step.wasted_usd <= step.cost_usd for step in analysis.steps)
    store = open_store()
    kept = await store.spend()
    await store.close()
    assert sorted(kept) == sorted(spend_in([trace_of("s", await agent.history("s"))]))
    for by in (["tool"], ["day", "model"]):
        assert sum(row["cost_usd"] for row in tabulate(kept, by, None)) == pytest.approx(analysis.total_cost_usd)


def test_the_invoice_example(cli, provider):
    analysis = json.loads(cli("analyze", LOOP, "--json").stdout)
    (finding,) = analysis["findings"]
    assert (finding["kind"], finding["steps"]) == ("loop", list(range(1, 18)))
    assert finding["cost_usd"] == pytest.approx(sum(step["cost_usd"] for step in analysis["steps"][1:17]))
    assert "loop, steps 1-17" in cli("analyze", LOOP).stdout
    replayed = cli("replay", LOOP, LOOP.with_name("agent.toml"))
    assert (replayed.returncode, "Step 3 differs" in replayed.stdout, "Once more ends" in replayed.stdout) == (
        1,
        True,
        True,
    )

    answer = json.loads(LOOP.read_text().splitlines()[-2])["result"]
    provider.script = [answer.replace("2200000", "2300000"), answer]
    done = cli("run", LOOP.with_name("agent.toml"), "-a", LOOP.with_name("invoice.png"))
    assert (json.loads(done.stdout)["total"], "come to 2200000" in done.stderr) == (2_200_000, True)


def recorder(sizes=(30,) * 17, **extra):
    steps = [
        {
            "ts": 1798900000 + n,
            "latency_ms": 900,
            "input_tokens": 1000 + 100 * n,
            "output_tokens": 50,
            "stop_reason": "tool_use",
        }
        for n in range(len(sizes) + 1)
    ]
    for step, (name, size) in zip(steps, [("ocr", 99), *(("check", size) for size in sizes)], strict=True):
        step["tool_uses"] = [{"name": name, "input_size": size}]
    steps += [
        {"ts": "2027-01-02T14:27:00Z", "error": "overloaded", "code": 529},
        steps[0] | {"tool_uses": [], "latency_ms": 30_000},
    ]
    return {"session_id": "r1", "duration_ms": 1, "total_input": 0, "total_output": 0, "steps": steps} | extra


SAVED = {
    "one line": json.dumps,
    "from Windows": lambda value: "\ufeff\r\n" + json.dumps(value, indent=2).replace("\n", "\r\n\r\n"),
    "in a list": lambda value: json.dumps([value]),
    "with numbers as text": lambda value: re.sub(r'(_tokens": )(\d+)', r'\1"\2"', json.dumps(value)),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_recorder_file(saved):
    Path("r.json").write_bytes(SAVED[saved](recorder()).encode())
    analysis = report_on("r.json", "claude-sonnet-5-6")
    assert found(analysis) == [("loop", list(range(2, 19))), ("failed_call", [19]), ("slow_step", [20])]
    assert analysis.total_cost_usd == pytest.approx((34_300 * 2 + 950 * 10) / 1e6)
    assert analysis.skipped == {}


@pytest.mark.parametrize(
    ("sizes", "is_loop"), [([30, 31] * 3 + [33] * 11, True), (range(10, 180, 10), False), ([30] * 3, False)]
)
def test_a_recorder_file_shows_a_loop_only_by_the_size_of_its_calls(sizes, is_loop):
    Path("r.json").write_text(json.dumps(recorder(list(sizes))))
    assert ("loop" in dict(found(report_on("r.json", "gpt-4o")))) == is_loop


def test_a_cut_recorder_file_and_an_unknown_model_are_said_so():
    Path("r.json").write_text(json.dumps(recorder())[:-130])
    analysis = report_on("r.json", "house-model")
    assert (analysis.total_cost_usd, analysis.unpriced_models, len(analysis.steps)) == (None, ["house-model"], 19)
    assert (analysis.skipped["unreadable lines"], analysis.findings[0].kind) == (1, "loop")
    with pytest.raises(ConfigError, match="--model"):
        report_on("r.json")


def transcript(session="c1", sidechain=False, first=0):
    common = {"sessionId": session, "cwd": "/src/shop", "isSidechain": sidechain, "timestamp": "2027-01-01T23:59:00Z"}
    yield common | {"type": "user", "message": {"role": "user", "content": "Sửa lỗi <b>này</b>"}}
    for n in range(first, first + 4):
        call = {"type": "tool_use", "id": f"t{n}", "name": "=Read", "input": {"path": "<script>alert(1)</script>"}}
        for output, block in ((1, {"type": "text", "text": "Hm \ud83d"}), (40, call)):
            usage = {
                "input_tokens": 10,
                "output_tokens": output,
                "cache_read_input_tokens": 100,
                "cache_creation_input_tokens": 20,
            }
            usage["cache_creation"] = {"ephemeral_1h_input_tokens": 20}
            yield common | {
                "type": "assistant",
                "message": {"id": f"m{n}", "model": "claude-sonnet-5-6", "content": [block], "usage": usage},
            }
        yield common | {
            "type": "user",
            "message": {"content": [{"type": "tool_result", "tool_use_id": f"t{n}", "content": "same"}]},
        }


def save(path, records, ending="\n", start=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes((start + "".join(json.dumps(record) + ending for record in records)).encode())


REPLY = (10 * 2 + 40 * 10 + 100 * 0.1 + 20 * 4) / 1e6


@pytest.mark.parametrize("style", [{}, {"start": "\ufeff"}, {"ending": "\r\n\r\n \r\n"}])
def test_a_transcript_counts_each_reply_once_with_its_subagents(style):
    save("p/c1.jsonl", transcript(), **style)
    save("p/c1/subagents/agent-1.jsonl", transcript(sidechain=True, first=4), **style)
    save("p/resumed.jsonl", transcript("c2", first=2), **style)
    for source in ("p/c1.jsonl", "p"):
        analysis = report_on(source)
        assert (analysis.total_cost_usd, analysis.usage["output_tokens"], analysis.skipped) == (
            pytest.approx(8 * REPLY),
            320,
            {},
        )
        assert [finding.kind for finding in analysis.findings] == ["loop", "loop"]


def test_what_cannot_be_read_is_skipped_and_counted():
    save("p/c1.jsonl", [*transcript(), {"type": "hologram"}, [1]])
    with open("p/c1.jsonl", "a") as file:
        file.write('{"type": "assistant", "mess')
    Path("p/package.json").write_text('{"name": "x", "steps": [1]}')
    analysis = report_on("p")
    assert analysis.skipped == {"unknown records": 2, "unreadable lines": 1, "files of another kind": 1}
    assert analysis.total_cost_usd == pytest.approx(4 * REPLY)


@pytest.mark.parametrize(
    ("content", "words"), [(b"a,b\n1,2", "is not a Claude Code"), (b'{"a": 1}', "is not a"), (b"\n", "is empty")]
)
def test_a_file_of_another_kind_says_so(content, words):
    Path("x.json").write_bytes(content)
    for source, expected in (("x.json", words), (".", "holds no")):
        with pytest.raises(ConfigError, match=expected):
            report_on(source)


@needs_shared("data/transcripts")
@pytest.mark.parametrize("folder", ["compaction", "headless", "parallel-subagents", "sidechain-v1", "summary-v1"])
def test_real_transcripts_cost_what_genai_prices_says(folder):
    replies = {}
    for path in (TRANSCRIPTS / folder).rglob("*.jsonl"):
        for record in map(json.loads, path.read_bytes().splitlines()):
            if record["type"] == "assistant" and record["message"]["model"] != "<synthetic>":
                replies.setdefault(record["message"]["id"], []).append(record["message"])
    largest = [max(lines, key=lambda message: message["usage"]["output_tokens"]) for lines in replies.values()]
    expected = sum(genai_prices.extract_usage(m, provider_id="anthropic").calc_price().total_price for m in largest)
    analysis = report_on(TRANSCRIPTS / folder)
    assert (analysis.total_cost_usd, analysis.skipped) == (pytest.approx(float(expected)), {})
    assert 0 < analysis.wasted_usd < analysis.total_cost_usd


def test_a_runs_text_stays_text_in_the_page_and_the_spreadsheet(cli):
    save("c1.jsonl", transcript("</title><img src=x>"))
    assert cli("analyze", "c1.jsonl", "--html", "r.html").returncode == 0
    page = Path("r.html").read_text()
    assert ("&lt;script&gt;alert(1)" in page, page.count("<svg")) == (True, 2)
    assert not re.search(r"<script|<img|<b>này|https?://", page)
    (row,) = csv.DictReader(io.StringIO(cli("cost", "c1.jsonl", "--csv").stdout))
    assert (row["day"], row["agent"], row["tool"], float(row["cost_usd"])) == (
        "2027-01-01",
        "shop",
        "'=Read",
        pytest.approx(4 * REPLY),
    )


async def test_cost_covers_the_store_and_reprices_by_tier(cli, make_agent, provider):
    await make_agent([use("lookup", key="a"), use("dump", key="b")], "ok", name="a", tools=[lookup, dump]).run(
        "go", session_id="s"
    )
    await make_agent("ok", name="b", max_budget_usd=None).run("word " * 90_000)
    summary = json.loads(cli("cost", "--json", "--compare", "claude-haiku-5-5").stdout)
    assert summary["total_cost_usd"] == float(provider.meter.bill)
    assert [row["agent"] for row in summary["by_agent"]] == ["b", "a"]
    assert sorted(row["tool"] for row in summary["by_tool"]) == ["(no tool)", "dump", "lookup"]
    haiku = find_tariff("claude-haiku-5-5").now()
    assert summary["total"]["compared_cost_usd"] == sum(haiku.cost(Usage(**usage)) for usage in provider.usages) / 1e12
    assert "2 model calls" in cli("cost", "s", "--by", "day,model").stdout
    assert "0 model calls" in cli("cost", "--since", "2999-01-01").stdout
    assert [cli("cost", *flags).returncode for flags in (["--by", "week"], ["--compare", "nope"], ["nothing"])] == [
        2
    ] * 3


async def test_polling_that_ends_in_a_new_answer_is_no_waste(make_agent):
    answers = iter(["pending"] * 5 + ["done"])
    poll = tool(lambda: next(answers), name="poll", description="Ask.", read_only=True, polling=True)
    agent = make_agent(*[use("poll")] * 6, "done", tools=[poll])
    await agent.run("go", session_id="s")
    assert found(await report(agent)) == []


def test_a_cut_line_of_a_recorder_file_loses_no_later_session():
    odd = {"latency_ms": float("nan")}, {"error": False, "input_tokens": 1, "output_tokens": 1}
    lines = [json.dumps(recorder(session_id=str(n))) for n in range(3)]
    last = json.dumps({"session_id": "3", "total_input": 99, "steps": odd})
    Path("r.jsonl").write_text("\n".join([lines[0], lines[1][:-130], lines[2], last]))
    analysis = report_on("r.jsonl", "gpt-4o")
    assert (len(analysis.sessions), analysis.skipped["unreadable lines"], len(analysis.skipped)) == (4, 1, 3)


def test_an_export_with_sorted_keys_reads_the_same(cli, tmp_path):
    original = ROOT / "examples/invoice/loop.jsonl"
    lines = [json.dumps(json.loads(line), sort_keys=True) for line in original.read_text().splitlines()]
    (tmp_path / "sorted.jsonl").write_text("\n".join(lines))
    assert cli("cost", "sorted.jsonl", "--csv").stdout == cli("cost", str(original), "--csv").stdout != ""


def test_transcripts_read_by_several_processes_give_the_same_report():
    save("p/c1.jsonl", transcript())
    save("p/c1/subagents/agent-1.jsonl", transcript(sidechain=True, first=4))
    save("p/resumed.jsonl", [*transcript("c2", first=6), {"type": "hologram"}])
    script = "import reinlog.insight.readers.transcripts as t, reinlog.cli as c; t._PARALLEL_FROM_BYTES = 0; c.main()"
    printed = subprocess.check_output([sys.executable, "-c", script, "analyze", "p", "--json"])
    assert json.loads(printed) == json.loads(encode(report_on("p")))


def test_a_line_past_a_limit_is_skipped_and_the_rest_count(monkeypatch):
    monkeypatch.setattr("reinlog.insight.readers.claude_code.MAX_LINE_BYTES", 1 << 20)
    records = list(transcript())
    save("c.jsonl", [*records[:4], {"type": "progress", "data": "x" * (2 << 20)}, *records[4:]])
    with open("c.jsonl", "a") as file:
        file.write('{"type": "user", "data": ' + "[" * 100_000)
    analysis = report_on("c.jsonl")
    assert analysis.skipped == {"lines that are too large": 1, "unreadable lines": 1}
    assert analysis.total_cost_usd == pytest.approx(4 * REPLY)


def test_a_recorder_file_past_its_limit_is_refused():
    Path("r.json").write_text('{"session_id": "r", "steps": [' + "[]," * 6_000_000)
    code = """
        from reinlog.cli.analyze import analyze
        await asyncio.to_thread(analyze, "r.json", model="gpt-4o")
    """
    assert "Split it" in refusal_under_memory_cap(code, 400)


def test_fast_mode_is_said_to_be_left_out():
    Path("c.jsonl").write_text(
        "\n".join(map(json.dumps, transcript())).replace('"usage": {', '"usage": {"speed": "fast", ')
    )
    assert report_on("c.jsonl").skipped == {"surcharges for fast mode": 4}


@pytest.mark.parametrize(
    "edit",
    [
        {"at": 2**63},
        {"cost_usd": "NaN"},
        {"cost_usd": "-1"},
        {"duration_ms": 10**400},
        {"cost_usd": "1e9"},
        {"unconfirmed_usd": "1e9"},
        {"saved_usd": "-1e9"},
    ],
)
def test_an_exported_step_with_an_impossible_number_is_skipped(edit):
    records = list(map(json.loads, LOOP.read_text().splitlines()))
    next(record for record in records if record["type"] == "model_replied").update(edit)
    save("e.jsonl", records)
    analysis = report_on("e.jsonl")
    assert (analysis.skipped, len(analysis.steps)) == ({"unreadable lines": 1}, len(report_on(LOOP).steps) - 1)
