"""Setting a file's mode or times on a confined command's behalf, where it may write.

Landlock does not govern these calls, so the filter stops each one and asks here. The call itself is never let through:
this opens the file, checks where that very file is, and changes it.
"""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress

from .kernel import Confinement, call

_RECEIVE, _SEND, _STILL_WAITS = 0xC0502100, 0xC0182101, 0x80082102
_QUESTION, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_CWD, _NO_FOLLOW, _LONGEST_PATH, _TWO_TIMES_BYTES = -100, 0x100, 4096, 32
# Which argument is the descriptor, the path, the mode or times, and the flags.
_ARGUMENTS = {
    "chmod": (None, 0, 1, None),
    "fchmod": (0, None, 1, None),
    "fchmodat": (0, 1, 2, None),
    "chown": (None, 0, None, None),
    "lchown": (None, 0, None, None),
    "fchown": (0, None, None, None),
    "fchownat": (0, 1, None, 4),
    "utimensat": (0, 1, 2, 3),
}


def answer(listener: int, confinement: Confinement) -> None:
    with suppress(OSError):  # the command was interrupted or killed meanwhile
        fcntl.ioctl(listener, _RECEIVE, question := bytearray(_QUESTION.size))
        ticket, process, _, number, _, _, *arguments = _QUESTION.unpack(question)
        name, problem = confinement["brokered"][number], 0
        descriptor, path, value, flags = (0 if index is None else arguments[index] for index in _ARGUMENTS[name])
        try:
            folder = _AT_CWD if _ARGUMENTS[name][0] is None else ctypes.c_int(descriptor).value
            target = _open(process, folder, path, follows=name != "lchown" and not flags & _NO_FOLLOW)
            try:
                fcntl.ioctl(listener, _STILL_WAITS, struct.pack("Q", ticket))  # else the id may be another's by now
                _change(name, f"/proc/self/fd/{target}", process, value, confinement)
            finally:
                os.close(target)
        except (OSError, OverflowError) as error:
            problem = getattr(error, "errno", None) or errno.EFAULT
        fcntl.ioctl(listener, _SEND, _ANSWER.pack(ticket, 0, -problem, 0))


def _read(process: int, address: int, size: int) -> bytes:
    with open(f"/proc/{process}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _open(process: int, folder: int, address: int, *, follows: bool) -> int:
    path = os.fsdecode(_read(process, address, _LONGEST_PATH).partition(b"\0")[0]) if address else ""
    start = f"/proc/{process}/cwd" if folder == _AT_CWD else f"/proc/{process}/fd/{folder}"
    if not path:
        return os.open(start, os.O_PATH)
    if path.startswith("/proc/self/"):  # how the C library changes a file without following a link
        path = path.replace("self", str(process), 1)
    return os.open(os.path.join(start, path), os.O_PATH | (0 if follows else os.O_NOFOLLOW))


def _change(name: str, handle: str, process: int, value: int, confinement: Confinement) -> None:
    place, file = os.readlink(handle), os.stat(handle)
    writable = tuple(f"{path}/" for path, access in confinement["grants"] if access == "write" and path != os.devnull)
    if not f"{place}/".startswith(writable) or file.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "")
    if file.st_nlink and not os.path.samestat(file, os.lstat(place)):  # the same path, in a container's view
        raise OSError(errno.EPERM, "")
    if name == "utimensat":
        times = _read(process, value, _TWO_TIMES_BYTES).ljust(_TWO_TIMES_BYTES, b"\0") if value else None
        call("utimensat", _AT_CWD, handle.encode(), times, 0)
    elif "chmod" in name:
        os.chmod(handle, value & 0o777)
    # A new owner is passed over: as root, tar and cp ask for one and give up if it is refused.
