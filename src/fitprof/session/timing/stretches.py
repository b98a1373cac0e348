"""Cuts a run into stretches of steady steps as it goes, in a fixed size. It reads no clock."""

from typing import NamedTuple

from msgspec.structs import replace

from fitprof.analysis.findings.changes import LONGEST_DRIFT_S, differ, may_be_drift
from fitprof.record.stretches import Stretch
from fitprof.session.timing import change_points
from fitprof.session.timing.marks import Mark, between, mean_ms

MOST_STRETCHES = 32
_MOST_MARKS = 512
# These grow with the run, between bounds: a hiccup of seconds is no change in a job of days.
_BLOCK_S, _LASTING_S = (0.1, 1 / 200, 1.0), (1.0, 1 / 20, 30.0)
_RECENT_NS, _LEAST_RECENT_STEPS = 60e9, 5


class _Bounds(NamedTuple):
    """A stretch. Its marks leave out the blocks in which the changes came."""

    step: int
    first: Mark
    last: Mark

    @property
    def ms(self) -> float:
        return mean_ms(self.first, self.last)


class Stretches:
    """`changes` counts those that were found."""

    def __init__(self, on_device: bool) -> None:
        self.changes, self._on_device = 0, on_device
        self._ended: list[_Bounds] = []
        self._open = _Bounds(0, Mark(), Mark())
        self._marks = [Mark()]  # the latest of the open stretch

    def add(self, mark: Mark) -> None:
        if not mark.clean:
            return
        self._open, newest = self._open._replace(last=mark), self._marks[-1]
        if mark.total_ns - newest.total_ns < 1e9 * _by_age(mark, *_BLOCK_S):
            return
        self._marks.append(mark)
        del self._marks[:-_MOST_MARKS]
        found = change_points.candidates(self._marks, _by_age(mark, *_LASTING_S))
        if (split := next(filter(self._is_change, found), None)) is not None:
            self._cut(split)
        elif self._ended and not differ(self._ended[-1].ms, self._open.ms, leniency=2):
            earlier = self._ended.pop()  # it went back before that could be seen as a change
            self._open = earlier._replace(last=mark)

    def _is_change(self, split: int) -> bool:
        marks = self._marks
        before = between(self._open.first, marks[split - 1], self._on_device)
        after = between(marks[split + 1], marks[-1], self._on_device)
        brief = after.clean * after.total_ms < 1000 * LONGEST_DRIFT_S
        drifts = brief and not self._on_device and may_be_drift(before, after)
        return differ(before.total_ms, after.total_ms) and not drifts

    def _cut(self, split: int) -> None:
        marks = self._marks
        before, after = marks[split - 1], marks[split + 1]
        levels = (mean_ms(marks[0], before), mean_ms(after, marks[-1]))
        step = change_points.first_step(before, after, *levels)
        self._ended.append(self._open._replace(last=before))
        self._open, self._marks = _Bounds(step, after, marks[-1]), marks[split + 1 :]
        self.changes += 1
        if len(ended := self._ended) >= MOST_STRETCHES:
            n = min(range(1, len(ended)), key=lambda n: _weight(ended[n - 1], ended[n]))
            ended[n - 1 : n + 1] = [ended[n - 1]._replace(last=ended[n].last)]

    def result(self) -> list[Stretch]:
        if not self._open.last.clean:
            return []
        bounds = [*self._ended, self._open]
        ends = [*(each.step for each in bounds[1:]), self._open.last.step]
        return [self._stretch(each, end) for each, end in zip(bounds, ends)]

    def _stretch(self, bounds: _Bounds, end: int) -> Stretch:
        step, first, last = bounds
        pace = (last.global_step - first.global_step) / (last.step - first.step)
        global_step = first.global_step - round(pace * (first.step - step))
        figures = between(first, last, self._on_device)
        return replace(figures, step=step, steps=end - step, global_step=global_step)

    def recent(self) -> Stretch | None:
        """The last minute of steps, or those since the last change if that came later."""
        last = self._open.last
        far_enough = (
            mark
            for mark in reversed(self._marks)
            if last.total_ns - mark.total_ns >= _RECENT_NS
            and last.clean - mark.clean >= _LEAST_RECENT_STEPS
        )
        first = next(far_enough, self._marks[0])
        return between(first, last, self._on_device) if last.clean > first.clean else None


def _by_age(mark: Mark, least_s: float, share: float, most_s: float) -> float:
    return min(most_s, max(least_s, share * mark.total_ns / 1e9))


def _weight(one: _Bounds, other: _Bounds) -> float:
    """The time that is put in the wrong place if they become one."""
    steps = min(each.last.clean - each.first.clean for each in (one, other))
    return steps * abs(one.ms - other.ms)
