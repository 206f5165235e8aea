"""Starts commands on the agent's behalf, and sees to it that they end.

This is one small process that forks a supervisor for each job: forking the agent itself would be slow, unsafe
among its threads, and would copy its secrets. A job arrives as two descriptors, a socket and a pipe for output.
When the socket closes, through a timeout, a cancel or the agent's death, everything that the job started is killed.
"""

import marshal
import os
import select
import signal
import socket
from contextlib import suppress
from typing import NoReturn, TypedDict

from .broker import answer
from .kernel import Confinement, adopt_orphans, confine

CANNOT_CONFINE = "reinlog: the sandbox could not be set up"


class Stage(TypedDict):
    argv: list[str]
    redirects: list[str]
    confined: bool


class Job(TypedDict):
    pipelines: list[tuple[str, list[Stage]]]  # each with the operator before it
    folder: str
    environment: dict[str, str]
    input: bytes  # no more than a pipe holds
    confinement: Confinement | None


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors need no reaping
    agent = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(agent, 1, 2)[1]:
        if not os.fork():
            try:
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                _Supervisor(socket.socket(fileno=descriptors[0]), descriptors[1]).run()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


class _Supervisor:
    def __init__(self, control: socket.socket, output: int) -> None:
        self._control, self._output = control, output
        self._groups: list[int] = []
        with control.makefile("rb") as stream:
            self._job: Job = marshal.loads(stream.read(int.from_bytes(stream.read(4))))
        self._wakeups, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._handed, self._hand = socket.socketpair()  # each confined stage sends its listener through these
        self._events = select.poll()
        for source in (control, self._wakeups, self._handed):
            self._events.register(source, select.POLLIN)
        adopt_orphans()

    def run(self) -> None:
        status: int | None = 0
        for operator, stages in self._job["pipelines"]:
            if status is not None and operator != ("&&" if status else "||"):
                status = self._wait(self._start(stages))
        # A host command that finishes may have been meant to leave a daemon behind.
        if status is None or all(stage["confined"] for _, stages in self._job["pipelines"] for stage in stages):
            self._kill_everything()
        self._control.sendall(b"%d" % (-signal.SIGKILL if status is None else status))

    def _start(self, stages: list[Stage]) -> list[int]:
        reader, writer = os.pipe()
        os.write(writer, self._job["input"])
        os.close(writer)
        children = []
        for stage in stages:
            following, writer = (-1, os.dup(self._output)) if stage is stages[-1] else os.pipe()
            if not (child := os.fork()):
                self._become(stage, reader, writer)
            children.append(child)
            os.close(reader)
            os.close(writer)
            reader = following
        self._groups = children.copy()
        return children

    def _become(self, stage: Stage, reader: int, writer: int) -> NoReturn:
        problem, status = CANNOT_CONFINE, 126
        try:
            os.setpgid(0, 0)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a command would inherit that
                signal.signal(number, signal.SIG_DFL)
            for source, target in ((reader, 0), (writer, 1), (self._output, 2)):
                os.dup2(source, target)
            for redirect in stage["redirects"]:
                os.dup2(1 if redirect == "2>&1" else os.open(os.devnull, os.O_RDWR), int(redirect[0]))
            os.chdir(self._job["folder"])
            if stage["confined"]:
                assert self._job["confinement"]
                if listener := confine(self._job["confinement"]):
                    socket.send_fds(self._hand, [b"l"], [listener])
            os.closerange(3, 256)
            problem, status = stage["argv"][0], 127
            os.execvpe(stage["argv"][0], stage["argv"], self._job["environment"])
        except BaseException as error:
            os.write(2, f"{problem}: {getattr(error, 'strerror', error)}\n".encode(errors="replace"))
        finally:
            os._exit(status)

    def _wait(self, children: list[int]) -> int | None:
        """The last stage's exit status, or None if the agent has hung up."""
        statuses: dict[int, int] = {}
        while not statuses.keys() >= set(children):
            child, status = os.waitpid(-1, os.WNOHANG)
            if child:
                statuses[child] = os.waitstatus_to_exitcode(status)
            elif not self._attend():
                return None
        return statuses[children[-1]]

    def _attend(self) -> bool:
        """Wait for something to happen, and deal with it. False if the agent has hung up."""
        for source, event in self._events.poll():
            if source == self._control.fileno():
                return False
            if source == self._wakeups:
                os.read(source, 512)
            elif source == self._handed.fileno():
                self._events.register(socket.recv_fds(self._handed, 1, 1)[1][0], select.POLLIN)
            elif event & select.POLLIN:
                assert self._job["confinement"]
                answer(source, self._job["confinement"])
            else:  # all of its processes have ended
                self._events.unregister(source)
                os.close(source)
        return True

    def _kill_everything(self) -> None:
        groups = self._groups
        with suppress(ChildProcessError):
            while True:
                for group in groups:
                    with suppress(OSError):
                        os.killpg(group, signal.SIGKILL)
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
                # Those that left the group are our children by now, and so in turn will theirs be.
                groups = [group for group in map(_kill, _children()) if group and group != os.getpgrp()]
                select.select([], [], [], 0.001)


def _kill(child: int) -> int | None:
    with suppress(OSError):
        group = os.getpgid(child)
        os.kill(child, signal.SIGKILL)
        return group
    return None


def _children() -> list[int]:
    found = []
    with suppress(FileNotFoundError):
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
    return found
