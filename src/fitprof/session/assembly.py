"""Puts the timer's figures and the collectors' results together into a record."""

from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

from msgspec.structs import replace

from fitprof.analysis.derive.lines import with_lines
from fitprof.analysis.derive.measurements import Measurements, with_measured, with_notes
from fitprof.analysis.derive.memory import with_memory
from fitprof.analysis.derive.modules import with_modules
from fitprof.analysis.derive.steps import with_steps
from fitprof.analysis.derive.stretches import with_changes
from fitprof.analysis.derive.throughput import with_throughput
from fitprof.analysis.derive.traces import with_traces
from fitprof.analysis.derive.work import with_work
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.record.notes import NoteKind, RoutineNote
from fitprof.record.parts import Record
from fitprof.session import ranks
from fitprof.session.recorder import Times
from fitprof.settings import Settings

R = TypeVar("R", bound=Record)
Derivation = Callable[[Record, Measurements, Settings], Record]
# Each one's name in a warning. It may use what those before it have derived.
_DERIVATIONS: list[tuple[str, NoteKind, Derivation]] = [
    ("splitting the step", "steps", with_steps),
    ("counting the steps' work", "estimate", with_work),
    ("finding the memory's peak", "memory", with_memory),
    ("measuring FLOP/s", "throughput", with_throughput),
    ("finding the modules' shares", "modules", with_modules),
    ("finding the lines' times", "lines", with_lines),
    ("explaining changes", "steps", with_changes),
]


class Assembly:
    """Runs each derivation behind a guard of its own. It touches only plain data."""

    def __init__(self, settings: Settings, notifier: Notifier) -> None:
        self._settings = settings
        self._steps = [(Guard(part, notifier, kind=kind), fn) for part, kind, fn in _DERIVATIONS]
        self._comparing = Guard("comparing the ranks", notifier)
        self._tracing = Guard("checking the traces", notifier, kind="traces")

    def record(
        self,
        head: R,
        times: Times,
        results: list[tuple[NoteKind, Measurements]],
        known: Measurements,
        others: ranks.Gathered | None = None,
    ) -> R:
        """`known` is from no collector. `others` are the other ranks', for rank 0 at the end."""
        fields: dict[str, Any] = known.fields_set() | {"workload": times.workload}
        record: Record = replace(head, totals=times.totals, steps=times.steps, series=times.series)
        record.stretches = times.stretches
        for _, result in results:
            fields |= result.fields_set()
        measured = Measurements(**fields)
        record = with_measured(record, measured)
        for guard, derive in self._steps:
            record = guard(derive, record, measured, self._settings) or record
        if others is not None:
            on_ranks = ranks.merge(record, others.results)
            self._comparing(ranks.compare, record, others)
            record.traces = ranks.without_times(record.traces)
            record = with_notes(record, "run", on_ranks)
            on_job = record.traced_job.notes if record.traced_job else []
            record = with_notes(record, "traces", list(map(RoutineNote, on_job)))
        record = self._tracing(with_traces, record, measured, self._settings) or record
        for kind, result in sorted(results, key=lambda pair: get_args(NoteKind).index(pair[0])):
            record = with_notes(record, kind, result.notes)
        return cast(R, record)
