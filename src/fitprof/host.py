"""The host's memory and disk: what is free, and what this process's heap holds."""

import ctypes
import errno
import shutil
import sys
from pathlib import Path

import psutil

from fitprof import cgroups

_MOST_OF_FREE_DISK = 0.05
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def total_memory_bytes() -> int:
    return min([int(psutil.virtual_memory().total), *(most for most, _ in cgroups.memory())])


def free_memory_bytes() -> int:
    left = (max(0, most - used) for most, used in cgroups.memory())
    return min([int(psutil.virtual_memory().available), *left])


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
