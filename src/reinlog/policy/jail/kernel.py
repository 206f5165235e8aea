"""Confining the calling process for good: Landlock for files, seccomp for the rest, and no privileges."""

import ctypes
import os
import resource
import stat
import struct
import sys
from contextlib import suppress
from typing import Literal, TypedDict

Access = Literal["list", "read", "write"]


class Mounts(TypedDict):
    """A private view in which everything else is read-only."""

    writable: list[str]
    read_only: list[str]
    masked: list[str]


class Confinement(TypedDict):
    landlock_version: int
    grants: list[tuple[str, Access]]
    mounts: Mounts | None
    seccomp: bytes
    brokered: dict[int, str]  # the calls that the filter asks about, by their numbers


_libc = ctypes.CDLL(None, use_errno=True)
# These numbers are the same on every architecture.
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE = (
    1 << n for n in (0, 1, 2, 3, 6, 11, 14)
)
_RIGHTS_IN_VERSION = {1: 13, 2: 14}
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_RIGHTS = {"list": _READ_DIR, "read": _EXECUTE | _READ_FILE | _READ_DIR, "write": ~(_MAKE_CHAR | _MAKE_BLOCK)}
SCOPED_SIGNALS_SINCE = 6
_SCOPE_SIGNALS_AND_SOCKETS = 3
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_READ_ONLY, _NO_DEVICES, _AT_CWD, _AT_RECURSIVE = 1, 4, -100, 0x8000
_SET_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 36, 38
_SECCOMP, _SET_FILTER, _NEW_LISTENER = {"x86_64": 317, "aarch64": 277}, 1, 8
_CAP_READ_ANY_FILE = 1 << 2
_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 1 << 30, resource.RLIMIT_DATA: 4 << 30}


def call(name: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(_libc, name)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")
    return result


def landlock_version() -> int:
    """0 where there is none."""
    with suppress(OSError):
        return call("syscall", _LANDLOCK_CREATE, None, 0, 1) if sys.platform == "linux" else 0
    return 0


def adopt_orphans() -> None:
    """Descendants that detach themselves become our children, where they can still be found."""
    if sys.platform == "linux":
        call("prctl", _SET_SUBREAPER, 1, 0, 0, 0)


def confine(confinement: Confinement) -> int | None:
    """Returns the descriptor on which the brokered calls arrive, if there is one."""
    for kind, most in _LIMITS.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    with suppress(OSError):  # short of memory, the kernel should kill this and not the host's services
        _write("/proc/self/oom_score_adj", "1000")
    is_root = os.geteuid() == 0
    if mounts := confinement["mounts"]:
        _enter_view(mounts)
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _restrict_files(confinement["landlock_version"], confinement["grants"])
    # Root keeps only its right to read other accounts' files, such as logs, within the granted paths.
    header, held = struct.pack("Ii", 0x20080522, 0), ctypes.create_string_buffer(24)
    _libc.capget(header, held)
    kept = struct.unpack_from("I", held)[0] & _CAP_READ_ANY_FILE if is_root else 0
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
    program = ctypes.create_string_buffer(confinement["seccomp"])
    described = struct.pack("HP", len(confinement["seccomp"]) // 8, ctypes.addressof(program))
    if confinement["brokered"]:
        with suppress(OSError):  # a container may hold the only listener that there can be; those calls then fail
            return call("syscall", _SECCOMP[os.uname().machine], _SET_FILTER, _NEW_LISTENER, described)
    call("syscall", _SECCOMP[os.uname().machine], _SET_FILTER, 0, described)
    return None


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def _restrict_files(version: int, grants: list[tuple[str, Access]]) -> None:
    handled = (1 << _RIGHTS_IN_VERSION.get(version, 15)) - 1
    scoped = version >= SCOPED_SIGNALS_SINCE
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNALS_AND_SOCKETS) if scoped else struct.pack("Q", handled)
    ruleset = call("syscall", _LANDLOCK_CREATE, attributes, len(attributes), 0)
    for path, access in grants:
        try:
            target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            continue  # gone since it was listed
        mode = os.fstat(target).st_mode
        rights = _RIGHTS[access] & (handled if stat.S_ISDIR(mode) else handled & _FILE_RIGHTS)
        if rights and not stat.S_ISLNK(mode):
            call("syscall", _LANDLOCK_ADD, ruleset, 1, struct.pack("=Qi", rights, target), 0)
        os.close(target)
    call("syscall", _LANDLOCK_RESTRICT, ruleset, 0)


def _enter_view(mounts: Mounts) -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_MOUNTS | _NEW_USER)
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{user} {user} 1")
        _write("/proc/self/gid_map", f"{group} {group} 1")
    call("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
    _set_attributes("/", _AT_RECURSIVE, add=_READ_ONLY)
    for path in mounts["writable"]:
        _bind(path, path)
        _set_attributes(path, 0, remove=_READ_ONLY)
    for path in mounts["read_only"]:
        _bind(path, path)
        _set_attributes(path, _AT_RECURSIVE, add=_READ_ONLY)
    for path in mounts["masked"]:
        with suppress(FileNotFoundError):
            if os.path.isdir(path):
                call("mount", b"tmpfs", os.fsencode(path), b"tmpfs", _READ_ONLY, b"mode=0")
            else:  # a device where none is allowed, so opening it is an error and not an empty file
                _bind("/dev/null", path)
                _set_attributes(path, 0, add=_READ_ONLY | _NO_DEVICES)
    os.chdir(os.getcwd())  # into the new view


def _bind(source: str, target: str) -> None:
    call("mount", os.fsencode(source), os.fsencode(target), None, _BIND | _RECURSIVE, None)


def _set_attributes(path: str, flags: int, *, add: int = 0, remove: int = 0) -> None:
    call("syscall", _MOUNT_SETATTR, _AT_CWD, os.fsencode(path), flags, struct.pack("4Q", add, remove, 0, 0), 32)
