"""Finds and ends the processes of one trial: its ranks, its workers, and what they detached."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fitprof.helpers import is_alive
from fitprof.tune.protocol import VARIABLE

# These free shared memory once the others are gone, and then end by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_CLEANING_S = 1.0
_DYING_S = 10.0


def members(root: int, folder: Path) -> list[psutil.Process]:
    """`root` leads a session of its own, and has not been waited for."""
    found: set[psutil.Process] = set()
    with suppress(psutil.Error):
        leader = psutil.Process(root)
        found |= {leader, *leader.children(recursive=True)}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            same_session = hasattr(os, "getsid") and os.getsid(process.pid) == root
            if same_session or process.environ().get(VARIABLE) == str(folder):
                found.add(process)
    return list(filter(is_alive, found))


def end(root: int, folder: Path) -> None:
    """All are stopped before one is killed, so that no rank gets to react to another's death."""
    stopped: set[psutil.Process] = set()
    while fresh := [p for p in members(root, folder) if p not in stopped and not _cleans(p)]:
        stopped.update(fresh)
        _each(fresh, "suspend")
    _each(list(stopped), "kill")
    _wait(list(stopped), _DYING_S)
    _wait(cleaners := members(root, folder), _CLEANING_S)
    _each(cleaners, "kill")
    _wait(cleaners, _DYING_S)


def has_loaded_torch(root: int, folder: Path) -> bool:
    for process in members(root, folder):
        with suppress(psutil.Error, OSError, AttributeError):  # macOS shows no maps
            if any("libtorch" in each.path for each in process.memory_maps()):
                return True
    return False


def _cleans(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(name in " ".join(process.cmdline()) for name in _CLEANERS)
    return False


def _each(processes: list[psutil.Process], action: str) -> None:
    for process in processes:
        with suppress(psutil.Error):
            getattr(process, action)()


def _wait(processes: list[psutil.Process], most_s: float) -> None:
    deadline = time.monotonic() + most_s
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
