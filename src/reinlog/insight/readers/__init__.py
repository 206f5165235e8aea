"""Finding out what kind of log a path holds, and reading it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from reinlog.errors import ConfigError
from reinlog.insight.readers import journal, recorder
from reinlog.insight.readers.transcripts import read_transcripts
from reinlog.insight.trace import Reading, Trace

_SNIFF_BYTES = 1 << 20
_RECORDER = re.compile(rb'"(total_input|total_output)"\s*:|"steps"\s*:\s*\[')
_CLAUDE_CODE = re.compile(rb'"(sessionId|leafUuid|parentUuid|messageId)"\s*:|"type"\s*:\s*"assistant"')
_EXPORT = re.compile(rb'{[^{\n]*"type"\s*:\s*"reinlog_session"')
_KINDS = "a Claude Code transcript, a recorder file or a session from `reinlog export`, in UTF-8"


def read_path(path: Path, reading: Reading) -> Iterator[Trace]:
    """A file, with its subagents' files if it has any; or every log in a folder."""
    is_folder, transcripts, found = path.is_dir(), [], False
    for file in _json_files(path) if is_folder else [path, *_json_files(path.with_suffix("") / "subagents")]:
        try:
            with open(file, "rb") as opened:
                start = opened.read(4096)
                kind = _kind(start) or _kind(start + opened.read(_SNIFF_BYTES))
        except OSError as error:
            if not is_folder:
                raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
            reading.skipped["files that cannot be read"] += 1
            continue
        if kind == "claude code":
            transcripts.append(file)
        elif kind == "export":
            yield from journal.traces_in_file(file, reading)
        elif kind == "recorder":
            yield from recorder.read_file(file, reading)
        elif file == path:
            raise ConfigError(f"{path} is {'not ' + _KINDS if start.strip() else 'empty'}.")
        elif not file.name.endswith(".meta.json"):
            reading.skipped["files of another kind"] += 1
        found |= kind is not None
    if not found:
        raise ConfigError(f"{path} holds no .json or .jsonl file that is {_KINDS}.")
    yield from read_transcripts(transcripts, reading)


def _json_files(folder: Path) -> list[Path]:
    names = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(file for file in names if file.suffix in (".json", ".jsonl") and not file.is_fifo())


def _kind(start: bytes) -> str | None:
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start.startswith((b"{", b"[")):
        return None
    if _EXPORT.match(start):
        return "export"
    transcript, recorded = _CLAUDE_CODE.search(start), _RECORDER.search(start)
    if transcript and not (recorded and recorded.start() < transcript.start()):
        return "claude code"
    return "recorder" if recorded and re.search(rb'"(session_id|input_tokens)"', start) else None
