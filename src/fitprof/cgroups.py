"""The limits that Linux's control groups set this process, as a container or SLURM does.

A limit may be on the process's own group or on any above it. Both versions of cgroup are read.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MOUNT, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"
# The limit, the use, and its reclaimable part, under cgroup 2 and cgroup 1.
_MEMORY = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _groups(controller: str) -> list[Path]:
    """The process's own and those above it. A container may have its own mounted as the top."""
    own = {"": "/", controller: "/"}  # by the folder of the hierarchy, of which cgroup 2 has one
    with suppress(OSError, ValueError):
        for line in Path(_MEMBERSHIP).read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= {name: path for name in controllers.split(",") if name in own}
    paths = [(top, PurePosixPath(path.lstrip("/"))) for top, path in own.items()]
    return [
        Path(_MOUNT, top, group)
        for top, path in paths
        if ".." not in path.parts  # it lies outside what is mounted
        for group in (path, *path.parents)
    ]


def _figure(file: Path, name: str) -> int:
    figures = file.read_text().split()
    return int(figures[figures.index(name) + 1])


def memory() -> Iterator[tuple[int, int]]:
    """The limit and the use, in bytes, of each group that has a limit."""
    for group in _groups("memory"):
        for limit, use, cache in _MEMORY:
            with suppress(OSError, ValueError):
                most, used = (int((group / name).read_text()) for name in (limit, use))
                with suppress(OSError, ValueError):  # gVisor has no such file
                    used -= _figure(group / "memory.stat", cache)
                yield most, used


def quotas() -> Iterator[float]:
    """The cores' worth of time that each group with a quota may use."""
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota / period


def cpu_statistics() -> list[Path]:
    return [file for group in _groups("cpu") if os.path.exists(file := group / "cpu.stat")]


def throttled_ns(statistics: list[Path]) -> int | None:
    """How long quotas have held the groups' processes back, summed over the cores."""
    counts = []
    for file in statistics:
        for name, ns in (("throttled_usec", 1000), ("throttled_time", 1)):
            with suppress(OSError, ValueError):
                counts.append(ns * _figure(file, name))
    return sum(counts) if counts else None
