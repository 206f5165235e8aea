"""Many of Claude Code's transcripts as sessions. One that was resumed repeats the replies of earlier ones."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from reinlog.insight.readers.claude_code import Found, read_file
from reinlog.insight.trace import Reading, Step, Trace

_PARALLEL_FROM_BYTES, _MOST_PROCESSES = 32 << 20, 8


def _read_packed(detailed: bool, path: Path) -> bytes:
    return msgspec.msgpack.encode(read_file(detailed, path))


def _read_files(files: list[Path], detailed: bool) -> Iterator[Found]:
    """In order. Many are shared among processes, where those can be forked safely and so start at once."""
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(files)) if sys.platform == "linux" else 1
    if processes < 2 or threading.active_count() > 1 or sum(map(os.path.getsize, files)) < _PARALLEL_FROM_BYTES:
        yield from (read_file(detailed, path) for path in files)
        return
    with multiprocessing.get_context("fork").Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        for packed in pool.imap(partial(_read_packed, detailed), files, chunksize=1 + len(files) // 64):
            yield msgspec.msgpack.decode(packed, type=Found)


def read_transcripts(files: list[Path], reading: Reading) -> Iterator[Trace]:
    sessions: dict[str, Trace] = {}
    replies: dict[str, Step] = {}
    for found in _read_files(files, reading.detailed):
        reading.skipped.update(found.skipped)
        for session_id, trace in found.traces.items():
            known = sessions.setdefault(session_id, trace)
            known.title = known.title or trace.title
        for reply_id, session_id, step, is_fast in found.replies:
            first = replies.setdefault(reply_id, step) if reply_id else step
            if first is step:
                sessions[session_id].steps.append(step)
                if is_fast:
                    reading.skipped["surcharges for fast mode"] += 1
            elif step.usage.output > first.usage.output:
                first.usage = step.usage
            first.cost = 0 if first.error else reading.cost(first.model, first.at, first.usage)
    for trace in sessions.values():
        trace.steps.sort(key=lambda step: step.at)
        for number, step in enumerate(trace.steps, 1):
            step.number = number
        yield trace
