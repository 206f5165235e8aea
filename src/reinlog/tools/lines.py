"""Reading a text file of any size in runs of whole lines."""

import gzip
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import stringzilla

from reinlog.errors import ToolError
from reinlog.tools.context import AnyContext

_RUN_BYTES = 1 << 19
_IS_NEWLINE = bytes(byte == 10 for byte in range(256))
_LONGEST_LINE = 1 << 24


class BinaryFile(ToolError):
    pass


def line_runs(context: AnyContext, path: str, opened: BinaryIO | None = None) -> Iterator[bytearray]:
    """Each run ends with a newline, and is overwritten by the next.

    Rotated logs (.gz) are unpacked, and Windows line ends become plain ones.
    """
    with opened or context.workspace.open(path) as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if path.endswith(".gz") else raw
        try:
            # Most files are small, and allocating a whole run for each would double the time of a search.
            run = bytearray(file.read(_RUN_BYTES >> 4))
            if len(run) == _RUN_BYTES >> 4:
                run += file.read(_RUN_BYTES - len(run))
            del run[: 3 * run.startswith(b"\xef\xbb\xbf")]
            # A crash or a truncation leaves a hole of zeros in a log. Other files have them throughout.
            if 0 in run and sum(map(bool, run[:1024].split(b"\0"))) > 3:
                raise BinaryFile(f"{path} is not UTF-8 text.")
            while run and not context.abandoned:
                if not run.endswith(b"\n"):
                    rest = file.readline(_LONGEST_LINE)
                    if len(rest) == _LONGEST_LINE:
                        raise ToolError(f"{path} has a line of over {_LONGEST_LINE >> 20} MB.")
                    run += rest if rest.endswith(b"\n") else rest + b"\n"
                yield run.replace(b"\r\n", b"\n") if ord("\r") in run else run
                del run[_RUN_BYTES:]
                del run[file.readinto(run) :]
        except (OSError, EOFError, zlib.error) as error:
            raise ToolError(f"Cannot read {path}: {error}.") from None


def count_lines(run: bytearray) -> int:
    return int(stringzilla.bytesum(stringzilla.translate(run, _IS_NEWLINE)))  # ten times as fast as bytes.count


def decode(line: bytearray) -> str:
    return line.replace(b"\0", b"").decode(errors="replace")
