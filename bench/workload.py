"""The one tool that every driver is given."""

from hashlib import shake_128

MODEL, KEY, MAX_TURNS = "claude-sonnet-4-6", "dummy", 10_000
SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
calls = []


async def lookup(key: str) -> str:
    """Look up a key."""
    calls.append(key)
    return f"value of {key}: {shake_128(key.encode()).hexdigest(500)}"
