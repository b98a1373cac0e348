"""The clean steps' FLOPs, and the peak rate that their MFU is a share of."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from fitprof.analysis.derive.counts import CLOSE_FIT, LOOSE_FIT, fitted, flops, macs
from fitprof.analysis.derive.measurements import CountedStep, Measurements, Workload, with_notes
from fitprof.analysis.derive.uncounted import why_too_much_is_uncounted
from fitprof.analysis.derive.work import TRACE_ROUTE, work_of
from fitprof.costs.matrix import MATRIX, RECURRENT
from fitprof.record.notes import RoutineNote
from fitprof.record.parts import Limits, Record, StepCost, StepWork
from fitprof.settings import Settings

_ENOUGH_KNOWN = 0.9  # of the clean steps: if so many have counted shapes, the rest are left out
_NEGLIGIBLE = 0.01  # of a step's work, in a type whose peak is not known
_WORK_VARIES = "Backward passes or frozen layers vary, so TFLOP/s, MFU and peak_error are absent."
_WORK_DIVIDED = (
    "TFLOP/s and MFU are absent: a batch's work is divided among devices in a way that fitprof "
    "cannot follow, as by a pipeline or by DataParallel."
)
_WORK_UNKNOWN = "TFLOP/s and MFU are absent: the counted steps do not tell the clean steps' work."
_WORK_SCALED = RoutineNote(
    "TFLOP/s and MFU scale the traced steps' work to the sizes of the other batches."
)
_NO_PEAK = "MFU is absent. To get it, give this device's peak FLOP/s as peak_flops."


class MeanWork(NamedTuple):
    """Means over some clean steps."""

    flops: float
    macs: float
    step_ms: float
    scaled: bool = False


def with_throughput(record: Record, measured: Measurements, settings: Settings) -> Record:
    setup, steps, cost = record.setup, record.steps, record.estimate
    first, workload = measured.first_step, measured.workload
    if steps is None or cost is None or first is None or workload is None:
        return record
    incomparable = replace(record, memory=replace(record.memory, comparable=False))
    if first.frozen_layers_vary or len({*workload.backward_passes, cost.backward_passes} - {0}) > 1:
        return _noted(incomparable, _WORK_VARIES)
    replicas = setup.data_replicas * (setup.tensor_parallel or 1)
    if setup.world_size != replicas or first.data_parallel:
        return _noted(record, _WORK_DIVIDED)
    if first.batch is not None and workload.sample_shapes - {first.batch.sample_shapes}:
        record = _noted(incomparable, RoutineNote(_shapes_vary(cost)))
    counted = work_of(first, measured, bool(setup.compiled)).counted
    if (mean := mean_work(counted, workload)) is None:
        return _noted(record, _WORK_UNKNOWN)
    if why := why_too_much_is_uncounted(record, counted):
        return _noted(record, f"TFLOP/s and MFU are absent: {why}.")
    peak = settings.peak_flops
    if peak is None and setup.device_type == "cuda" and record.limits:
        peak = weighted_peak(_macs_by_kind(counted, first.recurrent_modules), record.limits)
    repeated = sum(work.recomputed_macs or 0 for _, work in counted)
    steps = replace(
        steps,
        flops=mean.flops,
        macs=mean.macs,
        recomputed_macs=mean.macs * repeated / (sum(macs(work) for _, work in counted) or 1),
        estimated_step_ms=mean.step_ms,
        peak_flops=peak,
    )
    no_peak = RoutineNote(_NO_PEAK) if setup.device_type == "cpu" else _NO_PEAK
    notes = [*[_WORK_SCALED] * mean.scaled, *[no_peak] * (peak is None)]
    return _noted(replace(record, steps=steps), *notes)


def _noted(record: Record, *texts: str) -> Record:
    return with_notes(record, "throughput", list(texts))


def _shapes_vary(cost: StepCost) -> str:
    if cost.route == TRACE_ROUTE:
        return f"Batch shapes vary. The counts are for {cost.inputs}, a traced batch's shapes."
    return (
        f"Batch shapes vary. The estimate is for {cost.inputs}, the first batch's shapes, so it is "
        "not compared with the measured peak, and peak_error is absent."
    )


def mean_work(counted: list[CountedStep], workload: Workload) -> MeanWork | None:
    """From the clean steps whose shapes were counted, or from a law that the counts follow."""
    by_layout: dict[int, list[StepWork | StepCost]] = {}
    for step in counted:
        by_layout.setdefault(step.batch.layout, []).append(step.work)
    for works in by_layout.values():
        if max(map(flops, works)) > (1 + LOOSE_FIT) * min(map(flops, works)):
            return None  # shapes do not decide this step's work
    known = [
        (by_layout[key], *timed) for key, timed in workload.layouts.items() if key in by_layout
    ]
    share = sum(weight for _, weight, _ in known)
    if share < _ENOUGH_KNOWN:
        for tolerance in (CLOSE_FIT, LOOSE_FIT):
            mean_flops = fitted(counted, flops, workload.sizes, tolerance)
            mean_macs = fitted(counted, macs, workload.sizes, tolerance)
            if mean_flops is not None and mean_macs is not None:
                return MeanWork(mean_flops, mean_macs, workload.step_ms, scaled=True)
    if not share:
        return None
    return MeanWork(
        sum(weight * fmean(map(flops, works)) for works, weight, _ in known) / share,
        sum(weight * fmean(map(macs, works)) for works, weight, _ in known) / share,
        sum(weight * step_ms for _, weight, step_ms in known) / share,
    )


def _macs_by_kind(counted: list[CountedStep], recurrent_modules: list[str]) -> Counter[str]:
    """Of these steps together. The estimate runs cuDNN's recurrent layers as plain matmuls."""
    kinds = Counter[str]()
    for _, work in counted:
        kinds.update(work.macs_by_kind)
        rows = work.modules if isinstance(work, StepCost) else {}
        inside = sum(macs(rows[name]) for name in recurrent_modules if name in rows)
        moved = min(inside, work.macs_by_kind.get(f"{MATRIX} float32", 0))
        kinds.update({f"{MATRIX} float32": -moved, f"{RECURRENT} float32": moved})
    return +kinds


def weighted_peak(macs_by_kind: Mapping[str, int], limits: Limits) -> float | None:
    """The rate of a step whose every matmul ran at the peak for its own kind and type."""
    known = {kind: count for kind, count in macs_by_kind.items() if kind in limits.flops_per_s}
    if sum(known.values()) <= (1 - _NEGLIGIBLE) * sum(macs_by_kind.values()):
        return None
    return sum(known.values()) / sum(n / limits.flops_per_s[kind] for kind, n in known.items())
