"""Without an overlay: which of the user's files have changed since before the first trial."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from fitprof.tune.files.folders import Walk, named_by

_WALK_S = 2.0


def _state(found: os.stat_result) -> tuple[int, ...]:
    # A folder's times move with each new entry, and an empty file's each time that it locks.
    if stat.S_ISDIR(found.st_mode) or not found.st_size:
        return (found.st_mode,)
    return found.st_mode, found.st_size, found.st_mtime_ns, found.st_ino


def _own_output() -> set[int]:
    """The files that tune's own lines go to, by a redirection or through `tee`."""
    found = set()
    with suppress(OSError):
        found |= {os.fstat(descriptor).st_ino for descriptor in (1, 2)}
    with suppress(psutil.Error, OSError, AttributeError):
        for process in psutil.Process(os.getppid()).children():
            if os.getpgid(process.pid) == os.getpgrp() and process.pid != os.getpid():
                found |= {os.stat(file.path).st_ino for file in process.open_files()}
    return found


class Comparison:
    """The files in the working folder, and in those that the command names."""

    def __init__(self, command: Sequence[str], skipped: Path) -> None:
        self.roots, self._skipped, own = named_by(command), skipped, _own_output()
        walk = Walk(self.roots, skipped, _WALK_S)
        self._seen = dict(walk)
        self._before = {
            p: _state(found) for p, found in self._seen.items() if found.st_ino not in own
        }
        self.complete = walk.complete
        self.files = sum(not stat.S_ISDIR(state[0]) for state in self._before.values())

    def changed(self) -> list[str]:
        """Those that were written to, replaced or removed."""
        return [path for path, before in self._before.items() if _now(path) != before]

    def new_files(self) -> list[str]:
        walk = Walk(self.roots, self._skipped, _WALK_S) if self.complete else ()
        return [p for p, found in walk if p not in self._seen and not stat.S_ISDIR(found.st_mode)]


def _now(path: str) -> tuple[int, ...] | None:
    with suppress(OSError):
        return _state(os.lstat(path))
    return None
