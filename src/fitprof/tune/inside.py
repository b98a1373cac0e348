"""A trial, as each of its Python processes sees it."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from fitprof.helpers import is_alive
from fitprof.muting import mute_trackers
from fitprof.record.storage import write_atomically
from fitprof.tune import protocol
from fitprof.tune.files.inside import WriteGuard, rename_by_copying
from fitprof.tune.protocol import Failure, Measurement, TrialConfig

_BEAT_S = 0.5
_POLL_S = 0.02


class RunningTrial:
    """The trial that this process belongs to: its settings, its heartbeat and its result."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.scratch, self.turn = folder, folder / protocol.SCRATCH, 0
        config = protocol.receive(folder / protocol.config_file(), TrialConfig)
        assert config is not None
        self.config, self._beaten_at = config, 0.0
        self._guard = WriteGuard(config.began, str(self.scratch), self._about_to_change)

    def confine(self) -> None:
        (self.folder / protocol.ATTACHED).write_bytes(b"")
        if (marker := self.config.overlay_marker) is None:
            self._guard.install()
        elif os.path.exists(marker):
            rename_by_copying()
        else:  # as under srun, whose daemon starts the processes
            self.fail(Failure("the command starts Python outside it", outside_overlay=True))
        mute_trackers(str(self.scratch))

    def _about_to_change(self, path: str) -> NoReturn:
        self.fail(Failure(f"it was about to change {path}", "changes files"))

    def training_begins(self) -> None:
        self._guard.training = True
        if not (file := self.folder / protocol.TRAINING).exists():
            write_atomically(file, str(time.time()).encode())

    def age_s(self) -> float:
        return time.time() - (self.folder / protocol.config_file(self.turn)).stat().st_mtime

    def heartbeat(self, now: float) -> None:
        if now - self._beaten_at > _BEAT_S:
            self._beaten_at = now
            (self.folder / protocol.HEARTBEAT).write_bytes(b".")
            self._die_if_orphaned()

    def report(self, measurement: Measurement | None) -> None:
        """Only rank 0 has one. Returns only if the process gets another turn."""
        self._send(protocol.measurement_file(self.turn), measurement)
        self.config = self._wait(protocol.config_file(self.turn + 1))
        self.turn += 1

    def fail(self, failure: Failure) -> NoReturn:
        self._send(protocol.FAILURE, failure)
        self.wait_to_be_ended()

    def wait_to_be_ended(self) -> NoReturn:
        while True:
            self._wait(protocol.config_file(-1))

    def _send(self, file: str, message: Struct | None) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if message is not None:
            protocol.send(self.folder / file, message)

    def _wait(self, file: str) -> TrialConfig:
        """Else the process is killed here, so that no later line or exit handler runs."""
        while True:
            with suppress(BaseException):  # what a signal's handler raises
                if config := protocol.receive(self.folder / file, TrialConfig):
                    return config
                threading.Event().wait(_POLL_S)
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
