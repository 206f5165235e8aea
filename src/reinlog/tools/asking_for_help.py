"""The tool with which a cascade's cheap model gives up. The loop sees the call in the journal, and moves up."""

from reinlog.tools.definition import tool
from reinlog.tools.toolbox import ASK_FOR_HELP


@tool(name=ASK_FOR_HELP, read_only=True)
async def ask_for_help(reason: str) -> str:
    """Hand this task, with the work so far, to a stronger model. Do this rather than guess when it is beyond you."""
    return "Asked. If no notice follows, there is no stronger model, so go on yourself."
