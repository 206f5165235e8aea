"""`reinlog init` and `reinlog doctor`."""

import asyncio
import json
from pathlib import Path

from reinlog.agent import Agent
from reinlog.cli.agents import AgentFlags, rebuild_agent
from reinlog.cli.terminal import Exit, command_line, say
from reinlog.errors import ConfigError
from reinlog.settings import Settings

_AGENT_FILE = '''\
model = {model}  # or "anthropic:NAME", "openai:NAME", "local:HF_REPO"
# base_url = "https://gateway.example/v1"
# api_key = "${{GATEWAY_KEY}}"  # from the environment or .env

system = """
You answer questions about the files in the workspace. Read them before you answer, and answer in the user's language.
"""

# These only read. Add "Bash" for commands in a sandbox, or a function of your own as "tools.py:name".
tools = ["Read", "Glob", "Grep"]
workspace = "."

max_turns = 30
{cap}
# [permissions]
# deny = ["Read(secrets/**)"]
# ask = ["Bash"]  # each call waits for a person
'''
_CAP = "max_budget_usd = 0.50  # for one prompt\n"
_CAP_WITHOUT_PRICE = """\
# This model's price is not known. To cap it in dollars, give its price for a million tokens:
# max_budget_usd = 0.50
# prices = {{ {name} = {{ input = 1.0, output = 5.0 }} }}
"""
_STYLES = {"ok": "", "note": "yellow", "fail": "red"}


def init(agent_file: Path = Path("agent.toml"), /, *, model: str = str(Settings.model)) -> None:
    """Write an agent file to start from. One that exists is left as it is.

    Args:
        agent_file: agent.toml by default.
        model: claude-sonnet-5-6 by default; or anthropic:NAME, openai:NAME, local:HF_REPO.
    """
    first = Agent(model).setup.models.cascade[0]
    cap = _CAP if first.tariff.now() else _CAP_WITHOUT_PRICE.format(name=_quoted(first.name))
    try:
        agent_file.parent.mkdir(parents=True, exist_ok=True)
        with agent_file.open("x", encoding="utf-8") as file:
            file.write(_AGENT_FILE.format(model=_quoted(model), cap=cap))
    except OSError as error:
        raise ConfigError(f"Cannot write {agent_file}: {error.strerror}.") from None
    say(f"Wrote {agent_file}. Check it, and then try it:")
    for words in (["doctor", str(agent_file)], ["run", str(agent_file), "-p", "What is in this folder?"]):
        say(f"  {command_line(*words, store=None)}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def doctor(agent_file: Path | None = None, /, *, offline: bool = False, flags: AgentFlags | None = None) -> Exit:
    """Check settings, keys, endpoints, store and sandbox, with one paid call of 16 tokens to each model.

    Args:
        agent_file: By default agent.toml, if it is here.
        offline: Call no model, and start no tools or memory. Nothing is spent.
    """
    from reinlog.diagnosis import Finding, diagnose

    if agent_file is None and Path("agent.toml").is_file():
        agent_file = Path("agent.toml")

    def show(finding: Finding) -> bool:
        say(f"{finding.status:<5}{finding.subject:<10}{finding.text}", _STYLES[finding.status])
        return finding.status == "fail"

    async def work() -> bool:
        try:
            agent = rebuild_agent(agent_file, (flags or AgentFlags()).as_settings(), [])
        except ConfigError as error:
            return show(Finding("fail", "settings", str(error)))
        show(
            Finding("ok", "settings", f"{agent_file} is valid." if agent_file else "The defaults, with no agent file.")
        )
        async with agent:
            findings = diagnose(agent, offline=offline)
            return any([show(found._replace(text=agent.setup.redact(found.text))) async for found in findings])

    return Exit.FAILED if asyncio.run(work()) else Exit.SUCCESS
