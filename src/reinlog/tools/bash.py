"""The `Bash` tool."""

import asyncio
import copy
import os
from math import ceil
from typing import Annotated, Self

from msgspec import Struct
from pydantic import Field

from reinlog.checks import convert_setting
from reinlog.errors import ConfigError, ToolError
from reinlog.events import Json
from reinlog.policy.host_commands import DIAGNOSTICS
from reinlog.policy.jail.kernel import Confinement
from reinlog.policy.jail.supervisor import CANNOT_CONFINE, Job, Stage
from reinlog.policy.processes import Spawner
from reinlog.policy.routing import Route, Router
from reinlog.policy.sandbox import SYSTEM_PATH, Sandbox
from reinlog.policy.shell import LONGEST_COMMAND, render
from reinlog.policy.workspace import Workspace
from reinlog.settings import Settings
from reinlog.tools.context import AnyContext, Scratch
from reinlog.tools.definition import Assessment, Tool

_LONGEST_SECONDS = 600
_SSH_FAILED = 255
_SSH_OPTIONS = {
    "BatchMode": "yes",
    "ConnectTimeout": "15",
    "ServerAliveInterval": "15",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "LogLevel": "ERROR",
}
_NEVER_CONNECTED = (
    b"ssh: connect to host",
    b"ssh: Could not resolve",
    b"Permission denied (",
    b"Host key verification",
)


class SandboxSettings(Struct, forbid_unknown_fields=True):
    readable: list[str] = []
    write_workspace: bool = False
    trust_git_history: bool = False


class SshSettings(Struct, forbid_unknown_fields=True):
    hosts: list[str] = []
    config: str | None = None


class Bash(Tool[..., object]):
    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        options: SandboxSettings = convert_setting("sandbox", settings.sandbox or {}, SandboxSettings)
        self._ssh: SshSettings = convert_setting("ssh", settings.ssh or {}, SshSettings)
        self._workspace = workspace
        self._only_reads = not options.write_workspace and set(settings.host_commands) <= {DIAGNOSTICS}
        options.readable = [*options.readable, *map(os.path.abspath, settings.skills)]  # for their scripts
        self.sandbox = Sandbox(
            workspace, options.readable, options.write_workspace, trusts_git=options.trust_git_history
        )
        self._router = Router(self.sandbox, settings.host_commands, self._ssh.hosts, options.readable)
        self._spawner = Spawner()
        if not settings.host_commands and (self._ssh.hosts or not self.sandbox.version):
            cause = (
                "ssh runs only host_commands"
                if self._ssh.hosts
                else "there is no sandbox here (Linux 5.13+ with Landlock)"
            )
            raise ConfigError(f'Bash: {cause}. Set host_commands, such as ["preset:diagnostics"].')
        super().__init__(self._run, name="Bash", description=self._describe(options), timeout=_LONGEST_SECONDS + 30)
        if not self._ssh.hosts:
            del self.spec["input_schema"]["properties"]["host"]

    def _describe(self, options: SandboxSettings) -> str:
        parts = ["Run a bash command in the workspace. Each call starts afresh."]
        if self.sandbox.version:
            writable = "$TMPDIR and the workspace" if options.write_workspace else "$TMPDIR"
            parts.append(
                f"It runs in a sandbox with no network. It can read {', '.join(['system folders', *options.readable])} "
                f"and the workspace, and write only in {writable}."
            )
        if commands := self._router.commands.summary:
            parts.append(
                "It runs on the real host only if it is made of these commands, in literal words (no variables or "
                f"globs), joined by | && || or ;: {commands}."
            )
        if self._ssh.hosts:
            hosts = (
                self._ssh.hosts
                if len(self._ssh.hosts) <= 20
                else [*self._ssh.hosts[:5], "and others that the task names"]
            )
            parts.append(f"To run those on another machine, set host instead of using ssh: {', '.join(hosts)}.")
        return " ".join(parts)

    def assess(self, arguments: Json) -> Assessment:
        route = self._router.route(arguments["command"], arguments["host"])
        is_stoppable = route.read_only or route.where != "remote"
        is_refused, is_local = route.where == "refused", route.where == "sandbox" and not route.read_only
        return Assessment("none" if route.read_only else "once", route.reason, is_refused, is_stoppable, local=is_local)

    @property
    def only_reads(self) -> bool:
        return self._only_reads

    def within(self, workspace: Workspace) -> Self:
        moved = copy.copy(self)
        moved._workspace, moved.sandbox, moved.function = workspace, self.sandbox.within(workspace), moved._run
        moved._router = self._router.within(moved.sandbox)
        return moved

    async def start(self) -> None:
        """Find out whether this machine allows the private view that a writable workspace works best with."""
        if self.sandbox.has_mounts and self.sandbox.version:
            scratch, output = Scratch(), bytearray()
            await self._spawner.run(await self._job("true", None, Route("sandbox", ""), 0, scratch), output)
            await scratch.remove()
            self.sandbox.has_mounts = CANNOT_CONFINE.encode() not in output

    async def close(self) -> None:
        self._spawner.close()

    async def _run(
        self,
        context: AnyContext,
        command: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=LONGEST_COMMAND)],
        timeout: Annotated[int, Field(gt=0, description="In milliseconds, at most 600000.")] = 120_000,
        host: str | None = None,
        description: str = "",
    ) -> str:
        route, seconds = self._router.route(command, host), min(max(timeout / 1000, 1), _LONGEST_SECONDS)
        if route.where == "refused":  # the disk has changed since the call was admitted
            raise ToolError(route.reason)
        job = await self._job(command, host, route, seconds, context.scratch)
        context.output.clear()
        try:
            async with asyncio.timeout(seconds):
                status = await self._spawner.run(job, context.output)
        except TimeoutError:
            status = None
        output = context.output.decode(errors="replace").rstrip("\n")
        is_lost = route.where == "remote" and status in (None, _SSH_FAILED)
        if is_lost and not route.read_only and not any(sign in context.output for sign in _NEVER_CONNECTED):
            raise ConnectionError(f"ssh did not report how the command ended. Output so far: {output}")
        hint = route.hint
        if route.where == "sandbox" and "git" in command and "not a git repository" in output:
            hint = hint or self.sandbox.histories.why_hidden
        if status == 0:
            return f"{output}\n[{hint}]".lstrip() if hint else output
        if status == 1 and not output and not hint:
            return "(no output, exit code 1)"  # how grep and test say no
        ending = (
            f"Timed out after {seconds:g} seconds"
            if status is None
            else f"Exit code {status if status > 0 else 128 - status}"
        )
        raise ToolError(f"{output}\n[{ending}.{hint and ' ' + hint}]".lstrip())

    async def _job(self, command: str, host: str | None, route: Route, seconds: float, scratch: Scratch) -> Job:
        environment = {"LANG": "C.UTF-8", "TERM": "dumb", "PAGER": "cat", "PATH": SYSTEM_PATH}
        inherited, script = ["TZ"], b""
        if route.where == "sandbox":
            pipelines = [(";", [Stage(argv=["bash", "--norc", "-c", "--", command], redirects=[], confined=True)])]
            environment["HOME"] = scratch.path
        elif host:
            # Sent to sh's input, so that no login shell reads it. `timeout` ends it even if the connection is lost.
            script = (
                f"{{ {render(route.script, ['timeout', '-k', '1', str(ceil(seconds) + 1)])}; }} </dev/null\n".encode()
            )
            pipelines = [(";", [Stage(argv=self._ssh_argv(host), redirects=[], confined=False)])]
            inherited += ["HOME", "SSH_AUTH_SOCK"]
        else:
            confined = iter(bool(self.sandbox.version) and not permit.needs_host for permit in route.permits)
            pipelines = [
                (
                    operator,
                    [Stage(argv=part.argv, redirects=part.redirects, confined=next(confined)) for part in pipeline],
                )
                for operator, pipeline in route.script
            ]
            inherited += ["HOME"]
        if route.where != "sandbox":
            # Not a folder that a tool could have put a program in.
            own = [
                folder for folder in os.get_exec_path() if os.path.isabs(folder) and not self._workspace.holds(folder)
            ]
            environment["PATH"] = os.pathsep.join([*own, SYSTEM_PATH])
        environment |= {name: os.environ[name] for name in inherited if name in os.environ}
        confinement: Confinement | None = None
        if any(stage["confined"] for _, stages in pipelines for stage in stages):
            environment["TMPDIR"] = scratch.path
            confinement = await asyncio.to_thread(self.sandbox.confinement, scratch.path)
        folder = str(self._workspace.root)
        return Job(pipelines=pipelines, folder=folder, environment=environment, input=script, confinement=confinement)

    def _ssh_argv(self, host: str) -> list[str]:
        config = ["-F", os.path.expanduser(self._ssh.config)] if self._ssh.config else []
        return ["ssh", "-T", *config, *(f"-o{name}={value}" for name, value in _SSH_OPTIONS.items()), "--", host, "sh"]
