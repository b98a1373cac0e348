"""Grants steps to collectors, and decides whether each step is warm-up, instrumented or clean.

Ranks wait for each other, so one rank's instrumented step is slow on all of them. Every rank
therefore makes the same plan from the settings and the step's index, with no collective, and sets
the same steps aside. What only one rank can know, such as a trace that it asks for, is announced
in the ranks' store and taken out of every rank's figures at the end.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from fitprof.collect.protocol import Request
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.step import CAPTURE, WATCHED_STEPS, Step, StepKind, TraceWindow
from fitprof.collect.traces.schedule import TraceSchedule
from fitprof.notifier import Notifier
from fitprof.record.parts import WARMUP_STEPS
from fitprof.settings import Settings

_MOST_KEPT_STEPS = 4096  # in a longer run, a few waits weigh little
_LONGEST_ACCUMULATION = 16
_SHARE_OF_RUN = 1 / 8
_FAR_LARGER = 1.25


class OtherRanks(Protocol):
    """Passes the indices of steps among the ranks. No rank waits for another."""

    def announce(self, step: int) -> None: ...

    def announced(self) -> set[int]:
        """By all ranks so far."""


class _Waits:
    """The steps that wait for another rank's slow one: all up to the next that updates."""

    def __init__(self, run: RunInfo) -> None:
        setup = run.setup
        # A loop that says nothing of accumulation may do it by hand.
        batches = None if setup.manual_optimization else setup.accumulate_grad_batches
        updates = run.stage == "fit" and bool(run.optimizers())
        most = (batches or _LONGEST_ACCUMULATION) if updates else 1
        self.steps_left, self._most = 0, most * (setup.world_size > 1)

    def is_slow(self, step: Step, slowed: bool) -> bool:
        """For each step in turn. A trace's export, say, comes after its last step."""
        waits = self.steps_left > 0
        if slowed:
            self.steps_left = self._most
        elif waits:
            self.steps_left = 0 if step.updates else self.steps_left - 1
        return slowed or waits


class Scheduler:
    """One rank's scheduler. `collect.protocol.Scheduling` describes what collectors ask of it."""

    def __init__(
        self, settings: Settings, run: RunInfo, notifier: Notifier, ranks: OtherRanks
    ) -> None:
        self._settings, self._run, self._notifier, self._ranks = settings, run, notifier, ranks
        self._alone, self._traces_here = run.setup.world_size == 1, settings.traces_rank(run.rank)
        traced = any(map(settings.traces_rank, range(run.setup.world_size)))
        self.traces = TraceSchedule(settings, on=settings.trace and traced and not run.dry_run)
        self._active = True  # False while there is nothing to grant
        self._requests: dict[object, Request] = {}
        self._granted: Counter[object] = Counter()
        self.tracer: object = None  # the collector that trace windows are granted to
        self._extra_windows: list[TraceWindow] = []  # that only this rank knows of
        self._loader_work: list[Callable[[], object]] = []
        self._first_step_work: list[Callable[[Any, int], object]] = []
        self._put_off = self._busy_beside = False
        self._run_steps, self._clean_steps = math.inf, 0
        self.usual_elements = math.inf  # a batch with more outgrows the earlier ones
        self.larger_batches_owner: object = None
        self._waits = _Waits(run)
        self._kept: list[Step] | None = None if self._alone else []
        # Of the step that runs:
        self._planned = self._unplanned = False  # it is slowed, and every rank knows, or only this
        self._served: object = None

    def request(self, owner: object, request: Request) -> None:
        self._requests[owner] = request

    def request_traces(self, owner: object) -> None:
        self.tracer = owner

    def request_larger_batches(self, owner: object) -> None:
        self.larger_batches_owner, self.usual_elements = owner, 0

    def batch_outgrows(self, step: Step, elements: float) -> None:
        self.usual_elements = _FAR_LARGER * elements
        if step.index >= WARMUP_STEPS:
            step.outgrows = self._unplanned = True

    def trace_next(self, steps: int, reason: str = "request") -> None:
        if self.tracer is not None and self._traces_here:
            del self._extra_windows[self._settings.max_traces :]
            steps = min(steps, self._settings.max_trace_steps)
            self._extra_windows.append(TraceWindow(reason, steps))
            self._active = True

    def capture(self, first_step: int, steps: int) -> None:
        """Every rank is asked for the same steps, so theirs can be matched."""
        if self.tracer is not None:
            self._extra_windows.append(TraceWindow(CAPTURE, steps, first_step=first_step))
            self._active = True

    @property
    def captures(self) -> bool:
        return any(each.reason == CAPTURE and each.is_open for each in self._extra_windows)

    def release(self, owner: object) -> None:
        if owner is self.tracer:
            self.tracer, self._extra_windows, self._busy_beside = None, [], False
            if self._alone:
                self.traces.stop()
        elif self._alone:
            self._requests.pop(owner, None)

    def before_loader(self, work: Callable[[], object]) -> None:
        self._loader_work.append(work)

    def before_first_step(self, work: Callable[[Any, int], object]) -> None:
        self._first_step_work.append(work)

    def works_beside(self, busy: bool) -> None:
        self._busy_beside = busy

    @property
    def more_traces(self) -> bool:
        return self.traces.more_windows or any(window.is_open for window in self._extra_windows)

    def loop_starts(self, steps: float, epochs: float) -> None:
        """The most steps and epochs that will run."""
        self._run_steps, short = steps, self.traces.shortfall(steps, epochs)
        if (
            short
            and steps
            and self._run.stage == "fit"
            and self.tracer
            and self._traces_here
            and self.traces.on
        ):
            self._notifier.warn(f"fitprof will record {short[0]}: {short[1]}.")

    def loader_ready(self) -> None:
        while self._loader_work:
            self._loader_work.pop(0)()

    @property
    def wants_batch(self) -> bool:
        """Whether work waits for the first batch. A trace that began before it would hold it."""
        return bool(self._first_step_work)

    def first_batch(self, step: Step, batch: Any, batch_index: int) -> None:
        if not self._put_off and any(map(nn.parameter.is_lazy, self._run.model.parameters())):
            self._put_off, step.owner, step.window = True, None, None  # this step shapes them
            return
        while self._first_step_work:
            self._first_step_work.pop(0)(batch, batch_index)

    def grant(self, step: Step) -> bool:
        """Gives a step that begins to at most one collector. False if it is only to be timed."""
        self._active = self._active and self._has_work(step.index)
        if not self._active:
            self._unplanned = self._busy_beside
            return False
        traces = self.traces
        traces.advance(step.index, step.epoch)
        self._extra_windows = [window for window in self._extra_windows if window.is_open]
        extra = next((w for w in self._extra_windows if w.first_step <= step.index), None)
        self._unplanned = bool(extra or self._busy_beside or self.wants_batch)
        taken = self._reserved() or (self._alone and self._unplanned)
        self._served = None if taken else self._next_served(step.index)
        # Rank 0 estimates the first step.
        self._planned = bool(
            self._reserved() or traces.warming_up or self._served or not step.index
        )
        scheduled = traces.window if self.tracer and self._traces_here else None
        own = scheduled if scheduled and scheduled.is_open else None
        # An extra window that has begun goes on. One that has not waits for the scheduled one.
        step.window = extra if extra and (extra.begun or own is None) else own
        step.owner = self.tracer if step.window else self._served
        if step.window is not None:
            step.window.begun = True
        if self._planned or self._unplanned:
            step.kind = StepKind.INSTRUMENTED
        return True

    def _has_work(self, index: int) -> bool:
        return (
            index < WATCHED_STEPS
            or self.more_traces
            or self._reserved()
            or any(map(self._owes, self._requests))
            or self._waits.steps_left > 0
            or self.wants_batch
        )

    def _reserved(self) -> bool:
        """Whether the schedule's window has the step. No rank knows that another gave it up."""
        window = self.traces.window
        return window is not None and (window.is_open if self._alone else window.steps_left > 0)

    def _owes(self, owner: object) -> bool:
        """Whether its request has steps left."""
        if (request := self._requests.get(owner)) is None:
            return False
        wanted = max(request.least_steps, min(request.most_steps, _SHARE_OF_RUN * self._run_steps))
        return self._granted[owner] < int(wanted)

    def _next_served(self, index: int) -> object:
        due = (
            owner for owner in self._requests if self._owes(owner) and self._is_due(owner, index)
        )
        return min(due, key=lambda each: self._requests[each].after_clean_steps, default=None)

    def _is_due(self, owner: object, index: int) -> bool:
        request, clean_steps = self._requests[owner], self._clean_steps
        if self.traces.warming_up:
            return request.takes_trace_warmup and index >= WARMUP_STEPS
        if clean_steps >= request.after_clean_steps or index >= request.latest_start:
            return True
        last = request.takes_last_step and not self._granted[owner] and index + 1 >= self._run_steps
        # The first step may compile. The only clean step is worth more than any table.
        return last and index > 0 and (clean_steps > 0 or index < WARMUP_STEPS)

    def confirm(self, step: Step) -> None:
        """Once its owner has heard of a step: takes back a trace that could not begin."""
        if step.window is not None and (step.window.given_up or self.tracer is None):
            step.owner = step.window = None
            self._planned, self._unplanned = self._reserved(), self._busy_beside

    def settle(self, step: Step, disturbed: bool) -> None:
        """Decides the kind of a step that has ended."""
        warms_up = step.index < WARMUP_STEPS or step.at_loader_boundary
        slow, unplanned = self._planned, self._unplanned or disturbed
        if self._active and step.ran:
            slow = self._waits.is_slow(step, self._planned)
            self._clean_steps += not (slow or warms_up or (self._alone and unplanned))
            self._count_down(step)
        step.kind = StepKind.WARMUP if warms_up else StepKind.CLEAN
        if unplanned and step.complete and not self._planned:
            self.set_aside(step)
        elif slow or unplanned:
            step.kind = StepKind.INSTRUMENTED
        self._planned, self._unplanned, self._served = False, False, None
        if self._kept is not None and step.complete:
            self._kept.append(step)
            self._kept = self._kept if len(self._kept) <= _MOST_KEPT_STEPS else None

    def _count_down(self, step: Step) -> None:
        if self._served is not None and step.complete:
            self._granted[self._served] += 1
        for window in filter(None, {step.window, self.traces.window}):
            window.steps_left -= 1

    def set_aside(self, step: Step) -> None:
        """For a step whose time says nothing of the training, and that no other rank knows of."""
        step.kind = StepKind.INSTRUMENTED
        if not self._alone and step.index < _MOST_KEPT_STEPS:
            self._ranks.announce(step.index)

    def recheck(self) -> list[Step]:
        """At the end: all steps, if another rank's news has changed the kinds of some."""
        if not (self._kept and (announced := self._ranks.announced())):
            return []
        waits = _Waits(self._run)
        for step in self._kept:
            if waits.is_slow(step, step.index in announced):
                step.kind = StepKind.INSTRUMENTED
        return self._kept
