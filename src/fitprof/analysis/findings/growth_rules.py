"""Rules about time and memory that grow: over the run, within each epoch, or in a worker."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import median

from fitprof.analysis.findings import changes
from fitprof.analysis.findings.finding import FAULT, TIP, Finding, Kind, matters
from fitprof.analysis.findings.line_rules import with_added_line
from fitprof.analysis.findings.machine_rules import LESS_STORAGE
from fitprof.analysis.findings.memory_rules import place
from fitprof.analysis.units import ms, size
from fitprof.record.parts import Point, Record, Steps
from fitprof.record.stretches import BATCHES, CORES, STORAGE, THROTTLING, Change, Stretch

_LEAST_GROWTH_BYTES = 32 << 20
_ADVICE: dict[str | None, str] = {
    STORAGE: LESS_STORAGE,
    THROTTLING: "Have that GPU's cooling and power checked, or move the job to another node.",
    CORES: "Find what else runs on its cores with top, and stop it or move the job.",
    BATCHES: "If the larger batches are meant, nothing is wrong.",
}
_SLIGHT = 1.3  # a shared machine moves by less than this for minutes
_KEPT = "Look for tensors kept across steps; store loss.detach() or a number instead."
Series = list[tuple[int, float]]  # steps, and the figure at each


def _epochs(record: Record) -> list[list[Point]]:
    epochs = [list(points) for _, points in groupby(record.series, lambda point: point.epoch)]
    return epochs if len(epochs) > 1 else []


def _series(points: list[Point], field: str) -> Series:
    return [(point.step, value) for point in points if (value := getattr(point, field))]


def _slowing(series: Series, least_points: int) -> tuple[float, float] | None:
    """The median step of the first quarter and of the last, if the last is 30% slower.

    The quarters must barely overlap, since batches of varied sizes are no slowdown.
    """
    quarter = len(series) // 4
    if quarter < least_points:
        return None
    early, late = (sorted(t for _, t in part) for part in (series[:quarter], series[-quarter:]))
    apart = late[quarter // 4] > early[-1 - quarter // 4]
    slower = matters(median(late) - median(early), median(early), least_share=0.3)
    return (median(early), median(late)) if apart and slower else None


def slowdown(record: Record, steps: Steps) -> Finding | None:
    """Within most epochs that have eight points of the series, or else over the whole run."""
    judged = [c for points in _epochs(record) if len(c := _series(points, "total_ms")) >= 8]
    slowing = [times for series in judged if (times := _slowing(series, 2))]
    if len(slowing) >= max(2, 0.7 * len(judged)):
        before_ms, after_ms = map(median, zip(*slowing))
        evidence = f"Within each epoch, steps go from {ms(before_ms)} to {ms(after_ms)}."
        advice = (
            "Look for a list or a metric that grows until the epoch ends, and is read each step."
        )
        cost_ms = max(0.0, steps.total_ms - before_ms)
        return with_added_line(Finding("slowdown", evidence, advice, cost_ms), record, cost_ms)
    sudden, gradual = lasting_slowdown(record) or _past_slowdown(record), _gradual(record, steps)
    explained = sudden and (sudden.saving_ms or 0.0) >= 0.7 * (
        (gradual and gradual.saving_ms) or 0.0
    )
    recovered = len(record.stretches) > 1 and record.stretches[-1].total_ms < steps.total_ms
    return sudden if explained or recovered else gradual


def _baseline(stretches: list[Stretch]) -> Stretch:
    """The fastest of those that are no mere moments of the run."""
    least = changes.usual(stretches).steps / 100
    return min((each for each in stretches if each.steps >= least), key=lambda each: each.total_ms)


def lasting_slowdown(record: Record) -> Finding | None:
    """A change to slower steps that has not been undone."""
    if len(stretches := record.stretches) < 2:
        return None
    fast, now = _baseline(stretches[:-1]), stretches[-1]
    if now.total_ms < fast.total_ms or not changes.differ(fast.total_ms, now.total_ms):
        return None
    since = stretches[stretches.index(fast) :]
    last_fast = max(
        n for n, each in enumerate(since[:-1]) if not changes.differ(each.total_ms, fast.total_ms)
    )
    before, after = max(pairwise(since[last_fast:]), key=lambda p: p[1].total_ms - p[0].total_ms)
    evidence = changes.sentence(before, after, record.setup.world_size)
    evidence += f" From step {now.step:,} it takes {ms(now.total_ms)}." * (after is not now)
    return _of_change(before, after, evidence, now.total_ms - fast.total_ms)


def _past_slowdown(record: Record) -> Finding | None:
    """Slow stretches that are over, if they have cost much of the run. A slow start is none."""
    stretches = record.stretches
    slow = [(a, b) for a, b in pairwise(stretches[:-1]) if b.total_ms > a.total_ms]
    if not slow:
        return None
    usual_ms = _baseline(stretches).total_ms
    lost = [(b.total_ms - max(a.total_ms, usual_ms)) * b.steps for a, b in slow]
    cost_ms = sum(lost) / stretches[-1].end
    if not matters(cost_ms, usual_ms):
        return None
    before, after = slow[lost.index(max(lost))]
    evidence = changes.sentence(before, after, record.setup.world_size, lasts=False)
    evidence += f" Steps slowed down {len(slow)} times in all." * (len(slow) > 1)
    return _of_change(before, after, evidence, cost_ms)


def _of_change(before: Stretch, after: Stretch, evidence: str, cost_ms: float) -> Finding:
    change = after.change or Change(step=after.step, part=None, added_ms=0.0)
    advice = "Look for a throttled device or another job. `fitprof capture` traces a running one."
    if change.part == "loader":
        advice = "Look for storage that has become slow, or for other samples from that step on."
    elif change.where:
        advice = "Look for what that line does differently from that step on."
    unknown = not (change.part or change.cause) and after.total_ms < _SLIGHT * before.total_ms
    kind: Kind = TIP if unknown or change.cause == BATCHES else FAULT
    return Finding(
        "slowdown", evidence, _ADVICE.get(change.cause, advice), cost_ms, change.where, kind
    )


def _gradual(record: Record, steps: Steps) -> Finding | None:
    series = _series(record.series, "total_ms")
    if (times := _slowing(series, 5)) is None:
        return None
    evidence = (
        f"Steps went from {ms(times[0])} at first to {ms(times[1])} "
        f"after step {series[-(len(series) // 4)][0]:,}."
    )
    advice = "Look for a list or cache that grows, a throttled device, or another job."
    if record.settings.get("trace_on_slowdown", "None") == "None":
        advice += " trace_on_slowdown=1.3 records a trace when it happens."
    if _is_drift(record.series, times[1] / times[0]):
        evidence += " All phases slowed alike and briefly, as they do on a shared machine."
        return Finding("slowdown", evidence, advice, times[1] - times[0], kind=TIP)
    finding = Finding("slowdown", evidence, advice, times[1] - times[0])
    return with_added_line(finding, record, steps.total_ms - times[0])


def _is_drift(series: list[Point], ratio: float) -> bool:
    """Whether the machine may just have been slower for a moment, in the run's last quarter."""
    points = [point for point in series if point.total_ms and point.phases_ms]
    quarter = len(points) // 4
    late_s = sum(point.steps * sum(point.phases_ms) for point in points[-quarter:]) / 1000
    if not quarter or ratio > changes.MOST_DRIFT or late_s > changes.LONGEST_DRIFT_S:
        return False
    early, late = (
        [median(times) for times in zip(*(point.phases_ms for point in part))]
        for part in (points[:quarter], points[-quarter:])
    )
    growths = [then / first - 1 for first, then in zip(early, late) if first > 0.1 * sum(early)]
    return len(growths) > 1 and min(growths) > (ratio - 1) / 3


def _growth(series: Series) -> str | None:
    """Describes growth of at least 2% that goes on in every part of the series.

    A cache that fills, or a trace, makes only one jump.
    """
    series = series[len(series) // 5 :]
    length, least_bytes = max(1, len(series) // 5), _LEAST_GROWTH_BYTES
    if len(series) < 10:  # a few readings must show more
        least_bytes *= 2
    parts = [series[start : start + length] for start in range(0, len(series) - length + 1, length)]
    levels = [min(used for _, used in part) for part in parts]
    growth = levels[-1] - levels[0] if len(levels) > 3 else 0
    starts = [part[0][0] for part in parts]  # the first steps are read more often
    span = max(1, starts[-1] - starts[0]) if parts else 1
    rises = zip(pairwise(levels), pairwise(starts))
    steady = all(b - a > growth * (then - now) / (3 * span) for (a, b), (now, then) in rises)
    if not (growth and steady and growth >= max(least_bytes, 0.02 * levels[0])):
        return None
    return f"from {size(levels[0])} to {size(levels[-1])}, {size(growth / span)} per step"


def _growths(record: Record) -> Iterator[tuple[str, str]]:
    for field, owner in (("device_bytes", "Device"), ("process_bytes", "Process")):
        if growth := _growth(_series(record.series, field)):
            yield f"{owner} memory grew steadily {growth}.", _KEPT
        judged = [c for points in _epochs(record) if len(c := _series(points, field)) >= 4]
        growths = [growth for series in judged if (growth := _growth(series))]
        if len(growths) >= max(2, len(judged) / 2):
            yield f"{owner} memory grows within each epoch, {growths[-1]}.", _KEPT
    if growth := _growth([*record.memory.worker_course]):
        yield (
            f"A data loader worker's memory grew steadily {growth}.",
            "Reading Python objects copies them into each worker. Keep the dataset's lists in "
            "NumPy arrays, tensors or Arrow tables, and bound any cache.",
        )


def memory_growth(record: Record) -> Finding | None:
    if record.stage == "predict":  # which keeps its outputs on purpose
        return None
    evidence, advice = next(_growths(record), (None, ""))
    if evidence is None:
        return None
    keeper = next(iter(record.memory.keepers), None) if advice is _KEPT else None
    if keeper is None:
        return Finding("memory_growth", evidence, advice)
    source = f" (`{keeper.source}`)" if keeper.source else ""
    evidence += f" Tensors pile up {place(keeper)}{source}."
    advice = "Keep numbers there, and no tensor, view or graph. Or clear what you have used."
    return Finding("memory_growth", evidence, advice, where=keeper.where)
