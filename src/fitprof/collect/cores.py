"""How much of the clean steps' time the training's threads waited for a core. It needs Linux."""

import math
import os
import threading
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import psutil

from fitprof import cgroups
from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.slots import VALIDATION
from fitprof.collect.steps.step import Step
from fitprof.record.notes import RoutineNote
from fitprof.record.parts import Cores

_DENSE_NS, _SPARSE_EVERY = 10e9, 50  # after that long, one lot of steps in so many is measured


class _Reading(NamedTuple):
    """The kernel's counters at one moment."""

    at_ns: int
    threads: dict[int, tuple[int, int]]  # each one's nanoseconds on a core, and waiting for one
    throttled_ns: int | None
    process_ns: int
    machine_ns: float | None  # in which anything ran on the cores that this process may use


def _read(cgroup_files: list[Path]) -> _Reading:
    threads = {}
    with suppress(OSError):
        for name in os.listdir("/proc/self/task"):
            with suppress(OSError, ValueError), FileIO(f"/proc/self/task/{name}/schedstat") as file:
                running, waiting, _ = map(int, file.read().split())
                threads[int(name)] = (running, waiting)
    throttled_ns = cgroups.throttled_ns(cgroup_files)
    return _Reading(time.monotonic_ns(), threads, throttled_ns, time.process_time_ns(), _busy_ns())


def _busy_ns() -> float | None:
    with suppress(OSError, AttributeError, IndexError):
        cores = psutil.cpu_times(percpu=True)
        ours = (cores[index] for index in os.sched_getaffinity(0))
        return float(1e9 * sum(core.user + core.nice + core.system for core in ours))
    return None


class CoreCollector(Collector):
    """Reads the counters before and after lots of steps that are all clean."""

    part, kind = "measuring the wait for a core", "steps"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._thread, self._lots = threading.get_native_id(), 0
        self._last: _Reading | None = None
        self._ns = self._running_ns = self._waiting_ns = 0
        self._throttled_ns: int | None = None  # without a cgroup that counts it
        self._foreign_ns: float | None = None
        self._available, self._cgroup_files = True, cgroups.cpu_statistics()

    def steps_timed(self, steps: list[Step]) -> None:
        if not (steps and self._available):
            return
        self._lots += 1
        earlier, wanted = self._last, self._ns < _DENSE_NS or self._lots % _SPARSE_EVERY == 0
        counts = earlier is not None and all(step.clean for step in steps)
        now = _read(self._cgroup_files) if wanted or counts else None
        self._last = now if wanted else None
        self._available = now is None or self._thread in now.threads
        if counts and earlier and now and self._available:
            both = earlier.threads.keys() & now.threads.keys()
            self._ns += now.at_ns - earlier.at_ns
            self._running_ns += now.threads[self._thread][0] - earlier.threads[self._thread][0]
            self._waiting_ns += sum(now.threads[t][1] - earlier.threads[t][1] for t in both)
            if now.throttled_ns is not None and earlier.throttled_ns is not None:
                held_ns = now.throttled_ns - earlier.throttled_ns
                self._throttled_ns = (self._throttled_ns or 0) + held_ns
            if now.machine_ns is not None and earlier.machine_ns is not None:
                foreign_ns = now.machine_ns - earlier.machine_ns - self._own_ns(earlier, now)
                self._foreign_ns = (self._foreign_ns or 0.0) + foreign_ns

    def _own_ns(self, earlier: _Reading, now: _Reading) -> float:
        """The most that this job can have used, with its workers and the ranks on these cores."""
        setup = self.run.setup
        ranks = min(
            setup.world_size, math.ceil(len(os.sched_getaffinity(0)) / (setup.cpu_cores or 1))
        )
        ranks = setup.world_size if setup.cpu_cores == 1 else ranks  # they may outnumber the cores
        workers_ns = (setup.num_workers or 0) * (now.at_ns - earlier.at_ns)
        return ranks * (now.process_ns - earlier.process_ns + workers_ns)

    def between_steps(self, stretch: str, hook: str) -> None:
        if stretch is VALIDATION:
            self._last = None

    def result(self) -> Measurements:
        cores = None
        if self._ns:
            cores = Cores(
                busy_share=min(1.0, self._running_ns / self._ns),
                waiting_threads=self._waiting_ns / self._ns,
                throttled_cores=self._throttled_ns and self._throttled_ns / self._ns,
                foreign_cores=self._foreign_ns and max(0.0, self._foreign_ns / self._ns),
            )
        note = RoutineNote("The wait for a core is not measured: that needs Linux's schedstat.")
        return Measurements(cores=cores, notes=[] if self._available else [note])
