"""Cuts a new child off from what it shares with its parent: descriptors and shared memory."""

import builtins
import ctypes
import errno
import gc
import io
import mmap
import os
import signal
import stat
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fitprof.estimator.isolation import seccomp

_LARGEST_COPIED_MAPPING = 1 << 20
_ORDINARY_MEMORY = ("/dev/shm/", "/dev/zero", "/memfd:")  # reading a device's memory has effects
_MAP_FIXED = 0x10
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom", "/dev/random")
_REACHES_OUT = {
    "subprocess.Popen": "starts a process",
    "os.system": "starts a process",
    "os.fork": "starts a process",
    "os.kill": "sends a signal",
}


class ReachesOut(BaseException):
    """The child tried to use something outside itself. No retry loop catches this."""


class Mapping(NamedTuple):
    """One stretch of a process's address space."""

    start: int
    size: int
    permissions: str
    path: str


def mappings() -> Iterator[Mapping]:
    """This process's memory map."""
    with open("/proc/self/maps", errors="replace") as file:
        lines = file.readlines()
    for line in lines:
        addresses, permissions, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        yield Mapping(start, end - start, permissions, "".join(path).strip())


def confine(parent: int, null: int, answers: int) -> None:
    """`null` is /dev/null, and `answers` the one descriptor that stays. Raises if it cannot."""
    with suppress(PermissionError):
        os.kill(os.getpid(), 0)
        raise OSError(errno.ENOSYS, "this system has no seccomp filters")
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(seccomp.PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    libc.prctl(seccomp.PR_SET_DUMPABLE, 0, 0, 0, 0)  # a core dump is a file, too
    libc.prctl(seccomp.PR_SET_THP_DISABLE, 1, 0, 0, 0)  # so that page faults measure its memory
    if os.getppid() != parent:
        raise ProcessLookupError("the training process has ended")
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {null, answers}:
        _replace_descriptor(descriptor, null)
    for mapping in mappings():
        if mapping.permissions[1::2] == "ws":
            _unshare(libc, mapping)
    gc.freeze()  # collecting the parent's objects would copy their pages
    gc.enable()
    _discard_output(null)
    sys.addaudithook(_audit)


def _replace_descriptor(descriptor: int, null: int) -> None:
    """A file that is only read is opened again, with a position of its own."""
    import fcntl

    try:
        flags, mode = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor).st_mode
    except OSError:  # the listing's own descriptor
        return
    own = null
    if stat.S_ISREG(mode) and flags & os.O_ACCMODE == os.O_RDONLY:
        with suppress(OSError):
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor)
    if own != null:
        os.close(own)


def _unshare(libc: ctypes.CDLL, mapping: Mapping) -> None:
    """Counters and locks become private copies. A write to anything else kills the child."""
    start, size = ctypes.c_void_p(mapping.start), ctypes.c_size_t(mapping.size)
    if libc.mprotect(start, size, mmap.PROT_READ):
        raise OSError(ctypes.get_errno(), "shared memory cannot be made read-only")
    if mapping.size <= _LARGEST_COPIED_MAPPING and mapping.path.startswith(_ORDINARY_MEMORY):
        content = ctypes.string_at(start, mapping.size)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        libc.mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
        ctypes.memmove(start, content, mapping.size)


def _discard_output(null: int) -> None:
    """The filter would refuse these writes. Discarding them lets a step that logs go on."""
    plain_open = builtins.open

    def discarding_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not isinstance(file, int) and set(mode) & set("wax")
        return plain_open(os.dup(null) if writes else file, mode, *args, **kwargs)

    builtins.open = io.open = discarding_open
    sys.stdout = sys.stderr = plain_open(null, "w", errors="replace", closefd=False)
    warnings.simplefilter("ignore")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Names what the filter would refuse, and refuses reading that takes data from others."""
    if event in _REACHES_OUT:
        raise ReachesOut(_REACHES_OUT[event])
    if event in ("socket.getaddrinfo", "socket.connect"):
        raise ReachesOut("uses the network")
    if event == "open" and not isinstance(args[0], int):
        with suppress(OSError, ValueError):
            mode = os.stat(args[0]).st_mode
            plain = stat.S_ISREG(mode) or stat.S_ISDIR(mode)
            if not plain and os.path.realpath(os.fsdecode(args[0])) not in _HARMLESS_DEVICES:
                raise ReachesOut("reads from a pipe or a device")
