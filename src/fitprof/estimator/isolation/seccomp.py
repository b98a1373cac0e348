"""The seccomp filter that lets a process compute and read files, and nothing else.

It lists what is allowed, so a system call that nobody thought of is refused.
"""

import errno
import os
import platform
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple


class Architecture(NamedTuple):
    """A processor family whose system calls are known."""

    column: int  # in the tables below
    audit_id: int


_ARCHITECTURES = {"x86_64": Architecture(0, 0xC000003E), "aarch64": Architecture(1, 0xC00000B7)}

# Each call's number on x86-64 and on ARM64. Writing is harmless, since the child's descriptors
# lead to /dev/null and it can open no others for writing.
_ALLOWED = """
    read 0 63  write 1 64  readv 19 65  writev 20 66  pread64 17 67  pwrite64 18 68  lseek 8 62
    close 3 57  dup 32 23  dup2 33 -  dup3 292 24  pipe 22 -  pipe2 293 59  fsync 74 82
    poll 7 -  ppoll 271 73  select 23 -  pselect6 270 72
    stat 4 -  fstat 5 80  lstat 6 -  newfstatat 262 79  statx 332 291  statfs 137 43
    fstatfs 138 44  access 21 -  faccessat 269 48  faccessat2 439 439  getdents64 217 61
    readlink 89 -  readlinkat 267 78  getcwd 79 17  chdir 80 49
    mmap 9 222  mprotect 10 226  munmap 11 215  mremap 25 216  madvise 28 233  brk 12 214
    rt_sigaction 13 134  rt_sigprocmask 14 135  rt_sigreturn 15 139  sigaltstack 131 132
    futex 202 98  set_robust_list 273 99  set_tid_address 218 96  rseq 334 293  arch_prctl 158 -
    sched_yield 24 124  sched_getaffinity 204 123  getcpu 309 168  restart_syscall 219 128
    nanosleep 35 101  clock_nanosleep 230 115  clock_gettime 228 113  clock_getres 229 114
    gettimeofday 96 169  time 201 -  times 100 153  getrusage 98 165  getrlimit 97 163
    getpid 39 172  gettid 186 178  getppid 110 173  getuid 102 174  geteuid 107 175
    getgid 104 176  getegid 108 177  uname 63 160  sysinfo 99 179  getrandom 318 278
    exit 60 93  exit_group 231 94
"""
CLONE = (56, 220)
_OPEN, _OPENAT, _CLONE3 = (2, None), (257, 56), (435, 435)
_FCNTL, _IOCTL, _PRCTL, _PRLIMIT = (72, 25), (16, 29), (157, 167), (302, 261)

_OPENS_TO_WRITE = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CLONE_THREAD = 0x10000
_OWN_DESCRIPTOR_COMMANDS = (0, 1, 2, 3, 1030)  # F_DUPFD, F_GETFD, F_SETFD, F_GETFL, F_DUPFD_CLOEXEC
_CLOSE_ON_EXEC_REQUESTS = (0x5450, 0x5451)
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_THP_DISABLE = 1, 4, 15, 41
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16


def architecture() -> Architecture | None:
    """None where this filter cannot be used."""
    usable = sys.platform == "linux" and sys.maxsize > 1 << 32
    return _ARCHITECTURES.get(platform.machine()) if usable else None


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


_ALLOWING = _instruction(_RETURN, _ALLOW)
_REFUSING = _instruction(_RETURN, _FAIL_WITH | errno.EPERM)


def _by_bits(argument: int, bits: int, if_any: bytes, if_none: bytes) -> list[bytes]:
    load = _instruction(_LOAD, _ARGUMENTS_AT + 8 * argument)
    return [load, _instruction(_IF_ANY_BIT, bits, 0, 1), if_any, if_none]


def _one_of(argument: int, values: tuple[int, ...]) -> list[bytes]:
    tests = [part for value in values for part in (_instruction(_IF_EQUAL, value, 0, 1), _ALLOWING)]
    return [_instruction(_LOAD, _ARGUMENTS_AT + 8 * argument), *tests, _REFUSING]


def _rules(column: int) -> Iterator[tuple[int | None, list[bytes]]]:
    for number in _ALLOWED.split()[1 + column :: 3]:
        yield (None if number == "-" else int(number)), [_ALLOWING]
    yield _OPEN[column], _by_bits(1, _OPENS_TO_WRITE, _REFUSING, _ALLOWING)
    yield _OPENAT[column], _by_bits(2, _OPENS_TO_WRITE, _REFUSING, _ALLOWING)
    yield CLONE[column], _by_bits(0, _CLONE_THREAD, _ALLOWING, _REFUSING)
    # A filter cannot see clone3's flags. With this answer, the C library turns to clone.
    yield _CLONE3[column], [_instruction(_RETURN, _FAIL_WITH | errno.ENOSYS)]
    yield _FCNTL[column], _one_of(1, _OWN_DESCRIPTOR_COMMANDS)
    yield _IOCTL[column], _one_of(1, _CLOSE_ON_EXEC_REQUESTS)
    options = (PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_THP_DISABLE)
    yield _PRCTL[column], _one_of(0, options)
    yield _PRLIMIT[column], _one_of(0, (0,))  # its own limits only


def program(architecture: Architecture) -> bytes:
    """The filter, as classic BPF."""
    code = [
        _instruction(_LOAD, _ARCHITECTURE_AT),
        _instruction(_IF_EQUAL, architecture.audit_id, 1, 0),
        _REFUSING,
        _instruction(_LOAD, _NUMBER_AT),
    ]
    for number, verdict in _rules(architecture.column):
        if number is not None:
            code += [_instruction(_IF_EQUAL, number, 0, len(verdict)), *verdict]
    return b"".join([*code, _REFUSING])
