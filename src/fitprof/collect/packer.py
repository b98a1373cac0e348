"""Has exported traces compressed and analysed in another process, one at a time.

That process takes a core from the training, so the steps beside it are not clean. It starts after
a delay: a short run then keeps its clean steps, and does this work at its end.
"""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from fitprof.record.parts import Trace

_MODULE = "fitprof.analysis.traces.packing"
_DELAY_S = 5.0
_NICENESS = 10
_LEAST_WAIT_S = 20
_SLOWEST_BYTES_PER_S = 5e6


class Job(NamedTuple):
    raw: Path
    target: Path
    exported_at: float

    @property
    def result(self) -> Path:
        return self.raw.with_suffix(".result")


class Packer:
    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def busy(self) -> bool:
        return self._process is not None

    def poll(self) -> Iterator[Trace]:
        """Starts the next job, and gives the one that has ended. Never waits."""
        if (
            self._process is None
            and self.jobs
            and time.monotonic() > self.jobs[0].exported_at + _DELAY_S
        ):
            with suppress(OSError):  # the job is then done at the end
                self._process = self._launch(self.jobs[0])
        elif self._process is not None and self._process.poll() is not None:
            self._process = None
            yield self._collect(self.jobs.popleft())

    def drain(self) -> Iterator[Trace]:
        if self._process is not None:
            patience = _LEAST_WAIT_S + self.jobs[0].raw.stat().st_size / _SLOWEST_BYTES_PER_S
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            self._end_process()
        while self.jobs:
            yield self._collect(self.jobs.popleft())

    def abandon(self) -> None:
        self._end_process()
        while self.jobs:
            self._tidy(self.jobs.popleft())

    def _end_process(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    @staticmethod
    def _launch(job: Job) -> "subprocess.Popen[bytes]":
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        environment["OMP_NUM_THREADS"] = environment["OPENBLAS_NUM_THREADS"] = "1"
        process = subprocess.Popen(
            [sys.executable, "-m", _MODULE, str(job.raw), str(job.target), str(job.result)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the training, which then still wants this trace
        )
        with suppress(OSError, AttributeError):
            os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
        return process

    def _collect(self, job: Job) -> Trace:
        try:
            if not job.result.exists():  # not started, or failed: here its error can be seen
                from fitprof.analysis.traces.packing import pack

                pack(job.raw, job.target, job.result)
            return msgspec.json.decode(job.result.read_bytes(), type=Trace)
        finally:
            self._tidy(job)

    @staticmethod
    def _tidy(job: Job) -> None:
        for file in (job.raw, job.result):
            with suppress(OSError):
                file.unlink()
