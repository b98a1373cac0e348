"""Names a process, so that another can tell whether it still runs."""

import os
import platform
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

from fitprof import helpers, host


class Process(Struct):
    """A process on some host."""

    host: str
    pid: int
    space: str  # where that id means this process
    started_s: float  # after its host did

    @classmethod
    def here(cls) -> "Process":
        return cls(platform.node(), os.getpid(), _space(), _started_s(psutil.Process()))

    def runs(self) -> bool | None:
        """None if it is on another host, in another container, or hidden from this user."""
        if self.space != _space():
            return None
        with suppress(psutil.Error, ValueError, OverflowError):
            found = psutil.Process(self.pid)
            return helpers.is_alive(found) and abs(_started_s(found) - self.started_s) < 2
        return None if 0 < self.pid < 1 << 31 and psutil.pid_exists(self.pid) else False


def own_start() -> float:
    """When this process began. psutil takes Linux's time of booting in whole seconds."""
    if sys.platform != "linux":
        return psutil.Process().create_time()
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + _started_s(psutil.Process())


def _started_s(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _space() -> str:
    """Hosts may share a name."""
    with suppress(OSError):
        return host.process_space() + Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return host.process_space()
