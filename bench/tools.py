"""What policy and the sandbox add to a call, and Grep beside ripgrep. Prints medians. Needs `rg` and 1 GB of disk."""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from reinlog import Agent
from reinlog.testing import ScriptedModel, call

PERMISSIONS = {
    "deny": ["Bash(rm *)", "Bash(git push *)", "Bash(systemctl restart *)", "Read(*.key)", "Read(secrets/**)"],
    "ask": ["Bash", "Edit(conf/**)"],
    "allow": ["Bash(git log *)", "Bash(journalctl *)", "Bash(grep *)", "Bash(tail *)", "Bash(df *)"],
}
DECISIONS = {
    "a command": ("Bash", {"command": "df -h /var"}),
    "a host pipeline of three": (
        "Bash",
        {"command": "journalctl -u nginx --since '1 hour ago' | grep -i error | tail -20"},
    ),
    "a shell loop": ("Bash", {"command": 'for f in logs/*.log; do echo "$f $(grep -c ERROR $f)"; done | sort -k2 -rn'}),
    "a path": ("Read", {"file_path": "logs/error.log"}),
}
SEARCHES = {
    "a rare word": ({"pattern": "segfault"}, []),
    "the same, any case": ({"pattern": "SEGFAULT", "ignore_case": True}, ["-i"]),
    "three words": ({"pattern": "segfault|OutOfMemory|deadlock"}, []),
    "Vietnamese, any case": ({"pattern": "lỗi kết nối", "ignore_case": True}, ["-i"]),
    "a pattern": ({"pattern": r"worker \d+ exited on signal (9|11)"}, []),
    "no literal": ({"pattern": r"[a-f]{6}\d{6}[g-z]"}, []),
    "counting 2% of lines": ({"pattern": '" 502 ', "output_mode": "count"}, ["-c"]),
}


def time_decisions():
    """Validation, rules and routing, as the loop does them for one call."""
    agent = Agent(
        ScriptedModel([]), tools=["Bash", "Read"], permissions=PERMISSIONS, host_commands=["preset:diagnostics"]
    )
    for title, (name, given) in DECISIONS.items():
        tool, rules, times = agent.setup.toolbox.by_name[name], agent.setup.rules, []
        for number in range(2000):
            fresh = {key: f"{value}{number}" for key, value in given.items()}  # so that no cache can answer
            started = time.perf_counter()
            tool.effect_of(fresh)
            arguments = tool.validate(fresh)
            rules.decide(name, name, arguments)
            tool.assess(arguments)
            times.append(time.perf_counter() - started)
        print(f"| decision on {title} | {median(times) * 1000:.3f} ms |")


async def time_sandbox(folder):
    async def plain():
        started = time.perf_counter()
        await (await asyncio.create_subprocess_exec("bash", "-c", "true")).wait()
        return (time.perf_counter() - started) * 1000

    baseline = median([await plain() for _ in range(50)])
    for title, folders, writes in (
        ("read-only", 0, False),
        ("writable", 0, True),
        ("read-only, 20,000 files", 1000, False),
    ):
        workspace = Path(tempfile.mkdtemp(dir=folder))
        (workspace / ".env").touch()
        for number in range(folders):
            (inner := workspace / f"{number % 30}/{number}").mkdir(parents=True)
            for name in range(20):
                (inner / str(name)).touch()
        await asyncio.sleep(2)  # folders that have just changed are searched anew for every command
        model = ScriptedModel([*(call("Bash", command=f"true {n}") for n in range(50)), "done"])
        settings = {"workspace": workspace, "store": f"{folder}/store/", "sandbox": {"write_workspace": writes}}
        async with Agent(model, tools=["Bash"], **settings) as agent:
            calls = [event async for event in agent.stream("go") if event.type == "tool_finished"]
        assert {made.status for made in calls} == {"ok"}
        print(f"| sandbox overhead, {title} | {median(made.duration_ms for made in calls) - baseline:.0f} ms |")


def write_logs(folder):
    rng = random.Random(0)
    paths = ["/", "/cart", "/api/orders", "/static/app.js", "/tìm-kiếm?q=áo", "/login"]
    lines = [
        f"10.{rng.randrange(256)}.{rng.randrange(256)}.{rng.randrange(256)} - - "
        f"[02/Jan/2027:{n % 24:02}:{n % 60:02}:07 +0700] "
        f'"GET {rng.choice(paths)} HTTP/1.1" {rng.choices([200, 304, 404, 502], [85, 8, 5, 2])[0]} '
        f"{rng.randrange(90000)} "
        f'"Mozilla/5.0 (X11; Linux x86_64)" req={rng.randbytes(8).hex()}\n'
        for n in range(100_000)
    ]
    lines[777] = "worker 12 exited on signal 11: segfault, Lỗi kết nối abcdef123456z\n"
    block = "".join(lines).encode()
    for number in range(4):
        with open(f"{folder}/access.{number}.log", "wb") as file:
            for _ in range(-(-250_000_000 // len(block))):
                file.write(block)


def search(folder, arguments):
    """In a process of its own, for its peak memory."""
    model = ScriptedModel([call("Grep", **arguments), "done"] * 3)
    agent = Agent(model, tools=["Grep"], workspace=folder, store=tempfile.mkdtemp(prefix=".reinlog", dir=folder))
    outputs = [agent.run_sync("go", session_id="s").tool_calls[0].output for _ in range(3)]
    took = median(event.duration_ms for event in asyncio.run(agent.history("s")) if event.type == "tool_finished")
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024
    print(json.dumps([outputs[0], took, peak]))


def time_grep(folder):
    write_logs(folder)
    print("\n| Grep on 1 GB | reinlog, ms | ripgrep, ms | ratio | peak MB |\n|---|---|---|---|---|")
    for title, (arguments, flags) in SEARCHES.items():
        times = []
        for _ in range(3):
            started = time.perf_counter()
            command = ["rg", "-n", *flags, "-e", arguments["pattern"]]
            theirs = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
            ).stdout
            times.append((time.perf_counter() - started) * 1000)
        ours, took, peak = json.loads(
            subprocess.check_output([sys.executable, __file__, folder, json.dumps(arguments)])
        )
        assert sorted(ours.splitlines()) == sorted(theirs.splitlines()) != [], title
        print(f"| {title} | {took:,.0f} | {median(times):,.0f} | {took / median(times):.1f} | {peak} |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        search(sys.argv[1], json.loads(sys.argv[2]))
    else:
        print("| | median |\n|---|---|")
        time_decisions()
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(time_sandbox(scratch))
        with tempfile.TemporaryDirectory() as scratch:
            time_grep(scratch)
