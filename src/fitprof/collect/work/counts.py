"""What the traces' counts add to the estimate: an audit, a stand-in, and FLOP/s at any shape."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import nn

from fitprof.collect.run import RunInfo
from fitprof.collect.steps.batches import Batch
from fitprof.collect.steps.statistics import Workload
from fitprof.costs.matrix import MATRIX, RECURRENT
from fitprof.record.parts import Cost, StepCost, StepWork

TRACE_ROUTE = "trace"
AGREEMENT = 0.01  # of the estimate's MACs and a trace's
_CLOSE_FIT, _LOOSEST_FIT = 0.005, 0.05
# Which of a batch's sizes (`Batch.sizes`) the work may be a weighted sum of, the simplest first.
_LAWS = ([1], [0, 1], [1, 2], [0, 1, 2])


class Counted(NamedTuple):
    """The work of one step, and that step's batch."""

    batch: Batch
    work: StepWork | StepCost


class StepRate(NamedTuple):
    """Means over some clean steps."""

    flops: float
    macs: float
    step_ms: float
    fitted: bool = False


def macs(work: StepWork | StepCost | Cost) -> int:
    return work.forward_macs + work.backward_macs


def flops(work: StepWork | StepCost) -> int:
    return work.forward_flops + work.backward_flops


def cost_from_trace(counted: Counted, run: RunInfo, backward_passes: int) -> StepCost:
    """An estimate's counts. A trace does not tell what memory is for, so those parts are absent."""
    work, model = counted.work, run.model
    weights = run.weights().of(model)
    buffers = [buffer for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    shapes = [f"({', '.join(map(str, s))})" for s in counted.batch.shapes if min(s, default=0) >= 0]
    return StepCost(
        parameters=sum(weight.elements for weight in weights),
        parameter_bytes=sum(weight.elements * weight.itemsize for weight in weights),
        buffer_bytes=sum(buffer.numel() * buffer.element_size() for buffer in buffers),
        forward_macs=work.forward_macs,
        backward_macs=work.backward_macs,
        forward_flops=work.forward_flops,
        backward_flops=work.backward_flops,
        activation_bytes=None,
        gradient_bytes=None,
        optimizer_bytes=None,
        peak_bytes=None,
        macs_by_kind=work.macs_by_kind,
        backward_passes=backward_passes,
        route=TRACE_ROUTE,
        inputs=", ".join(shapes[:6]) + ", ..." * (len(shapes) > 6),
        uncounted=work.uncounted,
    )


def macs_by_kind(counted: list[Counted], model: nn.Module) -> Counter[str]:
    """Of these steps together. The estimate runs cuDNN's recurrent layers as plain products."""
    kinds = Counter[str]()
    recurrent = [name for name, module in model.named_modules() if isinstance(module, nn.RNNBase)]
    for _, work in counted:
        kinds.update(work.macs_by_kind)
        rows = work.modules if isinstance(work, StepCost) else {}
        inside = sum(macs(rows[name]) for name in recurrent if name in rows)
        moved = min(inside, work.macs_by_kind.get(f"{MATRIX} float32", 0))
        kinds.update({f"{MATRIX} float32": -moved, f"{RECURRENT} float32": moved})
    return +kinds


def audit(estimated: Counted, traced: list[Counted]) -> float | None:
    """The estimate's MACs over the real steps', less one. None where they cannot be compared."""
    cost = estimated.work
    if cost.uncounted or any(step.work.uncounted for step in traced):
        return None
    # A trace counts every gradient of a fused layer, needed or not.
    if any(isinstance(step.work, StepWork) and step.work.all_gradients for step in traced):
        figure: Callable[[StepWork | StepCost], int] = lambda work: work.forward_macs  # noqa: E731
    else:
        figure = macs
    if alike := [figure(s.work) for s in traced if s.batch.shapes == estimated.batch.shapes]:
        real: float | None = min(alike, key=lambda count: abs(count - figure(cost)))
    else:
        real = _fitted(traced, figure, estimated.batch.sizes, _CLOSE_FIT)
    return figure(cost) / real - 1 if real else None


def rate(counted: list[Counted], workload: Workload) -> StepRate | None:
    """From the clean steps whose shapes were counted, or from a law that the counts follow."""
    by_layout: dict[int, list[StepWork | StepCost]] = {}
    for step in counted:
        by_layout.setdefault(step.batch.layout, []).append(step.work)
    for works in by_layout.values():
        if max(map(flops, works)) > (1 + _LOOSEST_FIT) * min(map(flops, works)):
            return None  # shapes do not decide this step's work
    known = [
        (by_layout[key], *timed) for key, timed in workload.layouts.items() if key in by_layout
    ]
    share = sum(weight for _, weight, _ in known)
    if share < 0.9:
        for tolerance in (_CLOSE_FIT, _LOOSEST_FIT):
            mean_flops = _fitted(counted, flops, workload.sizes, tolerance)
            mean_macs = _fitted(counted, macs, workload.sizes, tolerance)
            if mean_flops is not None and mean_macs is not None:
                return StepRate(mean_flops, mean_macs, workload.step_ms, fitted=True)
    if not share:
        return None
    return StepRate(
        sum(weight * fmean(map(flops, works)) for works, weight, _ in known) / share,
        sum(weight * fmean(map(macs, works)) for works, weight, _ in known) / share,
        sum(weight * step_ms for _, weight, step_ms in known) / share,
    )


def _fitted(
    counted: list[Counted],
    figure: Callable[[StepWork | StepCost], int],
    sizes: tuple[float, ...],
    tolerance: float,
) -> float | None:
    """The figure at `sizes`, by the simplest law that fits more points than it has weights."""
    points = {step.batch.sizes: figure(step.work) for step in counted}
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
