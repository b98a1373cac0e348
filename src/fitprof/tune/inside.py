"""A trial, as each of its Python processes sees it."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from fitprof.helpers import is_alive
from fitprof.imports import after_import
from fitprof.muting import mute_trackers
from fitprof.tune import protocol
from fitprof.tune.files import Overlay

_BEAT_S = 0.5


class RunningTrial:
    """The trial that this process belongs to: its settings, its heartbeat and its result."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.scratch = folder, folder / protocol.SCRATCH
        self.config = protocol.read_config(folder)
        self.overlay = Overlay(self.scratch, folder.parent / protocol.CREATED)
        self.places: dict[int, str] = {}  # where an object was made, by its id
        self._beaten_at = 0.0

    def confine(self) -> None:
        self.overlay.install()
        after_import("torch", partial(self.overlay.divert_saves, "save", "f"))
        saves = partial(self.overlay.divert_saves, "save_file", "filename")
        after_import("safetensors.torch", saves)
        mute_trackers(str(self.scratch))
        (self.folder / protocol.ATTACHED).write_bytes(b"")

    def age_s(self) -> float:
        return time.time() - (self.folder / protocol.CONFIG).stat().st_mtime

    def heartbeat(self, now: float) -> None:
        if now - self._beaten_at > _BEAT_S:
            self._beaten_at = now
            (self.folder / protocol.HEARTBEAT).write_bytes(b".")
            self._die_if_orphaned()

    def end(self, file: str, message: Struct | None) -> NoReturn:
        """Waits to be killed, so that no later line, `finally` or exit handler runs."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if message is not None:
            protocol.send(self.folder / file, message)
        while True:
            with suppress(BaseException):  # what a signal's handler raises
                threading.Event().wait(_BEAT_S)
                self._die_if_orphaned()

    def _die_if_orphaned(self) -> None:
        if is_alive(self.config.supervisor):
            return
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)  # the trial has a process group of its own
        os._exit(1)


@cache
def running_trial() -> RunningTrial:
    return RunningTrial(Path(os.environ[protocol.VARIABLE]))
