"""What changed between a baseline and a candidate, each of one or more runs."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import PurePath

from msgspec import Struct

from fitprof.analysis.alarms import Alarm, alarms
from fitprof.analysis.blocks import own_ms
from fitprof.analysis.differences import Side, differing_settings, names
from fitprof.analysis.intervals import Mean, across_runs, relative_interval, within_run
from fitprof.analysis.metrics import main_trace, summary
from fitprof.record.parts import PHASES, TRACE_STAGE, Record
from fitprof.record.storage import InputError

_TOP = 5
ONE_RUN = (
    "One run per side cannot show run-to-run noise: the intervals cover only the variation "
    "within a run. Give several runs per side, as A1,A2 B1,B2."
)


class Change(Struct):
    """One figure before and after, with the interval of its change."""

    name: str
    before: float
    after: float
    change: float | None  # a fraction of `before`
    low: float | None
    high: float | None
    verdict: str  # higher, lower, no clear difference, or no interval

    @property
    def phase(self) -> str:
        return self.name.removeprefix("step/").removesuffix("_ms")


class Comparison(Struct):
    """All that differs between a baseline and a candidate."""

    baseline: list[str]
    candidate: list[str]
    names: tuple[str, str]
    settings: dict[str, tuple[str | None, str | None]]
    per_sample: bool = False
    changes: list[Change] = []  # the step's total first; none if the candidate has no clean steps
    modules: list[Change] = []
    lines: list[Change] = []
    operators: list[Change] = []
    alarms: list[Alarm] = []  # what got worse, and a step's time does not show
    failure: str | None = None  # how the candidate ended, if it did not finish
    warnings: list[str] = []

    def phases(self) -> list[Change]:
        return [c for c in self.changes[1:] if c.name.startswith("step/")]


def failure(side: Side) -> str | None:
    for record in side:
        if record.status == "running":
            return "has not ended, or was killed without warning"
        if record.status != "finished":
            how = "crashed" if record.status == "failed" else "was killed"
            return f"{how}: {record.error}" if record.error else how
    return None


def compare(baseline: Side, candidate: Side, labels: tuple[str, str] | None = None) -> Comparison:
    """`labels` are the sides' names among more than these two."""
    both = baseline + candidate
    if other := next((record for record in both if record.stage != both[0].stage), None):
        raise InputError(
            f"{both[0].name} is a {both[0].stage} run and {other.name} is a {other.stage} run: "
            "only runs of one stage can be compared"
        )
    require_steps(baseline)
    before, after = labels or names([baseline, candidate])
    result = Comparison(
        baseline=[record.name for record in baseline],
        candidate=[record.name for record in candidate],
        names=(before, after),
        settings={
            name: (a, b) for name, (a, b) in differing_settings([baseline, candidate]).items()
        },
        failure=failure(candidate),
    )
    if ending := failure(baseline):
        result.warnings.append(f"The baseline {ending}.")
    if all(record.steps for record in candidate):
        _add_figures(result, baseline, candidate)
    return result


def require_steps(side: Side) -> None:
    for record in side:
        if record.steps is None:
            why = failure([record]) or "is too short"
            raise InputError(f"run {record.name} has no clean steps to compare: it {why}")


def _add_figures(result: Comparison, baseline: Side, candidate: Side) -> None:
    both, warnings = baseline + candidate, result.warnings
    differing = [
        what
        for what, values in (
            ("hardware", {(r.setup.device, r.setup.world_size) for r in both}),
            ("batch size", {r.setup.batch_size for r in both}),
        )
        if len(values) > 1
    ]
    per_sample = bool(differing) and all("throughput/samples_per_s" in summary(r) for r in both)
    if differing:
        how = (
            "times are per sample"
            if per_sample
            else "samples were not counted, so times are per step"
        )
        warnings.append(f"The runs differ in {' and '.join(differing)}; {how}.")
    if len({bool(record.traces[0].steps) for record in both if record.stage == TRACE_STAGE}) > 1:
        warnings.append("Only one side has ProfilerStep markers, so their steps may not be alike.")
    if min(len(baseline), len(candidate)) == 1:
        warnings.append(ONE_RUN)

    def changes(
        figures: Callable[[Record, float], dict[str, Mean]], fill: bool, may_lack: bool = False
    ) -> list[Change]:
        sides = [
            [figures(r, _scale(r, per_sample)) for r in side] for side in (baseline, candidate)
        ]
        runs = sides[0] + sides[1]
        if not (may_lack or all(runs)):
            return []
        return [
            _change(name, *([run.get(name, Mean(0.0)) for run in side] for side in sides))
            for name in dict.fromkeys(name for run in runs for name in run)
            if fill or all(name in run for run in runs)
        ]

    result.per_sample, result.changes = per_sample, changes(_headline, fill=False)
    moved = {c.phase for c in result.phases() if c.verdict != "no clear difference"}
    result.modules, result.operators = (
        _largest(changes(figures, fill=True)) for figures in (_modules, _operators)
    )
    if all(record.lines for record in both):
        result.lines = _largest(changes(partial(_lines, moved), fill=True, may_lack=True))
    if result.failure is None:
        result.alarms = alarms(baseline, candidate)
    if result.changes[0].low is None:
        warnings.append("There are too few clean steps for an interval.")


def _scale(record: Record, per_sample: bool) -> float:
    """From milliseconds per step to the unit of the comparison."""
    figures = summary(record)
    return (
        1000 / (figures["throughput/samples_per_s"] * figures["step/total_ms"]) if per_sample else 1
    )


def _change(name: str, befores: list[Mean], afters: list[Mean]) -> Change:
    before, after = across_runs(befores), across_runs(afters)
    change = after.value / before.value - 1 if before.value else None
    interval = relative_interval(before, after)
    if interval is None:
        return Change(name, before.value, after.value, change, None, None, "no interval")
    low, high = interval
    verdict = "higher" if low > 0 else "lower" if high < 0 else "no clear difference"
    return Change(name, before.value, after.value, change, low, high, verdict)


def _headline(record: Record, scale: float) -> dict[str, Mean]:
    assert record.steps is not None
    points = [point for point in record.series if point.clean]
    totals = [((point.total_ms or 0.0) * scale, point.clean) for point in points]
    total = within_run(record.steps.total_ms * scale, totals)
    means = {"step/total_ms": total}
    for index, phase in enumerate(PHASES):
        if phase in record.steps.phases_ms:
            series = [(p.phases_ms[index] * scale, p.clean) for p in points if p.phases_ms]
            means[f"step/{phase}_ms"] = within_run(record.steps.phases_ms[phase] * scale, series)
    for part in (name for name in record.steps.phases_ms if name not in PHASES):  # of a trace
        means[f"step/{part}_ms"] = Mean(record.steps.phases_ms[part] * scale)
    for name, value in summary(record).items():
        if name.startswith("throughput/"):  # as uncertain, in proportion, as the time it divides by
            spread = total.variance and total.variance * (value / total.value) ** 2
            means[name] = Mean(value, spread, total.degrees_of_freedom)
        elif name.startswith("memory/") or name == "run/wall_s":
            means[name] = Mean(value)
    return means


def _modules(record: Record, scale: float) -> dict[str, Mean]:
    rows = record.modules.items()
    return {name or "(the step itself)": Mean(own_ms(row) * scale) for name, row in rows}


def _lines(phases: set[str], record: Record, scale: float) -> dict[str, Mean]:
    """The lines of these phases, by their source, which stays the same when an edit moves a line.

    They come from a few steps, so a phase's lines are cut down to the clean steps' time for it.
    """
    assert record.steps is not None
    spent: defaultdict[str, float] = defaultdict(float)
    for phase in phases & record.steps.phases_ms.keys():
        rows = [row for row in record.lines if row.phase == phase and row.ms > 0]
        for row in rows:
            file = PurePath(row.file).name
            place = f"{file}, {row.function}: {row.source}" if row.source else f"{file}:{row.line}"
            cut = min(1.0, record.steps.phases_ms[phase] / sum(each.ms for each in rows))
            spent[place] += row.ms * cut * scale
    return {place: Mean(ms) for place, ms in spent.items()}


def _operators(record: Record, scale: float) -> dict[str, Mean]:
    trace = main_trace(record)
    steps = record.totals.steps if record.stage == TRACE_STAGE else trace and trace.steps
    if trace is None or not steps:
        return {}
    factor = scale / steps / 1000
    if trace.figures.get("kernels") and all(op.self_device_us is None for op in trace.operators):
        return {kernel.name[:80]: Mean(factor * kernel.total_us) for kernel in trace.top_kernels}
    return {
        op.name: Mean(factor * (op.self_us if op.self_device_us is None else op.self_device_us))
        for op in trace.operators
    }


def _largest(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -abs(change.after - change.before))[:_TOP]
