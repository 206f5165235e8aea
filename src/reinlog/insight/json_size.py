"""Telling how much room JSON will take before it is decoded."""

MAX_VALUES = 10_000_000


def has_too_many_values(data: bytes) -> bool:
    """A value of two bytes can take a hundred. What is counted includes the commas and brackets in text."""
    return len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES
