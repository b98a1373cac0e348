"""Runs the user's command once as a trial, and tells how it ended."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from shutil import rmtree
from typing import NamedTuple

import msgspec

from fitprof import host, muting
from fitprof.analysis.units import seconds
from fitprof.helpers import is_alive
from fitprof.record.redact import redact_text
from fitprof.record.storage import InputError
from fitprof.record.tuning import Ending
from fitprof.tune import process_tree, protocol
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


class Runner:
    """Runs trials of one command, one at a time, each in a numbered folder."""

    def __init__(self, command: Sequence[str], folder: Path, stop: threading.Event) -> None:
        self._command, self._folder, self._stop = list(command), folder, stop
        self._least_free = min(_LEAST_FREE_BYTES, host.free_memory_bytes() // 4)
        (folder / protocol.CREATED).mkdir(parents=True)

    def __call__(
        self, number: int, config: TrialConfig, overrides: Overrides, limit_s: float, left_s: float
    ) -> TrialResult:
        """A trial that outlasts `limit_s` has lost. One that outlasts `left_s` has no result."""
        folder, began = self._folder / f"{number:02}", time.monotonic()
        (folder / protocol.SCRATCH).mkdir(parents=True)
        config.supervisor = os.getpid()
        protocol.send(folder / protocol.CONFIG, config)
        process = self._start(folder, overrides)
        try:
            while not (attempt := self._look(process, folder, began + limit_s, began + left_s)):
                time.sleep(_POLL_S)
        finally:
            process_tree.end(process.pid, folder)
            code = process.wait()
            rmtree(folder / protocol.SCRATCH, ignore_errors=True)
        attempt.wall_s, attempt.folder = time.monotonic() - began, folder
        attempt.last_lines = _last_lines(folder / LOG)
        return attempt if attempt.measurement or attempt.reason else _exited(attempt, code)

    def _start(self, folder: Path, overrides: Overrides) -> "subprocess.Popen[bytes]":
        # FITPROF has Python call fitprof as it starts; as 0, it attaches no profiler.
        ours = {"FITPROF": "0", protocol.VARIABLE: str(folder), "PYTHONUNBUFFERED": "1"}
        with (folder / LOG).open("wb") as log:
            try:
                return subprocess.Popen(
                    [*self._command, *overrides.arguments],
                    env=os.environ | muting.OFFLINE_VARIABLES | dict(overrides.variables) | ours,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise InputError(f"cannot run {self._command[0]}: {error.strerror}") from None

    def _look(
        self, process: "subprocess.Popen[bytes]", folder: Path, too_slow: float, deadline: float
    ) -> TrialResult | None:
        # Not waited for, the process keeps its id, so that no other can be taken for it.
        exited = not is_alive(process.pid)
        if (file := folder / protocol.MEASUREMENT).exists():
            return TrialResult(
                "measured", None, msgspec.json.decode(file.read_bytes(), type=Measurement)
            )
        if (file := folder / protocol.FAILURE).exists():
            failure = msgspec.json.decode(file.read_bytes(), type=Failure)
            return TrialResult(
                "out of memory" if failure.out_of_memory else "crashed", failure.reason
            )
        if exited:
            return TrialResult("crashed")
        attached = (folder / protocol.ATTACHED).exists()
        if not attached and process_tree.has_loaded_torch(process.pid, folder):
            raise InputError(_NOT_INSTALLED)
        if host.free_memory_bytes() < self._least_free:
            return TrialResult(
                "out of memory", "it was stopped because the machine ran out of memory"
            )
        if self._stop.is_set():
            return TrialResult("cut short", "it was interrupted")
        if time.monotonic() > min(too_slow, deadline):
            return _overdue(folder, too_slow <= deadline)
        return None


def _overdue(folder: Path, lost: bool) -> TrialResult:
    beat = folder / protocol.HEARTBEAT
    if not lost:
        when = "" if beat.exists() else " before Trainer.fit was called"
        return TrialResult("cut short", f"the budget ran out{when}")
    silent_s = time.time() - (beat if beat.exists() else folder / protocol.CONFIG).stat().st_mtime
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
        attempt.reason = "it ended without calling a Lightning Trainer's fit"
    return attempt


def _last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 16)))
        text = _COLOURS.sub("", file.read().decode(errors="replace"))
    # A progress bar draws over itself.
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return [redact_text(line[:500]) for line in list(filter(None, lines))[-_LAST_LINES:]]
