"""A model provider on loopback that refuses what the real ones refuse, and keeps its own bill.

It shares no code with reinlog, so that a mistake cannot hide in both.
"""

from double.script import Raw, Refuse, Say, use
from double.server import Provider

__all__ = ["Provider", "Raw", "Refuse", "Say", "use"]
