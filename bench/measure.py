"""Runs one driver through one scenario in this process, checks its work, and prints the figures as JSON."""

import asyncio
import contextlib
import json
import resource
import sys
import time

import drivers
from workload import calls


def cpu_seconds():
    """Of all this process's threads, and of its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def peak_megabytes():
    with open("/proc/self/status") as status:
        own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss  # any child starts at its parent's figure
    return (own + (child if child > own else 0)) / 1024


async def measure(driver, variant, url, folder, steps, rounds=1, sessions=1, delay_ms=0, words=0, warm=True):
    prompt, texts = f"steps={steps} delay_ms={delay_ms} words={words}", []
    async with contextlib.asynccontextmanager(getattr(drivers, driver))(url, folder, variant) as run:
        if warm:
            await run("steps=2", "warm-up")
            calls.clear()
        before, started_at = cpu_seconds(), time.time()
        for number in range(rounds):
            texts += await asyncio.gather(*(run(prompt, f"s{number}-{session}") for session in range(sessions)))
        used, finished_at = cpu_seconds() - before, time.time()
    assert sorted(calls) == sorted([f"k{step}" for step in range(steps)] * len(texts)), "wrong tool calls"
    assert all(text.endswith(f"done {steps}") for text in texts), texts[0]
    rates = {"cpu_ms": used * 1000 / len(calls), "per_second": len(calls) / (finished_at - started_at)}
    return rates | {"finished_at": finished_at, "peak_mb": peak_megabytes()}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(**json.loads(sys.argv[1])))))
