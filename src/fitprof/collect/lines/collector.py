"""The collector of lines: from a few steps, from slow epoch hooks, and from a loader's worker."""

import time
from collections import Counter
from collections.abc import Iterator

from fitprof.analysis.findings.finding import matters
from fitprof.collect.lines.sampler import Sample, Sampler, restore_switch_interval
from fitprof.collect.lines.table import LineTable, dearest
from fitprof.collect.lines.workers import WorkerSamples
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.batches import flatten_loaders
from fitprof.collect.steps.slots import APART, BACKWARD, GRADIENT_WAIT, LOADER, OTHER
from fitprof.collect.steps.timer import WARMUP_STEPS, Step
from fitprof.record.parts import EPOCH_HOOKS, PHASES, Line, Record, Stack

_LEAST_STEPS, _MOST_STEPS, _ENOUGH_NS = 2, 10, 1e9
_CLEAN_STEPS_FIRST = 3  # the headline figures matter more
_SLOW_HOOK_S, _MOST_HOOKS, _SAMPLED_EPOCHS = 0.05, 8, 3


class LineCollector(Collector):
    """Rank 0 samples. The others wait for it, so they choose the same steps."""

    part, kind = "sampling lines", "lines"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.guard.on = self.settings.lines
        self._sampler, self._folder = Sampler(context.slot), context.folder
        self._steps_left = _MOST_STEPS
        self._clean_steps = self._steps = self._fetches = 0
        self._chosen = False
        self._tables: dict[str, LineTable] = {}  # of the steps, by slot
        self._hook_tables: dict[str, LineTable] = {}
        self._slow_hooks: set[str] = set()
        self._hook_began = 0.0
        self._workers: WorkerSamples | None = None
        self._epochs = 0

    def wants_steps(self) -> bool:
        return self._steps_left > 0

    def loader_ready(self) -> None:
        if self._epochs < _SAMPLED_EPOCHS and not self.run.rank and (folder := self._folder()):
            self._workers = self._workers or WorkerSamples(folder / ".workers")
            self._workers.attach(flatten_loaders(self.run.loaders()))

    def loop_starts(self, steps: float, epochs: float) -> None:
        self._steps_left = int(max(_LEAST_STEPS, min(_MOST_STEPS, steps / 8)))

    def epoch_ends(self, epoch: int) -> None:
        self._epochs += 1
        if self._workers is not None and self._epochs >= _SAMPLED_EPOCHS:
            self._workers.detach()

    def step_begins(self, step: Step) -> None:
        taken = step.planned if self.run.setup.world_size > 1 else step.instrumented
        # A run of one-step epochs has no clean steps to wait for.
        spared = self._clean_steps >= _CLEAN_STEPS_FIRST or step.index >= 5 * _CLEAN_STEPS_FIRST
        free = step.spare or (spared and not taken)
        if self._steps_left and free and step.index >= WARMUP_STEPS:
            step.instrumented = step.planned = self._chosen = True
            if not (self.run.rank or step.traced):
                self._sampler.start()

    def step_ends(self, step: Step) -> None:
        self._clean_steps += step.ran and step.clean
        chosen, self._chosen = self._chosen, False
        if not chosen:
            return
        self._sampler.stop()
        samples = self._sampler.take()
        self._steps_left -= step.ran
        if step.ran and not step.cut_short and samples:
            self._add(samples, step)
        sampled_ns = sum(table.total_ns for table in self._tables.values())
        if (
            self._steps > _LEAST_STEPS
            and sampled_ns > _ENOUGH_NS
            and self.run.setup.world_size == 1
        ):
            self._steps_left = 0

    def _add(self, samples: Counter[Sample], step: Step) -> None:
        for sample, ns in samples.items():
            slot = BACKWARD if sample.slot is GRADIENT_WAIT else sample.slot
            if slot not in APART and not (slot is LOADER and step.edge):
                if slot not in self._tables:
                    hook = None if slot in PHASES else slot
                    everything = bool(hook) or slot is LOADER
                    self._tables[slot] = LineTable(OTHER if hook else slot, hook, everything)
                self._tables[slot].add(sample, ns, self._steps)
        self._steps, self._fetches = self._steps + 1, self._fetches + (not step.edge)

    def hook_begins(self, name: str) -> None:
        self._hook_began = time.monotonic()
        if name in self._slow_hooks and not self._chosen and not self.run.rank:
            self._sampler.start()

    def hook_ends(self, name: str) -> None:
        if name in self._slow_hooks and not self._chosen:
            self._slow_hooks.discard(name)
            self._sampler.stop()
            table = LineTable(EPOCH_HOOKS, name, everything=True)
            for sample, ns in self._sampler.take().items():
                table.add(sample, ns)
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
            if self._workers is not None:
                self._workers.close()

    def fill(self, record: Record) -> None:
        lines: list[Line] = []
        stacks: list[Stack] = []
        for table, ms_a_ns, steps in self._scaled(record):
            lines += table.lines(ms_a_ns, steps)
            stacks += table.stacks(ms_a_ns)
        record.lines, record.stacks = dearest(lines, stacks)

    def _scaled(self, record: Record) -> Iterator[tuple[LineTable, float, int]]:
        """Each table, with what brings its nanoseconds to milliseconds a step, and its steps."""
        totals, in_workers = record.totals, self._in_workers(record)
        yield from in_workers
        for slot, table in list(self._tables.items()):
            steps = self._fetches if slot is LOADER else self._steps
            if steps and not (slot is LOADER and in_workers):
                yield table, 1e-6 / steps, steps
        hooks_s = totals.epoch_hooks | totals.validation_parts
        for name, table in list(self._hook_tables.items()):
            if name in hooks_s and totals.steps:
                yield table, 1000 * hooks_s[name] / totals.steps / table.total_ns, 1

    def _in_workers(self, record: Record) -> list[tuple[LineTable, float, int]]:
        steps, table = record.steps, LineTable(LOADER, everything=True)
        if self._workers is None or steps is None:
            return []
        wait_ms = (steps.host_phases_ms or steps.phases_ms).get(LOADER, 0.0)
        samples = self._workers.read() if matters(wait_ms, steps.total_ms) else Counter()
        for sample, ns in samples.items():
            table.add(sample, ns)
        # The workers deliver one batch a step between them. If the steps wait long for that, a
        # worker was idle only before they began.
        batch_ms = steps.total_ms * (record.setup.num_workers or 1)
        whole_ns = table.total_ns if wait_ms > steps.total_ms / 3 else samples.total()
        return [(table, batch_ms / whole_ns, 1)] if table.total_ns else []

    def notes(self, record: Record) -> Iterator[str]:
        if not (record.stacks or self.run.rank):
            yield "No lines were sampled: the run was too short, or its steps were too quick."
