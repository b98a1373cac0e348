"""A step's course: it is granted, timed, given its kind, and then booked with others."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from fitprof.analysis.derive.measurements import Workload
from fitprof.collect.machine.means import Integrals
from fitprof.collect.run import RunInfo
from fitprof.collect.steps import slots
from fitprof.collect.steps.clock import DeviceClock
from fitprof.collect.steps.step import Step, StepKind
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.private import torch_api
from fitprof.record.parts import LOGGING, WARMUP_STEPS, Point, Steps, Totals
from fitprof.record.stretches import Stretch
from fitprof.session.collectors import Collectors
from fitprof.session.scheduler import Scheduler
from fitprof.session.timing.recent import RecentSteps
from fitprof.session.timing.statistics import StepStatistics
from fitprof.session.timing.stretches import Stretches
from fitprof.session.timing.timer import SlotTimer
from fitprof.session.timing.totals import RunTotals

_BOOK_EVERY_NS = 100_000_000
_COMPILING_UNSEEN = (
    "A step that compiles counts as clean: this version of torch lacks the counters that tell."
)


class Position(NamedTuple):
    """Where the loop is. It changes whenever the loop does anything."""

    step: int  # that runs, or comes next
    slot: str
    since_ns: int


class Times(NamedTuple):
    """The timer's figures so far."""

    totals: Totals
    steps: Steps | None
    series: list[Point]
    workload: Workload | None
    stretches: list[Stretch]


class StepRecorder:
    """Opens and closes steps. `log` gets the live points, and `upkeep` comes after each lot."""

    def __init__(
        self,
        run: RunInfo,
        clock: DeviceClock | None,
        began_ns: int,
        scheduler: Scheduler,
        collectors: Collectors,
        notifier: Notifier,
        log: Callable[[Point], None],
        upkeep: Callable[[], None],
        machine: Callable[[], Integrals | None],
    ) -> None:
        self._reading_clock = Guard("the device's clock", notifier)
        self._summing = Guard("step timing", notifier, kind="steps")
        self.timer = SlotTimer(clock, self._slot_begins, self._reading_clock.fail)
        self.totals = RunTotals(self.timer, began_ns)
        self.recent = RecentSteps(run.setup.world_size)
        self.last_step: Step | None = None
        self.has_batch = False  # the open step has got its batch
        self.watched = False  # collectors hear of the open step
        self._scheduler, self._collectors, self._notifier = scheduler, collectors, notifier
        self._log, self._upkeep, self._book_at, setup = log, upkeep, 0, run.setup
        self._on_device, accumulates = clock is not None, (setup.accumulate_grad_batches or 1) > 1
        self._statistics = StepStatistics(setup.log_every_n_steps or 0, accumulates)
        self.stretches, self._machine = Stretches(self._on_device), machine
        self._cutting = Guard("finding changes", notifier, kind="steps")
        self._of_clean_steps = False
        self._lock = threading.RLock()  # of the statistics, which the watchdog's thread reads
        self._graphs = torch_api.compiled_graphs()

    def begin_step(self) -> Step:
        self.end_step()  # also with none open: what follows is fitprof's time
        counts = self.totals.counts
        step = self.last_step = Step(counts.steps, counts.epochs - 1)
        if self._scheduler.grant(step) and not self._scheduler.wants_batch:
            self._watch(step)
        self.timer.open(step, slots.OTHER)
        return step

    def first_batch(self, step: Step, batch: Any, batch_index: int) -> None:
        self.timer.push(slots.PROFILER)
        self._scheduler.first_batch(step, batch, batch_index)
        if not self._scheduler.wants_batch:
            self._watch(step)
            self._collectors.refresh()  # a job that hangs often does so in this step
        self.timer.pop(slots.PROFILER)

    def batch_outgrows(self, step: Step, elements: float) -> None:
        self._scheduler.batch_outgrows(step, elements)
        if step.outgrows:
            owner = self._scheduler.larger_batches_owner
            self._collectors.tell_only(owner, lambda each: each.step_begins(step))

    def _watch(self, step: Step) -> None:
        """The owner hears first, since it may find that it cannot trace after all."""
        self.watched, owner = True, step.owner
        self._collectors.tell_only(owner, lambda each: each.step_begins(step))
        self._scheduler.confirm(step)
        self._collectors.tell(lambda each: each.step_begins(step), but=owner)
        self.timer.observed = step.kind is StepKind.INSTRUMENTED

    def _slot_begins(self, slot: str) -> None:
        if slot is not slots.GRADIENT_WAIT:  # which is a part of backward
            self._collectors.tell(lambda each: each.slot_begins(slot))

    def end_step(self, disturbed: bool = False) -> None:
        """`disturbed` says that its time is not that of a step."""
        timer, had_batch, watched = self.timer, self.has_batch, self.watched
        step = timer.close(slots.PROFILER)
        self.has_batch = self.watched = timer.observed = False
        if step is None:
            return
        step.ran |= had_batch and slots.FORWARD in step.spent
        self.totals.add(step)
        if step.complete:
            timer.pending.append(step)
            disturbed |= torch_api.compiled_graphs() != self._graphs and self._compiled(step)
        else:
            step.visits = None
        self._scheduler.settle(step, disturbed)
        if watched:
            self._collectors.tell(lambda each: each.step_ends(step), but=step.owner)
            self._collectors.tell_only(step.owner, lambda each: each.step_ends(step))
            if step.owner is not None:
                self._collectors.refresh(step.owner)
        elif step.outgrows:
            owner = self._scheduler.larger_batches_owner
            self._collectors.tell_only(owner, lambda each: each.step_ends(step))
        # Booking many quick steps at once costs a fraction of booking each.
        if watched or timer.since >= self._book_at:
            self._book_at = timer.since + _BOOK_EVERY_NS
            self.book()
            self._upkeep()

    def _compiled(self, step: Step) -> bool:
        self.ignore_compiling()
        if step.index >= WARMUP_STEPS and self._graphs is not None:
            self.totals.counts.recompiles += 1
            self.totals.counts.recompile_s += sum(step.spent.values()) / 1e9
        return True

    def ignore_compiling(self) -> None:
        """What has been compiled until now is no step's doing."""
        self._graphs = torch_api.compiled_graphs()

    def book(self, flush: bool = False) -> None:
        steps = list(self.timer.finished(flush))
        for step in steps:
            if not step.spent:
                self._scheduler.set_aside(step)
        self._collectors.tell(lambda each: each.steps_timed(steps))
        self._summing(self._add, self._statistics, steps)
        if steps and self._summing.on:
            self._cutting(self._mark, steps[-1])
        self.recent.extend(steps)

    def _add(self, statistics: StepStatistics, steps: list[Step]) -> None:
        with self._lock:
            self._statistics = statistics
            points = list(filter(None, map(statistics.add, steps)))
        for point in points:  # outside the lock, since a user's logger may hang
            self._log(point)

    def _mark(self, last: Step) -> None:
        with self._lock:
            if self._statistics.has_clean_steps and not self._of_clean_steps:  # others stood in
                self._of_clean_steps, self.stretches = True, Stretches(self._on_device)
            changes = self.stretches.changes
            self.stretches.add(self._statistics.mark(last, self._machine()))
        if self.stretches.changes > changes:
            self._collectors.tell(lambda each: each.steps_change())

    def recent_steps(self) -> Stretch | None:
        """For any thread."""
        with self._lock:
            return self._cutting(self.stretches.recent)

    def stop(self) -> None:
        """Ends a step that an exception cut short. It counts only if its hooks had run."""
        if (step := self.timer.step) is not None and LOGGING not in (*step.spent, self.timer.slot):
            step.cut_short = True
        self.end_step()
        if torch_api.compiled_graphs() is None:
            self._notifier.note("steps", _COMPILING_UNSEEN)
        if self.timer.clock is not None:
            self._reading_clock(self.timer.clock.wait)
        self.book(flush=True)

    def recheck(self) -> None:
        """Sums the steps up again if another rank has slowed some that looked clean."""
        if steps := self._scheduler.recheck():
            self._summing(self._add, StepStatistics(), steps)

    def position(self) -> Position:
        return Position(self.totals.counts.steps, self.timer.slot, self.timer.since)

    def times(self) -> Times:
        """For any thread."""
        totals = self.totals.until_now()
        return self._summing(self._times, totals) or Times(totals, None, [], None, [])

    def _times(self, totals: Totals) -> Times:
        with self._lock:
            sums = self._statistics
            steps, series, workload = sums.result(self._on_device), sums.series(), sums.workload()
            stretches = self._cutting(self.stretches.result) or []
        if steps is not None:  # a mean is known only if every batch's count is
            samples, tokens = totals.samples and steps.samples, totals.tokens and steps.tokens
            steps = replace(steps, samples=samples, tokens=tokens)
        return Times(totals, steps, series, workload, stretches)
