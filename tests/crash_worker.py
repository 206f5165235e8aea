"""Runs and kills agents for test_crashes.py. Each is a fork of this process, which saves 200 interpreter starts.

For each line of JSON on standard input it runs one agent, and answers with how that ended.
"""

import asyncio
import json
import os
import signal
import sys
import time

from reinlog import Agent, ToolContext, tool


def note(kind, context):
    with open("calls.log", "a") as log:
        log.write(json.dumps([context.session_id, kind, context.call_id, context.idempotency_key]) + "\n")


@tool(read_only=True)
async def look(key: int, context: ToolContext) -> str:
    note("look", context)
    await asyncio.sleep(key % 3 * 0.003)
    return str(key) * (40_000 if key % 7 == 0 else 10)


@tool(idempotent=True)
async def put(key: int, context: ToolContext) -> str:
    note("put", context)
    await asyncio.sleep(0.002)
    return "stored"


def pay(key: int, context: ToolContext) -> str:
    note("pay", context)
    time.sleep(0.002)
    return "paid"


def make(url, model):
    return Agent(model, base_url=url, api_key="dummy", tools=[look, put, pay], max_tokens=1024, busy_timeout=0)


def die_at_line(count):
    def trace(frame, event, argument):
        nonlocal count
        if "reinlog" not in frame.f_code.co_filename:
            return None
        if (count := count - 1) <= 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


def child(job):
    agent = make(job["url"], job["model"])
    if job.get("line"):
        die_at_line(job["line"])
    result = agent.run_sync(job["prompt"], session_id=job["session"])
    return {"subtype": result.subtype, "errors": result.errors}


if __name__ == "__main__":
    make("http://127.0.0.1:1", "claude-sonnet-5-6")
    for line in sys.stdin:
        job = json.loads(line)
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                outcome = child(job)
            except Exception as error:
                outcome = {"subtype": "raised", "errors": [repr(error)]}
            os.write(writer, json.dumps(outcome).encode())
            os._exit(0)
        os.close(writer)
        if job.get("seconds"):
            time.sleep(job["seconds"])
            os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        print(os.read(reader, 1 << 16).decode() or '{"subtype": "killed"}', flush=True)
        os.close(reader)
