"""What is stored of how a run's step changed over time. Add, never rename or remove."""

from msgspec import Struct

from fitprof.record.machine import MachineUse

# What can explain a change, besides a line.
THROTTLING, STORAGE, CORES, BATCHES = "throttling", "storage", "cores", "batches"
WAITING = "the wait for other ranks"  # a part of backward


class Change(Struct, kw_only=True, omit_defaults=True):
    """Why the steps of a stretch take longer than those before it, or less long."""

    rank: int = 0  # that has the cause
    step: int  # the first, as that rank found it
    part: str | None  # the phase or the hook that changed most; None if all changed alike
    added_ms: float  # to that part, or else to the step
    own: bool = False  # it is known to be no wait for another rank
    where: str | None = None  # "file:line" in the user's code
    line: str | None = None  # the same in words, with its source
    cause: str | None = None
    evidence: str | None = None  # a sentence, for that cause


class Stretch(Struct, kw_only=True, omit_defaults=True):
    """Consecutive steps that take about the same time. The figures are means of the clean ones."""

    step: int
    steps: int
    global_step: int
    clean: int
    total_ms: float
    phases_ms: dict[str, float]  # on a device that fitprof cannot follow, the host's
    hooks_ms: dict[str, float] = {}
    gradient_wait_ms: float | None = None
    host_loader_ms: float | None = None
    samples: float | None = None
    elements: float | None = None  # of a batch's tensors
    machine: MachineUse | None = None
    change: Change | None = None  # that began it

    @property
    def end(self) -> int:
        """The first step after it."""
        return self.step + self.steps
