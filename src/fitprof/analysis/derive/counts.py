"""The FLOPs of counted steps, and those of other batch sizes by a law that they follow."""

from collections.abc import Callable

import numpy as np

from fitprof.analysis.derive.measurements import CountedStep
from fitprof.record.parts import Cost, StepCost, StepWork

CLOSE_FIT, LOOSE_FIT = 0.005, 0.05
# Which of a batch's sizes (`Batch.sizes`) the work may be a weighted sum of, the simplest first.
_LAWS = ([1], [0, 1], [1, 2], [0, 1, 2])

Count = Callable[[StepWork | StepCost], int]


def macs(work: StepWork | StepCost | Cost) -> int:
    return work.forward_macs + work.backward_macs


def flops(work: StepWork | StepCost) -> int:
    return work.forward_flops + work.backward_flops


def fitted(
    counted: list[CountedStep], count: Count, sizes: tuple[float, ...], tolerance: float
) -> float | None:
    """The count at `sizes`, by the simplest law that fits more points than it has weights."""
    points = {step.batch.sizes: count(step.work) for step in counted}
    known, values = np.array(list(points), float), np.array(list(points.values()), float)
    if not points or not values.all() or not known.all():
        return None
    low, high = known[:, 1].min(), known[:, 1].max()
    if not low - 2 * (high - low) <= sizes[1] <= high + 2 * (high - low):
        return None  # points that lie close together fit any law
    for law in _LAWS:
        if len(points) > len(law):
            relative = known[:, law] / known[0, law] / values[:, None]
            weights = np.linalg.lstsq(relative, np.ones(len(values)), rcond=None)[0]
            if abs(relative @ weights - 1).max() <= tolerance:
                return max(0.0, float(np.array(sizes)[law] / known[0, law] @ weights)) or None
    return None
