"""Benchmark reinlog beside its peers on a scripted model, and print a Markdown table of medians. Linux only.

    python bench/run.py                                   # everything; about half an hour
    python bench/run.py 'reinlog' 'sdk-*' --scenarios cold,10,100

Each contender is installed in an environment of its own. Each measurement is a fresh process with an empty
environment and home folder, in a network namespace that has only loopback. A step is one model call and one tool
call. CPU time is the client's, with its threads and children.
"""

import argparse
import fnmatch
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
LANGGRAPH_ON_POSTGRES = ["langgraph-checkpoint-postgres", "psycopg[binary]"]
PACKAGES = {
    "reinlog": [HERE.parent],
    "sdk_loop": ["anthropic"],
    "sdk_runner": ["anthropic"],
    "pydantic_ai": ["pydantic-ai-slim[anthropic]"],
    "openai_agents": ["openai-agents"],
    "langgraph": ["langchain", "langchain-anthropic", "langgraph-checkpoint-sqlite", *LANGGRAPH_ON_POSTGRES],
    "agno": ["agno", "anthropic", "sqlalchemy[asyncio]"],
    "strands": ["strands-agents[anthropic]"],
    "claude_agent_sdk": ["claude-agent-sdk"],
}
# driver:variant, and when it saves the session
CONTENDERS = {
    "reinlog": "each step",
    "reinlog:openai": "each step",
    "reinlog:effects": "each step",
    "sdk-loop": "never",
    "sdk-loop:dicts": "never",
    "sdk-runner": "never",
    "pydantic-ai": "never",
    "openai-agents": "never",
    "langgraph": "never",
    "agno": "never",
    "strands": "never",
    "agno:db": "at the end",
    "openai-agents:db": "each step",
    "langgraph:db": "each step",
    "agno:step": "each step",
    "strands:files": "each step",
    "claude-agent-sdk": "each step",
}
SCENARIOS = {
    "cold": ({"steps": 1, "warm": False}, {"start to finish, ms": "cold_ms"}),
    "10": ({"steps": 10, "rounds": 5}, {"10 steps": "cpu_ms"}),
    "100": ({"steps": 100}, {"100 steps": "cpu_ms", "disk, KB": "disk_kb"}),
    "deltas": ({"steps": 10, "rounds": 2, "words": 200}, {"200 deltas": "cpu_ms"}),
    "load": ({"steps": 10, "sessions": 300, "delay_ms": 200}, {"300 sessions": "cpu_ms", "their peak MB": "peak_mb"}),
    "1000": ({"steps": 1000}, {"1,000 steps": "cpu_ms", "their disk, KB": "disk_kb"}),
}
QUIET = {"DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true", "AGNO_TELEMETRY": "false", "LANGSMITH_TRACING": "false"}
QUIET |= {"AWS_EC2_METADATA_DISABLED": "true"}


def driver_of(contender):
    return contender.partition(":")[0].replace("-", "_")


def applies(contender, scenario):
    # 300 of claude-agent-sdk's child processes do not fit in memory, and most peers need minutes for 1,000 steps.
    return (contender, scenario) != ("claude-agent-sdk", "load") and (scenario != "1000" or contender == "reinlog")


def install(driver, venv):
    uv, is_ours = [sys.executable, "-m", "uv", "-q"], driver == "reinlog"
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, venv], check=True)
    pins = (HERE.parent if is_ours else HERE) / "constraints.txt"
    options = ["--compile-bytecode", "--reinstall-package", "reinlog", "-c", pins, "--python", venv / "bin/python"]
    subprocess.run([*uv, "pip", "install", *options, *PACKAGES[driver]], check=True)


def measure(contender, scenario, url, options):
    driver = driver_of(contender)
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as data:
        job = {"driver": driver, "variant": contender.partition(":")[2], "url": url, "folder": data}
        command = [options.venvs / driver / "bin/python", HERE / "measure.py", json.dumps(job | SCENARIOS[scenario][0])]
        environment = QUIET | {"PATH": "/usr/bin:/bin"} | dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), home)
        started = time.time()
        with subprocess.Popen(
            command, env=environment, cwd=home, stdout=subprocess.PIPE, start_new_session=True
        ) as child:
            try:
                output, _ = child.communicate(timeout=options.timeout)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
                return "timeout"
        if child.returncode:
            return "failed"
        figures = json.loads(output.splitlines()[-1])
        disk = sum(file.stat().st_size for file in Path(data).rglob("*") if file.is_file())
        return figures | {"cold_ms": (figures["finished_at"] - started) * 1000, "disk_kb": disk / 1000}


def cell(samples, figure):
    if not samples or isinstance(samples[-1], str):
        return samples[-1] if samples else "-"
    value = median(sample[figure] for sample in samples)
    return f"{value:,.{2 if 0 < value < 10 else 1 if 0 < value < 100 else 0}f}"


def compare(contenders, options):
    samples = {(contender, scenario): [] for scenario in options.scenarios for contender in contenders}
    with subprocess.Popen([sys.executable, HERE / "model_server.py"], stdout=subprocess.PIPE) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            for _ in range(options.repeats):  # interleaved, so that a noisy minute hits every contender alike
                for (contender, scenario), taken in samples.items():
                    if applies(contender, scenario) and not any(isinstance(sample, str) for sample in taken):
                        taken.append(measure(contender, scenario, url, options))
                        print(contender, scenario, taken[-1], file=sys.stderr)
        finally:
            server.terminate()
    columns = [(scenario, *column) for scenario in options.scenarios for column in SCENARIOS[scenario][1].items()]
    rows = [["", "saves", *(title for _, title, _ in columns)], ["---"] * (len(columns) + 2)]
    rows += [
        [name, CONTENDERS[name], *(cell(samples[name, s], figure) for s, _, figure in columns)] for name in contenders
    ]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["*"], help=" ".join(CONTENDERS))
    parser.add_argument(
        "--scenarios", type=lambda text: text.split(","), default=list(SCENARIOS), help=",".join(SCENARIOS)
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=int, default=200, help="seconds for one measurement")
    parser.add_argument("--venvs", type=lambda text: Path(text).absolute(), default=HERE.parent / ".cache/bench")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    contenders = [name for name in CONTENDERS if any(fnmatch.fnmatch(name, p) for p in options.contenders)]
    if not contenders or set(options.scenarios) - set(SCENARIOS):
        parser.error("unknown contender or scenario")
    if options.isolated:
        return compare(contenders, options)
    for driver in dict.fromkeys(map(driver_of, contenders)):
        install(driver, options.venvs / driver)
    isolate = ["unshare", "-rn" if os.geteuid() else "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    again = [sys.executable, __file__, *sys.argv[1:], "--isolated"]
    return os.execvpe("unshare", isolate + again, {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})


if __name__ == "__main__":
    main()
