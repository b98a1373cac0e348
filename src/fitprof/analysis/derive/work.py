"""A fit's work: the estimate, checked against the traces' counts, or those counts in its place."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from fitprof.analysis.derive.counts import CLOSE_FIT, Count, fitted, macs
from fitprof.analysis.derive.measurements import CountedStep, FirstStep, Measurements, with_notes
from fitprof.record.notes import RoutineNote
from fitprof.record.parts import Record, StepCost, StepWork
from fitprof.settings import Settings

TRACE_ROUTE = "trace"
_TRAINERS = (None, "hugging_face")  # the loops that have an estimate
_AGREEMENT = 0.01  # of the estimate's MACs and a trace's
_EAGER = RoutineNote("The estimate is of the eager model. Compiled code often needs less memory.")


class Work(NamedTuple):
    """The cost to report, the steps whose work is known, and the obstacle to an estimate."""

    cost: StepCost | None
    counted: list[CountedStep]
    obstacle: str | None


def with_work(record: Record, measured: Measurements, settings: Settings) -> Record:
    if (first := measured.first_step) is None:
        return record
    if not settings.estimate:
        return with_notes(
            record, "estimate", [RoutineNote("There is no estimate: estimate=False.")]
        )
    if record.setup.tensor_parallel and record.setup.compiled:
        why = "compiled tensor parallelism shows only one rank's shapes"
        return with_notes(record, "estimate", [f"There is no estimate: {why}."])
    cost, _, obstacle = work_of(first, measured, bool(record.setup.compiled))
    prediction = first.prediction if cost and cost.route != TRACE_ROUTE else None
    record = replace(record, estimate=cost, prediction=prediction)
    if cost is not None:
        return with_notes(record, "estimate", list(_notes(record, cost, first, obstacle)))
    if not record.totals.steps:
        return with_notes(record, "estimate", ["There is no estimate: no step ran."])
    why = "no trace holds a whole step's work" if settings.record_shapes else "record_shapes=False"
    note = f"There is no estimate: {obstacle}. Nor could real steps be counted: {why}."
    return with_notes(record, "estimate", [note] * bool(obstacle))


def work_of(first: FirstStep, measured: Measurements, compiled: bool) -> Work:
    cost, batch, obstacle = first.cost, first.batch, first.obstacle
    traced = measured.traced_steps or []
    if cost is not None and batch is not None:
        error = None if compiled else _macs_error(CountedStep(batch, cost), traced)
        cost = replace(cost, macs_error=error)
        if error is None or abs(error) <= _AGREEMENT:
            # Compiled kernels, for one, hide work from a trace that the estimate has.
            traced = [step for step in traced if {*step.work.uncounted} <= {*cost.uncounted}]
            others = (step for step in traced if step.batch.shapes != batch.shapes)
            traced = [CountedStep(batch, cost), *(traced if _varies(traced) else others)]
        elif first.obstacle_if_wrong:
            cost, obstacle = None, first.obstacle_if_wrong
    if cost is None and traced:
        chosen = next((s for s in traced if batch and s.batch.shapes == batch.shapes), traced[0])
        passes = measured.workload.backward_passes if measured.workload else ()
        cost = _cost_from_trace(chosen, first, next(iter(passes), 1))
    return Work(cost, traced, obstacle)


def _macs_error(estimated: CountedStep, traced: list[CountedStep]) -> float | None:
    """The estimate's MACs over the real steps', less one. None where they cannot be compared."""
    cost = estimated.work
    if cost.uncounted or any(step.work.uncounted for step in traced):
        return None
    # A trace counts every gradient of a fused layer, needed or not.
    only_forward = any(isinstance(s.work, StepWork) and s.work.all_gradients for s in traced)
    count: Count = (lambda work: work.forward_macs) if only_forward else macs
    if alike := [count(s.work) for s in traced if s.batch.shapes == estimated.batch.shapes]:
        real: float | None = min(alike, key=lambda each: abs(each - count(cost)))
    else:
        real = fitted(traced, count, estimated.batch.sizes, CLOSE_FIT)
    return count(cost) / real - 1 if real else None


def _varies(traced: list[CountedStep]) -> bool:
    """Whether real steps on the same shapes did different work."""
    layouts = {step.batch.layout for step in traced}
    return len({(step.batch.layout, macs(step.work)) for step in traced}) > len(layouts)


def _cost_from_trace(counted: CountedStep, model: FirstStep, backward_passes: int) -> StepCost:
    """A trace does not tell what memory is for, so those parts are absent."""
    work = counted.work
    shapes = [f"({', '.join(map(str, s))})" for s in counted.batch.shapes if min(s, default=0) >= 0]
    return StepCost(
        parameters=model.parameters,
        parameter_bytes=model.parameter_bytes,
        buffer_bytes=model.buffer_bytes,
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


def _notes(record: Record, cost: StepCost, first: FirstStep, obstacle: str | None) -> Iterator[str]:
    if abs(cost.macs_error or 0) > _AGREEMENT:
        yield (
            f"The estimate's MACs differ by {cost.macs_error:+.0%} from those of the traced "
            "steps, so later steps work differently from the first. TFLOP/s and MFU go by the "
            "trace."
        )
    if cost.route == TRACE_ROUTE:
        note = (
            f"There was no estimate before the first step: {obstacle or 'it failed'}. The "
            "FLOPs are counted from the shapes in a trace of real steps instead, so there are "
            "none by module, and no estimate of memory."
        )
        yield note if record.setup.loop in _TRAINERS else RoutineNote(note)
        if names := ", ".join(cost.uncounted):
            yield f"The count from the trace leaves out the work of {names}."
    elif record.setup.compiled:
        yield _EAGER
    if first.why_no_prediction:
        yield f"There is no predicted step time: {first.why_no_prediction}."
    elif record.prediction and (unchecked := "; ".join(record.prediction.unchecked)):
        yield RoutineNote(f"The predicted step time was not checked on: {unchecked}.")
    yield from cost.notes
