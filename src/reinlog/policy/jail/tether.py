"""Runs a server as the leader of its process group, and ends the group when the server or our parent dies."""

import os
import signal
import sys

_CHECK_SECONDS = 0.5


def main() -> None:
    parent = os.getppid()
    try:
        server = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        sys.exit(f"cannot start {sys.argv[1]}: {error.strerror}")

    def check(*_: object) -> None:
        if os.getppid() != parent:
            os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the server gets it too, and may want to clean up
    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS, _CHECK_SECONDS)
    os.waitpid(server, 0)
    os.killpg(0, signal.SIGKILL)
