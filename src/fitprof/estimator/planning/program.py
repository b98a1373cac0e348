"""A program: one rank's allocations, kernels and collectives under a strategy."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from fitprof.estimator.memory import Allocations
from fitprof.estimator.planning.layouts.part import Part
from fitprof.estimator.tape import Phase

COMPUTE, CAST, GATHER, REDUCE = range(4)  # streams. The allocator keeps a cache for each.


class Group(Enum):
    """The data-parallel ranks that take part in a collective."""

    ALL = auto()
    NODE = auto()  # those on this node
    ACROSS = auto()  # one on each node


class Collective(NamedTuple):
    """An all-gather or a reduce-scatter of a tensor with that many bytes. An all-reduce is both."""

    bytes: int
    rounds: int = 1
    ahead: bool = False  # the host runs ahead, so it may start once the last one was waited for
    group: Group = Group.ALL


@dataclass
class KernelRun:
    """Kernels that run back to back, and what follows them."""

    phase: Phase
    calls: Counter[int] = field(default_factory=Counter)  # of the tape
    copies: int = 0  # kernels that a strategy adds
    copied_bytes: int = 0
    exchanges: int = 0  # collectives among tensor-parallel ranks, which nothing overlaps
    exchanged_bytes: int = 0
    offloaded_bytes: int = 0  # that travel to the host or from it
    host_bytes: int = 0  # that an update on the host reads and writes
    starts: Collective | None = None
    waits_for: int | None = None  # the run that started a collective
    host_waits: bool = False


class Program(Allocations):
    """One rank's allocations and kernels. The tape's slots have sizes that go by the batch."""

    def __init__(self, part: Part) -> None:
        super().__init__(part.tape)
        self.own_sizes: list[int] = []
        self.sources, self.shares = part.sources, list(part.shares)  # of the recorded sizes
        self.offloaded_bytes = 0  # that this rank keeps on the host
        self.update_share = 1.0  # of the recorded update's work
        self.born: dict[int, int] = {}  # each slot that is alive, and its place among the actions
        self.batches: list[list[KernelRun]] = []

    def sizes(self, taped: list[int]) -> list[int]:
        own = [int(taped[source] * share) for source, share in zip(self.sources, self.shares)]
        return own + self.own_sizes

    def allocate(self, size: int, kind: str, stream: int = COMPUTE) -> int:
        self.own_sizes.append(size)
        self.kinds.append(kind)
        self.streams.append(stream)
        slot = len(self.kinds) - 1
        self.take(slot)
        return slot

    def take(self, slot: int) -> None:
        self.born[slot] = len(self.actions)
        self.actions.append(slot)

    def keep(self, slot: int, size: int) -> int:
        """Gives the memory a new slot, since the next batch will use the tape's again."""
        self.own_sizes.append(size)
        self.kinds.append(self.kinds[slot])
        self.streams.append(COMPUTE)
        kept = self.actions[self.born[slot]] = len(self.kinds) - 1
        self.born[kept] = self.born.pop(slot)
        return kept

    def free(self, *slots: int | None) -> None:
        for slot in slots:
            if slot is not None and self.born.pop(slot, None) is not None:
                self.actions.append(~slot)

    @property
    def run(self) -> KernelRun:
        return self.batches[-1][-1]

    def begin_batch(self) -> None:
        self.batches.append([KernelRun(Phase.FORWARD)])

    def cut(self, phase: Phase | None = None) -> int:
        """Ends the run, and gives its number."""
        self.batches[-1].append(KernelRun(self.run.phase if phase is None else phase))
        return len(self.batches[-1]) - 2

    def copy(self, moved_bytes: int) -> None:
        self.run.copies += 1
        self.run.copied_bytes += moved_bytes

    def start(self, collective: Collective) -> int:
        self.run.starts = collective
        return self.cut()

    def wait(self, started: int | None) -> None:
        if started is not None:
            self.run.waits_for = started
            self.cut()

    def synchronise(self) -> None:
        self.run.host_waits = True
        self.cut()
