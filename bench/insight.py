"""The reports, and the proxy's delay. Prints medians of whole commands. Needs npm and 1 GB of disk.

python bench/insight.py [transcripts] [session] [store] [proxy] [long_session] [long_proxy]
"""

import asyncio
import io
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import aiohttp

from reinlog import Agent, tool
from reinlog.insight.analysis import analyze
from reinlog.insight.export import Recording
from reinlog.insight.readers.journal import traces_of
from reinlog.insight.trace import Reading
from reinlog.testing import ScriptedModel, call

HERE = Path(__file__).resolve().parent
REINLOG = [sys.executable, "-m", "reinlog"]
CCUSAGE_VERSION = "20.0.24"


def timed(command, environment=None, repeats=3):
    """The output, the median seconds, and the peak megabytes of the largest process."""
    times, peak = [], 0
    # Through a small parent, because a child's peak starts at its parent's.
    launcher = (
        "import os,sys; _,s,u=os.wait4(os.posix_spawnp(sys.argv[1],sys.argv[1:],os.environ),0); print(s,u.ru_maxrss)"
    )
    for _ in range(repeats):
        started = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-IS", "-c", launcher, *map(str, command)], env=environment)
        times.append(time.perf_counter() - started)
        *lines, last = output.splitlines()
        status, kilobytes = map(int, last.split())
        assert status == 0, command
        peak = max(peak, kilobytes // 1024)
    return b"\n".join(lines), median(times), peak


def write_transcripts(folder):
    """In the proportions of real ones: replies over several lines, results stored twice, and progress records."""
    rng, written = random.Random(0), 0
    words = ["def", "return", "import", "self", "đơn", "hàng", "error", "config", "value", "the", "of"]
    text = " ".join(rng.choice(words) + rng.choice(["", "", "\n", '"']) for _ in range(40_000))
    for number in itertools.count():
        if written > 500_000_000:
            return
        session, lines, context = f"{number:08x}-0000-4000-8000-000000000000", [], 12_000
        for step in range(rng.randrange(20, 200)):
            name = f"{number}x{step}"
            common = {"parentUuid": None, "isSidechain": False, "cwd": f"/src/p{number % 9}", "sessionId": session}
            common |= {"version": "2.1.39", "timestamp": f"2026-12-{number % 28 + 1:02}T10:{step % 60:02}:00.000Z"}
            start = rng.randrange(100_000)
            result = text[start : start + int(rng.lognormvariate(7, 1.2))]
            usage = {"input_tokens": 3, "output_tokens": rng.randrange(900), "cache_read_input_tokens": context}
            usage["cache_creation_input_tokens"] = min(len(result) // 4, 900)
            context += usage["cache_creation_input_tokens"]
            use = {"type": "tool_use", "id": f"toolu_{name}", "name": rng.choice(["Read", "Bash", "Edit"])}
            blocks = [
                {"type": "text", "text": text[start : start + 200]},
                use | {"input": {"path": text[start : start + 150]}},
            ]
            for block in blocks:
                message = {"model": "claude-sonnet-4-6", "id": f"msg_{name}", "role": "assistant", "content": [block]}
                lines.append(
                    common | {"message": message | {"usage": usage}, "requestId": f"req_{name}", "type": "assistant"}
                )
            lines.append(common | {"type": "progress", "data": {"type": "hook_progress", "output": result[:400]}})
            content = [{"tool_use_id": use["id"], "type": "tool_result", "content": result}]
            lines.append(
                common | {"type": "user", "message": {"role": "user", "content": content}, "toolUseResult": result}
            )
        (path := folder / f"p{number % 9}/{session}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        written += path.write_bytes(
            "".join(json.dumps(line, ensure_ascii=False, separators=(",", ":")) + "\n" for line in lines).encode()
        )


def transcripts(scratch):
    write_transcripts(scratch / "projects")
    npm = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--prefix", scratch / "npm"]
    subprocess.run([*npm, f"ccusage@{CCUSAGE_VERSION}"], check=True)
    environment = {"PATH": os.environ["PATH"], "HOME": str(scratch), "CLAUDE_CONFIG_DIR": str(scratch)}
    ccusage = [
        scratch / "npm/node_modules/.bin/ccusage",
        "claude",
        "daily",
        "--offline",
        "--json",
        "--mode",
        "calculate",
    ]
    theirs, their_time, their_peak = timed(["unshare", "-rn", *ccusage], environment)
    ours, our_time, our_peak = timed([*REINLOG, "cost", scratch / "projects", "--json"], environment)
    theirs, ours = json.loads(theirs)["totals"], json.loads(ours)["total"]
    names = {"inputTokens": "input_tokens", "outputTokens": "output_tokens", "totalCost": "cost_usd"}
    names |= {"cacheReadTokens": "cache_read_input_tokens", "cacheCreationTokens": "cache_creation_input_tokens"}
    assert all(abs(theirs[their] - ours[our]) < 1e-4 for their, our in names.items()), (theirs, ours)
    print(f"| `cost` on 500 MB of transcripts | {our_time:.2f} s, {our_peak} MB |")
    print(f"| ccusage {CCUSAGE_VERSION} on the same, with equal totals | {their_time:.2f} s, {their_peak} MB |")
    _, took, peak = timed([*REINLOG, "analyze", scratch / "projects"], environment, repeats=1)
    print(f"| `analyze` on the same | {took:.2f} s, {peak} MB |")


@tool(read_only=True)
async def lookup(key: int) -> str:
    return f"{key} " * 250


async def run_session(scratch, steps, **settings):
    turns = iter([*(call("lookup", key=n) for n in range(steps)), "done"])
    model = ScriptedModel(
        lambda request: next(turns) if "tools" in request else "Notes.", priced_as="claude-sonnet-5-6"
    )
    async with Agent(model, tools=[lookup], store=scratch, max_turns=None, max_budget_usd=None, **settings) as agent:
        await agent.run("go", session_id="s")
        times = []
        for _ in range(5):
            started = time.perf_counter()
            report = analyze(traces_of(Recording("s", await agent.history("s"), {})), Reading(detailed=True))
            times.append(time.perf_counter() - started)
    assert len(report.steps) > steps
    print(f"| a {steps:,}-step session read and analysed | {median(times):.3f} s |")
    for title, flags in (("as a command, with its start", []), ("with --html", ["--html", scratch / "report.html"])):
        _, took, peak = timed([*REINLOG, "analyze", "s", "--store", scratch, *flags])
        print(f"| the same {title} | {took:.2f} s, {peak} MB |")


async def session(scratch):
    await run_session(scratch, 1000)


async def long_session(scratch):
    await run_session(scratch, 5000, context_window=30_000)  # the scripted model keeps every request


async def store(scratch):
    for number in range(20):
        model = ScriptedModel(lambda r: "done" if r["messages"][1:] else call("lookup", key=1), priced_as="gpt-4o")
        async with Agent(model, name=f"agent {number}", tools=[lookup], store=scratch) as agent:
            for _ in range(5000):
                await agent.run("go")
    output, took, _ = timed([*REINLOG, "cost", "--json", "--store", scratch])
    assert json.loads(output)["total"]["calls"] == 200_000
    print(f"| `cost` over 100,000 sessions | {took:.2f} s |")


def exchange(step, call_id, size=1000):
    use = {"type": "tool_use", "id": call_id, "name": "lookup", "input": {"key": f"k{step}"}}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": f"value of k{step}: {'x' * size}"}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": "word "}, use]},
        {"role": "user", "content": [result]},
    ]


async def first_tokens(url, steps, earlier=0, size=1000):
    """An agent whose history grows by 1 KB a step, after some earlier steps. The times to its first frames, in ms."""
    messages, times = [{"role": "user", "content": f"steps={earlier + steps} words=1"}], []
    messages += [message for step in range(earlier) for message in exchange(step, os.urandom(8).hex(), size)]
    request = {
        "model": "claude-sonnet-4-6",
        "max_tokens": 1024,
        "stream": True,
        "tools": [{"name": "lookup", "input_schema": {}}],
    }
    async with aiohttp.ClientSession() as client:
        for step in range(earlier, earlier + steps):
            data, started = json.dumps(request | {"messages": messages}).encode(), time.perf_counter()
            async with client.post(f"{url}/v1/messages", data=io.BytesIO(data)) as response:
                await response.content.readuntil(b"text_delta")
                times.append((time.perf_counter() - started) * 1000)
                call_id = (await response.read()).partition(b'"id":"')[2].partition(b'"')[0].decode()
            messages += exchange(step, call_id)
            await asyncio.sleep(0.005)  # the tool
    return times


@contextmanager
def serving(*command):
    """The last word that it prints on its first line."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def proxies(scratch):
    """Each with a title, the upstream's URL and its own."""
    with serving(sys.executable, HERE / "model_server.py") as port:
        upstream = f"http://127.0.0.1:{port}"
        for title, flags in (("recording", []), ("with a cap", ["--max-budget-usd", "10000"])):
            with serving(*REINLOG, "proxy", "--port", "0", "--upstream", upstream, "--store", scratch, *flags) as url:
                yield title, upstream, url


async def proxy(scratch):
    for title, upstream, url in proxies(scratch):
        direct, through = [], []
        for _ in range(3):
            direct += await first_tokens(upstream, 100)
            through += await first_tokens(url, 100)
        print(f"| the proxy's delay to the first token, {title} | {median(through) - median(direct):.2f} ms |")


async def long_proxy(scratch):
    for title, upstream, url in proxies(scratch):
        for what, earlier, size in (("after 5,000 steps", 5000, 1000), ("with a 10 MB result", 1, 10_000_000)):
            direct, (first, *later) = [await first_tokens(to, 8, earlier, size) for to in (upstream, url)]
            delays = f"{median(later) - median(direct):.0f} ms; {first - median(direct):.0f} ms when it is all new"
            print(f"| the proxy's delay {what}, {title} | {delays} |")


if __name__ == "__main__":
    print("| | median |\n|---|---|")
    for part in (transcripts, session, store, proxy, long_session, long_proxy):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                if pending := part(Path(folder)):
                    asyncio.run(pending)
