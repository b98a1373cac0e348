"""Finds where the time of a step has moved to another level, in a list of marks.

The steps between two marks are a block. The latest blocks are cut into four chunks, and the earlier
ones into chunks of the same size. So whatever noise, stalls and cycles the run has at that scale
are what a change must stand out from. A steady drift never does, and has a rule of its own.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean

from fitprof.analysis.findings.changes import differ
from fitprof.session.timing.marks import Mark, mean_ms

_CHUNKS, _MOST_EARLIER_CHUNKS = 4, 48
_CHUNK_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # in blocks
_LEAST_STEPS = 12  # on either side
_LEAST_EVIDENCE = 0.4  # seconds, times the squared log of the ratio: 44 s for 10%, 2.4 s for 50%
_LEAST_ERRORS = 7  # standard ones; that is many, since the test is repeated all through the run


def candidates(marks: list[Mark], least_s: float) -> Iterator[int]:
    """The marks at which a level begins that has lasted until now, and for `least_s` or longer."""
    for size in _CHUNK_SIZES:
        first = len(marks) - 1 - _CHUNKS * size
        if first < _CHUNKS:
            return
        before, start, last = (
            marks[max(0, first - _MOST_EARLIER_CHUNKS * size)],
            marks[first],
            marks[-1],
        )
        lasted_s = (last.total_ns - start.total_ns) / 1e9
        if (
            lasted_s < least_s
            or min(start.clean - before.clean, last.clean - start.clean) < _LEAST_STEPS
        ):
            continue
        before_ms, after_ms = mean_ms(before, start), mean_ms(start, last)
        evidence = lasted_s * math.log(after_ms / before_ms) ** 2
        if (
            differ(before_ms, after_ms)
            and evidence >= _LEAST_EVIDENCE
            and _stands_out(marks, first, size)
        ):
            yield _best_split(marks, first, size, before_ms, after_ms)


def _stands_out(marks: list[Mark], first: int, size: int) -> bool:
    earlier_size = min(size, first // _CHUNKS)
    edges = marks[first::-earlier_size][: _MOST_EARLIER_CHUNKS + 1]
    before = sorted(math.log(mean_ms(a, b)) for b, a in pairwise(edges))
    after = [math.log(mean_ms(a, b)) for a, b in pairwise(marks[first::size])]
    rare = (len(before) + 4) // 10  # a few long stalls must not hide every later change
    before = [min(max(level, before[rare]), before[-1 - rare]) for level in before]
    low, high = fmean(before), fmean(after)
    if any((level - (low + high) / 2) * (high - low) <= 0 for level in after):
        return False
    squares = sum((x - low) ** 2 for x in before) + sum((x - high) ** 2 for x in after)
    variance = squares / (len(before) + len(after) - 2) * (1 / len(before) + 1 / len(after))
    return abs(high - low) > _LEAST_ERRORS * math.sqrt(variance)


def _best_split(marks: list[Mark], first: int, size: int, before_ms: float, after_ms: float) -> int:
    """The least squares, given the two levels."""
    middle_ns, sign = 1e6 * (before_ms + after_ms) / 2, math.copysign(1, after_ms - before_ms)
    near = range(max(2, first - _CHUNKS * size), first + size + 1)
    return min(near, key=lambda n: sign * (marks[n].total_ns - middle_ns * marks[n].clean))


def first_step(before: Mark, after: Mark, before_ms: float, after_ms: float) -> int:
    """The change is between these marks, and the mean there tells how many steps came after it."""
    part = (mean_ms(before, after) - before_ms) / ((after_ms - before_ms) or math.inf)
    return after.step - round(min(1.0, max(0.0, part)) * (after.clean - before.clean))
