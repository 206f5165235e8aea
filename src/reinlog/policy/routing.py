"""Where a Bash command runs: in the sandbox, on this host, on another, or nowhere."""

import copy
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from reinlog.policy.exposure import is_within
from reinlog.policy.globs import PathTest
from reinlog.policy.host_commands import HostCommands, NotPermitted, Permit, is_named_host
from reinlog.policy.sandbox import Sandbox
from reinlog.policy.shell import NotSimple, Script, parse_simple
from reinlog.policy.workspace import has_private_name


class Route(NamedTuple):
    where: Literal["sandbox", "host", "remote", "refused"]
    reason: str
    read_only: bool = True
    script: Script = []  # noqa: RUF012 - never changed
    permits: list[Permit] = []  # noqa: RUF012 - one for each command of the script
    hint: str = ""  # why a command that looks meant for the host was sandboxed


class Router:
    def __init__(self, sandbox: Sandbox, entries: Sequence[str], hosts: Sequence[str], readable: Sequence[str]) -> None:
        self._sandbox, self._hosts, self._readable = sandbox, hosts, [os.path.normpath(path) for path in readable]
        self.commands = HostCommands(entries, hosts)
        self._last: tuple[str, str | None, Route] | None = None

    def within(self, sandbox: Sandbox) -> "Router":
        moved = copy.copy(self)
        moved._sandbox, moved._last = sandbox, None
        return moved

    def route(self, command: str, host: str | None) -> Route:
        # One call asks several times. Without a sandbox the answer depends on the disk, so it is never kept.
        if not (last := self._last) or last[:2] != (command, host) or not (host or self._sandbox.version):
            self._last = last = command, host, self._route(command, host)
        return last[2]

    def _route(self, command: str, host: str | None) -> Route:
        sandbox = self._sandbox
        if host and not is_named_host(host, self._hosts):
            return Route("refused", f"{host!r} is not one of the named hosts: {', '.join(self._hosts[:20]) or 'none'}.")
        is_sandboxed = bool(sandbox.version) and not host
        in_sandbox = Route("sandbox", "runs in the sandbox", not sandbox.writes)
        programs = self.commands.programs
        if is_sandboxed and not any(program in command for program in programs):
            return in_sandbox
        # Parts that do not need the host are sandboxed one by one, and the sandbox decides what they can read.
        can_read = self._can_read_remotely if host else (lambda _: True) if is_sandboxed else sandbox.can_read
        try:
            script = parse_simple(command)
            permits = self._permit(script, can_read, has_private_name if host else sandbox.is_hidden)
        except (NotSimple, NotPermitted) as problem:
            why = f"every part must be one of the host commands, and {problem}"
            if is_sandboxed:
                is_meant_for_host = not programs.isdisjoint(command.replace("(", " ").split())
                hint = f"This ran in the sandbox. To run on the host, {why}."
                return in_sandbox._replace(hint=hint * is_meant_for_host)
            return Route("refused", f"{'On another host' if host else 'This machine has no sandbox, so'} {why}.")
        if is_sandboxed and not any(permit.needs_host for permit in permits):
            return in_sandbox
        entries = ", ".join(dict.fromkeys(permit.entry for permit in permits))
        reason = f"runs on {host or 'the host'} by host_commands: {entries}"
        return Route("remote" if host else "host", reason, all(permit.read_only for permit in permits), script, permits)

    def _permit(self, script: Script, can_read: PathTest, is_hidden: PathTest) -> list[Permit]:
        return [
            self.commands.permit(command, pipeline[index - 1] if index else None, can_read, is_hidden)
            for _, pipeline in script
            for index, command in enumerate(pipeline)
        ]

    def _can_read_remotely(self, path: str) -> bool:
        return (
            ".." not in path.split("/")
            and not has_private_name(path)
            and any(is_within(path, r) for r in self._readable)
        )
