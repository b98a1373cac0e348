"""Reads a trace file and analyses it. It needs no torch."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path

from fitprof.analysis.graph.building import step_graph
from fitprof.analysis.job.collectives import rank_collectives
from fitprof.analysis.traces.calls import calls_by_step, timed_calls
from fitprof.analysis.traces.durations import with_possible_times
from fitprof.analysis.traces.events import FUNCTION, GARBAGE, UNKNOWN, Events
from fitprof.analysis.traces.functions import as_lines
from fitprof.analysis.traces.lanes import Lanes
from fitprof.analysis.traces.names import GPU_IDLE, NO_GRAPH, NO_OPERATOR
from fitprof.analysis.traces.operators import parents
from fitprof.analysis.traces.rank_times import rank_times
from fitprof.analysis.traces.reader import TraceReader
from fitprof.analysis.traces.steady import steady_part
from fitprof.analysis.traces.summary import figures, summarise
from fitprof.analysis.traces.timeline import step_timelines
from fitprof.costs import traced
from fitprof.costs.traced import TracedCalls
from fitprof.record.parts import Bar, Trace
from fitprof.record.redact import describe
from fitprof.record.storage import InputError

STORED_BARS = 900  # in one lane of a run's timelines, over all their steps
_MOST_STEPS = 512


def analyse_with_work(
    file: Path,
    progress: Callable[[int], None] | None = None,
    by_step: bool = True,
    bars: int = STORED_BARS,
) -> Trace:
    """By the built-in cost rules alone."""
    return analyse(TraceReader(file, progress, with_inputs=True), by_step, (), bars)[0]


def analyse(
    reader: TraceReader, by_step: bool, deferred: Collection[str], bars: int = STORED_BARS
) -> tuple[Trace, TracedCalls]:
    """The calls of the `deferred` operators are not counted, but returned."""
    events, calls = Events(reader), TracedCalls()
    if events.of_kind(FUNCTION, GARBAGE, UNKNOWN).all():
        raise InputError(
            f"{reader.path} is not a torch.profiler trace: it has no operators or kernels"
        )
    events, warnings = with_possible_times(as_lines(events))
    lanes = Lanes(events, parent := parents(events))
    trace = summarise(reader, lanes)
    trace.warnings[:0] = warnings
    if any(dims for dims, _, _ in events.inputs):
        wanted = functools.partial(traced.does_work, deferred=deferred)
        if trace.figures["kernels"] or not (trace.used_gpu or trace.device_unread):
            calls.timed = timed_calls(events, parent, wanted)  # else the times are of launches
        calls.in_steps = calls_by_step(events, parent, wanted) if by_step else []
    steady, trace.startup_us = steady_part(events)
    if steady is not events:
        lanes = Lanes(steady, parents(steady))
        trace.steady = figures(lanes)
    _add_steps(trace, reader, lanes, bars)
    traced.add_counts(trace, calls.where(lambda name: name not in deferred), traced.built_in_cost)
    return trace, calls.where(lambda name: name in deferred)


def _add_steps(trace: Trace, reader: TraceReader, lanes: Lanes, bars: int) -> None:
    trace.batches, trace.step_times_us = int(lanes.loader.sum()), _step_times(lanes)
    trace.unmarked_us = None if len(lanes.steps) else float(lanes.events.end.max())
    trace.rank_times = rank_times(reader, lanes)
    trace.collectives = rank_collectives(trace.rank_times) if trace.rank_times else []
    if bars:
        trace.timelines = step_timelines(lanes, bars)
        drawn = (bar for bar in trace.timelines[0] if bar.lane not in (GPU_IDLE, NO_OPERATOR))
        trace.timeline = [Bar(bar.lane, bar.name, bar.start_us, bar.duration_us) for bar in drawn]
    try:
        trace.graph = step_graph(lanes.events, lanes.parent, trace.batches)
    except Exception as error:  # noqa: BLE001  # the other figures do not depend on it
        why = str(error) if isinstance(error, InputError) else describe(error)
        trace.warnings.append(f"{NO_GRAPH}: {why}.")


def _step_times(lanes: Lanes) -> list[float]:
    return [round(us, 1) for us in lanes.events.duration[lanes.steps[:_MOST_STEPS]].tolist()]


def is_trace(path: Path) -> bool:
    """By a file's first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1 << 18).lstrip()
    return head.startswith((b"\x1f\x8b", b"[")) or b'"traceEvents"' in head
