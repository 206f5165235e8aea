"""Claude Code's transcripts. One reply spans several lines, and a resumed session repeats earlier ones."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from reinlog.events import Usage, encode
from reinlog.insight.trace import Reading, Step, ToolUse, Trace
from reinlog.models.frames import loads

_CHUNK_BYTES = 1 << 20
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
    ephemeral_1h_input_tokens: int | None = None


class _ServerTools(Struct, gc=False):
    web_search_requests: int | None = None


class _Usage(Struct, gc=False):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_creation: _CacheWrites | None = None
    server_tool_use: _ServerTools | None = None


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


def _records(path: Path, reading: Reading) -> Iterator[_Record]:
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            chunk += file.readline()
            try:
                yield from _decoder.decode_lines(chunk)
            except (ValueError, RecursionError):
                yield from _one_by_one(chunk, reading)


def _one_by_one(chunk: bytes, reading: Reading) -> Iterator[_Record]:
    for line in filter(bytes.strip, chunk.removeprefix(b"\xef\xbb\xbf").split(b"\n")):
        try:
            yield _decoder.decode(encode(loads(line)))  # `loads` mends the half characters that shortened text ends in
        except msgspec.ValidationError:
            reading.skipped["unknown records"] += 1
        except (ValueError, RecursionError):
            reading.skipped["unreadable lines"] += 1


def read_transcripts(files: list[Path], reading: Reading) -> Iterator[Trace]:
    sessions: dict[str, Trace] = {}
    replies: dict[str, Step] = {}
    for path in files:
        reader = _File(path, sessions, replies, reading)
        for record in _records(path, reading):
            reader.add(record)
    for trace in sessions.values():
        trace.steps.sort(key=lambda step: step.at)
        for number, step in enumerate(trace.steps, 1):
            step.number = number
            step.cost = 0 if step.error else reading.cost(step.model, step.at, step.usage)
        yield trace


class _Thread:
    def __init__(self) -> None:
        self.prompts = self.asked_at = 0
        self.compacted = False


class _File:
    def __init__(self, path: Path, sessions: dict[str, Trace], replies: dict[str, Step], reading: Reading) -> None:
        self._name, self._sessions, self._replies, self._reading = path.stem, sessions, replies, reading
        self._threads: defaultdict[str, _Thread] = defaultdict(_Thread)
        self._calls: dict[str, tuple[ToolUse, Any]] = {}
        self._own: dict[str, int] = {}  # replies that first appear in this file, with when each was asked for
        self._at = 0

    def add(self, record: _Record) -> None:
        kind, message = record.type, record.message
        if kind == "assistant" and message:
            self._assistant(record, message)
        elif kind == "user" and message:
            if self._reading.detailed:
                self._user(record, message)
        elif record.subtype == "compact_boundary":
            self._threads[_thread_of(record)].compacted = True
        elif kind not in _WITHOUT_COST:
            self._reading.skipped["unknown records"] += 1

    def _trace(self, record: _Record) -> Trace:
        session_id = record.session_id or self._name
        if (trace := self._sessions.get(session_id)) is None:
            project = record.cwd.replace("\\", "/").rstrip("/").rpartition("/")[2]
            trace = self._sessions[session_id] = Trace(session_id, project or "claude-code")
        return trace

    def _time(self, record: _Record) -> int:
        self._at = int(record.timestamp.timestamp() * 1000) if record.timestamp else self._at
        return self._at

    def _assistant(self, record: _Record, message: _Message) -> None:
        if (usage := message.usage) is None or (message.model == "<synthetic>" and not record.is_api_error_message):
            return
        if (step := self._replies.get(message.id)) is None:
            name = _thread_of(record)
            thread = self._threads[name]
            step = Step(0, self._time(record), message.model, _usage(usage), None, thread=name, prompt=thread.prompts)
            step.compacted, thread.compacted = thread.compacted, False
            step.error = (_text(message.content) or "API error") if record.is_api_error_message else ""
            self._trace(record).steps.append(step)
            if message.id:
                self._replies[message.id] = step
            self._own[message.id] = thread.asked_at
        elif usage.output_tokens > step.usage.output:
            step.usage = _usage(usage)
        if message.id not in self._own:
            return
        step.stop_reason = message.stop_reason or step.stop_reason
        if asked_at := self._own[message.id]:
            step.latency_ms = max(0, self._time(record) - asked_at)
        for block in () if isinstance(message.content, str) else message.content:
            if block.type == "tool_use" and block.id not in self._calls:
                arguments = loads(bytes(block.input)) if self._reading.detailed else None
                use = ToolUse.of(block.name, arguments) if self._reading.detailed else ToolUse(block.name)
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
