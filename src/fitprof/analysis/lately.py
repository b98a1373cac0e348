"""A record as if the run had only some of its steps, such as those of the last minute."""

from typing import TypeVar

from msgspec.structs import replace

from fitprof.analysis.findings import changes, growth_rules
from fitprof.analysis.metrics import main_trace
from fitprof.record.live import RankState
from fitprof.record.parts import PHASES, Rank, Record, Steps, Trace
from fitprof.record.stretches import Stretch

R = TypeVar("R", bound=Record)
_ALIKE = 0.15


def steps_of(record: Record, stretch: Stretch) -> Steps:
    """A stretch has no percentiles. The run's hold for it only if there has been no change."""
    mean_ms, phases = stretch.total_ms, stretch.phases_ms
    whole = record.steps or Steps(count=0, total_ms=0, phases_ms={}, p50_ms=mean_ms, p95_ms=mean_ms)
    steps = replace(whole, count=stretch.clean, total_ms=mean_ms, samples=stretch.samples)
    if len(record.stretches) > 1:
        steps.p50_ms, steps.p95_ms, steps.stalls, steps.stall_ms = mean_ms, mean_ms, 0, 0.0
    if not record.setup.splits_time:
        return replace(steps, host_phases_ms=phases, host_loader_ms=phases.get("loader"))
    steps.phases_ms, steps.hooks_ms = phases, stretch.hooks_ms
    steps.gradient_wait_ms, steps.host_loader_ms = stretch.gradient_wait_ms, stretch.host_loader_ms
    return steps


def during(record: R, part: Stretch, ranks: list[RankState]) -> R:
    """`part` lies within one of the record's stretches. Outdated evidence is left out."""
    found = replace(record, steps=steps_of(record, part), machine=part.machine or record.machine)
    found.straggling = found.traced_job = None
    found.ranks = [
        Rank(rank=each.rank, steps=steps_of(record, each.recent), machine=each.recent.machine)
        for each in ranks
        if each.recent and len(ranks) == record.setup.world_size > 1
    ]
    if (own := _stretch_at(record, part.step)) is None:
        return found
    found.traces = _latest_trace(record, own)
    if sampled := next((each for each in record.stretch_lines if each.step == own.step), None):
        found.lines = sampled.lines + [line for line in record.lines if line.phase not in PHASES]
        found.stacks = sampled.stacks or record.stacks
    elif record.steps and len(record.stretches) > 1:
        means = record.steps.phases_ms
        moved = [p for p, ms in own.phases_ms.items() if changes.differ(ms, means.get(p, ms))]
        found.lines = [line for line in record.lines if line.phase not in moved]
    if len(record.stretches) > 1:
        found.series = [point for point in record.series if own.step <= point.step < own.end]
        lasts = own is record.stretches[-1] and growth_rules.lasting_slowdown(record)
        found.stretches, found.cores = record.stretches if lasts else [own], None
    return found


def _stretch_at(record: Record, step: int) -> Stretch | None:
    return next((each for each in reversed(record.stretches) if each.step <= step), None)


def _latest_trace(record: Record, own: Stretch) -> list[Trace]:
    """A trace holds for as long as the model's passes take as long as they did."""

    def compute_ms(stretch: Stretch) -> float:
        return sum(stretch.phases_ms.get(p, 0.0) for p in ("forward", "backward", "optimizer"))

    def holds(trace: Trace) -> bool:
        then = _stretch_at(record, trace.first_step or 0) or own
        return abs(compute_ms(then) - compute_ms(own)) <= _ALIKE * compute_ms(own)

    first = main_trace(record)
    traces = [t for t in record.traces if first and t.figures and t.rank == first.rank and holds(t)]
    return sorted(traces, key=lambda trace: trace.first_step or 0)[-1:]
