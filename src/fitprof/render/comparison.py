"""A comparison of runs in words, tables and bars."""

import math
from typing import NamedTuple

from fitprof.analysis.alarms import WALL, Alarm
from fitprof.analysis.compare import ONE_RUN, Change, Comparison
from fitprof.analysis.differences import without_duplicates
from fitprof.analysis.gate import STEP, Check
from fitprof.analysis.ranking import ComparisonResult, RankedRun
from fitprof.analysis.units import ABSENT, by_name, ms, plural, seconds, share, signed, size
from fitprof.render import verdict
from fitprof.render.charts import Box, colours
from fitprof.render.views import Table, without_empty_columns

_SUBJECTS = {"loader": "the data loader", "transfer": "the transfer", "optimizer": "the optimizer"}
_SUBJECTS |= {"other": "the time in hooks and logging"}
_SUBJECTS |= {"idle": "idle time", "communication": "exposed communication"}
_NAMES = {
    STEP: "step",
    "throughput/samples_per_s": "samples/s",
    "throughput/tokens_per_s": "tokens/s",
    "throughput/unpadded_tokens_per_s": "tokens/s without padding",
    "throughput/tflops_per_s": "TFLOP/s",
    "throughput/mfu": "MFU",
    WALL: "whole run",
    "memory/peak_bytes": "tensor memory",
    "memory/reserved_bytes": "reserved memory",
    "memory/process_peak_bytes": "process memory",
    "memory/workers_peak_bytes": "worker memory",
}
OPTIONAL_COLUMNS = [_NAMES[key] for key in ("memory/peak_bytes", "throughput/samples_per_s", WALL)]
_WIDEST = 0.5  # of an interval's half, unless the change is larger still
_ALWAYS_SHOWN = 3
_LEAST_SHOWN = 0.01  # of the slower side's step


class BarTable(NamedTuple):
    """A table with a bar for each row: its length as a signed fraction of the longest."""

    table: Table
    bars: list[float]


def is_ranking(result: ComparisonResult) -> bool:
    return len(result.comparisons) > 1


def headline(result: ComparisonResult) -> str:
    """The result in a sentence. For a ranking, it is about the fastest run but the baseline."""
    if not is_ranking(result):
        return _alarmed(result.comparisons[0]) or _sentence(result.comparisons[0])
    pair = next(row.against for row in result.ranking if row.against)
    if result.ranking[0].against is None:
        return f"{result.ranking[0].name} is the fastest. {_sentence(pair)}"
    return _sentence(pair)


def _alarmed(pair: Comparison) -> str | None:
    """The headline of a run whose steps are no slower, and which is worse in another way."""
    if not pair.alarms or (total := pair.changes[0]).verdict == "higher":
        return None
    (before, after), amount = pair.names, share(abs(total.change or 0.0))
    steps = f"are {amount} faster" if total.verdict == "lower" else "are not clearly slower"
    return f"{after} {_worse(pair.alarms[0], before)}, though its steps {steps}"


def _sentence(pair: Comparison) -> str:
    before, after = pair.names
    if pair.failure or not pair.changes:
        return f"{after} {pair.failure or 'is too short to judge'}"
    total = pair.changes[0]
    amount = share(abs(total.change or 0.0))
    direction = "slower" if total.after > total.before else "faster"
    if total.verdict == "no clear difference":
        return f"{after} and {before} show no clear difference"
    verb = "seems" if total.verdict == "no interval" else "is"
    return f"{after} {verb} {amount} {direction} than {before}{_cause(pair)}"


def _cause(pair: Comparison) -> str:
    total = pair.changes[0]
    sign = 1 if total.after > total.before else -1
    phase = max(pair.phases(), key=lambda c: sign * (c.after - c.before), default=None)
    if phase is None:
        return ""
    name, moved = phase.phase, ms(abs(phase.after - phase.before))
    unit = " per sample" * pair.per_sample
    return f": {_SUBJECTS.get(name, name)} {'rose' if sign > 0 else 'fell'} by {moved}{unit}"


def _worse(alarm: Alarm, baseline: str) -> str:
    if alarm.metric != WALL:
        return f"takes {size(alarm.after - alarm.before)} more memory than {baseline}"
    return (
        f"takes {alarm.after / alarm.before:.1f} times as long as {baseline}: "
        f"{alarm.owner} rose by {seconds(alarm.owner_s)}"
    )


def basis(result: ComparisonResult) -> str:
    """The figures behind the headline."""
    if is_ranking(result):
        runs = sum(len(row.runs) for row in result.ranking)
        seeds = " Runs that differ only in their seed share a row." * (len(result.ranking) < runs)
        order = "least time per sample" if _by_sample(result) else "fastest step"
        return f"{plural(runs, 'run')}, the {order} first.{seeds}"
    pair = result.comparisons[0]
    if not pair.changes:
        return "It has no clean steps to compare."
    total, unit = pair.changes[0], "A sample" if pair.per_sample else "A step"
    interval = "" if total.low is None else f", 95% interval {_interval(total)}"
    return (
        f"{unit} went from {ms(total.before)} to {ms(total.after)} "
        f"({signed(total.change)}{interval})."
    )


def _pairs(result: ComparisonResult) -> list[Comparison]:
    ranked = [row.against for row in result.ranking if row.against]
    return ranked if is_ranking(result) else result.comparisons


def _by_sample(result: ComparisonResult) -> bool:
    return any(pair.per_sample for pair in _pairs(result))


def alerts(result: ComparisonResult) -> list[str]:
    """The regressions that no limit covers, and the candidates that did not finish."""
    pairs, limited = _pairs(result), {check.metric for check in result.checks}
    found = [f"{p.names[1]} {p.failure}." for p in pairs if p.failure and is_ranking(result)]
    raised = [(alarm, pair) for pair in pairs for alarm in pair.alarms]
    for metric in dict.fromkeys(alarm.metric for alarm, _ in raised if alarm.metric not in limited):
        alike = [(alarm, pair) for alarm, pair in raised if alarm.metric == metric]
        alarm, pair = max(alike, key=lambda each: each[0].after)
        values = " to ".join(by_name(metric, value) for value in (alarm.before, alarm.after))
        others = f" It also rose in {plural(len(alike) - 1, 'other run')}." * (len(alike) > 1)
        found.append(
            f"{pair.names[1]} {_worse(alarm, pair.names[0])} ({_NAMES[metric]}: {values}).{others} "
            f"A step's time does not show this; --limit {metric}=10% would catch it."
        )
    return found


def warnings(result: ComparisonResult) -> list[str]:
    found = dict.fromkeys(warning for pair in _pairs(result) for warning in pair.warnings)
    if is_ranking(result) and ONE_RUN in found:
        del found[ONE_RUN]
        found["The interval of a single run cannot show run-to-run noise; more seeds can."] = None
    return list(found)


def gate(result: ComparisonResult) -> list[str]:
    """The gate's lines. The last one is its decision."""
    lines = [_checked(check) for check in result.checks if check.verdict != "passed"]
    failed = any(check.verdict == "failed" for check in result.checks)
    if result.regression and not failed:
        return [*lines, "Failed: a candidate did not finish."]
    if not result.checks:
        return []
    limited = dict.fromkeys((f"{100 * check.limit:g}%", check.metric) for check in result.checks)
    only_step = [metric for _, metric in limited] == [STEP]
    limits = " or ".join(most + f" in {metric}" * (not only_step) for most, metric in limited)
    unseen = " But see the warning above, which no limit covers." * bool(alerts(result))
    if failed:
        return [*lines, f"A clear regression past {limits}."]
    return [*lines, f"No clear regression past {limits}.{unseen}"]


def _checked(check: Check) -> str:
    values = " to ".join(_value(check.metric, value) for value in (check.before, check.after))
    how = "Failed" if check.verdict == "failed" else "Past the limit, but maybe by noise"
    change = "" if check.change is None else f"{signed(check.change)}; "
    return (
        f"{how}: {check.metric} of {check.candidate} went from {values} "
        f"({change}the limit is {100 * check.limit:+g}%)."
    )


def _value(metric: str, value: float | None) -> str:
    if value is None:
        return ABSENT
    ours = metric in _NAMES or ("/" in metric and metric.endswith(("_ms", "_us", "_s", "_bytes")))
    return by_name(metric, value) if ours and math.isfinite(value) else f"{value:.4g}"


def _is_unclear(change: Change) -> bool:
    """Whether its interval is too wide to say anything."""
    return (change.high or 0.0) - (change.low or 0.0) > 2 * max(_WIDEST, abs(change.change or 0.0))


def _interval(change: Change) -> str:
    if _is_unclear(change):
        return "unclear"
    return ABSENT if change.low is None else f"{signed(change.low)} to {signed(change.high)}"


def changes(pair: Comparison) -> list[BarTable]:
    """By phase, module, line and operator, all on one scale."""
    if not pair.changes:
        return []
    least = _LEAST_SHOWN * max(pair.changes[0].before, pair.changes[0].after)
    groups = {"phase": [(change.phase, change) for change in pair.phases()]}
    for kind, rows in (
        ("module", pair.modules),
        ("line", pair.lines),
        ("operator", pair.operators),
    ):
        always = 0 if kind == "line" else _ALWAYS_SHOWN  # sampled lines are the least sure
        groups[kind] = [
            (c.name, c)
            for n, c in enumerate(rows)
            if n < always or abs(c.after - c.before) >= least
        ]
    full = max((abs(c.after - c.before) for rows in groups.values() for _, c in rows), default=0)
    unit, found = "per sample" if pair.per_sample else "per step", []
    for kind, named in groups.items():
        cells = [
            [name, ms(c.before), ms(c.after), "+" * (c.after > c.before) + ms(c.after - c.before)]
            for name, c in named
        ]
        table = Table(f"Change by {kind}, {unit}", [kind, *pair.names, "change"], cells)
        found.append(BarTable(table, [(c.after - c.before) / (full or 1) for _, c in named]))
    return [chart for chart in found if chart.bars]


def slower_verdict(result: ComparisonResult) -> list[str]:
    """The slowest run's own verdict, and then the evidence and the fix of its first finding."""
    row = next((row for row in reversed(result.ranking) if row.change is not None), None)
    if row is None or row.failure:
        return []
    lead = f"The verdict of the slow{'est' if is_ranking(result) else 'er'} run, {row.name}"
    if (cause := row.cause) is None:
        return [f"{lead}: {row.verdict}"]
    return [f"{lead}: {verdict.title(cause)}", cause.evidence, cause.advice]


def settings(result: ComparisonResult) -> Table:
    """Those in which two runs differ."""
    pair = result.comparisons[0]
    differing = without_duplicates({name: list(values) for name, values in pair.settings.items()})
    rows = [[name, *(v or ABSENT for v in values)] for name, values in differing.items()]
    runs = (", ".join(pair.baseline), ", ".join(pair.candidate))
    shortened = all(word in run for name, run in zip(pair.names, runs) for word in name.split())
    if not shortened or len(pair.baseline + pair.candidate) > 2:
        rows.append(["run", *runs])
    return Table("Settings that differ", ["setting", *pair.names], rows, text_columns=3)


def figures(result: ComparisonResult) -> Table:
    """Of two runs, but for their phases."""
    pair = result.comparisons[0]
    cells = [
        [
            *(_NAMES[c.name], _value(c.name, c.before), _value(c.name, c.after)),
            *(signed(c.change), _interval(c)),
        ]
        for c in pair.changes[1:]
        if c.name in _NAMES
    ]
    rows = sorted(result.ranking, key=lambda row: row.against is not None)
    for metric in result.metrics:
        before, after = (row.figures[metric] for row in rows)
        change = (after - before) / abs(before) if before and after is not None else None
        values = (_value(metric, before), _value(metric, after))
        cells.append([metric, *values, signed(change), ABSENT])
    return without_empty_columns(
        "Figures", ["figure", *pair.names, "change", "95% interval"], cells
    )


def ranking(result: ComparisonResult) -> BarTable:
    """A bar is as long as its row's step, or its sample if the batches differ."""
    grouped = any(len(row.runs) > 1 for row in result.ranking)
    shown = [STEP, "throughput/samples_per_s", WALL, "memory/peak_bytes", *result.metrics]

    def cells(row: RankedRun) -> list[str]:
        named = all(word.rpartition("=")[0] in row.name for word in row.settings.split())
        said = named or "=" in row.name
        against = "baseline" if row.against is None else "did not finish" if row.failure else ABSENT
        if row.against and row.against.changes and not row.failure:
            total = row.against.changes[0]
            half = "" if total.low is None else f" ±{((total.high or 0) - total.low) / 2:.0%}"
            against = signed(total.change or 0.0, 0) + (", unclear" if _is_unclear(total) else half)
        rate = row.figures["throughput/samples_per_s"]
        return [
            row.name if said else f"{row.name} ({row.settings[:60]})",
            str(len(row.runs)) if grouped else ABSENT,
            against,
            ms(1000 / rate) if rate and _by_sample(result) else ABSENT,
            *(_value(metric, row.figures[metric]) for metric in shown),
        ]

    headers = ["run", "runs", "change", "sample", *(_NAMES.get(metric, metric) for metric in shown)]
    table = without_empty_columns("Ranking", headers, [cells(row) for row in result.ranking])
    lengths = [0.0 if row.change is None else 1 + row.change for row in result.ranking]
    return BarTable(table, [length / max(lengths) for length in lengths])


def phase_boxes(row: RankedRun, length: float) -> list[Box]:
    """A ranking's bar, split by phase."""
    boxes, left, shares = [], 0.0, row.phase_shares or {"step": 1.0}
    for colour, (phase, part) in zip(colours(shares), shares.items()):
        width = 100 * length * part
        boxes.append(Box(phase, share(part), colour, round(left, 2), round(width, 2)))
        left += width
    return boxes
