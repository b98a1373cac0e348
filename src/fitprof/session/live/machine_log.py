"""Starts the reading of a rank's machine, and logs it as MLflow's system metrics."""

import time
from collections.abc import Callable
from pathlib import Path

from fitprof.collect.machine.means import Integrals, Reading, machine_use
from fitprof.collect.machine.reader import MachineReader
from fitprof.collect.run import RunInfo
from fitprof.collect.workers.link import WorkerLink
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.record.machine import MachineUse
from fitprof.record.notes import RoutineNote
from fitprof.tracking import system_metrics

_START_AFTER_S = 1.0  # on a CPU; a shorter run is not worth a process


class MachineLog:
    """`log` gets MLflow's gauges and their moment. Of the other ranks, only GPUs are read."""

    def __init__(
        self,
        run: RunInfo,
        notifier: Notifier,
        workers: WorkerLink,
        log: Callable[[dict[str, float], float], None],
    ) -> None:
        self.gpu_gauges: dict[str, float] = {}
        self._reader, self._notifier = MachineReader(run.device), notifier
        self._workers, self._log = workers, log
        self._guard = Guard("reading the machine", notifier, self._reader.close)
        self._wanted = self._reader.has_nvml or not run.rank
        self._start_at = time.monotonic() + _START_AFTER_S * (not self._reader.has_nvml)
        if run.device.type != "cpu" and not self._reader.has_nvml:
            self._not_read("fitprof reads only NVIDIA's")

    def integrals(self) -> Integrals | None:
        return self._reader.integrals if self._guard.on else None

    def use(self) -> MachineUse | None:
        return machine_use(None, self.integrals())

    def start_if_due(self, folder: Path | None) -> None:
        """On the training thread: a worker forked during another thread's `Popen` blocks it."""
        if self._wanted and time.monotonic() >= self._start_at:
            self._wanted = False
            self._guard(
                self._reader.start, folder, self._workers.folder, system_metrics.interval_s()
            )

    def poll(self, neighbours: dict[str, float]) -> None:
        """`neighbours` has the gauges of the job's other GPUs on this host."""
        self._take(self._guard(self._reader.poll) or [], neighbours)

    def finish(self, neighbours: dict[str, float]) -> None:
        self._take(self._guard(self._reader.last_readings) or [], neighbours)
        if self._reader.has_nvml and self._guard.on and self._reader.integrals is None:
            self._not_read("the run ended before the first reading")
        self.close()

    def close(self) -> None:
        self._reader.close()

    def _take(self, readings: list[Reading], neighbours: dict[str, float]) -> None:
        for reading in readings:
            if reading.problem:
                self._not_read(f"NVML says: {reading.problem}")
            if reading.host:
                self.gpu_gauges = reading.gpu
                self._log(reading.host | neighbours | reading.gpu, reading.at)

    def _not_read(self, why: str) -> None:
        text = f"The GPU's utilization, power and throttling are absent: {why}."
        self._notifier.note("run", RoutineNote(text))
