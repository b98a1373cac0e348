"""The host's memory and disk: what is free, and what this process's heap holds."""

import ctypes
import errno
import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fitprof import cgroups

_MOST_OF_FREE_DISK = 0.05
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_peaks_around_own_use = (0, 0)


def process_space() -> str:
    """A name for where process ids mean the same. Hosts and containers may share a folder."""
    space = ""
    with suppress(OSError):
        space = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{platform.node()} {space}".encode()).hexdigest()[:8]


def total_memory_bytes() -> int:
    return min([int(psutil.virtual_memory().total), *(most for most, _ in cgroups.memory())])


def free_memory_bytes() -> int:
    left = (max(0, most - used) for most, used in cgroups.memory())
    return min([int(psutil.virtual_memory().available), *left])


def _max_rss_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def peak_rss_bytes() -> int:
    """The process's peak so far. The system cannot reset it, so `own_memory` hides lower ones."""
    (before, after), peak = _peaks_around_own_use, _max_rss_bytes()
    return before if peak == after else peak


@contextmanager
def own_memory() -> Iterator[None]:
    """What the block takes is left out of the process's peak, and then given back."""
    global _peaks_around_own_use
    before = peak_rss_bytes()
    try:
        yield
    finally:
        trim_heap()
        _peaks_around_own_use = (before, _max_rss_bytes())


def require_room(folder: Path, size: float) -> None:
    """Raises unless that many bytes are a small part of the free disk. The rest is the user's."""
    free = shutil.disk_usage(folder).free
    if size > _MOST_OF_FREE_DISK * free:
        raise OSError(errno.ENOSPC, "the disk is nearly full, and fitprof leaves the rest to you")


class _Mallinfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        ("before", ctypes.c_size_t * 7),
        ("uordblks", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def heap_bytes() -> int | None:
    """What is allocated in all but the largest blocks. None without glibc 2.33 or later."""
    mallinfo = getattr(_libc, "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _Mallinfo
    return int(mallinfo().uordblks)


def trim_heap() -> None:
    """Gives freed memory back to the system, which glibc does not do by itself."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)
