"""Notices when steps stay slower than this run's own baseline."""

from collections import deque
from statistics import median

_RECENT = 10
_BASELINE = 100


class SlowdownWatch:
    """Detects a lasting rise in step time. It compares medians, so that spikes do not count."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._early: list[float] = []
        self._baseline = 0.0
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._reported = 0.0  # the level that was last reported, until steps recover

    def add(self, step_ns: float) -> bool:
        """True once for each slowdown."""
        if len(self._early) >= _RECENT and step_ns <= self._factor * self._baseline:
            self._recent.append(step_ns)
            if self._reported and median(self._recent) <= self._factor * self._baseline:
                self._reported = 0.0
        elif len(self._early) >= _RECENT:
            self._recent.append(step_ns)
            level = median(self._recent)
            slow = level > self._factor * (self._reported or self._baseline)
            if slow and len(self._recent) == _RECENT:
                self._reported = level
                return True
            return False
        if len(self._early) < _BASELINE:
            self._early.append(step_ns)
            self._baseline = median(self._early)
        return False
