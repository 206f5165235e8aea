"""The simple recorder format: one object for a session, with a list of steps."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from reinlog.errors import ConfigError
from reinlog.events import Usage
from reinlog.insight.json_size import MAX_VALUES, has_too_many_values
from reinlog.insight.trace import LATEST_MS, Reading, Step, Tokens, ToolUse, Trace
from reinlog.text import well_formed

MAX_FILE_BYTES = 100 << 20
_NEXT_SESSION, _SPACE = re.compile(r"\n(?=\{)"), re.compile(r"\s*")
_decoder = json.JSONDecoder()


class _ToolUse(Struct):
    name: str
    input_size: Tokens | None = None


class _Step(Struct):
    ts: float | str | None = None
    latency_ms: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    stop_reason: str | None = None
    tool_uses: list[_ToolUse] | None = None
    error: Any = None
    code: Any = None


def read_file(path: Path, reading: Reading) -> Iterator[Trace]:
    """One session, a list of them, or one after another."""
    if not reading.model:
        raise ConfigError(f"{path} is a recorder file, which names no model. Give it with --model.")
    with open(path, "rb") as file:
        data, found = file.read(MAX_FILE_BYTES + 1), 0
    if len(data) > MAX_FILE_BYTES or has_too_many_values(data):
        raise ConfigError(f"{path} has over {MAX_FILE_BYTES >> 20} MB or {MAX_VALUES:,} values. Split it.")
    for value in _values(data.decode("utf-8-sig", "replace").strip(), path, reading):
        for session in value if isinstance(value, list) else [value] if value else []:
            if isinstance(session, dict) and isinstance(session.get("steps"), list):
                found += 1
                yield _trace(session, path, reading)
            else:
                reading.skipped["unknown records"] += 1
    if not found:
        raise ConfigError(f"{path} has no session with a list of steps.")


def _values(text: str, path: Path, reading: Reading) -> Iterator[Any]:
    with suppress(ValueError, RecursionError):
        yield json.loads(text)
        return
    parts = _NEXT_SESSION.split(text)  # a cut line ends where the next session starts
    for part in parts:
        position = 0
        while position < len(part):
            try:
                value, position = _decoder.raw_decode(part, position)
            except (ValueError, RecursionError) as error:
                if (value := _what_is_left(part[position:].rstrip())) is None and len(parts) == 1 and not position:
                    raise ConfigError(f"{path} is not valid JSON: {error}.") from None
                reading.skipped["unreadable lines"] += 1
                position = len(part)
            yield value
            position = space.end() if (space := _SPACE.match(part, position)) else position


def _what_is_left(text: str) -> Any:
    """Of a file whose writing was cut short."""
    from pydantic_core import from_json

    try:
        return from_json(text, allow_partial=True)
    except ValueError:
        return None


def _trace(session: dict[str, Any], path: Path, reading: Reading) -> Trace:
    trace = Trace(well_formed(str(session.get("session_id") or path.stem)), "recorder", has_details=False)
    model = reading.model or ""
    saved_at = int(path.stat().st_mtime * 1000)
    for number, given in enumerate(session["steps"], 1):
        try:
            record = msgspec.convert(given, _Step, strict=False)
            at = _milliseconds(record.ts) or saved_at
            if not record.error and (record.input_tokens is None or record.output_tokens is None):
                raise ValueError
        except (ValueError, OverflowError):
            reading.skipped["unknown records"] += 1
            continue
        usage = Usage(record.input_tokens or 0, record.output_tokens or 0)
        step = Step(
            number, at, model, usage, reading.cost(model, at, usage), stop_reason=well_formed(record.stop_reason or "")
        )
        step.latency_ms = None if record.latency_ms is None else round(record.latency_ms)
        step.error = well_formed(f"{record.code or ''} {record.error}".strip()) if record.error else ""
        step.tools = [
            ToolUse(well_formed(use.name), f"({use.input_size} bytes)", use.input_size or 0)
            for use in record.tool_uses or ()
        ]
        step.prompt = (
            trace.steps[-1].prompt + (not trace.steps[-1].tools and not trace.steps[-1].error) if trace.steps else 0
        )
        trace.steps.append(step)
    if isinstance(total := session.get("total_input"), int) and total > sum(step.usage.input for step in trace.steps):
        reading.skipped["totals that the steps do not add up to"] += 1
    return trace


def _milliseconds(moment: float | str | None) -> int | None:
    """From ISO text, or Unix seconds or milliseconds. None for an offset from the session's start."""
    if isinstance(moment, str):
        try:
            moment = float(moment)
        except ValueError:
            parsed = datetime.fromisoformat(str(moment))
            moment = (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp() * 1000
            return int(moment) if 0 < moment < LATEST_MS else None
    if moment is None or not (1e9 <= moment < 1e10 or 1e12 <= moment < LATEST_MS):
        return None
    return int(moment if moment > 1e11 else moment * 1000)
