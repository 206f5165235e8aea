"""Unix milliseconds as RFC 3339."""

from datetime import UTC, datetime


def iso(ms: int | None) -> str | None:
    return None if ms is None else f"{datetime.fromtimestamp(ms // 1000, UTC):%Y-%m-%dT%H:%M:%S}.{ms % 1000:03}Z"
