"""Plans, checks and subagents. All of them are child sessions on the one loop."""

import copy
from collections.abc import Sequence
from functools import reduce
from operator import or_
from pathlib import Path

from reinlog.errors import ConfigError
from reinlog.loop.setup import Setup
from reinlog.planning.subagent import Subagent
from reinlog.settings import Settings, check_types


def assemble(settings: Settings, store_file: Path | None) -> Setup:
    """An agent's setup, with those of its subagents as they work under it."""
    setup = _assemble(settings, store_file, [])
    if setup.subagents:  # any of them can come across another's secrets, in a file for one
        redact = reduce(or_, (one.redact for one in setup.tree()))
        for one in setup.tree():
            one.redact = redact
            one.define()
    setup.verify()
    return setup


def _assemble(settings: Settings, store_file: Path | None, above: Sequence[Setup]) -> Setup:
    check_types(settings)
    for depth, setup in enumerate(reversed(above), 1):
        if depth > setup.settings.max_depth:
            raise ConfigError(f"tools: subagent {settings.name!r} is deeper than max_depth={depth - 1}.")
    tools = [Subagent(entry) if isinstance(entry, Settings) else entry for entry in settings.tools]
    planner = None
    if settings.planning is not False:
        from reinlog.planning.planner import Planner

        tools.append(planner := Planner(settings))
    setup = Setup(settings, tools, store_file, above[-1] if above else None)
    for subagent in (tool for tool in tools if isinstance(tool, Subagent)):
        subagent.setup = _assemble(subagent.agent, store_file, [*above, setup])
        if own := getattr(subagent.agent, "setup", None):  # with the files that its agent file names
            setup.workspace.protected += own.workspace.protected
        setup.subagents.append(subagent.setup)
    if planner:
        planner.take_charge(setup)
    elif settings.check:
        from reinlog.planning.reflexion import Reflexion

        setup.reviewer = Reflexion(settings)
    setup.define()
    return setup


def relocate(setup: Setup, folder: Path, parent: Setup | None = None) -> Setup:
    """For one session, in this folder. A subagent that names a workspace of its own keeps it."""
    moved = setup.moved_to(folder if not parent or setup.settings.workspace == "." else setup.workspace.root, parent)
    for name, tool in moved.toolbox.by_name.items():
        if isinstance(tool, Subagent):
            moved.toolbox.by_name[name] = tool = copy.copy(tool)
            tool.function, tool.setup = tool.job, relocate(tool.setup, folder, moved)
            moved.offered |= {name: tool} if name in moved.offered else {}
    return moved
