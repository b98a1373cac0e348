"""The pauses of Python's garbage collector in clean steps."""

import gc
import time
from collections import deque
from functools import partial
from itertools import repeat
from typing import Any

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.step import Step
from fitprof.record.parts import Garbage

_MOST_WAITING = 1 << 14


def _callback(log: deque[Any]) -> Any:
    """For `gc.callbacks`. It runs no Python code, in which a Ctrl-C would be raised and lost.

    The collector calls it with "start" or "stop", and it reads the property of that name.
    """
    now = iter(time.perf_counter_ns, None)
    moments: Any = {"start": zip(now, iter(gc.get_count, None)), "stop": zip(now, repeat(()))}
    members = {
        name: property(partial(next, map(log.append, each))) for name, each in moments.items()
    }
    return partial(getattr, type("Collections", (), members)())


class GarbageCollector(Collector):
    """A collection counts as called if it began before the youngest generation was full."""

    part, kind = "timing garbage collection", "steps"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._log: deque[tuple[int, tuple[int, ...]]] = deque(maxlen=_MOST_WAITING)
        self._callback = _callback(self._log)
        self._steps, self._ns, self._called_ns, self._longest_ns = 0, 0, 0, 0
        gc.callbacks.append(self._callback)

    def detach(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def steps_timed(self, steps: list[Step]) -> None:
        log, full = self._log, gc.get_threshold()[0]
        self._steps += sum(step.clean for step in steps)
        for step in steps if log else ():
            while len(log) > 1 and log[0][0] < step.ended_ns:
                (began, counts), ended = log.popleft(), log[0][0]
                if counts and step.clean and began >= step.began_ns:
                    self._ns += ended - began
                    step.garbage_ns += ended - began
                    self._called_ns += (ended - began) * (counts[0] <= full or not gc.isenabled())
                    self._longest_ns = max(self._longest_ns, ended - began)

    def result(self) -> Measurements:
        if not self._steps:
            return Measurements()
        ms, called_ms = (ns / 1e6 / self._steps for ns in (self._ns, self._called_ns))
        longest_ms = self._longest_ns / 1e6
        return Measurements(garbage=Garbage(ms=ms, called_ms=called_ms, longest_ms=longest_ms))
