"""Runs the user's command as a trial, or gives its process another turn, and tells how it ended."""

import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fitprof import host, muting
from fitprof.analysis.units import seconds
from fitprof.helpers import is_alive
from fitprof.record.redact import redact_text
from fitprof.record.storage import InputError
from fitprof.record.tuning import Ending
from fitprof.tune import process_tree, protocol
from fitprof.tune.files.protection import Protection, listed
from fitprof.tune.protocol import Failure, Measurement, TrialConfig

LOG = "output.log"
_POLL_S = 0.05
_LAST_LINES = 15
_LEAST_FREE_BYTES = 512 << 20
_HUNG_AFTER_S = 8.0
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_NOT_INSTALLED = (
    "the command runs a Python in which fitprof is not installed, so it would have run the real "
    "training. It was stopped. Install fitprof in the environment that the script uses"
)


class Overrides(NamedTuple):
    """Changes that are made from outside the script."""

    arguments: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()


@dataclass
class TrialResult:
    """How one run of the command ended."""

    status: Ending
    reason: str | None = None
    measurement: Measurement | None = None
    wall_s: float = 0.0
    folder: Path = Path()
    last_lines: list[str] = field(default_factory=list)
    changed_files: list[str] = field(default_factory=list)


@dataclass
class _Process:
    """The command, while it runs."""

    popen: "subprocess.Popen[bytes]"
    folder: Path
    turn: int = 0
    measured: bool = False


class Runner:
    """Runs trials of one command, one at a time. Each process has a numbered folder."""

    def __init__(
        self, command: Sequence[str], folder: Path, files: Protection, stop: threading.Event
    ) -> None:
        if shutil.which(command[0]) is None:
            raise InputError(f"cannot run {command[0]}: there is no such program")
        self._command, self._folder, self._files, self._stop = list(command), folder, files, stop
        self._least_free = min(_LEAST_FREE_BYTES, host.free_memory_bytes() // 4)
        self._process: _Process | None = None
        self._set_ups = 0  # that have got to the training

    def __call__(
        self, number: int, config: TrialConfig, overrides: Overrides, limit_s: float, left_s: float
    ) -> TrialResult:
        """A trial that outlasts `limit_s` has lost. One that outlasts `left_s` has no result."""
        began = time.monotonic()
        while True:
            process = (
                self._turn(config) if config.in_turn else self._start(number, config, overrides)
            )
            attempt = self._await(process, time.monotonic() + limit_s, began + left_s)
            if not self._prepare_retry(process, attempt):
                break
        if attempt.status == "crashed" and self._set_ups and not self._has_trained(process):
            attempt.reason = f"{attempt.reason}{self._files.leftovers()}"
        if changed := self._files.changed():
            self.close()
            attempt = TrialResult("changes files", f"{listed(changed)} changed while it ran")
            attempt.changed_files = changed
        attempt.wall_s, attempt.folder = time.monotonic() - began, process.folder
        return attempt

    def _await(self, process: _Process, too_slow: float, deadline: float) -> TrialResult:
        attempt = None
        try:
            while not (attempt := self._look(process, too_slow, deadline)):
                time.sleep(_POLL_S)
            process.measured |= attempt.measurement is not None
        finally:
            if not (attempt and attempt.measurement and attempt.measurement.stays):
                self.close()
        attempt.last_lines = _last_lines(process.folder / LOG)
        if attempt.measurement or attempt.reason:
            return attempt
        return _exited(attempt, process.popen.returncode)

    def _has_trained(self, process: _Process) -> bool:
        return (process.folder / protocol.TRAINING).exists()

    def _prepare_retry(self, process: _Process, attempt: TrialResult) -> bool:
        """Where it is not the script that failed, but what the trial gave it."""
        failure = protocol.receive(process.folder / protocol.FAILURE, Failure)
        if failure and failure.outside_overlay:
            self._files.give_up_overlay(failure.reason)
            return True
        if self._has_trained(process):
            self._set_ups += not process.turn
            return False
        # Only the first set-up's files are kept, so the second one shows whether they disturb.
        return attempt.status == "crashed" and self._set_ups == 1 and self._files.forget_downloads()

    def close(self) -> None:
        """Ends the process, if one is waiting for a turn."""
        if process := self._process:
            self._process, training = None, process.folder / protocol.TRAINING
            process_tree.end(process.popen.pid, process.folder)
            process.popen.wait()
            shutil.rmtree(process.folder / protocol.SCRATCH, ignore_errors=True)
            self._files.discard(float(training.read_text()) if process.measured else None)

    def _order(self, process_folder: Path, turn: int, config: TrialConfig) -> None:
        config.supervisor, config.began = os.getpid(), self._files.began
        config.overlay_marker = self._files.marker
        protocol.send(process_folder / protocol.config_file(turn), config)

    def _turn(self, config: TrialConfig) -> _Process:
        assert self._process is not None
        self._process.turn += 1
        self._order(self._process.folder, self._process.turn, config)
        return self._process

    def _start(self, number: int, config: TrialConfig, overrides: Overrides) -> _Process:
        self.close()  # it holds the device's memory
        shutil.rmtree(folder := self._folder / f"{number:02}", ignore_errors=True)
        (folder / protocol.SCRATCH).mkdir(parents=True)
        self._order(folder, 0, config)
        # FITPROF has Python call fitprof as it starts; as 0, it attaches no profiler.
        ours = {"FITPROF": "0", protocol.VARIABLE: str(folder), "PYTHONUNBUFFERED": "1"}
        with (folder / LOG).open("wb") as log:
            try:
                popen = subprocess.Popen(
                    self._files.around([*self._command, *overrides.arguments], folder),
                    env=os.environ | muting.OFFLINE_VARIABLES | dict(overrides.variables) | ours,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise InputError(f"cannot run {self._command[0]}: {error.strerror}") from None
        self._process = _Process(popen, folder)
        return self._process

    def _look(self, process: _Process, too_slow: float, deadline: float) -> TrialResult | None:
        # Not waited for, the process keeps its id, so that no other can be taken for it.
        exited, folder = not is_alive(process.popen.pid), process.folder
        if figures := protocol.receive(
            folder / protocol.measurement_file(process.turn), Measurement
        ):
            return TrialResult("measured", None, figures)
        if failure := protocol.receive(folder / protocol.FAILURE, Failure):
            return TrialResult(failure.status, failure.reason)
        if exited:
            return TrialResult("crashed")
        # On a busy machine, Python attaches and loads torch while the processes are being listed.
        attached = (folder / protocol.ATTACHED).exists
        if (
            not attached()
            and process_tree.has_loaded_torch(process.popen.pid, folder)
            and not attached()
        ):
            raise InputError(_NOT_INSTALLED)
        if host.free_memory_bytes() < self._least_free:
            return TrialResult(
                "out of memory", "it was stopped because the machine ran out of memory"
            )
        if self._files.fills_the_disk():
            return TrialResult("crashed", "it was stopped before its writes filled the disk")
        if self._stop.is_set():
            return TrialResult("cut short", "it was interrupted")
        if time.monotonic() > min(too_slow, deadline):
            return _overdue(folder, process.turn, too_slow <= deadline)
        return None


def _overdue(folder: Path, turn: int, lost: bool) -> TrialResult:
    beat = folder / protocol.HEARTBEAT
    if not lost:
        when = "" if beat.exists() else " before the training began"
        return TrialResult("cut short", f"the budget ran out{when}")
    signs = (beat, folder / protocol.config_file(turn))
    silent_s = time.time() - max(each.stat().st_mtime for each in signs if each.exists())
    if silent_s > _HUNG_AFTER_S:
        return TrialResult("hung", f"it made no progress for {seconds(silent_s)}")
    return TrialResult("too slow", "it took several times as long as the baseline, and was stopped")


def _exited(attempt: TrialResult, code: int) -> TrialResult:
    if code in (-9, 128 + 9):
        attempt.status, attempt.reason = "out of memory", "it was killed, as when memory runs out"
    elif code < 0:
        attempt.reason = f"it was ended by signal {-code} ({signal.strsignal(-code)})"
    elif code:
        last = f": {attempt.last_lines[-1][:200]}" if attempt.last_lines else ""
        attempt.reason = f"it exited with code {code}{last}"
    else:
        attempt.reason = "it ended without training"
    return attempt


def _last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 16)))
        text = _COLOURS.sub("", file.read().decode(errors="replace"))
    # A progress bar draws over itself.
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return [redact_text(line[:500]) for line in list(filter(None, lines))[-_LAST_LINES:]]
