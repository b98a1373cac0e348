"""The collector of lines: from a few steps, from slow epoch hooks, and from a loader's worker."""

import time
from collections import Counter
from contextlib import suppress

from fitprof.analysis.derive.measurements import Measurements, SampledLines
from fitprof.collect.lines.sampler import Sample, Sampler, restore_switch_interval
from fitprof.collect.lines.table import LineTable
from fitprof.collect.lines.workers import WorkerSamples
from fitprof.collect.protocol import Collector, Context, Request
from fitprof.collect.steps.batches import flatten_loaders
from fitprof.collect.steps.slots import APART, BACKWARD, GRADIENT_WAIT, LOADER, OTHER, STARTUP
from fitprof.collect.steps.step import Step
from fitprof.record.parts import EPOCH_HOOKS, PHASES

_REQUEST = Request(
    most_steps=10, least_steps=2, after_clean_steps=3, latest_start=15, takes_trace_warmup=True
)
_ENOUGH_NS = 1e9
_SLOW_HOOK_S, _MOST_HOOKS, _SAMPLED_EPOCHS = 0.05, 8, 3


class LineCollector(Collector):
    """Samples on rank 0. A hook that was slow is sampled the next time that it runs."""

    part, kind = "sampling lines", "lines"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sampler = Sampler(context.slot)
        self._steps = self._fetches = 0
        self._tables: dict[str, LineTable] = {}  # of the steps, by slot
        self._hook_tables: dict[str, LineTable] = {}
        self._slow_hooks: set[str] = set()
        self._hook, self._hook_began = "", 0.0  # that runs
        self._workers, self._samples_workers = WorkerSamples(), True
        self.guard.on = self.settings.lines and not self.run.rank
        if self.settings.lines:
            self.scheduler.request(self, _REQUEST)

    def step_begins(self, step: Step) -> None:
        if step.owner is self:
            self._sampler.start()

    def step_ends(self, step: Step) -> None:
        if step.owner is not self:
            return
        self._sampler.stop()
        if (samples := self._sampler.take()) and step.complete:
            self._add(samples, step)
        sampled_ns = sum(table.total_ns for table in self._tables.values())
        if self._steps > _REQUEST.least_steps and sampled_ns > _ENOUGH_NS:
            self.scheduler.release(self)

    def steps_timed(self, steps: list[Step]) -> None:
        if self._samples_workers and steps and steps[-1].epoch + 1 >= _SAMPLED_EPOCHS:
            self._samples_workers = False
            self._workers.detach()

    def _add(self, samples: Counter[Sample], step: Step) -> None:
        for sample, ns in samples.items():
            slot = BACKWARD if sample.slot is GRADIENT_WAIT else sample.slot
            if slot not in APART and not (slot is LOADER and step.at_loader_boundary):
                if slot not in self._tables:
                    hook = None if slot in PHASES else slot
                    everything = bool(hook) or slot is LOADER
                    self._tables[slot] = LineTable(OTHER if hook else slot, hook, everything)
                self._tables[slot].add(sample, ns, self._steps)
        self._steps, self._fetches = self._steps + 1, self._fetches + (not step.at_loader_boundary)

    def between_steps(self, stretch: str, hook: str) -> None:
        if self._hook:
            self._hook_ends(self._hook)
        self._hook, self._hook_began = hook, time.monotonic()
        if hook in self._slow_hooks:
            self._sampler.start()
        elif stretch is STARTUP and self._samples_workers:
            with suppress(OSError):  # no temporary folder; the other lines need none
                self._workers.attach(flatten_loaders(self.run.loaders()))

    def _hook_ends(self, name: str) -> None:
        if name in self._slow_hooks:
            self._slow_hooks.discard(name)
            self._sampler.stop()
            table = _table(self._sampler.take(), EPOCH_HOOKS, name)
            if table.total_ns > _SLOW_HOOK_S / 2 * 1e9:  # it may be slow only now and then
                self._hook_tables[name] = table
        elif name not in self._hook_tables and len(self._hook_tables) < _MOST_HOOKS:
            slow = time.monotonic() - self._hook_began >= _SLOW_HOOK_S
            self._slow_hooks.update([name] * slow)

    def detach(self) -> None:
        try:
            self._sampler.stop()
            restore_switch_interval()
        finally:
            self._workers.close()

    def result(self) -> Measurements:
        steps = {slot: self._fetches if slot is LOADER else self._steps for slot in self._tables}
        return Measurements(
            step_lines={slot: self._tables[slot].result(n) for slot, n in steps.items() if n},
            hook_lines={name: table.result() for name, table in self._hook_tables.items()},
            worker_lines=self._worker_lines(),
        )

    def _worker_lines(self) -> SampledLines:
        samples = self._workers.read()
        lines = _table(samples, LOADER).result()
        return lines._replace(idle_ms=samples.total() / 1e6 - lines.ms)


def _table(samples: Counter[Sample], phase: str, hook: str | None = None) -> LineTable:
    table = LineTable(phase, hook, everything=True)
    for sample, ns in samples.items():
        table.add(sample, ns)
    return table
