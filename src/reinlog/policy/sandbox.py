"""What a sandboxed command can reach."""

import copy
import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from reinlog.errors import ConfigError
from reinlog.policy import seccomp
from reinlog.policy.exposure import Finder, grant_around, is_within, parents_below
from reinlog.policy.history import Histories
from reinlog.policy.jail.kernel import SCOPED_SIGNALS_SINCE, Access, Confinement, Mounts, landlock_version
from reinlog.policy.workspace import Workspace

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include")
_SYSTEM = [f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in _PROGRAM_FOLDERS] + ["/proc", "/sys"]
_DEVICES: list[tuple[str, Access]] = [
    ("/dev/null", "write"),
    *((f"/dev/{n}", "read") for n in ("zero", "random", "urandom")),
]


def _is_not_public(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return not entry.stat(follow_symlinks=False).st_mode & stat.S_IROTH
    return False


class Sandbox:
    def __init__(
        self, workspace: Workspace, readable: Sequence[str], write_workspace: bool, *, trusts_git: bool = False
    ) -> None:
        self._workspace, self.writes, self._trusts_git = workspace, write_workspace, trusts_git
        self.histories = Histories(workspace)
        self.version = landlock_version() if seccomp.is_supported() else 0
        # Only for a writable workspace: in a private view, df and ls would report wrong mounts and owners.
        self.has_mounts = write_workspace
        if not all(map(os.path.isabs, readable)):
            raise ConfigError("sandbox: readable paths must be absolute.")
        self._readable = [os.path.realpath(path) for path in readable]
        self._system = sorted({os.path.realpath(path) for path in _SYSTEM if os.path.exists(path)})
        self._private = Finder(lambda entry: workspace.is_unlisted(entry.path))
        # Root must not see the keys and passwords in /etc either.
        self._private_in_etc = Finder(lambda entry: _is_not_public(entry) or workspace.is_unlisted(entry.path))

    def within(self, workspace: Workspace) -> "Sandbox":
        moved = copy.copy(self)
        moved._workspace, moved._private = workspace, Finder(lambda entry: workspace.is_unlisted(entry.path))
        moved.histories = Histories(workspace)
        return moved

    def can_read(self, path: str) -> bool:
        """For a command that runs where there is no sandbox to enforce it."""
        real = os.path.realpath(os.path.join(self._workspace.root, path))
        roots = [str(self._workspace.root), *self._readable]
        return any(is_within(real, root) for root in roots) and not self._workspace.is_unlisted(real)

    def is_hidden(self, path: str) -> bool:
        """Whether the sandbox would hide this, wherever its links lead."""
        real = os.path.realpath(os.path.join(self._workspace.root, path))
        return self._workspace.is_unlisted(real) or (real.startswith("/proc/") and real.endswith(("/environ", "/mem")))

    def confinement(self, scratch: str) -> Confinement:
        """This reads the disk, and is made anew for each command: a private file may have appeared."""
        workspace, top = self._workspace, str(self._workspace.root)
        roots = [root for root in (*self._readable, top) if not workspace.is_private(root)]
        found = [self._private.search(root) for root in roots]
        hidden = {path for one in found for path in one.hidden} | set(workspace.known_private())
        if not self._trusts_git:
            hidden |= self.histories.to_hide({path for one in found for path in one.repositories}, hidden)
        grants = [*_DEVICES, *grant_around("/etc", hidden | set(self._private_in_etc.search("/etc").hidden), "read")]
        for root in (*self._system, *roots):
            grants += grant_around(root, hidden, "read")
        grants.append((scratch, "write"))

        mounts = None
        protected = {path for path in workspace.protected if is_within(path, top) and os.path.exists(path)}
        if self.has_mounts:
            masked = sorted(path for path in hidden if is_within(path, top) and not is_within(scratch, path))
            # A mount point cannot be renamed, which would move what is under it out from its protection.
            pinned = sorted({top, *(parent for path in (*masked, *protected) for parent in parents_below(path, top))})
            mounts = Mounts(writable=[*pinned, scratch], read_only=sorted(protected), masked=masked)
            grants.append((top, "write"))
        elif self.writes:
            grants += grant_around(top, hidden | protected, "write")
        program = seccomp.build_filter(
            signals_are_scoped=self.version >= SCOPED_SIGNALS_SINCE, mounts_are_read_only=self.has_mounts
        )
        brokered = {} if self.has_mounts else seccomp.brokered_calls()
        return Confinement(
            landlock_version=self.version, grants=grants, mounts=mounts, seccomp=program, brokered=brokered
        )
