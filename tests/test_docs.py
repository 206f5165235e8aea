import asyncio
import dataclasses
import os
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from double import use
from helpers import ROOT, text_of
from served import KEY

from reinlog import Agent, Result, load_agent
from reinlog.agent_file import read_table
from reinlog.cli import app
from reinlog.events import JournalEvent

FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
PAGES = {str(page.relative_to(ROOT)).removeprefix("docs/"): page for page in sorted(FILES)}
WALKTHROUGHS = ["quickstart.md", "quickstart.vi.md"]
NEIGHBOURS = """
from pydantic import BaseModel

class Answer(BaseModel):
    text: str

def order_status(order_id: str):
    "Look up an order."

def refund(currency: str):
    "Refund."

def no_restarts(input_data, tool_use_id, context):
    return {}
"""


def blocks_in(name):
    return re.findall(r'(?s)```(\w+)(?: title="(.*?)")?\n(.*?)```', PAGES[name].read_text())


def examples(language):
    pages = (name for name in PAGES if name not in WALKTHROUGHS)
    found = [(name, code) for name in pages for kind, _, code in blocks_in(name) if kind == language]
    return pytest.mark.parametrize("code", [code for _, code in found], ids=[name for name, _ in found])


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@examples("python")
def test_a_program_runs(code, cli, provider):
    provider.script = lambda body: '{"number": "HĐ-7", "total": 120000}' if "Invoice" in text_of(body) else "ok"
    run_python(code)


@examples("toml")
def test_an_agent_file_loads(code, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", code):
        monkeypatch.setenv(name, "postgresql://127.0.0.1/shop" if "DATABASE" in name else "a-key")
    for name, text in {"shop.py": NEIGHBOURS, "guards.py": NEIGHBOURS, "stats.db": "", "ssh_config": ""}.items():
        Path(name).write_text(text)
    Path("agent.toml").write_text(code)
    if "tools" not in read_table(Path("agent.toml")):  # an excerpt
        Path("agent.toml").write_text(f'tools = ["Bash", "Read", "Write", "shop.py:refund"]\n{code}')
    assert load_agent("agent.toml").name == "agent"


@examples("sh")
def test_a_command_has_those_flags(code):
    commands = re.findall(r"(?m)(?:^|bin/)reinlog ([^#<>\n]*)", code)
    assert commands
    for command in commands:
        app.parse_args(shlex.split(command), exit_on_error=False)


async def test_the_servers_client_runs(server, provider):
    provider.script = [use("Write", file_path="haiku.txt", content="ao thu"), "Written."]
    (code,) = (code for kind, _, code in blocks_in("server.md") if kind == "py")
    code = code.replace("http://127.0.0.1:8400", server.url).replace("THE SERVER'S KEY", KEY)
    assert "agent.tool_result" in await asyncio.to_thread(run_python, code)


@pytest.mark.parametrize("page", WALKTHROUGHS)
def test_a_quick_start_works_word_for_word(page, cli, provider):
    provider.script = ["1 2 3", "One file.", use("refund", order_id="A17", amount=50_000), "Refunded.", "On its way."]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    codes, said = [], ""
    for kind, title, code in blocks_in(page):
        if title:
            Path(title).write_text(code)
        elif kind == "python":
            said += run_python(code)
        for line in code.splitlines() if kind == "sh" else ():
            done = subprocess.run(line, shell=True, env=environment, input="", capture_output=True, text=True)
            codes.append(done.returncode)
            said += done.stdout
    assert codes == [0, 0, 0, 0, 3, 0, 0, 0, 0]
    assert all(words in said for words in ("Refunded.", "Nothing differs in 2 steps", "On its way."))


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("agents.md", [field.name for field in dataclasses.fields(Agent)] + list(Result.__struct_fields__)),
        ("architecture.md", [kind.__struct_config__.tag for kind in typing.get_args(JournalEvent)]),
        ("cli.md", [command for command in app if not command.startswith("-")]),
    ],
)
def test_a_reference_page_is_complete(page, names):
    assert [name for name in names if f"`{name}" not in PAGES[page].read_text()] == []


def test_links_lead_somewhere():
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text(errors="ignore"))
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
