"""How far a difference between runs can be trusted."""

import math
from itertools import pairwise
from statistics import fmean, variance
from typing import NamedTuple

_BLOCKS = 8
_LEAST_POINTS = 4


class Mean(NamedTuple):
    """A mean, and how well it is known."""

    value: float
    variance: float | None = None  # of the mean; None when there is too little to tell
    degrees_of_freedom: int = 0


def within_run(value: float, series: list[tuple[float, int]]) -> Mean:
    """The uncertainty of a mean over steps, from (mean, steps) stretches in their order.

    Neighbouring steps are alike, so they are pooled into a few long blocks. Drift makes even
    the blocks alike; their correlation with their neighbours widens the result.
    """
    if len(series) < _LEAST_POINTS:
        return Mean(value)
    count = min(_BLOCKS, len(series))
    blocks = []
    for index in range(count):
        part = series[index * len(series) // count : (index + 1) * len(series) // count]
        blocks.append(sum(mean * steps for mean, steps in part) / sum(steps for _, steps in part))
    centre, spread = fmean(blocks), variance(blocks)
    lagged = sum((a - centre) * (b - centre) for a, b in pairwise(blocks))
    correlation = min(0.5, max(0.0, lagged / (spread * (count - 1)))) if spread else 0.0
    return Mean(value, spread / count * (1 + correlation) / (1 - correlation), count - 1)


def across_runs(means: list[Mean]) -> Mean:
    if len(means) == 1:
        return means[0]
    values = [mean.value for mean in means]
    # Runs that agree by luck are still no surer than their own steps allow.
    within = fmean(mean.variance or 0.0 for mean in means)
    return Mean(fmean(values), max(variance(values), within) / len(values), len(values) - 1)


def relative_interval(before: Mean, after: Mean) -> tuple[float, float] | None:
    """Welch's 95% interval for after / before - 1, taken on the logarithm."""
    if before.variance is None or after.variance is None or min(before.value, after.value) <= 0:
        return None
    a, b = before.variance / before.value**2, after.variance / after.value**2
    half = 0.0
    if a + b > 1e-24:
        weights = a**2 / before.degrees_of_freedom + b**2 / after.degrees_of_freedom
        from scipy.special import stdtrit  # slow to import, and only a comparison needs it

        half = min(float(stdtrit((a + b) ** 2 / weights, 0.975)) * math.sqrt(a + b), 20.0)
    ratio = after.value / before.value
    return ratio * math.exp(-half) - 1, ratio * math.exp(half) - 1
