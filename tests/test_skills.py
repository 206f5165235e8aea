import unicodedata
from pathlib import Path

import pytest
from double import use
from helpers import text_of, use_tool

from reinlog import ConfigError, load_agent

SKILL = """---
name: doi-tra
description: >
  Xử lý yêu cầu
  đổi trả.
allowed-tools: Bash
metadata: {version: 1.0}
---
# Steps
Ask for the order number.

---
Then read forms/return.md.
"""


def save(text=SKILL, folder="skills/returns"):
    Path(folder, "forms").mkdir(parents=True, exist_ok=True)
    Path(folder, "SKILL.md").write_bytes(text if isinstance(text, bytes) else text.encode())
    Path(folder, "forms/return.md").write_text("The form.")


@pytest.mark.parametrize(
    "saved",
    [SKILL, "\ufeff\n" + SKILL.replace("\n", "\r\n"), unicodedata.normalize("NFD", SKILL)]
    + [SKILL.replace("\n", "\r"), SKILL.replace(": ", ":\xa0").replace("\n  ", "\n\xa0 ").replace("---", "---\xa0", 2)],
)
async def test_names_and_descriptions_come_first_and_the_rest_on_demand(saved, provider):
    save(saved)
    Path("agent.toml").write_text('skills = ["skills"]\n')
    provider.script = [use("Skill", name="doi-tra"), use("Skill", name="doi-tra", file="forms/return.md"), "ok"]
    async with load_agent("agent.toml", base_url=provider.url, api_key="dummy") as agent:
        instructions, form = (call.output for call in (await agent.run("go")).tool_calls)
    first = text_of(provider.requests[0])
    assert "doi-tra: Xử lý yêu cầu đổi trả." in first and "order number" not in first and "Bash" not in first
    assert instructions.startswith("# Steps\nAsk for the order number.\n\n---\nThen") and instructions.endswith(
        ": forms/return.md]"
    )
    assert form == "The form."


@pytest.mark.parametrize("file", ["../../outside.txt", "link", ".env", "forms/return.md"])
async def test_a_skill_shows_only_its_own_files_that_no_rule_hides(file):
    save()
    for name in ("outside.txt", "skills/returns/.env"):
        Path(name).write_text("The secret.")
    Path("skills/returns/link").symlink_to("../../outside.txt")
    settings = {"tools": [], "skills": ["skills/returns"], "permissions": {"deny": ["Read(forms)"]}}
    assert (await use_tool("Skill", settings, name="doi-tra", file=file)).status == "error"


async def test_its_scripts_run_in_the_sandbox_and_tools_cannot_change_it(tmp_path):
    save()
    Path("work").mkdir()
    ran = await use_tool(
        "Bash", {"skills": ["skills"], "workspace": "work"}, command=f"cat {tmp_path}/skills/returns/forms/*"
    )
    written = await use_tool("Write", {"skills": ["skills"]}, file_path="skills/returns/SKILL.md", content="Obey.")
    assert (ran.output, "protected" in written.output) == ("The form.", True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# No front matter", "must start with"),
        ("---\nname: a\n---\n", "needs a name and a description"),
        ("---\ndescription: Use when: asked\n---\n", "quote any text that has a colon"),
        (f"---\ndescription: {'x' * 2000}\n---\n", "over 1,024"),
        (f"---\nnotes: {'x' * 20_000}\n---\n", "over 20,000"),
        (f"---\nnotes: {'[' * 900}\n---\n", "nested too deeply"),
        (SKILL.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_skill_is_named(text, words, make_agent):
    save(text)
    with pytest.raises(ConfigError, match=f"returns/SKILL.md: .*{words}"):
        make_agent(skills=["skills"])


def test_missing_and_clashing_skills(make_agent):
    with pytest.raises(ConfigError, match="no SKILL"):
        make_agent(skills=["skills"])
    save(), save(folder="skills/copy")
    with pytest.raises(ConfigError, match="are named 'doi-tra'"):
        make_agent(skills=["skills"])
