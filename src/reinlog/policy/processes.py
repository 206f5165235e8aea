"""The agent's end of the supervisor: running a job and collecting its output."""

import asyncio
import marshal
import os
import socket
import subprocess
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from reinlog.errors import ToolError
from reinlog.policy.jail import helper_command
from reinlog.policy.jail.supervisor import Job

MAX_OUTPUT_BYTES = 20 << 20
_KILL_SECONDS = 2  # a process stuck in the kernel cannot be waited for


class Spawner:
    """The helper process, started on first use and again if it has died. It exits when we do."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._link: socket.socket | None = None
        self.close: Callable[[], object] = lambda: None

    def _hand_over(self, descriptors: list[int]) -> None:
        with self._lock:
            if self._link:
                with suppress(OSError):
                    socket.send_fds(self._link, [b"j"], descriptors)
                    return
            self.close()
            self._link, theirs = socket.socketpair()
            with theirs:
                command, quiet = helper_command("supervisor"), subprocess.DEVNULL
                process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=quiet,
                    stderr=quiet,
                    cwd="/",
                    env=_HELPER_ENVIRONMENT,
                    start_new_session=True,
                )
            self.close = weakref.finalize(self, _stop, self._link, process)
            socket.send_fds(self._link, [b"j"], descriptors)

    async def run(self, job: Job, output: bytearray) -> int:
        """The exit status. Output is added as it comes, so the caller has it also after a timeout or cancel."""
        loop = asyncio.get_running_loop()
        control, theirs = socket.socketpair()
        control.setblocking(False)
        reader, writer = os.pipe()
        os.set_blocking(reader, False)

        def drain() -> None:
            with suppress(BlockingIOError):
                while len(output) < MAX_OUTPUT_BYTES and (chunk := os.read(reader, 1 << 16)):
                    output.extend(chunk)
                loop.remove_reader(reader)
                if len(output) >= MAX_OUTPUT_BYTES:
                    hang_up()

        def hang_up() -> None:
            with suppress(OSError):
                control.shutdown(socket.SHUT_WR)

        try:
            with theirs, open(writer, "wb"):
                self._hand_over([theirs.fileno(), writer])
            loop.add_reader(reader, drain)
            encoded = marshal.dumps(dict(job))
            await loop.sock_sendall(control, len(encoded).to_bytes(4) + encoded)
            status = await loop.sock_recv(control, 16)
        except asyncio.CancelledError:
            hang_up()
            with suppress(OSError):
                await asyncio.wait_for(loop.sock_recv(control, 16), _KILL_SECONDS)
            raise
        finally:
            # Not until the pipe closes: a background child may hold it open.
            drain()
            loop.remove_reader(reader)
            os.close(reader)
            control.close()
        if not status:
            raise ConnectionResetError("the command's supervisor died")
        if len(output) >= MAX_OUTPUT_BYTES:
            raise ToolError(
                f"{output.decode(errors='replace')}\n[Stopped after {MAX_OUTPUT_BYTES >> 20} MB of output.]"
            )
        return int(status)


# Some builds of Python find their own library only through this variable.
_HELPER_ENVIRONMENT = {"LC_ALL": "C.UTF-8"} | {
    name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ
}


def _stop(link: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    link.close()
    process.kill()
    process.wait()
