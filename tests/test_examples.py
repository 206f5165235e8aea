"""Each example through the library, the command and the server."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from double import use
from helpers import ROOT, text_of
from served import message

from reinlog import load_agent
from reinlog.insight.export import from_file

INVOICE = from_file(ROOT / "examples/invoice/loop.jsonl").events[-1].result
ORDER = use("place_order", product_code="AO-01", size="M", address="Huế")
# The prompt, the model's call and answer, and what the model must have been shown by then.
CASES = {
    "incident": ("The site returns 502.", use("Grep", pattern="refused", output_mode="content"), "Found.", "upstream"),
    "invoice": ("Read it.", use("find_supplier", tax_code="0312345678"), INVOICE, "image/png"),
    "orders": ("Áo không vừa thì đổi trả thế nào?", ORDER, "Đã đặt.", "doi-tra.md"),
}


async def by_library(prompt, images, **_):
    async with load_agent("example/agent.toml") as agent:
        return (await agent.run(prompt, attachments=images, user="u42")).result


async def by_command(prompt, images, cli, **_):
    attached = [word for image in images for word in ("-a", str(image))]
    done = cli("run", "example/agent.toml", "-p", prompt, *attached, "--user", "u42", "--output-format", "json")
    return json.loads(done.stdout)["result"]


async def by_server(prompt, images, server, name, **_):
    await server.start("example/agent.toml")
    sent = message(prompt)
    for image in images:
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image.read_bytes()).decode()}
        sent["content"].append({"type": "image", "source": source})
    events = await server.turn(await server.session(agent=f"agent_{name}", metadata={"user": "u42"}), sent)
    return next(event for event in events if event.type == "agent.message").content[0].text


@pytest.mark.parametrize("interface", [by_library, by_command, by_server])
@pytest.mark.parametrize("name", CASES)
async def test_an_example_works(name, interface, cli, provider, stopped_server, local_embedder):
    shutil.copytree(ROOT / "examples" / name, "example", ignore=shutil.ignore_patterns(".reinlog"))
    prompt, call, answer, shown = CASES[name]
    provider.script, images = [call, answer], list(Path("example").glob("*.png"))
    if name == "orders":
        assert cli("memory", "add", "example/knowledge", "--agent", "example/agent.toml").returncode == 0
    assert await interface(prompt, images, cli=cli, server=stopped_server, name=name) == answer
    last = text_of(provider.requests[-1]["messages"])
    assert shown in last and "tool_result" in last and "is_error" not in last
