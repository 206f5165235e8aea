"""A runtime for LLM agents that run unattended."""

from reinlog.agent import Agent
from reinlog.agent_file import load_agent
from reinlog.errors import (
    ConfigError,
    EmbeddingError,
    ReinlogError,
    SessionBusyError,
    SessionError,
    StoreError,
    ToolError,
)
from reinlog.events import PendingCall
from reinlog.memory import Hit, Memory
from reinlog.policy.hooks import HookMatcher
from reinlog.result import Attempt, Result, StepResult, ToolCall, Verdict
from reinlog.tools.attachments import Attachment
from reinlog.tools.context import ToolContext
from reinlog.tools.definition import Tool, tool

__all__ = [
    "Agent",
    "Attachment",
    "Attempt",
    "ConfigError",
    "EmbeddingError",
    "Hit",
    "HookMatcher",
    "Memory",
    "PendingCall",
    "ReinlogError",
    "Result",
    "SessionBusyError",
    "SessionError",
    "StepResult",
    "StoreError",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "Verdict",
    "load_agent",
    "tool",
]
