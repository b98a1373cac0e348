"""What a collector is: it asks the scheduler for steps, measures, and hands back plain data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.clock import DeviceClock
from fitprof.collect.steps.slots import Sighting
from fitprof.collect.steps.step import Step
from fitprof.collect.traces.schedule import TraceSchedule
from fitprof.collect.workers.link import WorkerLink
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.record.notes import NoteKind
from fitprof.settings import Settings


class Request(NamedTuple):
    """A collector's wish for steps in which no other one measures."""

    most_steps: int
    least_steps: int  # in between, it gets an eighth of the run
    after_clean_steps: int  # the headline figures come first; the lowest request is served first
    latest_start: int  # for a run of one-step epochs, which has no clean steps to wait for
    takes_trace_warmup: bool = False  # those steps are set aside anyway
    takes_last_step: bool = False  # of a run that is too short to spare another


class Scheduling(Protocol):
    """The scheduler, as collectors see it. A step's `owner` says whom it is granted to."""

    traces: TraceSchedule

    @property
    def more_traces(self) -> bool:
        """Whether another window is planned or has been asked for."""

    def request(self, owner: object, request: Request) -> None: ...

    def request_traces(self, owner: object) -> None:
        """Grants it the steps of this rank's trace windows. Every rank has those of a capture."""

    def request_larger_batches(self, owner: object) -> None:
        """It hears of a step that `outgrows` the others at its batch. That is not clean."""

    def trace_next(self, steps: int, reason: str = "request") -> None: ...

    def release(self, owner: object) -> None:
        """It needs no more steps. Among ranks, they stay set aside."""

    def before_loader(self, work: Callable[[], object]) -> None:
        """Has that done once, before the loader starts and before any collector hears of it."""

    def before_first_step(self, work: Callable[[Any, int], object]) -> None:
        """Has that done with the first batch and its index, before any collector hears of it."""

    def works_beside(self, busy: bool) -> None:
        """Whether another process of fitprof's takes a core from the steps."""


class Context(NamedTuple):
    """What the session gives every collector."""

    settings: Settings
    run: RunInfo
    notifier: Notifier
    scheduler: Scheduling
    clock: DeviceClock | None
    folder: Callable[[], Path | None]  # the run's, if this rank can reach it
    trace_folder: Callable[[], Path]
    sight: Callable[[], Sighting]  # of the slot that the timer is in
    save_soon: Callable[[], None]  # for a result that should not wait for the next save
    last_step: Callable[[], Step | None]  # that has begun
    workers: WorkerLink


class Collector:
    """Measures one thing, from when it is made. It overrides only the events that it needs.

    The session makes each call through `guard`, on the training thread, and a fault detaches that
    collector alone. A hook that a collector installs goes through `guard` too.
    """

    part: ClassVar[str]  # its name in a warning
    kind: ClassVar[NoteKind]  # of its notes
    keeps_results = False  # whether it is still asked for its result after a fault

    def __init__(self, context: Context) -> None:
        self.settings, self.run, self.notifier, self.scheduler = context[:4]
        self.guard = Guard(self.part, self.notifier, self._switch_off, self.kind)

    def _switch_off(self) -> None:
        try:
            self.scheduler.release(self)
        finally:
            self.detach()

    def step_begins(self, step: Step) -> None:
        """A step begins. Once the scheduler has nothing left to grant, only `steps_timed` comes."""

    def batch_arrives(self, batch: Any) -> None:
        """That step has its batch."""

    def slot_begins(self, slot: str) -> None:
        """An instrumented step enters a phase or a hook."""

    def slot_ended(self, at_ns: int) -> None:
        """An instrumented step's phase turns out to have ended then, by the host's clock."""

    def loss_ready(self, loss: Any) -> None:
        """An instrumented step may now run backward from this."""

    def step_ends(self, step: Step) -> None:
        """The step that began has ended, and its kind is known."""

    def steps_timed(self, steps: list[Step]) -> None:
        """Has each complete step once its times are known, about ten times a second."""

    def steps_change(self) -> None:
        """The time of a step has moved to another level, and has stayed there."""

    def capture_begins(self, traced_step: int) -> None:
        """Someone has asked what the job does now. The steps before that one are not traced."""

    @property
    def at_work(self) -> bool:
        """Whether results for either of those are still to come."""
        return False

    def between_steps(self, stretch: str, hook: str) -> None:
        """What the loop does now, with the name of the hook that runs, if one does.

        The stretch is STARTUP when a loader is about to start its workers, VALIDATION, EPOCH_HOOK
        when an epoch has ended, IN_STEP for a validation that interrupts a step, and else IDLE.
        """

    def finish(self, error: BaseException | None) -> None:
        """The run is over, and slow work may be waited for."""

    def result(self) -> Measurements:
        """What it has so far. It never changes that afterwards, so another thread may read it."""
        return Measurements()

    def detach(self) -> None:
        """Takes everything off at once. It may be called twice."""
