"""What an agent can recall."""

from reinlog.memory.hit import Hit
from reinlog.memory.memory import Memory

__all__ = ["Hit", "Memory"]
