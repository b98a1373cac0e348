"""What a run's traces lack, and whether tracing on a GPU slowed the later steps."""

from statistics import median

from msgspec.structs import replace

from fitprof.analysis.derive.measurements import AroundTrace, Measurements, with_notes
from fitprof.record.notes import RoutineNote
from fitprof.record.parts import PostTraceSlowdown, Record
from fitprof.settings import Settings

_LEAST_BEFORE, _LEAST_AFTER, _LEAST_SLOWDOWN = 2, 8, 0.05
_SLOWDOWN_UNKNOWN = (
    "Whether the trace slowed the later steps is unknown: too few clean steps before "
    "it and after it had the same shapes."
)


def with_traces(record: Record, measured: Measurements, settings: Settings) -> Record:
    """For a record that has the traces of all ranks."""
    ranks, count, notes = settings.trace_ranks, record.setup.world_size, []
    if beyond := isinstance(ranks, list) and [rank for rank in ranks if rank >= count]:
        notes.append(f"No trace of ranks {beyond} in trace_ranks: the job has {count}.")
    notes += [warning for trace in record.traces for warning in trace.warnings]
    if not record.traces and record.status != "running" and measured.why_no_trace:
        note = f"No trace: {measured.why_no_trace}."
        notes.append(note if settings.trace else RoutineNote(note))
    if times := comparable(measured.around_trace or []):
        record = replace(record, aftermath=medians(times))
    elif measured.around_trace is not None:
        notes.append(_SLOWDOWN_UNKNOWN)
    return with_notes(record, "traces", notes)


def comparable(kinds: list[AroundTrace]) -> AroundTrace | None:
    """The kind of step that ran most often after the trace, if enough ran on both sides."""
    enough = (k for k in kinds if len(k.before) >= _LEAST_BEFORE and len(k.after) >= _LEAST_AFTER)
    return max(enough, key=lambda kind: len(kind.after), default=None)


def medians(times: AroundTrace) -> PostTraceSlowdown:
    return PostTraceSlowdown(before_ms=median(times.before), after_ms=median(times.after))


def is_slower(times: AroundTrace) -> bool:
    """Most later steps must be slower than most earlier ones: noise is no slowdown."""
    before, after = sorted(times.before), sorted(times.after)
    apart = after[len(after) // 4] > (1 + _LEAST_SLOWDOWN) * before[-1 - len(before) // 4]
    return apart and median(before) > 0
