"""One of Claude Code's transcripts. A reply spans several lines."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from reinlog.events import Usage, encode
from reinlog.insight.json_size import has_too_many_values
from reinlog.insight.trace import LATEST_MS, Step, Tokens, ToolUse, Trace
from reinlog.models.frames import loads
from reinlog.text import well_formed

MAX_LINE_BYTES = 128 << 20
_CHUNK_BYTES = 1 << 18
_WITHOUT_COST = {"summary", "system", "progress", "queue-operation", "file-history-snapshot", "attachment"}
_WITHOUT_COST |= {"last-prompt", "permission-mode", "custom-title", "ai-title", "agent-name", "tag", "pr-link"}
_READERS = ("Read", "Grep", "Glob", "LS", "WebFetch", "WebSearch", "NotebookRead")


class _Block(Struct, gc=False):
    type: str = ""
    id: str = ""
    name: str = ""
    tool_use_id: str = ""
    is_error: bool | None = None
    # Left undecoded: these are most of a transcript, and a cost report does not need them.
    input: Raw = Raw(b"{}")
    content: Raw = Raw(b'""')
    text: Raw = Raw(b'""')


class _CacheWrites(Struct, gc=False):
    ephemeral_1h_input_tokens: Tokens | None = None


class _ServerTools(Struct, gc=False):
    web_search_requests: Tokens | None = None


class _Usage(Struct, gc=False):
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    cache_read_input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None
    cache_creation: _CacheWrites | None = None
    server_tool_use: _ServerTools | None = None
    speed: str | None = None


class _Message(Struct, gc=False):
    id: str = ""
    model: str = ""
    content: list[_Block] | str = ""
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Record(Struct, gc=False, rename="camel"):
    type: str
    subtype: str = ""
    session_id: str = ""
    agent_id: str | None = None
    is_sidechain: bool = False
    is_api_error_message: bool = False
    timestamp: datetime | None = None
    cwd: str = ""
    message: _Message | None = None


_decoder = msgspec.json.Decoder(_Record)


class Found(Struct):
    """What one file holds."""

    traces: dict[str, Trace] = {}  # without their steps
    replies: list[tuple[str, str, Step, bool]] = []  # its id, its session's, and whether it was in fast mode
    skipped: dict[str, int] = {}


def _records(path: Path, skipped: Counter[str]) -> Iterator[_Record]:
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            rest = file.readline(MAX_LINE_BYTES)
            if len(rest) == MAX_LINE_BYTES or has_too_many_values(rest):
                skipped["lines that are too large"] += 1
                while rest and not rest.endswith(b"\n"):
                    rest = file.readline(_CHUNK_BYTES)
                chunk, rest = chunk[: chunk.rfind(b"\n") + 1], b""
            try:
                yield from _decoder.decode_lines(chunk := chunk + rest)
            except (ValueError, RecursionError):
                yield from _one_by_one(chunk, skipped)


def _one_by_one(chunk: bytes, skipped: Counter[str]) -> Iterator[_Record]:
    for line in filter(bytes.strip, chunk.removeprefix(b"\xef\xbb\xbf").split(b"\n")):
        try:
            yield _decoder.decode(encode(loads(line)))  # `loads` mends the half characters that shortened text ends in
        except msgspec.ValidationError:
            skipped["unknown records"] += 1
        except (ValueError, RecursionError):
            skipped["unreadable lines"] += 1


def read_file(detailed: bool, path: Path) -> Found:
    reader = _File(well_formed(path.stem), detailed)
    try:
        for record in _records(path, reader.skipped):
            try:
                reader.add(record)
            except (ValueError, OverflowError, RecursionError):  # in a part that was left undecoded, or in its time
                reader.skipped["unreadable lines"] += 1
    except OSError:
        reader.skipped["files that cannot be read"] += 1
    return Found(reader.traces, reader.replies, reader.skipped)


class _Thread:
    def __init__(self) -> None:
        self.prompts = self.asked_at = 0
        self.compacted = False


class _File:
    def __init__(self, name: str, detailed: bool) -> None:
        self._name, self._detailed = name, detailed
        self.traces: dict[str, Trace] = {}
        self.replies: list[tuple[str, str, Step, bool]] = []
        self.skipped: Counter[str] = Counter()
        self._threads: defaultdict[str, _Thread] = defaultdict(_Thread)
        self._calls: dict[str, tuple[ToolUse, Any]] = {}
        self._steps: dict[str, tuple[Step, int]] = {}  # with when each was asked for
        self._at = 0

    def add(self, record: _Record) -> None:
        kind, message = record.type, record.message
        if kind == "assistant" and message:
            self._assistant(record, message)
        elif kind == "user" and message:
            if self._detailed:
                self._user(record, message)
        elif record.subtype == "compact_boundary":
            self._threads[_thread_of(record)].compacted = True
        elif kind not in _WITHOUT_COST:
            self.skipped["unknown records"] += 1

    def _trace(self, record: _Record) -> Trace:
        session_id = record.session_id or self._name
        if (trace := self.traces.get(session_id)) is None:
            project = record.cwd.replace("\\", "/").rstrip("/").rpartition("/")[2]
            trace = self.traces[session_id] = Trace(session_id, project or "claude-code")
        return trace

    def _time(self, record: _Record) -> int:
        if record.timestamp and 0 <= (at := int(record.timestamp.timestamp() * 1000)) < LATEST_MS:
            self._at = at
        return self._at

    def _assistant(self, record: _Record, message: _Message) -> None:
        if (usage := message.usage) is None or (message.model == "<synthetic>" and not record.is_api_error_message):
            return
        if message.id and message.id in self._steps:
            step, asked_at = self._steps[message.id]
            step.usage = _usage(usage) if usage.output_tokens > step.usage.output else step.usage
        else:
            name = _thread_of(record)
            thread = self._threads[name]
            step = Step(0, self._time(record), message.model, _usage(usage), None, thread=name, prompt=thread.prompts)
            step.compacted, thread.compacted, asked_at = thread.compacted, False, thread.asked_at
            step.error = (_text(message.content) or "API error") if record.is_api_error_message else ""
            self.replies.append((message.id, self._trace(record).session_id, step, usage.speed == "fast"))
            self._steps[message.id] = step, asked_at
        step.stop_reason = message.stop_reason or step.stop_reason
        if asked_at:
            step.latency_ms = max(0, self._time(record) - asked_at)
        for block in () if isinstance(message.content, str) else message.content:
            if block.type == "tool_use" and block.id not in self._calls:
                arguments = loads(bytes(block.input)) if self._detailed else None
                use = ToolUse.of(block.name, arguments) if self._detailed else ToolUse(block.name)
                use.only_reads, step.stop_reason = block.name in _READERS, "tool_use"
                step.tools.append(use)
                self._calls[block.id] = use, arguments

    def _user(self, record: _Record, message: _Message) -> None:
        thread = self._threads[_thread_of(record)]
        thread.asked_at = self._time(record)
        results = [] if isinstance(message.content, str) else [b for b in message.content if b.type == "tool_result"]
        for block in results:
            if found := self._calls.get(block.tool_use_id):
                content = loads(bytes(block.content))
                parts = content if isinstance(content, list) else [{"text": content or ""}]
                text = "\n".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
                status: Any = "ok" if not block.is_error else "invalid" if "InputValidationError" in text else "error"
                found[0].finish(status, text, found[1], bytes(block.content) if isinstance(content, list) else None)
                self._calls[block.tool_use_id] = found[0], None
        if not results:
            thread.prompts += 1
            trace, text = self._trace(record), _text(message.content)
            if not trace.title and not record.is_sidechain and not text.startswith(("<", "Caveat:")):
                trace.title = text[:200]


def _thread_of(record: _Record) -> str:
    return f"subagent {record.agent_id or ''}".strip() if record.is_sidechain else ""


def _text(content: list[_Block] | str) -> str:
    return content if isinstance(content, str) else " ".join(str(loads(bytes(block.text))) for block in content).strip()


def _usage(usage: _Usage) -> Usage:
    written = usage.cache_creation_input_tokens or 0
    for_an_hour = min(written, usage.cache_creation.ephemeral_1h_input_tokens or 0) if usage.cache_creation else 0
    searches = usage.server_tool_use.web_search_requests or 0 if usage.server_tool_use else 0
    read = usage.cache_read_input_tokens or 0
    return Usage(usage.input_tokens, usage.output_tokens, read, written - for_an_hour, for_an_hour, searches)
