"""Reading files in a process of its own.

A small file can make a parser take any amount of time or memory, in more ways than can be checked for. Only a process
can be held to a limit on those.
"""

import csv
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO

from reinlog.memory.documents.formats import READERS
from reinlog.memory.documents.passages import Passage

MAX_PASSAGES, MAX_CHARACTERS = 2_000_000, 300_000_000  # from one file
MAX_MEMORY_BYTES = 2 << 30
SECONDS_PER_MB, MAX_SECONDS = 30.0, 600.0  # of the processor
_PAGE = 1_000


class Reader:
    """Its methods block."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.is_closed = False

    def read(self, suffix: str, data: bytes) -> Iterator[Passage]:
        """The whole file is parsed before this returns. Raises ValueError."""
        seconds = min(MAX_SECONDS, SECONDS_PER_MB * (1 + (len(data) >> 20)))
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        try:
            if self.is_closed:
                process.kill()
            _send((suffix, data, seconds), process.stdin)
            answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            answer = _why_it_ended(self._stop() or 0, seconds)
        if isinstance(answer, str):
            raise ValueError(answer)
        return (Passage(*passage) for page in answer for passage in pickle.loads(page))

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()
        return process.returncode if process else None

    def close(self) -> None:
        """Also while another thread reads."""
        self.is_closed = True
        self._stop()


_TOO_MUCH_MEMORY = f"reading it takes over {MAX_MEMORY_BYTES >> 30} GB of memory, or more than there is. Split it"


def _why_it_ended(status: int, seconds: float) -> str:
    if status == -signal.SIGPROF:
        return f"reading it takes over {seconds:g} seconds. Split it"
    return (
        _TOO_MUCH_MEMORY if status in (-signal.SIGABRT, -signal.SIGKILL) else f"its reader ended with status {status}"
    )


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C is for its parent
    )


def _send(value: object, to: IO[bytes]) -> None:
    pickle.dump(value, to)
    to.flush()


def _pages(passages: Iterator[Passage]) -> list[bytes]:
    """Packed, they take a fraction of the room."""
    pages: list[bytes] = []
    count = characters = 0
    while page := [(text, place) for text, place in islice(passages, _PAGE)]:
        count, characters = count + len(page), characters + sum(len(text) for text, _ in page)
        if count > MAX_PASSAGES or characters > MAX_CHARACTERS:
            raise ValueError(f"it makes over {MAX_PASSAGES:,} passages or {MAX_CHARACTERS:,} characters. Split it")
        pages.append(pickle.dumps(page))
    return pages


def parse(suffix: str, data: bytes) -> list[bytes] | str:
    """Its pages, or why it has none."""
    try:
        return _pages(READERS[suffix](data))
    except MemoryError:
        return _TOO_MUCH_MEMORY
    except RecursionError:
        return "it is nested too deeply"
    except Exception as error:  # parsers of damaged files raise anything
        return str(error)[:300] or type(error).__name__


def _serve() -> None:
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    csv.field_size_limit(MAX_CHARACTERS)
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while True:
        suffix, data, seconds = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, also inside a library's C
        _send(parse(suffix, data), answers)


if __name__ == "__main__":
    _serve()
