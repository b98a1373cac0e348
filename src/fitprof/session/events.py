"""The events of a loop, which an adapter in `loops/` reports. They are cut into steps here."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, TypeVar, cast

from fitprof.collect.protocol import Context
from fitprof.collect.steps import slots
from fitprof.collect.steps.backlog import Backlog
from fitprof.collect.steps.batches import Batch, BatchReaders
from fitprof.collect.steps.slots import LOADER, PROFILER, STARTUP
from fitprof.collect.steps.timer import WARMUP_STEPS, SlotTimer, Step
from fitprof.guard import Guard
from fitprof.private import autograd_api, torch_api
from fitprof.record.parts import LOGGING, Totals
from fitprof.session.collectors import Collectors
from fitprof.session.totals import add_up

T = TypeVar("T")
_BOOK_EVERY_NS = 100_000_000
_LONGEST_HURRIED_WAIT_S = 1.0
_LOGGED_SIZE_DIFFERS = (
    "The batch_size given to self.log is not the one that the batch's shapes show. Samples go by "
    "self.log where its calls agree. If that is a weight, such as a number of tokens, give "
    "count_samples."
)
_COMPILING_UNSEEN = (
    "A step that compiles counts as clean: this version of torch lacks the counters that tell."
)


class LoopEvents:
    """Opens and closes steps, moves the timer, and tells the collectors.

    An adapter gives a step's phases to `timer` itself. With `may_defer`, it passes every event
    through `backlog`. `upkeep` is called after each lot of steps.
    """

    def __init__(
        self, context: Context, collectors: Collectors, upkeep: Callable[[], None], may_defer: bool
    ) -> None:
        run, notifier = context.run, context.notifier
        self._reading_clock = Guard("the device's clock", notifier)
        self.timer = SlotTimer(context.clock, self._slot_begins, self._reading_clock.fail)
        self.backlog = Backlog(self.timer)
        self._clock = context.clock
        self.in_epoch = False
        self.watching = True  # False while steps need nothing but their timing
        self._collectors, self._tell, self._upkeep = collectors, collectors.tell, upkeep
        self._may_defer = may_defer and context.clock is None  # a device's events cannot wait
        self._readers = BatchReaders(
            run.model, run.loaders, run.stage == "fit", context.settings.count_samples
        )
        self._notifier = notifier
        self._counting = Guard("counting samples", notifier)
        self.has_other_ranks = run.setup.world_size > 1
        self._waiting = Guard("timing the wait for gradients", notifier)
        self._gradients_ready = partial(self._waiting, self.gradients_ready)
        self._totals = Totals()
        self._first_epoch_ns: tuple[float, float] | None = None  # of starting, and of rebuilding
        self._began_ns, self._steps_ns = self.timer.since, 0.0
        self._between_epochs = slots.EPOCH_HOOK + run.between_epochs
        self._fresh = True  # the loader has yet to give its first batch
        self._has_batch = False
        self._trial_batch: tuple[Any, int] | None = None
        self._loader_index = self._book_at = self._pulses = 0
        self._graphs = torch_api.compiled_graphs()

    def loader_ready(self) -> None:
        self.timer.switch(PROFILER)
        self._readers.clear()
        self._tell(lambda each: each.loader_ready())
        self._fresh = True
        self.timer.switch(STARTUP)

    def loop_starts(self, steps: float, epochs: float) -> None:
        if self.timer.step is None:
            self.timer.switch(slots.SETUP)
        self._tell(lambda each: each.loop_starts(steps, epochs))

    def epoch_begins(self) -> None:
        self.in_epoch = self._fresh = True
        self._totals.epochs += 1
        self.timer.switch(STARTUP)

    def epoch_ends(self) -> None:
        self._end_step()
        if self.in_epoch:
            self._book()  # before a hook frees what the epoch has kept
            self._tell(lambda each: each.epoch_ends(self._totals.epochs - 1))
        self.timer.switch(self._between_epochs if self._totals.epochs else slots.SETUP)
        self.in_epoch = False
        if self._first_epoch_ns is None and self._totals.epochs:
            self._first_epoch_ns = (self.timer.apart[STARTUP], self.timer.apart[slots.REBUILDING])

    def loop_ends(self) -> None:
        """What follows, such as the teardown, counts as set-up."""
        if self.timer.step is None:
            self.timer.switch(slots.SETUP)

    def hook_begins(self, name: str, of_epoch: bool = True) -> None:
        """A hook outside the steps. `of_epoch` is False for one that runs once a run."""
        timer = self.timer
        if timer.step is None:
            stretch = slots.EPOCH_HOOK if of_epoch else slots.SETUP
            timer.push((slots.VALIDATION if self.validating else stretch) + name)
            self._tell(lambda each: each.hook_begins(name))

    def hook_ends(self, name: str) -> None:
        timer = self.timer
        if timer.step is None and timer.stack and (slot := timer.stack[-1][0]).endswith(name):
            timer.switch(PROFILER)
            self._tell(lambda each: each.hook_ends(name))
            timer.pop(slot)

    @property
    def validating(self) -> bool:
        return self.timer.slot.startswith(slots.VALIDATION)

    def validation_restarts(self, workers: int) -> None:
        self._totals.validation_workers = workers

    def validation_part(self, name: str) -> None:
        """Lasts until the next part."""
        if self.validating:
            self.timer.switch(slots.VALIDATION + name)

    def fetch_begins(self) -> None:
        if not self.in_epoch:
            return
        timer = self.timer
        # A step may fetch for itself, and reading ahead fetches twice.
        if timer.step is None or (self._has_batch and not timer.stack):
            self._begin_step()
        if self._fresh and timer.step is not None:
            timer.step.edge = True
        timer.enter_phase(STARTUP if self._fresh else LOADER)

    def fetch_ends(self, raised: type | None = None) -> None:
        timer, step = self.timer, self.timer.step
        if step is None or not timer.stack:
            return
        timer.switch(timer.stack.pop()[1])
        self._fresh = self._fresh and not self._has_batch
        if raised is StopIteration:
            self._edge(step)
        else:
            step.fetches += 1

    def fetch(self, iterator: Iterator[T], guard: Guard) -> T:
        """`next`, timed. The first may fork workers, so it comes before its step and any trace."""
        first = self._fresh
        if not first:
            guard(self.fetch_begins)
        try:
            batch = next(iterator)
        except StopIteration:
            guard(self.fetch_ends, StopIteration)
            raise
        guard(self._first_fetched if first else self.fetch_ends)
        return batch

    def _first_fetched(self) -> None:
        if self.in_epoch:
            step = self._begin_step()
            step.edge, step.fetches, self._fresh = True, 1, False

    def batch_arrives(
        self, batch: Any, batch_index: int, loader_index: int = 0, logging_step: int | None = None
    ) -> None:
        """`batch` is None for a step that fetches its own."""
        if not self.in_epoch:
            return
        read = None if batch is None else self._counting(self._readers.read, batch, loader_index)
        if (now := (backlog := self.backlog).now()) < backlog.until_ns:
            backlog.events.append((now, self._batch_read, (read, loader_index, logging_step)))
            return
        backlog.replay()
        step = self._batch_read(read, loader_index, logging_step)
        if step.watched:
            self._tell(lambda each: each.batch_arrives(batch))
        elif step.trial:
            self._trial_batch = (batch, batch_index)

    def _batch_read(self, batch: Batch | None, loader_index: int, logging_step: int | None) -> Step:
        step = self._begin_step() if self._has_batch else self.timer.step or self._begin_step()
        step.batch, step.prefetched, self._has_batch = batch, not (step.fetches or step.edge), True
        step.logging_step = step.index if logging_step is None else logging_step
        self._fresh = self._fresh and not step.edge
        if loader_index != self._loader_index:
            self._loader_index = loader_index
            self._edge(step)
        return step

    def batch_size_logged(self, batch_size: int) -> None:
        if self.in_epoch and (batch := self._readers.logged(batch_size)) is not None:
            if (now := self.backlog.now()) < self.backlog.until_ns:
                self.backlog.events.append((now, self._recount, (batch,)))
            else:
                self.backlog.replay_then(self._recount, batch)

    def _recount(self, batch: Batch) -> None:
        if (step := self.timer.step) is not None and step.batch is not None:
            if batch.samples and step.batch.samples not in (None, batch.samples):
                self._notifier.note("run", _LOGGED_SIZE_DIFFERS)
            step.batch = batch

    def batch_used(self, batch: Any) -> None:
        """A step that fetches for itself shows its batch only now, and only its last."""
        if (step := self.timer.step) is not None and step.fetches == 1:
            step.batch = self._counting(self._readers.read, batch, 0)

    def batch_runs(self) -> None:
        """The hooks that may set up what the step needs have run."""
        if self._trial_batch is None or (step := self.timer.step) is None:
            return
        arguments, self._trial_batch, step.instrumented = self._trial_batch, None, True
        self.timer.push(PROFILER)
        self._collectors.run_trials(*arguments)
        if not self._collectors.trial_due():
            self._watch(step)
        self.timer.pop(PROFILER)

    def output_ready(self, output: Any) -> None:
        """For a loop that shows no loss, and calls `gradients_ready` itself."""
        if self.timer.observed:
            self._tell(lambda each: each.loss_ready(output))

    def loss_ready(self, loss: Any) -> None:
        self.output_ready(loss)
        if self.has_other_ranks and (node := getattr(loss, "grad_fn", None)) is not None:
            self._waiting(autograd_api.at_last_gradient, node, self._gradients_ready)

    def gradients_ready(self) -> None:
        """What is left of the backward pass is the wait for the other ranks' gradients."""
        if self.has_other_ranks and self.timer.slot is slots.BACKWARD:
            self.timer.split()
            self.timer.relabel(slots.GRADIENT_WAIT)

    def backward_begins(self) -> None:
        if self.timer.step is not None:
            self.timer.step.backward_passes += 1
            self.timer.enter_phase(slots.BACKWARD)

    def update_begins(self) -> None:
        if self.timer.step is not None:
            self.timer.step.stepped = True
            self.timer.enter_phase(slots.OPTIMIZER)

    def logging_begins(self) -> None:
        if self.timer.step is not None:
            self.timer.switch(LOGGING)

    def validation_begins(self) -> None:
        if not self.validating:
            self._totals.validations += 1
            self._end_step()
            self._tell(lambda each: each.validation_begins())
            self.timer.switch(slots.VALIDATION)

    def validation_call(self, again: bool) -> None:
        """For a loop that shows only the calls. `again` adds the time since the last one."""
        if again:
            self.timer.relabel(slots.VALIDATION)
        self._totals.validations += not again
        self.timer.switch(slots.VALIDATION)

    def validation_ends(self) -> None:
        self._graphs = torch_api.compiled_graphs()  # what it compiled is no step's doing
        self._tell(lambda each: each.validation_ends())

    def checkpoint_begins(self) -> None:
        self._totals.checkpoints += 1
        self.timer.push(slots.CHECKPOINT)

    def pulse(self) -> None:
        """Work goes on that the timer does not follow, such as a validation's batches."""
        self._pulses += 1

    def progress(self) -> object:
        """It changes whenever the loop does anything."""
        return self.timer.since, len(self.backlog.events), self._totals.steps, self._pulses

    def position(self) -> tuple[int, str]:
        """The step that runs or comes next, and the slot, as far as the backlog is replayed."""
        return self._totals.steps, self.timer.slot

    def add_unbooked(self, totals: Totals) -> None:
        """Adds the steps that have run, and that no collector has heard of yet."""
        for step in list(self.timer.pending):
            samples, tokens = step.batch[:2] if step.batch else (None, None)
            totals.steps += 1
            totals.samples = totals.samples and samples and totals.samples + samples
            totals.tokens = totals.tokens and tokens and totals.tokens + tokens

    def trace_next(self, steps: int) -> None:
        self._collectors.trace_next(steps)
        self.watching, self.backlog.until_ns = True, 0

    @contextmanager
    def hurried(self, hurry: bool = True) -> Iterator[None]:
        """For what may follow an exception: the device may be stuck, so no wait for it lasts."""
        with ExitStack() as undo:
            if hurry and self._clock is not None:
                undo.callback(setattr, self._clock, "deadline", self._clock.deadline)
                self._clock.deadline = time.monotonic() + _LONGEST_HURRIED_WAIT_S
            yield

    def stop(self) -> None:
        """Ends a step that an exception cut short. It counts only if its hooks had run."""
        if (step := self.timer.step) is not None and LOGGING not in step.spent:
            step.cut_short = True
        self._end_step()
        self.in_epoch = False
        if torch_api.compiled_graphs() is None:
            self._notifier.note("steps", _COMPILING_UNSEEN)
        if self.timer.clock is not None:
            self._reading_clock(self.timer.clock.wait)
        self._book(flush=True)

    def totals(self, began_ns: int) -> Totals:
        """Up to now, for a run that began then."""
        totals, timer, now = copy(self._totals), self.timer, self.backlog.now()
        apart, steps_ns, step = Counter[str](), self._steps_ns, timer.step
        running = [*(step.spent.items() if step else ()), (timer.slot, now - timer.since)]
        apart.update(cast(Any, timer.apart))
        apart[slots.SETUP] += self._began_ns - began_ns
        for slot, ns in running:
            if step is None or slot in slots.APART:
                apart[slot] += int(ns)
            else:
                steps_ns += ns
        add_up(totals, apart, steps_ns, now - began_ns)
        if self._first_epoch_ns is not None:
            starting_ns, rebuilding_ns = self._first_epoch_ns
            totals.loader_rebuild_s = (apart[slots.REBUILDING] - rebuilding_ns) / 1e9
            totals.loader_restart_s = (apart[STARTUP] - starting_ns) / 1e9 + totals.loader_rebuild_s
        return totals

    def _edge(self, step: Step) -> None:
        step.edge = True
        self.timer.move(LOADER, STARTUP)

    def _begin_step(self) -> Step:
        self._end_step()
        step = Step(self._totals.steps)
        step.epoch = self._totals.epochs - 1
        if self.backlog.replaying:
            pass
        elif not self.watching:
            self.backlog.until_ns = self._book_at * self._may_defer
        elif self._collectors.trial_due():  # a trace that began now would hold the trial
            step.trial = True
        else:
            self._watch(step)
        self.timer.open(step, slots.OTHER)
        return step

    def _watch(self, step: Step) -> None:
        step.watched = True
        self._tell(lambda each: each.step_begins(step))
        self.timer.observed = step.instrumented

    def _slot_begins(self, slot: str) -> None:
        self._tell(lambda each: each.slot_begins(slot))

    def _end_step(self) -> None:
        timer, had_batch, self._has_batch = self.timer, self._has_batch, False
        if (step := timer.close(PROFILER)) is None:
            return
        self._steps_ns += sum(step.spent.values())
        step.ran |= had_batch and slots.FORWARD in step.spent
        if step.watched:
            timer.observed = False
            self._tell(lambda each: each.step_ends(step), last_first=True)
        if step.ran and not step.cut_short:
            self._totals.steps += 1
            # Compiling is slow, so the step that did it is the first to end after the backlog.
            if not self.backlog.replaying and torch_api.compiled_graphs() != self._graphs:
                self._note_compilation(step)
            timer.pending.append(step)
        # Booking many quick steps at once costs a fraction of booking each.
        if step.watched or timer.since >= self._book_at:
            self._book_at = timer.since + _BOOK_EVERY_NS
            self._book()
            self._upkeep()

    def _book(self, flush: bool = False) -> None:
        steps = list(self.timer.finished(flush))
        self._tell(lambda each: each.steps_timed(steps))
        self.watching = self._collectors.want_steps()

    def _note_compilation(self, step: Step) -> None:
        self._graphs, step.instrumented = torch_api.compiled_graphs(), True
        if step.index >= WARMUP_STEPS and self._graphs is not None:
            self._totals.recompiles += 1
            self._totals.recompile_s += sum(step.spent.values()) / 1e9
