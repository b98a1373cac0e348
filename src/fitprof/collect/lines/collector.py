"""The collector of lines: from a few steps, from what runs between steps, and from a worker."""

from collections import Counter

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.lines.later import ChangeOfPace
from fitprof.collect.lines.resampling import CHANGE, PACE, Resampler
from fitprof.collect.lines.sampler import Sample, Sampler, restore_switch_interval
from fitprof.collect.lines.table import LineTable, table_of, worker_lines
from fitprof.collect.lines.tracer import obstacle
from fitprof.collect.protocol import Collector, Context, Request
from fitprof.collect.steps import slots
from fitprof.collect.steps.slots import APART, LOADER, STARTUP
from fitprof.collect.steps.step import CAPTURE, Step
from fitprof.record.parts import BETWEEN_STEPS, EPOCH_HOOKS, REST, VALIDATING

_REQUEST = Request(
    most_steps=10, least_steps=2, after_clean_steps=3, latest_start=15, takes_trace_warmup=True
)
_ENOUGH_NS, _SAMPLED_EPOCHS = 1e9, 3
_MOSTLY_HELD, _LEAST_HELD_NS = 0.2, 4e6  # of a step, in which native code kept the sampler out
_BETWEEN_INTERVAL_S, _SLOW_NS = 0.004, 50e6
_MOST_SLOW, _MOST_STRETCHES = 3, 100  # of each kind; after that, only every so many is sampled
_TRAINING = (STARTUP, LOADER, slots.TRANSFER, slots.FORWARD)


class LineCollector(Collector):
    """Samples on rank 0, and on every rank after a change or for a capture."""

    part, kind = "sampling lines", "lines"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        on_device = self.run.device.type != "cpu"
        self._sampler = Sampler(context.sight, on_device=on_device)
        self._steps = self._fetches = 0
        self._tables: dict[str, LineTable] = {}  # of the steps, by slot
        self._exact = False  # a tracer runs beside the sampler
        self._between = Sampler(context.sight, _BETWEEN_INTERVAL_S)
        self._between_tables: dict[str, LineTable] = {}  # by hook, or by part of validation
        self._pace, self._later = ChangeOfPace(), Resampler(context, self._add_between)
        self._changed = False  # and its lines are still to be sampled
        self._stretch, self._in_sampled_step = "", False
        self._stretches, self._slow_stretches = Counter[str](), Counter[str]()
        self._workers, self._leads = context.workers, not self.run.rank
        self._workers.samples_first = self.settings.lines and self._leads
        self.guard.on = self.settings.lines
        if self.settings.lines:
            self.scheduler.request(self, _REQUEST)

    def step_begins(self, step: Step) -> None:
        if step.owner is self and self._leads:
            self._stretch_ends()
            self._later.end()
            self._in_sampled_step = True
            self._sampler.start()

    def slot_begins(self, slot: str) -> None:
        if self._exact and self._in_sampled_step:
            self._sampler.tracer.start()

    def step_ends(self, step: Step) -> None:
        if not self._in_sampled_step:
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
        if self._workers.samples_first and steps and steps[-1].epoch + 1 >= _SAMPLED_EPOCHS:
            self._workers.stop_sampling_first()
        later = self._later
        later.end_if_due()
        if self._changed:
            self.steps_change()
        follows = self._leads and self._pace.times_left and not later.running
        if follows and self._pace.shows_in([sum(s.spent.values()) for s in steps if s.clean]):
            self._sample_again(PACE)

    def _sample_again(self, reason: str, until_step: int = 0) -> None:
        self._stretch_ends()
        self._later.start(reason, until_step)

    def steps_change(self) -> None:
        """Past the budget, it samples as soon as there is room again."""
        self._changed = self._later.reason is CAPTURE or not self._later.may_follow_change()
        if not self._changed:
            self._sample_again(CHANGE)

    def capture_begins(self, traced_step: int) -> None:
        self._sample_again(CAPTURE, traced_step)

    @property
    def at_work(self) -> bool:
        return self._later.reason in (CHANGE, CAPTURE)

    def _add(self, samples: Counter[Sample], step: Step) -> None:
        for sample, ns in samples.items():
            if sample.slot not in APART and not (sample.slot is LOADER and step.at_loader_boundary):
                table_of(sample, self._tables).add(sample, ns, self._steps)
        self._steps, self._fetches = self._steps + 1, self._fetches + (not step.at_loader_boundary)

    def between_steps(self, stretch: str, hook: str) -> None:
        if stretch is STARTUP:
            self._stretch_ends()
        elif (hook or stretch is not slots.IDLE) and self._leads and not self._in_sampled_step:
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
        self._later.end()
        self._stretch_ends()

    def detach(self) -> None:
        self._sampler.stop()
        self._between.stop()
        self._later.stop()
        restore_switch_interval()

    def result(self) -> Measurements:
        if not self._leads:
            return Measurements(resamplings=self._later.results)
        steps = {slot: self._fetches if slot is LOADER else self._steps for slot in self._tables}
        return Measurements(
            step_lines={slot: self._tables[slot].result(n) for slot, n in steps.items() if n},
            hook_lines={name: table.result() for name, table in self._between_tables.items()},
            later_lines={slot: table.result() for slot, table in self._later.tables.items()},
            worker_lines=worker_lines(self._workers.first_samples()),
            resamplings=self._later.results,
        )
