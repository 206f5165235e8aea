import dataclasses
import re
import subprocess
import sys
import typing

import pytest
from helpers import ROOT, text_of

from reinlog import Agent, Result
from reinlog.cli import app
from reinlog.events import JournalEvent

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {
    f"{name}-{number}": code
    for name, page in PAGES.items()
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, cli, provider):
    provider.script = lambda body: '{"number": "HĐ-7", "total": 120000}' if "Invoice" in text_of(body) else "ok"
    done = subprocess.run([sys.executable, "-c", EXAMPLES[example]], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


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
