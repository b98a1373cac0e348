"""Cuts a new child off from what it shares with its parent: descriptors and shared memory."""

import builtins
import ctypes
import gc
import io
import mmap
import os
import signal
import stat
import struct
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from fitprof.estimator.isolation import seccomp

_LARGEST_COPIED_MAPPING = 1 << 20
_ORDINARY_MEMORY = ("/dev/shm/", "/dev/zero", "/memfd:")  # reading a device's memory has effects
_MAP_FIXED = 0x10
_MOST_LATE_DESCRIPTORS = 1024  # a new one takes the lowest number that is free
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom", "/dev/random")
_DENIED_EVENTS = {
    "subprocess.Popen": "starts a process",
    "os.system": "starts a process",
    "os.fork": "starts a process",
    "os.kill": "sends a signal",
}


class AccessDenied(BaseException):
    """The child tried to use something outside itself. No retry loop catches this."""


class Mapping(NamedTuple):
    """One region of a process's address space."""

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


class Confinement:
    """The child's confinement, prepared before the fork. Only the `answers` pipe stays open."""

    def __init__(self, architecture: seccomp.Architecture, null: int, answers: int) -> None:
        self._parent, self._null, self._answers = os.getpid(), null, answers
        self._filter = ctypes.create_string_buffer(seccomp.program(architecture))
        self._descriptors = {*map(int, os.listdir("/proc/self/fd"))}
        self._readers = {number: at for number in self._descriptors if (at := _reading_at(number))}
        self._shared = [mapping for mapping in mappings() if mapping.permissions[1::2] == "ws"]

    def cuts(self, libc: ctypes.PyDLL) -> Iterator[Callable[[], object]]:
        """The calls in C that come before anything else in the child. A -1 is a failure."""
        program = struct.pack("HP", len(self._filter) // 8, ctypes.addressof(self._filter))
        zero, as_filter = ctypes.c_long(0), ctypes.c_long(2)
        for option, value in (
            (seccomp.PR_SET_PDEATHSIG, signal.SIGKILL),
            (seccomp.PR_SET_DUMPABLE, 0),  # a core dump is a file, too
            (seccomp.PR_SET_NO_NEW_PRIVS, 1),
        ):
            yield partial(libc.prctl, option, ctypes.c_long(value), zero, zero, zero)
        yield partial(libc.prctl, seccomp.PR_SET_SECCOMP, as_filter, program, zero, zero)
        kept = {self._null, self._answers}
        yield from (partial(libc.dup2, self._null, number) for number in self._descriptors - kept)
        # Other threads may open descriptors and drop mappings until the fork, so these may fail.
        late = {*range(max(self._descriptors) + _MOST_LATE_DESCRIPTORS)} - self._descriptors
        yield partial(list, map(libc.close, late))
        starts = [ctypes.c_void_p(mapping.start) for mapping in self._shared]
        sizes = [ctypes.c_size_t(mapping.size) for mapping in self._shared]
        yield partial(list, map(libc.mprotect, starts, sizes, repeat(mmap.PROT_READ)))
        # A fork handler that raises would be reported, also to a notebook.
        yield partial(setattr, sys, "unraisablehook", id)

    def complete(self) -> None:
        """In the child, once Python runs. Gives back what is safe to have. Raises if it cannot."""
        libc = ctypes.CDLL(None, use_errno=True)
        libc.prctl(seccomp.PR_SET_THP_DISABLE, 1, 0, 0, 0)  # so that page faults measure its memory
        if os.getppid() != self._parent:
            raise ProcessLookupError("the training process has ended")
        for descriptor, (file, position) in self._readers.items():
            with suppress(OSError):  # it then reads as empty
                path = f"/proc/{self._parent}/fd/{descriptor}"
                if os.path.samestat(os.stat(path), file):
                    own = os.open(path, os.O_RDONLY)
                    os.lseek(own, position, os.SEEK_SET)
                    if own != descriptor:
                        os.dup2(own, descriptor)
                        os.close(own)
        protected = {(mapping.start, mapping.path) for mapping in self._shared}
        for mapping in mappings():
            if mapping.permissions[1::2] == "ws" or (mapping.start, mapping.path) in protected:
                _unshare(libc, mapping)
        gc.freeze()  # collecting the parent's objects would copy their pages
        gc.enable()
        _discard_output(self._null)
        sys.addaudithook(_audit)


def _reading_at(descriptor: int) -> tuple[os.stat_result, int] | None:
    """A file that is only read, and its position. The child opens it again."""
    import fcntl

    with suppress(OSError):  # such as the listing's own descriptor
        file, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if stat.S_ISREG(file.st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
            return file, os.lseek(descriptor, 0, os.SEEK_CUR)
    return None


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
    if event in _DENIED_EVENTS:
        raise AccessDenied(_DENIED_EVENTS[event])
    if event in ("socket.getaddrinfo", "socket.connect"):
        raise AccessDenied("uses the network")
    if event == "open" and not isinstance(args[0], int):
        with suppress(OSError, ValueError):
            mode = os.stat(args[0]).st_mode
            plain = stat.S_ISREG(mode) or stat.S_ISDIR(mode)
            if not plain and os.path.realpath(os.fsdecode(args[0])) not in _HARMLESS_DEVICES:
                raise AccessDenied("reads from a pipe or a device")
