"""The events of a loop, which an adapter in `loops/` reports. They are cut into steps here."""

from typing import Any

from fitprof.collect.protocol import Context
from fitprof.collect.steps import slots
from fitprof.collect.steps.batches import BatchReaders, flatten_loaders
from fitprof.collect.steps.clock import short_waits
from fitprof.collect.steps.slots import IDLE, LOADER, PROFILER, STARTUP, VALIDATION
from fitprof.collect.steps.step import Step
from fitprof.collect.workers import registry
from fitprof.guard import Guard
from fitprof.session.collectors import Collectors
from fitprof.session.recorder import StepRecorder
from fitprof.session.scheduler import Scheduler

_LOGGED_SIZE_DIFFERS = (
    "The batch_size given to self.log differs from the batch's shapes, and is taken as the number "
    "of samples. If it is something else, such as a number of tokens, set count_samples."
)


class LoopEvents:
    """All that an adapter can tell. A fetch opens a step, and the next one closes it."""

    def __init__(
        self, context: Context, recorder: StepRecorder, scheduler: Scheduler, collectors: Collectors
    ) -> None:
        run, self._notifier, self._clock = context.run, context.notifier, context.clock
        self._recorder, self._scheduler, self._tell = recorder, scheduler, collectors.tell
        self._timer, self._counts = recorder.timer, recorder.totals.counts
        self._readers = BatchReaders(
            run.model, run.loaders, run.stage == "fit", context.settings.count_samples
        )
        self._counting = Guard("counting samples", self._notifier)
        self._reaching = Guard("reaching the loader's workers", self._notifier)
        self._workers, self._loaders = context.workers, run.loaders
        self._between_epochs = slots.EPOCH_HOOK + run.between_epochs
        self._in_epoch = self._in_validation = False
        self._fresh = True  # the loader has yet to give its first batch
        self._loader_index = 0
        self._first_batch: tuple[Any, int] | None = None  # until its step runs

    @property
    def slot(self) -> str:
        """What the loop is doing, by its own account."""
        return self._timer.slot

    @property
    def instrumented(self) -> bool:
        """Whether the step is no clean one anyway, so that following it closely costs no figure."""
        return self._timer.observed

    def loader_ready(self) -> None:
        """The loader exists, and has no workers yet."""
        self._timer.switch(PROFILER)
        self._readers.clear()
        self._scheduler.loader_ready()
        self._between_steps(STARTUP)
        self._reaching(self._workers.attach, flatten_loaders(self._loaders()))
        self._fresh = True
        self._timer.switch(STARTUP)

    def validation_loader_ready(self, loaders: list[Any]) -> None:
        self._reaching(self._workers.attach, loaders, registry.VALIDATION)

    def epoch_begins(self) -> None:
        self._in_epoch = self._fresh = True
        self._counts.epochs += 1
        self._timer.switch(STARTUP)

    def epoch_ends(self, early: bool = False, cut_short: bool = False) -> None:
        """`early` is by `break` or an exception. A step that it has `cut_short` does not count."""
        if (step := self._timer.step) is not None:
            step.cut_short = cut_short
        with short_waits(self._clock if early else None):
            self._recorder.end_step(disturbed=early)
            if self._in_epoch:
                self._recorder.book()  # before a hook frees what the epoch has kept
                self._scheduler.traces.epoch_ends()
                self._between_steps(slots.EPOCH_HOOK)
        self._timer.switch(self._between_epochs if self._counts.epochs else slots.SETUP)
        self._in_epoch = False
        self._recorder.totals.epoch_ends()

    def fetch_begins(self, may_fork: bool = False) -> None:
        """A loader's first fetch that `may_fork` workers comes before its step and any trace."""
        if not self._in_epoch or (may_fork and self._fresh):
            return
        timer = self._timer
        # A step may fetch for itself, and reading ahead fetches twice.
        if (step := timer.step) is None or (self._recorder.has_batch and not timer.stack):
            step = self._recorder.begin_step()
        step.at_loader_boundary |= self._fresh
        timer.push(STARTUP if self._fresh else LOADER)

    def fetch_ends(self, raised: type | None = None, last: bool = False) -> None:
        """`last` says that a loader which reads ahead has reached its end."""
        timer, step = self._timer, self._timer.step
        if step is None:
            if self._in_epoch and self._fresh and raised is None:
                step = self._recorder.begin_step()
                step.at_loader_boundary, step.fetches, self._fresh = True, 1, False
        elif timer.stack:
            timer.switch(timer.stack.pop()[1])
            self._fresh = self._fresh and not self._recorder.has_batch
            step.at_loader_boundary |= last
            if raised is StopIteration:
                self._loader_changes(step)
            else:
                step.fetches += 1

    def _loader_changes(self, step: Step) -> None:
        step.at_loader_boundary = True
        self._timer.move(LOADER, STARTUP)

    def batch_arrives(
        self, batch: Any, batch_index: int, loader_index: int = 0, logging_step: int | None = None
    ) -> None:
        """`batch` is None for a step that fetches its own."""
        if not self._in_epoch:
            return
        recorder, step = self._recorder, self._timer.step
        if step is None or recorder.has_batch:
            step = recorder.begin_step()
        recorder.has_batch = True
        if batch is not None:
            step.batch = self._counting(self._readers.read, batch, loader_index)
        if logging_step is not None:
            step.logging_step = logging_step
        self._fresh = self._fresh and not step.at_loader_boundary
        if loader_index != self._loader_index:
            self._loader_index = loader_index
            self._loader_changes(step)
        if step.batch and step.batch.sizes[1] > self._scheduler.usual_elements:
            recorder.batch_outgrows(step, step.batch.sizes[1])
        if recorder.watched:
            self._tell(lambda each: each.batch_arrives(batch))
        elif self._scheduler.wants_batch:
            self._first_batch = (batch, batch_index)

    def batch_runs(self) -> None:
        """The hooks that may set up what the step needs have run."""
        if self._first_batch is not None and (step := self._timer.step) is not None:
            first, self._first_batch = self._first_batch, None
            self._recorder.first_batch(step, *first)

    def batch_shown(self, batch: Any = None, logged_size: int | None = None) -> None:
        """What only the running step shows: the batch that it fetched, or the size that it logs."""
        if (step := self._timer.step) is None:
            return
        if logged_size is None:
            if step.fetches == 1:  # of several, it shows only the last
                step.batch = self._counting(self._readers.read, batch, 0)
        elif (resized := self._readers.logged(logged_size)) and step.batch:
            if resized.samples and step.batch.samples not in (None, resized.samples):
                self._notifier.note("run", _LOGGED_SIZE_DIFFERS)
            step.batch = resized

    def loss_ready(self, loss: Any) -> None:
        """Backward may now run from this: the loss, or else the model's output."""
        if self._timer.observed:
            self._tell(lambda each: each.loss_ready(loss))

    def enter(self, slot: str, updates: bool = False) -> None:
        """A phase, a hook or a checkpoint begins. With `updates`, the optimizer steps in it."""
        timer = self._timer
        if slot[0] == slots.APART_MARK:
            self._enter_apart(slot)
        elif (step := timer.step) is not None:
            if slot is slots.BACKWARD:
                step.backward_passes += 1
            elif updates:
                step.updates = True
            timer.push(slot)

    def _enter_apart(self, slot: str) -> None:
        timer = self._timer
        if not (hook := slots.hook_name(slot)):
            self._counts.checkpoints += slot is slots.CHECKPOINT
            timer.push(slot)
        elif timer.step is None:
            validating = timer.slot.startswith(VALIDATION)
            timer.push(slot)
            if validating:
                timer.relabel(VALIDATION + hook, 0)
            self._between_steps(VALIDATION if self._in_validation else IDLE, hook)

    def leave(self, slot: str, then: str | None = None) -> None:
        """What was entered ends. What it interrupted goes on, unless `then` says otherwise."""
        timer = self._timer
        if timer.step is None and slots.hook_name(slot) and slot in dict(timer.stack):
            timer.switch(PROFILER)
            self._between_steps(VALIDATION if self._in_validation else IDLE)
        timer.pop(slot, then)

    def switch(self, slot: str, since_ns: int | None = None) -> None:
        """The loop goes on to something whose end it will not report.

        With `since_ns` it did so then, or at its last event if that was later.
        """
        if self._timer.step is None and slot[0] != slots.APART_MARK:
            return
        if since_ns is None:
            self._timer.switch(slot)
        else:
            self._timer.relabel(slot, since_ns)
            if self._timer.observed:
                self._tell(lambda each: each.slot_ended(self._timer.since))

    def heartbeat(self) -> None:
        """The loop still does what it did, as a validation does batch after batch."""
        self._timer.split()

    def step_ends(self, ran: bool, timed: bool, countable: bool) -> None:
        """For a loop that knows more of a step than its phases tell.

        `ran` counts one that showed no forward pass. Unless `timed`, its phases are wrong, and
        unless `countable`, a trace would not show all of its work.
        """
        if (step := self._timer.step) is not None:
            step.ran, step.countable = ran, countable
            self._recorder.end_step(disturbed=not timed)

    def validation_begins(self, in_step: bool = False, new_workers: int | None = None) -> None:
        """It ends the open step, unless it runs `in_step`. Its loader starts `new_workers`."""
        if new_workers is not None:
            self._counts.validation_workers = new_workers
        if in_step or not self._timer.slot.startswith(VALIDATION):
            self._counts.validations += 1
            if in_step:
                self._between_steps(slots.IN_STEP)
            else:
                self._recorder.end_step()
                self._in_validation = True
                self._between_steps(VALIDATION)
            self._timer.switch(VALIDATION)

    def validation_ends(self) -> None:
        self._recorder.ignore_compiling()
        if self._in_validation:
            self._in_validation = False
            self._between_steps(IDLE)

    def _between_steps(self, stretch: str, hook: str = "") -> None:
        self._tell(lambda each: each.between_steps(stretch, hook))
