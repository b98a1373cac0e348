"""An estimate, with what users ask of it."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict

from fitprof.record.parts import StepCost

_LARGEST_BATCH = 1 << 31

PeakAt = Callable[[int, int], int]  # of a batch size, and the dimension that holds it


class Estimate(StepCost, kw_only=True, dict=True):
    """What one training step costs. Get one from `fitprof.estimate`; print it for a table."""

    def max_batch_size(self, limit_bytes: float, dim: int = 0) -> int:
        """The largest batch whose peak fits, or 0. `dim` is the inputs' batch dimension."""
        peak_at: PeakAt | None = vars(self).get("_peak_at")
        if self.peak_bytes is None or peak_at is None:
            raise ValueError("this estimate has no peak, or is a copy that has lost its model")
        return largest_batch(lambda size: peak_at(size, dim), limit_bytes)

    def __str__(self) -> str:
        from fitprof.render import terminal

        return terminal.estimate(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from fitprof.render import pages

        return pages.estimate_fragment(self)


def with_rerun(cost: StepCost, peak_at: PeakAt) -> Estimate:
    fields: dict[str, Any] = asdict(cost)
    estimate = Estimate(**fields)
    vars(estimate)["_peak_at"] = peak_at
    return estimate


def largest_batch(peak_at: Callable[[int], int], limit: float) -> int:
    """The peak is piecewise linear in the batch, so interpolating finds it in a few tries."""
    low, low_peak = 2, peak_at(2)  # batch norm refuses a batch of one
    if low_peak > limit:
        try:
            return int(peak_at(1) <= limit)
        except ValueError:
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
