"""Tells when steps stall or slow down after the sampled ones, whose lines then say too little."""

from collections import deque
from statistics import median

_STEPS = 6  # whose median is the pace
_STALL, _LEAST_STALL_NS = 3, 20e6
_SLOWER, _LEAST_SLOWER_NS = 1.25, 1e6
_MOST_TIMES = 3


class ChangeOfPace:
    """It tells that at most three times in a run."""

    def __init__(self) -> None:
        self.times_left = _MOST_TIMES
        self._recent: deque[float] = deque(maxlen=_STEPS)
        self._usual_ns = 0.0

    def shows_in(self, steps_ns: list[float]) -> bool:
        """Takes the next clean steps."""
        self._recent.extend(steps_ns)
        if len(self._recent) < _STEPS or not steps_ns:
            return False
        now_ns = median(self._recent)
        usual_ns = self._usual_ns = min(self._usual_ns or now_ns, now_ns)
        stalls = max(steps_ns) > max(_STALL * now_ns, now_ns + _LEAST_STALL_NS)
        if changed := stalls or now_ns > max(_SLOWER * usual_ns, usual_ns + _LEAST_SLOWER_NS):
            self._usual_ns, self.times_left = now_ns, self.times_left - 1
        return changed
