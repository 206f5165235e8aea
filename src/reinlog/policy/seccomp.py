"""The system calls that reach outside a sandbox in ways that Landlock does not see, as a BPF program."""

import errno
import os
import struct
from functools import cache

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# Each is name=x86_64,aarch64.
_REFUSED = """socket=41,198 ptrace=101,117 process_vm_readv=310,270 process_vm_writev=311,271 add_key=248,217
request_key=249,218 keyctl=250,219 bpf=321,280 perf_event_open=298,241 unshare=272,97 setns=308,268 mount=165,40
umount2=166,39 pivot_root=155,41 open_by_handle_at=304,265 userfaultfd=323,282 fanotify_init=300,262 shmget=29,194
shmat=30,196 shmctl=31,195 semget=64,190 semop=65,193 semctl=66,191 semtimedop=220,192 msgget=68,186 msgsnd=69,189
msgrcv=70,188 msgctl=71,187 mq_open=240,180 mq_unlink=241,181 migrate_pages=256,238 move_pages=279,239
truncate=76,45"""
_ONLY_ON_ITSELF = """sched_setaffinity=203,122 sched_setscheduler=144,119 sched_setparam=142,118 sched_setattr=314,274
prlimit64=302,261"""
_SIGNALS = "kill=62,129 tkill=200,130 tgkill=234,131 rt_sigqueueinfo=129,138 rt_tgsigqueueinfo=297,240"
_OWNER_MODE_AND_TIMES = """chmod=90, fchmod=91,52 fchmodat=268,53 chown=92, fchown=93,55 lchown=94, fchownat=260,54
utimensat=280,88"""
_OLD_TIMES = "utime=132, utimes=235, futimesat=261,"
_ATTRIBUTES = """setxattr=188,5 lsetxattr=189,6 fsetxattr=190,7 removexattr=197,14 lremovexattr=198,15
fremovexattr=199,16"""
# From here on, calls have one number everywhere, and programs cope without them. So unknown ones are refused.
_FIRST_NEW = 424
_HARMLESS_NEW = {"pidfd_open": 434, "close_range": 436, "faccessat2": 439, "epoll_pwait2": 441, "futex_waitv": 449}
_HARMLESS_IOCTLS = {
    "TCGETS": 0x5401,
    "TIOCGWINSZ": 0x5413,
    "FIONREAD": 0x541B,
    "FIONBIO": 0x5421,
    "FIONCLEX": 0x5450,
    "FIOCLEX": 0x5451,
    "FS_IOC_GETFLAGS": 0x80086601,
}
_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE, _CLONE_NEWUSER, _SOCK_STREAM, _SOCK_SEQPACKET = 8, 15, 1024, 0x10000000, 1, 5
_NEW_LISTENER, _ALLOW, _ASK = 8, 0x7FFF0000, 0x7FC00000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06

Program = list[bytes]


def is_supported() -> bool:
    return os.uname().machine in _ARCHITECTURES and struct.calcsize("P") == 8


def _numbers(calls: str) -> dict[int, str]:
    column = _ARCHITECTURES[os.uname().machine][0]
    named = (call.split("=") for call in calls.split())
    return {int(number): name for name, numbers in named if (number := numbers.split(",")[column])}


@cache
def brokered_calls() -> dict[int, str]:
    return _numbers(_OWNER_MODE_AND_TIMES)


def _op(code: int, value: int, skip_unless: int = 0) -> Program:
    return [struct.pack("HBBI", code, 0, skip_unless, value)]


def _fail(number: int) -> Program:
    return _op(_RETURN, 0x50000 | number)


def _when(value: int, then: Program) -> Program:
    return _op(_IF_EQUAL, value, len(then)) + then


def _argument(
    index: int, values: list[int], then: Program, otherwise: Program, *, mask: int = 0, high: bool = False
) -> Program:
    load = _op(_LOAD, 16 + 8 * index + 4 * high) + (_op(_AND, mask) if mask else [])
    return load + [op for value in values for op in _when(value, then)] + otherwise


@cache
def build_filter(*, signals_are_scoped: bool, mounts_are_read_only: bool) -> bytes:
    allow, refuse = _op(_RETURN, _ALLOW), _fail(errno.EPERM)
    rules = {
        _REFUSED: refuse,
        _ONLY_ON_ITSELF: _argument(0, [0], allow, refuse),
        "setpriority=141,140": _argument(0, [os.PRIO_PROCESS], _argument(1, [0], allow, refuse), refuse),
        "ioprio_set=251,30": _argument(0, [1], _argument(1, [0], allow, refuse), refuse),
        # A datagram pair can send to any address.
        "socketpair=53,199": _argument(1, [_SOCK_STREAM, _SOCK_SEQPACKET], allow, refuse, mask=0xF),
        "clone=56,220": _argument(0, [0], allow, refuse, mask=_CLONE_NEWUSER),
        "ioctl=16,29": _argument(1, list(_HARMLESS_IOCTLS.values()), allow, _fail(errno.ENOTTY)),
        "fcntl=72,25": _argument(1, [_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE], refuse, allow),
        # With a listener of its own, a command could answer the questions that are meant for the broker.
        "seccomp=317,277": _argument(1, [0], allow, refuse, mask=_NEW_LISTENER),
        # Before Landlock 3, opening a file to read can truncate it.
        "open=2,": _argument(1, [os.O_TRUNC, os.O_TRUNC | 3], refuse, allow, mask=os.O_TRUNC | 3),
        "openat=257,56": _argument(2, [os.O_TRUNC, os.O_TRUNC | 3], refuse, allow, mask=os.O_TRUNC | 3),
    }
    if not signals_are_scoped:
        rules[_SIGNALS] = refuse
    if not mounts_are_read_only:
        rules[_OWNER_MODE_AND_TIMES] = _op(_RETURN, _ASK)  # a filter cannot tell the scratch folder from the rest
        rules[_OLD_TIMES] = refuse
        rules[_ATTRIBUTES] = _fail(errno.EOPNOTSUPP)  # so cp and tar do without them

    by_number = _op(_LOAD, 0)
    for calls, verdict in rules.items():
        for number in _numbers(calls):
            by_number += _when(number, verdict)
    for harmless in _HARMLESS_NEW.values():
        by_number += _when(harmless, allow)
    by_number += _op(_IF_AT_LEAST, _FIRST_NEW, 1) + _fail(errno.ENOSYS) + allow
    is_native = [struct.pack("HBBI", _IF_EQUAL, 1, 0, _ARCHITECTURES[os.uname().machine][1])]
    return b"".join(_op(_LOAD, 4) + is_native + _fail(errno.ENOSYS) + by_number)
