"""Building the agent that a command line describes."""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from reinlog.agent import Agent
from reinlog.agent_file import load_agent
from reinlog.errors import ConfigError
from reinlog.events import JournalEvent, Json, RunStarted
from reinlog.journal import open_store
from reinlog.models.base import Effort


@Parameter(name="*")
@dataclass
class AgentFlags:
    """Each flag outranks the agent file."""

    model: str | None = None
    """claude-sonnet-5-6 by default; or anthropic:NAME, openai:NAME, local:HF_REPO."""
    base_url: str | None = None
    """A gateway's address."""
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """The system prompt."""
    tools: str | None = None
    """Built-in tools, such as Read,Glob,Grep."""
    workspace: str | None = None
    """The folder that file tools can use."""
    max_budget_usd: float | None = None
    """The cap for one prompt, 5 by default."""
    max_session_usd: float | None = None
    """The cap for the session's life."""
    max_daily_usd: float | None = None
    """The cap for all of this agent's sessions in a day."""
    max_turns: int | None = None
    """The most model calls for one prompt, 200 by default."""
    max_tokens: int | None = None
    """The most output tokens for one call, 16000 by default."""
    effort: Effort | None = None
    """How hard the model thinks."""
    plan: bool | None = None
    """Split the prompt into steps, and check each."""
    approve_plan: bool | None = None
    """Like --plan, but the plan waits for approval."""
    store: str | None = None
    """Where sessions are kept; else REINLOG_STORE; else ./.reinlog/."""

    def as_settings(self) -> Json:
        given = {flag.name: value for flag in fields(self) if (value := getattr(self, flag.name)) is not None}
        if any([given.pop("plan", None), given.pop("approve_plan", None)]):
            given["planning"] = {"approve": True} if self.approve_plan else {}
        if self.tools is not None:
            given["tools"] = self.tools.replace(",", " ").split()
        if self.workspace is not None:
            given["workspace"] = os.path.abspath(self.workspace)
        return given


async def build_agent(file: Path | None, flags: AgentFlags, resume: str | None) -> tuple[Agent, str | None]:
    """The agent, and the user of the session to resume."""
    settings = flags.as_settings()
    if not resume:
        return rebuild_agent(file, settings, []), None
    settings["store"] = flags.store or (load_agent(file, **settings).store if file else None)
    store = open_store(settings["store"])
    try:
        return rebuild_agent(file, settings, await store.events(resume)), (await store.session(resume)).user
    finally:
        await store.close()


def last_origin(events: list[JournalEvent]) -> Json | None:
    return next((event.origin for event in reversed(events) if isinstance(event, RunStarted)), None)


def rebuild_agent(file: Path | None, settings: Json, events: list[JournalEvent]) -> Agent:
    """With the agent file and flags of the session's last run, where no others are given."""
    origin = last_origin(events)
    if events and origin is None and file is None and "model" not in settings:
        raise ConfigError("This session was not run from the command line. Name its agent file.")
    if origin and "served" in origin:
        if file is None:
            raise ConfigError(
                "This session is a server's. Send it a message through that server, or name an agent file."
            )
    elif origin:
        file = file or (origin["file"] and Path(origin["file"]))
        settings = origin["flags"] | settings
        if origin["hidden_url"] and "base_url" not in settings and "api_key" not in settings:
            raise ConfigError("This session's --base-url held credentials, so it was not saved. Give it again.")
    agent = load_agent(file, **settings) if file else Agent(**settings)
    hidden_url = any(mark in settings.get("base_url", "") for mark in "@?")
    saved = {key: value for key, value in settings.items() if key != "store" and not (key == "base_url" and hidden_url)}
    # A resume from another folder must still see the same files.
    if os.fspath(agent.workspace) == ".":
        saved["workspace"] = os.getcwd()
    agent.setup.origin = json.loads(
        agent.setup.redact(
            json.dumps(
                {"file": file and str(file.resolve()), "flags": saved, "hidden_url": hidden_url}, ensure_ascii=False
            )
        )
    )
    return agent
