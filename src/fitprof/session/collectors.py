"""The list of a run's collectors, and the one place where they are called."""

from collections.abc import Callable
from contextlib import ExitStack

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.benchmark.collector import BenchmarkCollector
from fitprof.collect.conditions import ConditionCollector
from fitprof.collect.cores import CoreCollector
from fitprof.collect.debug_modes import DebugModeCollector
from fitprof.collect.estimate import EstimateCollector
from fitprof.collect.garbage import GarbageCollector
from fitprof.collect.holders.collector import HolderCollector
from fitprof.collect.limits import LimitsCollector
from fitprof.collect.lines.collector import LineCollector
from fitprof.collect.memory import MemoryCollector
from fitprof.collect.modules.collector import ModuleCollector
from fitprof.collect.padding import PaddingCollector
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.sections.collector import SectionCollector
from fitprof.collect.traces.collector import TraceCollector
from fitprof.collect.worker_memory import WorkerMemoryCollector
from fitprof.guard import Guard
from fitprof.record.notes import NoteKind

# In no order that matters.
COLLECTORS: list[type[Collector]] = [
    EstimateCollector,
    BenchmarkCollector,
    ConditionCollector,
    CoreCollector,
    DebugModeCollector,
    GarbageCollector,
    HolderCollector,
    LimitsCollector,
    LineCollector,
    MemoryCollector,
    ModuleCollector,
    PaddingCollector,
    SectionCollector,
    TraceCollector,
    WorkerMemoryCollector,
]
Event = Callable[[Collector], object]


class Collectors:
    """Passes each event to every collector, behind that collector's guard."""

    def __init__(self) -> None:
        self._all: list[Collector] = []
        self._results: dict[Collector, Measurements | None] = {}

    def start(self, context: Context) -> None:
        for kind in COLLECTORS:
            if collector := Guard(kind.part, context.notifier, kind=kind.kind)(kind, context):
                self._all.append(collector)

    def tell(self, event: Event, but: object = None) -> None:
        for collector in self._all:
            if collector is not but:
                collector.guard(event, collector)

    def tell_only(self, owner: object, event: Event) -> None:
        if isinstance(owner, Collector):
            owner.guard(event, owner)

    @property
    def at_work(self) -> bool:
        return any(each.guard.on and each.at_work for each in self._all)

    def refresh(self, only: object = None) -> None:
        """Asks for new results. It is for the training thread alone."""
        for each in self._all:
            if only in (None, each) and (each.guard.on or each.keeps_results):
                guard = each.guard if each.guard.on else Guard(each.part, each.notifier)
                self._results = self._results | {each: guard(each.result)}

    def results(self) -> list[tuple[NoteKind, Measurements]]:
        """The last that were handed back, for any thread."""
        return [
            (each.kind, result)
            for each, result in self._results.items()
            if result is not None and (each.guard.on or each.keeps_results)
        ]

    def detach(self) -> None:
        with ExitStack() as undo:  # under `strict`, one that raises must not keep the others on
            for collector in self._all:
                undo.callback(collector.guard, collector.detach)
