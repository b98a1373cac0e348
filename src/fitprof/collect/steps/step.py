"""A step, and the three kinds that it can be of."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from fitprof.analysis.derive.measurements import Batch
from fitprof.record.parts import WARMUP_STEPS

WATCHED_STEPS = WARMUP_STEPS + 2  # collectors hear of at least this many
CAPTURE = "capture"


class StepKind(Enum):
    """Only clean steps feed the headline figures. The scheduler alone decides a step's kind."""

    WARMUP = "warm-up"  # one of the first, or one that starts or ends a loader
    INSTRUMENTED = "instrumented"  # by fitprof on any rank, or disturbed, as by compiling
    CLEAN = "clean"


@dataclass(eq=False)
class TraceWindow:
    """The steps that the scheduler grants to one trace."""

    reason: str  # schedule, slowdown, request or capture
    steps_left: int
    capped: bool = False  # by `max_trace_steps`
    first_step: int = 0  # at the earliest
    begun: bool = False
    given_up: bool = False  # by this rank's collector

    @property
    def is_open(self) -> bool:
        return self.steps_left > 0 and not self.given_up


class Step:
    """One batch's pass through the loop. What is mostly unchanged is a default of the class."""

    # What the scheduler decides.
    kind = StepKind.WARMUP
    owner: object = None  # the collector that it is granted to
    window: TraceWindow | None = None  # if it is traced
    outgrows = False  # its batch is far larger than any before
    # What the loop shows.
    batch: Batch | None = None
    backward_passes = fetches = 0
    updates = False  # it ran the optimizer, and did not only accumulate gradients
    at_loader_boundary = False  # its fetch started or ended a loader
    countable = True  # a trace would show all of its work
    ran = cut_short = False
    # What is measured.
    spent: dict[str, float]  # nanoseconds by slot; empty if the device's could not be read
    began_ns = ended_ns = 0
    host_loader_ns = 0.0
    garbage_ns = 0  # of a clean step
    visits: Any = None  # the timer's marks on the device, until they are read
    memory: tuple[int | None, int | None] | None = None  # the process's bytes and the device's

    def __init__(self, index: int, epoch: int = 0) -> None:
        self.index = self.logging_step = index
        self.epoch = epoch

    @property
    def clean(self) -> bool:
        return self.kind is StepKind.CLEAN

    @property
    def complete(self) -> bool:
        return self.ran and not self.cut_short
