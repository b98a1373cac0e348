"""Regressions that a step's time does not show: more memory, and more time between the steps."""

from statistics import fmean

from msgspec import Struct

from fitprof.analysis import run_time
from fitprof.analysis.differences import Side
from fitprof.analysis.metrics import summary
from fitprof.record.parts import Record

WALL = "run/wall_s"
# The least growth that counts, in bytes. A process's size varies more than its tensors' does.
_MEMORY = {
    "memory/peak_bytes": 16 << 20,
    "memory/reserved_bytes": 64 << 20,
    "memory/process_peak_bytes": 128 << 20,
    "memory/workers_peak_bytes": 128 << 20,
}
# Memory must also grow by a tenth. The time between the steps must add a quarter to the run.
_MEMORY_SHARE, _WALL_SHARE, _LEAST_S = 0.1, 0.25, 0.25


class Alarm(Struct):
    """A metric that grew. For the wall time, `owner` is the part of the run that grew most."""

    metric: str
    before: float
    after: float
    owner: str | None = None
    owner_s: float | None = None


def alarms(baseline: Side, candidate: Side) -> list[Alarm]:
    found = filter(None, [_longer(baseline, candidate)])
    figures = [[summary(record) for record in side] for side in (baseline, candidate)]
    grown = []
    for metric, least in _MEMORY.items():
        if all(metric in run for side in figures for run in side):
            before, after = (fmean(run[metric] for run in side) for side in figures)
            if after - before > max(least, _MEMORY_SHARE * before):
                grown.append(Alarm(metric, before, after))
    return [*found, *grown[:1]]  # the later kinds of memory include the first


def _between_steps_s(record: Record) -> float:
    totals = record.totals
    steps_s = totals.steps_s or totals.steps * (record.steps.total_ms if record.steps else 0) / 1000
    return totals.wall_s - steps_s - totals.profiler_s


def _longer(baseline: Side, candidate: Side) -> Alarm | None:
    sides = (baseline, candidate)
    before, after = (fmean(record.totals.wall_s for record in side) for side in sides)
    between = [fmean(map(_between_steps_s, side)) for side in sides]
    epochs = [fmean(max(1, record.totals.epochs) for record in side) for side in sides]
    more = max(1.0, epochs[1] / epochs[0])  # a longer run may validate more often
    added_s = between[1] - more * between[0]
    if after <= before or added_s < max(_LEAST_S, _WALL_SHARE * more * before):
        return None
    splits = [[run_time.split(record) for record in side] for side in sides]
    growth = {
        owner: fmean(run.get(owner, 0.0) for run in splits[1])
        - fmean(run.get(owner, 0.0) for run in splits[0])
        for owner in splits[1][0]
        if owner not in ("steps", "fitprof")
    }
    owner = max(growth, key=growth.__getitem__, default=None)
    if owner is None or growth[owner] < added_s / 2:
        return Alarm(WALL, before, after, "the time between the steps", added_s)
    return Alarm(WALL, before, after, owner, growth[owner])
