"""The collector of lines: from a few steps, from what runs between steps, and from a worker."""

from collections import Counter
from contextlib import suppress

from fitprof.analysis.derive.measurements import Measurements, SampledLines
from fitprof.collect.lines.later import ChangeOfPace
from fitprof.collect.lines.sampler import Sample, Sampler, restore_switch_interval
from fitprof.collect.lines.table import LineTable
from fitprof.collect.lines.tracer import obstacle
from fitprof.collect.lines.workers import WorkerSamples
from fitprof.collect.protocol import Collector, Context, Request
from fitprof.collect.steps import slots
from fitprof.collect.steps.batches import flatten_loaders
from fitprof.collect.steps.slots import APART, BACKWARD, GRADIENT_WAIT, LOADER, OTHER, STARTUP
from fitprof.collect.steps.step import Step
from fitprof.record.parts import BETWEEN_STEPS, EPOCH_HOOKS, PHASES, REST, VALIDATING

_REQUEST = Request(
    most_steps=10, least_steps=2, after_clean_steps=3, latest_start=15, takes_trace_warmup=True
)
_ENOUGH_NS, _SAMPLED_EPOCHS = 1e9, 3
_MOSTLY_HELD, _LEAST_HELD_NS = 0.2, 4e6  # of a step, in which native code kept the sampler out
_BETWEEN_INTERVAL_S, _SLOW_NS = 0.004, 50e6
_MOST_SLOW, _MOST_STRETCHES = 3, 100  # of each kind; after that, only every so many is sampled
_LATER_INTERVAL_S, _LATER_S = 0.01, 10.0  # which costs so little that those steps stay clean
_TRAINING = (STARTUP, LOADER, slots.TRANSFER, slots.FORWARD)


class LineCollector(Collector):
    """Samples on rank 0."""

    part, kind = "sampling lines", "lines"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        on_device = self.run.device.type != "cpu"
        self._sampler = Sampler(context.slot, on_device=on_device)
        self._steps = self._fetches = 0
        self._tables: dict[str, LineTable] = {}  # of the steps, by slot
        self._exact = False  # a tracer runs beside the sampler
        self._between = Sampler(context.slot, _BETWEEN_INTERVAL_S)
        self._between_tables: dict[str, LineTable] = {}  # by hook, or by part of validation
        self._pace, self._later = (
            ChangeOfPace(),
            Sampler(context.slot, _LATER_INTERVAL_S, on_device),
        )
        self._later_tables: dict[str, LineTable] = {}
        self._stretch, self._in_sampled_step = "", False
        self._stretches, self._slow_stretches = Counter[str](), Counter[str]()
        self._workers, self._samples_workers = WorkerSamples(), True
        self.guard.on = self.settings.lines and not self.run.rank
        if self.settings.lines:
            self.scheduler.request(self, _REQUEST)

    def step_begins(self, step: Step) -> None:
        if step.owner is self:
            self._stretch_ends()
            self._later.stop()
            self._in_sampled_step = True
            self._sampler.start()

    def slot_begins(self, slot: str) -> None:
        if self._exact and self._in_sampled_step:
            self._sampler.tracer.start()

    def step_ends(self, step: Step) -> None:
        if step.owner is not self:
            return
        self._in_sampled_step = False
        self._sampler.stop()
        self._sampler.tracer.visits.clear()
        samples = self._sampler.take()
        held = self._sampler.held_ns > max(_MOSTLY_HELD * samples.total(), _LEAST_HELD_NS)
        if held and not (self._exact or self._steps or obstacle()):
            self._exact = True  # and these samples may have the wrong lines
        elif samples and step.complete:
            self._add(samples, step)
        sampled_ns = sum(table.total_ns for table in self._tables.values())
        if self._steps > _REQUEST.least_steps and sampled_ns > _ENOUGH_NS:
            self.scheduler.release(self)

    def steps_timed(self, steps: list[Step]) -> None:
        if self._samples_workers and steps and steps[-1].epoch + 1 >= _SAMPLED_EPOCHS:
            self._samples_workers = False
            self._workers.detach()
        if self._pace.times_left and not self._later.running:
            self._take_later()
            if self._pace.shows_in([sum(step.spent.values()) for step in steps if step.clean]):
                self._stretch_ends()
                self._later.start(longest_s=_LATER_S)

    def _take_later(self) -> None:
        self._later.stop()
        samples = self._later.take()
        for sample, ns in samples.items():
            if sample.slot.startswith(slots.APART_MARK):
                self._add_between(sample, ns)
            else:
                _table_of(sample, self._later_tables).add(sample, ns)

    def _add(self, samples: Counter[Sample], step: Step) -> None:
        for sample, ns in samples.items():
            if sample.slot not in APART and not (sample.slot is LOADER and step.at_loader_boundary):
                _table_of(sample, self._tables).add(sample, ns, self._steps)
        self._steps, self._fetches = self._steps + 1, self._fetches + (not step.at_loader_boundary)

    def between_steps(self, stretch: str, hook: str) -> None:
        if stretch is STARTUP:
            self._stretch_ends()
            if self._samples_workers:
                with suppress(OSError):  # no temporary folder; the other lines need none
                    self._workers.attach(flatten_loaders(self.run.loaders()))
        elif (hook or stretch is not slots.IDLE) and not self._in_sampled_step:
            kind = slots.EPOCH_HOOK if stretch is slots.IDLE else stretch
            if not (self._between.running and kind == self._stretch):
                self._stretch_ends()
                self._stretch_begins(kind)

    def _stretch_begins(self, kind: str) -> None:
        """Only its end shows whether it is slow, and a last evaluation has no next time."""
        self._stretches[kind] += 1
        count = self._stretches[kind]
        due = count <= _MOST_STRETCHES or count % _MOST_STRETCHES == 0
        if due and not self._later.running and self._slow_stretches[kind] < _MOST_SLOW:
            self._stretch = kind
            self._between.start(until=_TRAINING)

    def _stretch_ends(self) -> None:
        if not self._stretch:
            return
        self._between.stop()
        samples, kind, self._stretch = self._between.take(), self._stretch, ""
        self._slow_stretches[kind] += samples.total() > _SLOW_NS
        for sample, ns in samples.items():
            self._add_between(sample, ns)

    def _add_between(self, sample: Sample, ns: int) -> None:
        (stretch, name), phase = slots.stretch_and_name(sample.slot), EPOCH_HOOKS
        if self.run.found_by_hooks:  # what is validation shows only afterwards
            phase = name = BETWEEN_STEPS
        elif stretch == slots.VALIDATION:
            phase, name = VALIDATING, name or REST
        if name and stretch not in (slots.PROFILER, STARTUP):
            if name not in self._between_tables:
                self._between_tables[name] = LineTable(phase, name)
            self._between_tables[name].add(sample, ns)

    def finish(self, error: BaseException | None) -> None:
        self._take_later()
        self._stretch_ends()

    def detach(self) -> None:
        try:
            self._sampler.stop()
            self._between.stop()
            self._later.stop()
            restore_switch_interval()
        finally:
            self._workers.close()

    def result(self) -> Measurements:
        steps = {slot: self._fetches if slot is LOADER else self._steps for slot in self._tables}
        return Measurements(
            step_lines={slot: self._tables[slot].result(n) for slot, n in steps.items() if n},
            hook_lines={name: table.result() for name, table in self._between_tables.items()},
            later_lines={slot: table.result() for slot, table in self._later_tables.items()},
            worker_lines=self._worker_lines(),
        )

    def _worker_lines(self) -> SampledLines:
        table = LineTable(LOADER, everything=True)
        for sample, ns in self._workers.read().items():
            table.add(sample, ns)
        return table.result()


def _table_of(sample: Sample, tables: dict[str, LineTable]) -> LineTable:
    slot = BACKWARD if sample.slot is GRADIENT_WAIT else sample.slot
    if slot not in tables:
        hook = None if slot in PHASES else slot
        tables[slot] = LineTable(OTHER if hook else slot, hook, bool(hook) or slot is LOADER)
    return tables[slot]
