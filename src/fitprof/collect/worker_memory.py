"""The memory that a loader's workers do not share with the training process."""

import multiprocessing
import time
from contextlib import suppress

import psutil

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.step import Step

_LEAST_INTERVAL_S = 0.2
_MOST_OF_THE_TIME = 0.005  # a reading walks each worker's page tables
_MOST_POINTS = 32


class WorkerMemoryCollector(Collector):
    """Keeps the workers' peak, and the course of the one that has grown most."""

    part, kind = "measuring the workers' memory", "memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._due_at, self._peak, self._began = 0.0, 0, time.monotonic()
        self._courses: dict[int, list[tuple[int, int]]] = {}
        self._steepest: list[tuple[int, int]] = []

    def steps_timed(self, steps: list[Step]) -> None:
        if not (steps and self.run.setup.num_workers) or (now := time.monotonic()) < self._due_at:
            return
        courses, total = {}, 0
        for child in multiprocessing.active_children():
            with suppress(psutil.Error):
                if child.daemon and child.pid:
                    total += (own := psutil.Process(child.pid).memory_full_info().uss)
                    course = [*self._courses.get(child.pid, ()), (steps[-1].index, own)]
                    courses[child.pid] = course[::2] if len(course) > _MOST_POINTS else course
        self._courses, self._peak = courses, max(self._peak, total)
        self._steepest = max([self._steepest, *courses.values()], key=_growth)
        # Often at first, since a short run has no later chance.
        affordable_s = min((time.monotonic() - now) / _MOST_OF_THE_TIME, (now - self._began) / 10)
        self._due_at = now + max(_LEAST_INTERVAL_S, affordable_s, (now - self._began) / 100)

    def result(self) -> Measurements:
        return Measurements(workers_peak_bytes=self._peak or None, worker_course=self._steepest)


def _growth(course: list[tuple[int, int]]) -> int:
    return course[-1][1] - course[0][1] if course else 0
