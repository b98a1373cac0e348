"""Settles a fit's estimate and FLOP/s, from what the child and the traces counted."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprof.collect import work
from fitprof.collect.work import TRACE_ROUTE, Counted
from fitprof.estimator.routes import DEPENDS_ON_VALUES, MADE_UP
from fitprof.record.parts import Record, StepCost
from fitprof.session.collectors import Collectors
from fitprof.settings import Settings


def fill(record: Record, collectors: Collectors, settings: Settings) -> list[str]:
    """Returns the notes on them."""
    first_step, tracer = collectors.first_step, collectors.tracing.tracer
    if first_step is None:
        return []
    if not settings.estimate:
        return ["There is no estimate: estimate=False."]
    cost, obstacle = first_step.estimator.cost, first_step.estimator.obstacle
    if collectors.sharded:  # its trace mixes the whole model's shapes with one rank's
        return [f"There is no estimate: {obstacle}."] if obstacle else []
    traced = [
        Counted(step.batch, counts)
        for trace in tracer.traces
        for counts in trace.work
        if (step := tracer.whole_steps.get(counts.step)) and step.batch
    ]
    first, counted, notes = collectors.ledger.first_batch, traced, []
    if cost is not None and first is not None:
        error = None if record.setup.compiled else work.audit(Counted(first, cost), traced)
        cost = replace(cost, macs_error=error)
        if error is None or abs(error) <= work.AGREEMENT:
            # Compiled kernels, for one, hide work from a trace that the estimate has.
            traced = [step for step in traced if {*step.work.uncounted} <= {*cost.uncounted}]
            others = (step for step in traced if step.batch.shapes != first.shapes)
            counted = [Counted(first, cost), *(traced if _varies(traced) else others)]
        elif MADE_UP in cost.notes:
            cost, obstacle = None, DEPENDS_ON_VALUES
        else:
            notes.append(
                f"The estimate's MACs differ by {error:+.0%} from those of the traced steps, so "
                "later steps work differently from the first. TFLOP/s and MFU go by the trace."
            )
    if cost is None and traced:
        chosen = next((s for s in traced if first and s.batch.shapes == first.shapes), traced[0])
        cost = work.cost_from_trace(chosen, collectors.model, collectors.ledger.first_passes or 1)
    record.estimate = cost
    if cost is None:
        return list(_why_absent(record, obstacle, settings))
    notes += _route_notes(record, cost, obstacle)
    return notes + list(_fill_rate(record, collectors, counted))


def _varies(traced: list[Counted]) -> bool:
    """Whether real steps on the same shapes did different work."""
    return len({(s.batch.layout, work.macs(s.work)) for s in traced}) > len(
        {s.batch.layout for s in traced}
    )


def _why_absent(record: Record, obstacle: str | None, settings: Settings) -> Iterator[str]:
    if not record.totals.steps:
        yield "There is no estimate: no step ran."
    elif obstacle:
        needs = "no trace holds a whole step" if settings.record_shapes else "record_shapes=False"
        yield f"There is no estimate: {obstacle}. Nor could real steps be counted: {needs}."


def _route_notes(record: Record, cost: StepCost, obstacle: str | None) -> Iterator[str]:
    if cost.route == TRACE_ROUTE:
        yield (
            f"There was no estimate before the first step: {obstacle or 'it failed'}. Its FLOPs "
            "are counted from the shapes in a trace of real steps, which gives no estimate of "
            "memory and none by module."
        )
        if cost.uncounted:
            yield f"The count from the trace leaves out the work of {', '.join(cost.uncounted)}."
    elif record.setup.compiled:
        yield "The estimate is of the eager model. Compiled code often needs less memory."
    yield from cost.notes


def _fill_rate(record: Record, collectors: Collectors, counted: list[Counted]) -> Iterator[str]:
    ledger, steps, cost = collectors.ledger, record.steps, record.estimate
    if steps is None or cost is None:
        return
    if ledger.work_varies:
        yield "Backward passes or frozen layers vary, so TFLOP/s, MFU and peak_error are absent."
        return
    rate = work.rate(counted, ledger.workload())
    if ledger.shapes_vary:
        yield f"Batch shapes vary. The estimate is for {cost.inputs}, so peak_error is absent."
    if rate is None:
        yield "TFLOP/s and MFU are absent: the counted steps do not tell the clean steps' work."
        return
    steps.flops, steps.macs, steps.estimated_step_ms = rate.flops, rate.macs, rate.step_ms
    if rate.fitted:
        yield "TFLOP/s and MFU scale the traced steps' work to the sizes of the other batches."
    if record.setup.peak_flops is None:
        yield "MFU is absent: this device's peak is unknown. Give peak_flops."
