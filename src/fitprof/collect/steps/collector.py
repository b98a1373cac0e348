"""The collector of step times."""

from collections.abc import Iterator

from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.statistics import Sampler, StepStatistics
from fitprof.collect.steps.timer import BACKWARD, LOADER, OPTIMIZER, WARMUP_STEPS, Step
from fitprof.record.parts import Record


class StepCollector(Collector):
    """Sums up the timed steps, and logs their series as the run goes on."""

    part, kind = "step timing", "steps"

    def __init__(self, context: Context, sample_memory: Sampler) -> None:
        super().__init__(context)
        setup = self.run.setup
        every, accumulates = setup.log_every_n_steps or 0, (setup.accumulate_grad_batches or 1) > 1
        self.statistics = StepStatistics(sample_memory, every, context.log, accumulates)

    def steps_timed(self, steps: list[Step]) -> None:
        self.statistics.add(*steps)

    def fill(self, record: Record) -> None:
        sums, totals = self.statistics, record.totals
        totals.steps, totals.samples, totals.tokens = sums.steps, sums.samples, sums.tokens or None
        record.steps, record.series = sums.result(record.setup.clock == "device"), sums.series()

    def notes(self, record: Record) -> Iterator[str]:
        if record.steps is None:
            yield (
                f"The run has no clean steps, so no step times: its {self.statistics.steps} steps "
                f"were warm-up (the first {WARMUP_STEPS}) or instrumented."
            )
            return
        if not self.statistics.clean_steps:
            yield (
                "Every timed step began or ended an epoch, so the loader's time is in "
                "loader_startup_s, and the step's figures are without it."
            )
        elif LOADER not in record.steps.phases_ms:
            yield "The loader's time is absent: no timed step fetched a batch."
        for phase, note in self.run.why_absent.items():
            expected = record.stage == "fit" or phase not in (BACKWARD, OPTIMIZER)
            if expected and phase not in record.steps.phases_ms:
                yield note
        if record.totals.samples is None:
            yield "Samples are not counted: fitprof found no batch dimension in some batch."
        if self.run.device.type not in ("cpu", "cuda"):
            yield "Times are by the host's clock: work that the device runs later is not followed."
