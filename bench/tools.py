"""What policy and the sandbox add to a call, each tool on a small and a large input, and Grep beside ripgrep.

    python bench/tools.py [decisions] [sandbox] [sizes] [grep]

Needs `rg` and 1 GB of disk.
"""

import asyncio
import json
import multiprocessing
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

from reinlog import Agent, tool
from reinlog.testing import ScriptedModel, call

ROOT = Path(__file__).resolve().parent.parent
LINE = "2027-01-02 09:00:07 INFO order A17 was paid by card, and is waiting to be packed\n"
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
        await asyncio.sleep(2 * bool(folders))  # folders that have just changed are searched anew for every command
        model = ScriptedModel([*(call("Bash", command=f"true {n}") for n in range(50)), "done"])
        settings = {"workspace": workspace, "store": f"{folder}/store/", "sandbox": {"write_workspace": writes}}
        async with Agent(model, tools=["Bash"], **settings) as agent:
            calls = [event async for event in agent.stream("go") if event.type == "tool_finished"]
        assert {made.status for made in calls} == {"ok"}
        print(f"| sandbox overhead, {title} | {median(made.duration_ms for made in calls) - baseline:.0f} ms |")


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


# Each of these makes an input of a size, and returns the agent's settings and the call to make, if any.


def many_tools(size):
    def look_up(order_id: str, limit: int = 10, fields: list[str] | None = None) -> str:
        return "found"

    return lambda: {"tools": [tool(look_up, name=f"t{n}") for n in range(size)]}, call("t0", order_id="A17")


def many_mcp_tools(size):
    server = {"command": sys.executable, "args": [str(ROOT / "tests/raw_mcp_server.py"), f"tools={size}"]}
    return {"mcp_servers": {"shop": server}}, call("mcp__shop__t0")


def mcp_result(size):
    return many_mcp_tools(1)[0], call("mcp__shop__t0", bytes=size)


def tree(size):
    for number in range(size):
        if number % 20 == 0:
            os.makedirs(folder := f"src/{number // 1000}/{number}")
        with open(f"{folder}/module{number}.py", "w") as file:
            file.write(f"def handler_{number}(request):\n    return render(request)\n" * 20)
    Path("src/last.md").write_text("needle")


def many_rules(size):
    tree(1000)
    kinds = ("Bash(tool{} *)", "Read(private{}/**)", "Read(*.secret{})", "Edit(conf{}/*.ini)")
    rules = [kinds[n % 4].format(n) for n in range(size)]
    turn = [call("Bash", command="ls src | wc -l"), call("Grep", pattern="needle")]
    return {"tools": ["Bash", "Grep", "Edit"], "permissions": {"deny": rules}}, turn


def many_skills(size):
    for number in range(size):
        os.makedirs(f"skills/s{number}")
        Path(f"skills/s{number}/SKILL.md").write_text(f"---\ndescription: {'When to use it. ' * 20}\n---\n" + LINE * 99)
    return {"skills": ["skills"]}, call("Skill", name="s0")


def python_result(size):
    return {"tools": [tool(lambda: LINE * (size // len(LINE)), name="dump")]}, call("dump")


def bash_result(size):
    return {"tools": ["Bash"]}, call("Bash", command=f"yes '{LINE.strip()}' | head -c {size}")


def search_tree(name, arguments, size):
    # Making the files takes longer than searching them, so both tools use the same ones.
    if not os.path.isdir(shared := os.path.abspath(f"../tree{size}")):
        tree(size)
        os.renames("src", f"{shared}/src")
    return {"tools": [name], "workspace": shared}, call(name, **arguments)


def one_file(name, arguments, size):
    with open("app.log", "w") as file:
        file.writelines([*[LINE] * (size // len(LINE)), "needle\n"])
    return {"tools": [name]}, call(name, file_path="app.log", **arguments)


def web_page(size):
    row = "<tr><td><a href='/p/17'>Áo thun</a></td><td>120.000</td><td><b>In stock</b></td></tr>"
    part = f"<div class='card'><h2>Title</h2><p>{LINE * 3}<a href='/more'>More</a></p><table>{row * 10}</table></div>"
    Path("index.html").write_text("<meta charset=utf-8>" + part * (size // len(part.encode())))
    SimpleHTTPRequestHandler.log_message = lambda *_: None
    server = ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host = f"127.0.0.1:{server.server_port}"
    return {"tools": ["Http"], "http_hosts": [host]}, call("Http", url=f"http://{host}/")


def sql_rows(size):
    with sqlite3.connect("shop.db") as db:
        db.execute("CREATE TABLE orders (id, customer, total, note)")
        db.executemany("INSERT INTO orders VALUES (?, 'Nguyễn An', 12.5, NULL)", ((n,) for n in range(size)))
    databases = {"shop": {"url": "shop.db", "max_rows": size}}
    return {"tools": ["Sql"], "databases": databases}, call("Sql", query="SELECT * FROM orders")


def pdf_pages(size):
    from pypdf import PdfWriter
    from pypdf.generic import DictionaryObject, NameObject, StreamObject

    def table(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = table(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for _ in range(size):
        page, text = writer.add_blank_page(595, 842), StreamObject()
        text.set_data(zlib.compress(b"BT /F1 9 Tf 40 800 Td " + f"({LINE.strip()}) Tj 0 -15 Td ".encode() * 50 + b"ET"))
        text.update(table(Filter=NameObject("/FlateDecode")))
        page.update(table(Resources=table(Font=table(F1=font))))
        page.replace_contents(text)
    writer.write("report.pdf")
    return {"tools": ["Read"]}, call("Read", file_path="report.pdf")


SIZES = {
    "Python tools": (many_tools, 20, 200),
    "MCP tools": (many_mcp_tools, 20, 200),
    "rules, for Bash and Grep on 1,000 files": (many_rules, 100, 1000),
    "skills": (many_skills, 20, 200),
    "bytes from a Python tool": (python_result, 10**6, 10**7),
    "bytes from an MCP tool": (mcp_result, 10**6, 10**7),
    "bytes from Bash": (bash_result, 10**6, 10**7),
    "files for Glob": (partial(search_tree, "Glob", {"pattern": "*.md"}), 10_000, 100_000),
    "files for Grep": (partial(search_tree, "Grep", {"pattern": "needle"}), 10_000, 100_000),
    "bytes for Read, from the end": (partial(one_file, "Read", {"offset": -10}), 5 * 10**6, 5 * 10**7),
    "bytes for Edit": (partial(one_file, "Edit", {"old_string": "needle", "new_string": "x"}), 5 * 10**6, 5 * 10**7),
    "bytes of HTML for Http": (web_page, 10**6, 10**7),
    "rows for Sql": (sql_rows, 10_000, 100_000),
    "pages of a PDF": (pdf_pages, 50, 500),
}


def run_size(folder, title, size):
    """In a process of its own: making the agent, and a run with one call. Imports on first use are included."""
    os.chdir(tempfile.mkdtemp(dir=folder))
    settings, turn = SIZES[title][0](size)
    Agent(ScriptedModel(["done"])).run_sync("go")
    started, cpu = time.perf_counter(), time.process_time()

    async def run():
        async with Agent(ScriptedModel([turn, "done"]), **settings() if callable(settings) else settings) as agent:
            calls = (await agent.run("go")).tool_calls
            return calls, (time.perf_counter() - started) * 1000, (time.process_time() - cpu) * 1000

    calls, took, cpu = asyncio.run(run())
    assert {made.status for made in calls} == {"ok"}, calls
    return f"{size:,} | {took:,.0f} | {cpu:,.0f} | {peak_megabytes()}"


def time_sizes(folder):
    print("\n| A whole run with | small | ms | CPU ms | peak MB | large | ms | CPU ms | peak MB |" + "\n|" + "---|" * 9)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["reinlog.agent", "reinlog.testing"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        for title, (_, *sizes) in SIZES.items():
            print(f"| {title} | {' | '.join(fresh.map(partial(run_size, folder, title), sizes))} |", flush=True)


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
    print(json.dumps([outputs[0], took, peak_megabytes()]))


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
            subprocess.check_output([sys.executable, __file__, "--search", folder, json.dumps(arguments)])
        )
        assert sorted(ours.splitlines()) == sorted(theirs.splitlines()) != [], title
        print(f"| {title} | {took:,.0f} | {median(times):,.0f} | {took / median(times):.1f} | {peak} |")


PARTS = {
    "decisions": lambda _: time_decisions(),
    "sandbox": lambda folder: asyncio.run(time_sandbox(folder)),
    "sizes": time_sizes,
    "grep": time_grep,
}

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--search", folder, arguments]:
            search(folder, json.loads(arguments))
        case chosen:
            print("| | median |\n|---|---|" * bool({"decisions", "sandbox"} & set(chosen or PARTS)))
            for name in chosen or PARTS:
                with tempfile.TemporaryDirectory() as scratch:
                    PARTS[name](scratch)
