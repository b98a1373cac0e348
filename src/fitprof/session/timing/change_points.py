"""Finds where the time of a step has moved to another level, in a list of marks.

The latest steps are cut into four chunks, and the earlier ones into chunks of as many steps. So
whatever noise, stalls and cycles the run has at that scale are what a change must stand out from.
A steady drift never does, and has a rule of its own.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter
from statistics import fmean

from fitprof.analysis.findings.changes import differ
from fitprof.session.timing.marks import Mark, mean_ms

_CHUNKS, _MOST_EARLIER_CHUNKS = 4, 64
_LENGTHS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # in marks
_LEAST_STEPS, _LEAST_EARLIER_STEPS = 16, 8
_LEAST_EVIDENCE = 0.4  # seconds, times the squared log of the ratio: 44 s for 10%, 2.4 s for 50%
_LEAST_STEP_EVIDENCE = 5  # the same in steps: 550 for 10%, and 30 for 50%
# Standard errors. That is many, since the test is repeated all through the run.
_LEAST_ERRORS, _FOR_FEW_CHUNKS = 6, 30
_FEW_STALLS = 3


def candidates(marks: list[Mark], least_s: float) -> Iterator[int]:
    """The marks at which a level begins that has lasted until now, and for `least_s` or longer."""
    oldest, last = marks[0], marks[-1]
    for first in (len(marks) - 1 - length for length in _LENGTHS):
        if first < _CHUNKS:
            return
        start = marks[first]
        steps, earlier_steps = last.clean - start.clean, start.clean - oldest.clean
        lasted_s = (last.total_ns - start.total_ns) / 1e9
        if (
            lasted_s < least_s
            or steps < _LEAST_STEPS
            or earlier_steps < max(_LEAST_EARLIER_STEPS, steps / 2)
        ):
            continue
        before_ms, after_ms = mean_ms(oldest, start), mean_ms(start, last)
        size = math.log(after_ms / before_ms) ** 2
        enough = size * lasted_s >= _LEAST_EVIDENCE and size * steps >= _LEAST_STEP_EVIDENCE
        if not (
            enough
            and differ(before_ms, after_ms)
            and _stands_out(marks, first, after_ms > before_ms)
        ):
            continue
        split = _best_split(marks, first, before_ms, after_ms)
        if last.clean - marks[split].clean >= _LEAST_STEPS and _beyond_stalls(
            marks, first, before_ms, after_ms
        ):
            yield split


def _levels(marks: list[Mark], steps: float, count: int) -> list[float]:
    """The logs of the means of the last chunks."""
    wanted = (marks[-1].clean - n * steps for n in range(count + 1))
    edges = sorted({bisect_left(marks, clean - 0.5, key=attrgetter("clean")) for clean in wanted})
    return [math.log(mean_ms(marks[a], marks[b])) for a, b in pairwise(edges)]


def _stands_out(marks: list[Mark], first: int, slower: bool) -> bool:
    steps = (marks[-1].clean - marks[first].clean) / _CHUNKS
    earlier_steps = marks[first].clean - marks[0].clean
    count = min(_MOST_EARLIER_CHUNKS, max(_CHUNKS, int(earlier_steps / steps)))
    before = sorted(_levels(marks[: first + 1], min(steps, earlier_steps / count), count))
    after = _levels(marks[first:], steps, _CHUNKS)
    if min(len(before), len(after)) < _CHUNKS:
        return False
    rare = len(before) // 16  # a few long stalls must not hide every later change
    before = [min(max(level, before[rare]), before[-1 - rare]) for level in before]
    if min(after) <= before[-1] if slower else max(after) >= before[0]:
        return False
    was, now, freedom = fmean(before), fmean(after), len(before) + len(after) - 2
    squares = sum((x - was) ** 2 for x in before) + sum((x - now) ** 2 for x in after)
    error = math.sqrt(squares / freedom * (1 / len(before) + 1 / len(after)))
    return abs(now - was) > (_LEAST_ERRORS + _FOR_FEW_CHUNKS / freedom) * error


def _beyond_stalls(marks: list[Mark], first: int, before_ms: float, after_ms: float) -> bool:
    """A few stalls more or fewer must not make the difference, however regular they are."""
    start, level_ns = marks[first], 1e6 * max(before_ms, after_ms)
    stall_ns = max(
        b.total_ns - a.total_ns - level_ns * (b.clean - a.clean) for a, b in pairwise(marks[first:])
    )
    steps = min(start.clean - marks[0].clean, marks[-1].clean - start.clean)
    return 1e6 * abs(after_ms - before_ms) * steps > _FEW_STALLS * stall_ns


def _best_split(marks: list[Mark], first: int, before_ms: float, after_ms: float) -> int:
    """The least squares, given the two levels."""
    middle_ns, sign = 1e6 * (before_ms + after_ms) / 2, math.copysign(1, after_ms - before_ms)
    near = range(max(2, 2 * first - len(marks)), len(marks) - 2)
    return min(near, key=lambda n: sign * (marks[n].total_ns - middle_ns * marks[n].clean))


def first_step(before: Mark, after: Mark, before_ms: float, after_ms: float) -> int:
    """The change is between these marks, and the mean there tells how many steps came after it."""
    part = (mean_ms(before, after) - before_ms) / ((after_ms - before_ms) or math.inf)
    return after.step - round(min(1.0, max(0.0, part)) * (after.clean - before.clean))
