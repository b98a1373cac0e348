"""The collectors that settle a fit's estimate and its FLOP/s. They measure nothing themselves."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprof.collect.estimate import EstimateCollector
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.batches import Batch
from fitprof.collect.steps.collector import StepCollector
from fitprof.collect.steps.timer import Step
from fitprof.collect.traces.collector import TraceCollector
from fitprof.collect.work import counts
from fitprof.collect.work.counts import TRACE_ROUTE, Counted
from fitprof.estimator.devices.peak_flops import weighted_peak
from fitprof.estimator.devices.tf32 import uses_tf32
from fitprof.estimator.routes import DEPENDS_ON_VALUES, MADE_UP
from fitprof.record.parts import Record, Setup, Steps

_WORK_VARIES = "Backward passes or frozen layers vary, so TFLOP/s, MFU and peak_error are absent."
_WORK_DIVIDED = (
    "TFLOP/s and MFU are absent: a batch's work is divided among devices in a way that fitprof "
    "cannot follow, as by a pipeline or by DataParallel."
)


class WorkCollector(Collector):
    """Audits the estimate by the traces' counts, or puts those in its place."""

    part, kind = "counting the steps' work", "estimate"

    def __init__(
        self,
        context: Context,
        estimate: EstimateCollector,
        traces: TraceCollector,
        steps: StepCollector,
    ) -> None:
        super().__init__(context)
        self.counted: list[Counted] = []  # the steps whose work is known
        self.first: Batch | None = None  # the batch that is estimated
        self._estimate, self._traces, self._statistics = estimate, traces, steps.statistics
        self._obstacle: str | None = None

    def step_ends(self, step: Step) -> None:
        if step.trial:
            self.first = step.batch

    def fill(self, record: Record) -> None:
        cost, self._obstacle, first = self._estimate.cost, self._estimate.obstacle, self.first
        if not (self._estimate.wanted and self.settings.estimate):
            return
        if record.setup.tensor_parallel and record.setup.compiled:
            return
        traced = self.counted = [Counted(*step) for step in self._traces.counted_steps()]
        if cost is not None and first is not None:
            error = None if record.setup.compiled else counts.audit(Counted(first, cost), traced)
            cost = replace(cost, macs_error=error)
            if error is None or abs(error) <= counts.AGREEMENT:
                # Compiled kernels, for one, hide work from a trace that the estimate has.
                traced = [step for step in traced if {*step.work.uncounted} <= {*cost.uncounted}]
                others = (step for step in traced if step.batch.shapes != first.shapes)
                self.counted = [Counted(first, cost), *(traced if _varies(traced) else others)]
            elif MADE_UP in cost.notes:
                cost, self._obstacle = None, DEPENDS_ON_VALUES
        record.prediction = self._estimate.prediction if cost else None
        if cost is None and traced:
            chosen = next(
                (s for s in traced if first and s.batch.shapes == first.shapes), traced[0]
            )
            passes = next(iter(self._statistics.backward_passes), 1)
            cost = counts.cost_from_trace(chosen, self.run, passes)
        record.estimate = cost

    def notes(self, record: Record) -> Iterator[str]:
        cost, obstacle = record.estimate, self._obstacle
        if not self._estimate.wanted:
            return
        if not self.settings.estimate:
            yield "There is no estimate: estimate=False."
        elif record.setup.tensor_parallel and record.setup.compiled:
            yield "There is no estimate: compiled tensor parallelism shows only one rank's shapes."
        elif cost is None and not record.totals.steps:
            yield "There is no estimate: no step ran."
        elif cost is None and obstacle:
            shapes = self.settings.record_shapes
            needs = "no trace holds a whole step's work" if shapes else "record_shapes=False"
            yield f"There is no estimate: {obstacle}. Nor could real steps be counted: {needs}."
        if cost is None:
            return
        if abs(cost.macs_error or 0) > counts.AGREEMENT:
            yield (
                f"The estimate's MACs differ by {cost.macs_error:+.0%} from those of the traced "
                "steps, so later steps work differently from the first. TFLOP/s and MFU go by the "
                "trace."
            )
        if cost.route == TRACE_ROUTE:
            yield (
                f"There was no estimate before the first step: {obstacle or 'it failed'}. The "
                "FLOPs are counted from the shapes in a trace of real steps instead, so there are "
                "none by module, and no estimate of memory."
            )
            if names := ", ".join(cost.uncounted):
                yield f"The count from the trace leaves out the work of {names}."
        elif record.setup.compiled:
            yield "The estimate is of the eager model. Compiled code often needs less memory."
        if self._estimate.why_no_prediction:
            yield f"There is no predicted step time: {self._estimate.why_no_prediction}."
        elif record.prediction and (unchecked := "; ".join(record.prediction.unchecked)):
            yield f"The predicted step time was not checked on: {unchecked}."
        yield from cost.notes


def _varies(traced: list[Counted]) -> bool:
    """Whether real steps on the same shapes did different work."""
    layouts = {step.batch.layout for step in traced}
    return len({(step.batch.layout, counts.macs(step.work)) for step in traced}) > len(layouts)


class ThroughputCollector(Collector):
    """Gives the clean steps their FLOPs, unless their work is not that of the counted steps."""

    part, kind = "measuring FLOP/s", "throughput"

    def __init__(self, context: Context, work: WorkCollector, steps: StepCollector) -> None:
        super().__init__(context)
        self._work, self._statistics = work, steps.statistics
        self._trained: set[tuple[bool, ...]] = set()  # unfreezing changes a step's work
        self._notes: list[str] = []

    def step_begins(self, step: Step) -> None:
        if step.trial:
            self._trained = {self._trained_now()}

    def epoch_ends(self, epoch: int) -> None:
        if len(self._trained) == 1:
            self._trained.add(self._trained_now())

    def _trained_now(self) -> tuple[bool, ...]:
        return tuple(weight.requires_grad for weight in self.run.model.parameters())

    def fill(self, record: Record) -> None:
        self.epoch_ends(record.totals.epochs)
        self._notes = list(self._fill(record))

    def _fill(self, record: Record) -> Iterator[str]:
        statistics, first = self._statistics, self._work.first
        steps, cost = record.steps, record.estimate
        if steps is None or cost is None:
            return
        passes = {*statistics.backward_passes, cost.backward_passes} - {0}
        if len(self._trained) > 1 or len(passes) > 1:
            record.memory.comparable = False
            yield _WORK_VARIES
            return
        setup = record.setup
        if (
            setup.world_size != setup.data_replicas * (setup.tensor_parallel or 1)
            or self.run.data_parallel
        ):
            yield _WORK_DIVIDED
            return
        if first is not None and statistics.sample_shapes - {first.sample_shapes}:
            record.memory.comparable = False
            yield (
                f"Batch shapes vary. The counts are for {cost.inputs}, a traced batch's shapes."
                if cost.route == TRACE_ROUTE
                else f"Batch shapes vary. The estimate is for {cost.inputs}, the first batch's "
                "shapes, so it is not held against the measured peak, and peak_error is absent."
            )
        if (rate := counts.rate(self._work.counted, statistics.workload())) is None:
            yield "TFLOP/s and MFU are absent: the counted steps do not tell the clean steps' work."
            return
        steps.flops, steps.macs, steps.estimated_step_ms = rate.flops, rate.macs, rate.step_ms
        if rate.fitted:
            yield "TFLOP/s and MFU scale the traced steps' work to the sizes of the other batches."
        yield from self._fill_peak(record.setup, steps)

    def _fill_peak(self, setup: Setup, steps: Steps) -> Iterator[str]:
        steps.peak_flops = self.settings.peak_flops
        if steps.peak_flops is None and setup.device_type == "cuda":
            kinds = counts.macs_by_kind(self._work.counted, self.run.model)
            steps.peak_flops = weighted_peak(setup.device or "", kinds, uses_tf32)
        if steps.peak_flops is None:
            yield "MFU is absent. To get it, give this device's peak FLOP/s as peak_flops."

    def notes(self, record: Record) -> list[str]:
        return self._notes
