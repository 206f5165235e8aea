"""Runs a server as the leader of its process group, and ends the group when the server or our parent dies.

It also passes on the server's output, and ends a server that writes a longer line than the first argument allows.
"""

import os
import select
import signal
import sys
from contextlib import suppress

_CHECK_SECONDS = 0.5
_LOG_BYTES = 1 << 20


def main() -> None:
    parent, longest, command = os.getppid(), int(sys.argv[1]), sys.argv[2:]
    reader, writer = os.pipe()
    try:
        redirect = [(os.POSIX_SPAWN_DUP2, writer, 1)]
        server = os.posix_spawnp(command[0], command, os.environ, file_actions=redirect, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        sys.exit(f"cannot start {command[0]}: {error.strerror}")
    os.close(writer)

    def check(*_: object) -> None:
        if os.getppid() != parent:
            os.killpg(0, signal.SIGKILL)
        if os.fstat(2).st_size > _LOG_BYTES:  # only its end is ever read
            os.ftruncate(2, 0)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the server gets it too, and may want to clean up
    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS, _CHECK_SECONDS)
    with suppress(OSError):
        _relay(reader, server, longest)
    os.killpg(0, signal.SIGKILL)


def _relay(reader: int, server: int, longest: int) -> None:
    line = 0
    while line <= longest:
        if not select.select([reader], [], [], _CHECK_SECONDS)[0]:
            if os.waitpid(server, os.WNOHANG)[0]:  # a child of it holds the pipe open
                return
        elif chunk := os.read(reader, 1 << 16):
            line = len(chunk.rpartition(b"\n")[2]) + line * (b"\n" not in chunk)
            while chunk:
                chunk = chunk[os.write(1, chunk) :]
        else:
            os.waitpid(server, 0)
            return
