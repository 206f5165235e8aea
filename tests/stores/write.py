"""Writes the stores that stand for this format version: python tests/stores/write.py. It replaces none."""

import asyncio
import base64
import io
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import redis
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent))
from double import Provider, use
from helpers import REMOTE, recording
from served import Server, message
from services import Postgres, Redis, find

from reinlog import Agent, Memory, tool
from reinlog.journal.schema import FORMAT_VERSION

STEP = {"id": "log", "description": "Read the log.", "success": "It is read.", "tools": ["read_log"]}
ELSEWHERE = "/srv/shop"  # a served run records its folder
refunds = []


@tool(read_only=True)
def read_log() -> str:
    """Read the log."""
    return "kết nối bị từ chối\n" * 2000 + "hết bộ nhớ"


async def refund(order_id: str) -> str:
    """Refund an order."""
    refunds.append(order_id)
    if order_id == "lost":
        raise ConnectionResetError
    return "Đã hoàn tiền."


def shop(provider, *, remembers, **settings):
    endpoint = {"base_url": provider.url, "api_key": "dummy"}
    reader = Agent(name="reader", tools=[read_log], **endpoint)
    memory = Memory(namespace="shop", embedder=REMOTE, **endpoint) if remembers else None
    return Agent(name="shop", tools=[read_log, refund, reader, "Notes"], memory=memory, **endpoint | settings)


async def fill(provider, *, is_sql):
    Image.new("RGB", (8, 8), "red").save(image := io.BytesIO(), "PNG")
    async with shop(provider, remembers=is_sql, permissions={"ask": ["refund(order_id:A17)"]}) as agent:
        if is_sql:
            await agent.memory.add("Đổi trả miễn phí trong 30 ngày.", id="policy")
        provider.script = [[use("read_log") | {"id": "log"}, use("reader", prompt="Look.")], "Seen.", "Hết bộ nhớ."]
        await agent.run("Giao đến 12 Lê Lợi, Huế.", session_id="chat", user="u42", attachments=[image.getvalue()])
        await agent.fork("chat", 1, "fork")
        await agent.send("chat", "Gọi trước khi giao.")
        provider.script = [use("refund", order_id="A17")]
        await agent.run("Hoàn tiền đơn A17.", session_id="waiting")
        provider.script = [use("refund", order_id="lost"), "Chưa rõ."]
        await agent.run("Hoàn tiền đơn này.", session_id="unknown")
    async with shop(provider, remembers=False, planning=True) as agent:
        provider.script = [use("Plan", steps=[STEP]), "Read.", '{"reason": "It is.", "passed": true}', "Xong."]
        await agent.run("Read the log.", session_id="plan")
    if is_sql:
        provider.script, server = ["Xin chào."], await Server(provider).start()
        await server.turn(session := await server.session(), "Chào bạn.")
        agent_id = (await server.api.sessions.retrieve(session)).agent.id
        schedule = {"type": "cron", "expression": "0 2 1 1 *", "timezone": "Asia/Ho_Chi_Minh"}
        deployment = await server.api.deployments.create(
            agent=agent_id,
            environment_id="env_default",
            name="yearly",
            initial_events=[message("Go.")],
            schedule=schedule,
        )
        await server.api.deployments.pause(deployment.id)
        await server.stop(signal.SIGTERM)
        await server.close()


async def write(folder, provider):
    await fill(provider, is_sql=True)
    (folder / "chat.jsonl").write_bytes(b"".join((await recording("chat")).lines()))
    with closing(sqlite3.connect(".reinlog/journal.db")) as db:
        db.execute("UPDATE events SET body = replace(body, ?, ?)", [os.getcwd(), ELSEWHERE])
        db.commit()
        db.execute("VACUUM INTO ?", [str(folder / "journal.db")])
    with Postgres(needs_vectors=True) as server:
        os.environ["REINLOG_STORE"] = url = server.new_store()
        await fill(provider, is_sql=True)
        dump = subprocess.check_output([find("pg_dump"), "--no-owner", url], text=True)
        (folder / "postgres.sql").write_text(dump.replace(os.getcwd(), ELSEWHERE))
    with Redis() as server:
        os.environ["REINLOG_STORE"] = url = server.new_store()
        await fill(provider, is_sql=False)
        with redis.Redis.from_url(url) as client:
            dumps = {key.decode(): base64.b64encode(client.dump(key)).decode() for key in client.scan_iter()}
        (folder / "redis.json").write_text(json.dumps(dumps, indent=0, sort_keys=True))


if __name__ == "__main__":
    os.environ.pop("REINLOG_STORE", None)
    (target := Path(__file__).resolve().parent / str(FORMAT_VERSION)).mkdir()
    double = Provider().start()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        asyncio.run(write(target, double))
    double.stop()
