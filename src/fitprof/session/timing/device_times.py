"""Splits the device's time among a step's slots, with few marks.

A slot gets a mark at its end if it launches work, or if the host is slow in it. Any other slot
costs the device only the time that it is left idle. That follows from the host's time in the slot
and from how far the device runs behind, which the marks tell.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from fitprof.collect.steps.clock import DeviceClock, durations
from fitprof.collect.steps.slots import (
    BACKWARD,
    FORWARD,
    GRADIENT_WAIT,
    LOADER,
    OPTIMIZER,
    OTHER,
    PROFILER,
    TRANSFER,
)

_LAUNCHING = frozenset((TRANSFER, FORWARD, BACKWARD, GRADIENT_WAIT))
_LOOPS_OWN = frozenset((LOADER, OPTIMIZER, OTHER, PROFILER))
_SLOW_NS = 1e6
# These steps mark every slot, which shows the hooks that launch work. A prime meets every rhythm.
_FIRST_PROBES, _PROBE_EVERY = 4, 61
_LEAST_WORK_NS, _LEAST_WORK_SHARE = 1e5, 0.01
_MARKS_A_STEP, _MOST_SAVED = 7.5, 8  # what a step leaves of these goes to its hooks
_DRIFT = 1e-4  # of the two clocks, at most


class Visit(NamedTuple):
    """The end of a stay in a slot."""

    slot: str
    following: str
    host_ns: int
    mark: Any


class DeviceTimes:
    """Places the marks of each step, and reads the steps in order once the device has done them."""

    def __init__(self, clock: DeviceClock) -> None:
        self._clock = clock
        self._marked_at, self._probing, self._marks_left = 0, True, 0.0
        self._last_read: Visit | None = None
        self._lag_ns = 0.0  # of the device behind the host, at that visit
        self._worked: dict[tuple[str, str], int] = {}  # a bit for each of a slot's last readings

    def begin(self, index: int, now: int) -> list[Visit]:
        """A step that follows at once begins at the mark that ended the one before."""
        self._probing = index < _FIRST_PROBES or index % _PROBE_EVERY == 0
        self._marks_left = min(max(self._marks_left, 0), _MOST_SAVED) + _MARKS_A_STEP
        return [self.leave(PROFILER, "", now, ends_step=False)]

    def leave(self, slot: str, following: str, now: int, ends_step: bool) -> Visit:
        marked = (
            ends_step
            or self._probing
            or slot in _LAUNCHING
            or (slot is OPTIMIZER and following is OTHER)
            or now - self._marked_at >= _SLOW_NS
            or self._worked.get((slot, following), 0) > 0
            or (self._marks_left > _MARKS_A_STEP and slot not in _LOOPS_OWN)
        )
        if marked:
            self._marked_at, self._marks_left = now, self._marks_left - (not self._probing)
        return Visit(slot, following, now, self._clock.mark() if marked else None)

    def read(self, visits: list[Visit]) -> dict[str, float] | None:
        """Nanoseconds by slot: None while the device is at it, and empty if it cannot be told."""
        earlier = [self._last_read] if self._last_read else []
        if visits[-1].mark is None or (visits[0].mark is None and not earlier):
            self._last_read = None
            return {}
        marks = [visit.mark for visit in (*earlier, *visits) if visit.mark is not None]
        spans = durations(self._clock, marks) if self._clock.reached(marks[-1]) else None
        if spans is None:
            return None
        spent: defaultdict[str, float] = defaultdict(float)
        least_ns, ahead = max(_LEAST_WORK_NS, _LEAST_WORK_SHARE * sum(spans[1:])), iter(spans)
        stretch = earlier or visits[:1]
        for visit in visits[not earlier :]:
            stretch.append(visit)
            if visit.mark is not None:
                self._share(stretch, next(ahead), least_ns, spent)
                stretch = [visit]
        self._last_read = visits[-1]
        return spent

    def skip(self) -> None:
        """A step goes unread."""
        self._last_read = None

    def _share(
        self, stretch: list[Visit], device_ns: float, least_ns: float, spent: dict[str, float]
    ) -> None:
        """Divides the time from one mark to the next. The marked slot gets what the rest leave."""
        first, last, left_ns, idle_from = stretch[0], stretch[-1], device_ns, self._lag_ns
        for visit in stretch[1:-1]:
            idle_ns = min(left_ns, max(0.0, visit.host_ns - first.host_ns - idle_from))
            spent[visit.slot] += idle_ns
            left_ns, idle_from = left_ns - idle_ns, idle_from + idle_ns
        spent[last.slot] += left_ns
        host_ns = last.host_ns - first.host_ns
        if last.slot not in _LAUNCHING and (last.slot not in _LOOPS_OWN or len(stretch) == 2):
            worked = device_ns - max(0.0, host_ns - self._lag_ns) > least_ns
            key = (last.slot, last.following)
            self._worked[key] = (self._worked.get(key, 0) << 1 | worked) & 0xFFFF
        self._lag_ns = max(0.0, self._lag_ns + device_ns - host_ns * (1 + _DRIFT))
