"""Prints each change once, when its cause is known."""

import time
from itertools import pairwise

from fitprof.allowance import Allowance
from fitprof.analysis.findings.changes import sentence
from fitprof.notifier import Notifier
from fitprof.record.parts import Record

_AT_ONCE, _THEN_EVERY_S = 10, 600.0
_OTHER_RANKS_S = 5.0  # in which their causes arrive


class ChangeLog:
    """For rank 0's training thread."""

    def __init__(self, notifier: Notifier, world_size: int) -> None:
        self._notifier, self._wait_s = notifier, _OTHER_RANKS_S * (world_size > 1)
        self._allowance = Allowance(_AT_ONCE, _THEN_EVERY_S)
        self._counted, self._told_step = 0, 0
        self._due_at: float | None = None

    def due(self, changes: int, sampling: bool) -> bool:
        """`changes` is how many have been found so far."""
        if changes > self._counted or (sampling and self._due_at is not None):
            self._counted, self._due_at = changes, time.monotonic() + self._wait_s
        return self._due_at is not None and not sampling and time.monotonic() >= self._due_at

    def tell(self, record: Record) -> bool:
        """Returns whether it has printed any. The report has those that it leaves out."""
        self._due_at, told = None, False
        for before, after in pairwise(record.stretches):
            if after.step > self._told_step and self._allowance.take(time.monotonic()):
                lasts = after is record.stretches[-1]
                self._notifier.alert(
                    f"fitprof: {sentence(before, after, record.setup.world_size, lasts)}"
                )
                told = True
            self._told_step = max(self._told_step, after.step)
        return told
