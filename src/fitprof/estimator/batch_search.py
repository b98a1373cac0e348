"""The search for the largest batch that fits, for an estimate and for a plan."""

from collections.abc import Callable
from functools import cache

from fitprof.estimator.devices.allocator import OutOfMemory
from fitprof.estimator.memory import Allocations, replay

_LARGEST_BATCH = 1 << 31
_CLOSE_ENOUGH = 0.01  # of the batch
_MARGIN = 1.13  # a batch this many times the answer does not fit
_TRIES_IN_MARGIN = 5


def largest_batch(
    allocations_at: Callable[[int], tuple[Allocations, list[int]]],
    limit: float,
    caching: bool,
    low: int = 0,
    high: int = _LARGEST_BATCH,
) -> int:
    """From `low` to `high`. `allocations_at` gives a batch size's allocations and their sizes.

    It raises what the step raises at another size, or ValueError if the size does not matter.
    """

    def requested(size: int) -> int:
        return replay(*allocations_at(size), caching=False).peak_bytes

    @cache
    def retries(size: int) -> int | None:
        try:
            return replay(*allocations_at(size), caching, limit).retries
        except OutOfMemory:
            return None
        except ValueError:
            if size > 1:
                raise
            return None  # batch norm refuses a batch of one

    if low == high:
        return low
    # No batch fits whose tensors alone pass the limit. Below that, fragmentation decides.
    most = _largest_within(requested, limit) or int(retries(1) is not None)
    high = max(low, min(high, most))
    return _reliable(retries, low, high) if caching else high


def _largest_within(peak_at: Callable[[int], int], limit: float) -> int:
    """From 2 up, or else 0. The peak is piecewise linear, so interpolation needs few tries."""
    low, low_peak = 2, peak_at(2)
    if low_peak > limit:
        return 0
    high, high_peak = 4, peak_at(4)
    while high_peak <= limit:
        if high >= _LARGEST_BATCH:
            raise ValueError("the peak does not grow with the batch")
        slope = (high_peak - low_peak) / (high - low)
        reach = (limit - high_peak) / slope + 1 if slope > 0 else high
        low, low_peak = high, high_peak
        high += int(min(reach, 16 * high)) + 1
        high_peak = peak_at(high)
    tries = 0
    while high - low > 1:
        tries += 1
        part = 0.5 if tries % 4 == 0 else (limit - low_peak) / (high_peak - low_peak)
        size = min(max(low + int(part * (high - low)), low + 1), high - 1)
        if (peak := peak_at(size)) <= limit:
            low, low_peak = size, peak
        else:
            high, high_peak = size, peak
    return low


def _reliable(retries: Callable[[int], int | None], low: int, high: int) -> int:
    """Prefers a batch that fits without retries, if one lies within the margin of the largest.

    Once the allocator must empty its cache, a small tensor may pin a large segment, so that one
    size runs and the next smaller one does not. `retries` is None for a size that does not fit.
    """
    fitting = _bisect(lambda size: retries(size) is not None, low, high)
    if fitting == low or not retries(fitting):
        return fitting
    step = max(1, round(fitting * (_MARGIN - 1) / _TRIES_IN_MARGIN))
    beyond = range(fitting + step, min(high, int(fitting * _MARGIN)) + 1, step)
    largest = max((size for size in beyond if retries(size) is not None), default=fitting)
    least = min(fitting, max(low, int((largest + step) / _MARGIN) + 1))
    if retries(least) == 0:
        return _bisect(lambda size: retries(size) == 0, least, fitting - 1)
    return next((n for n in range(least, fitting, step) if retries(n) is not None), fitting)


def _bisect(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The last size that holds. It starts near `high`, where the answer usually is."""
    size = max(low + 1, int(0.9 * high))
    while high - low > _CLOSE_ENOUGH * low:
        low, high = (size, high) if holds(size) else (low, size - 1)
        size = (low + high + 1) // 2
    return low
