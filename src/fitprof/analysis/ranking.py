"""Any number of runs against a baseline: the pairs, the ranking, and the gate's answer."""

import math
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from fitprof.analysis import differences, gate
from fitprof.analysis.compare import Comparison, compare, failure, require_steps
from fitprof.analysis.differences import Side
from fitprof.analysis.findings import Finding, findings, first_fault, verdict
from fitprof.analysis.gate import Check, Limit
from fitprof.record.parts import TRACE_STAGE, Record

_SHOWN = ("step/total_ms", "throughput/samples_per_s", "run/wall_s", "memory/peak_bytes")


class RankedRun(Struct, kw_only=True):
    """One row of a ranking: a run, or the runs that differ only in their seed."""

    name: str
    runs: list[str]
    settings: str  # those that set it apart
    verdict: str
    cause: Finding | None = None  # its first run's first fault, or a trace's first finding
    failure: str | None
    figures: dict[str, float | None]  # means over its runs
    phase_shares: dict[str, float]
    against: Comparison | None  # the baseline, which itself has none

    @property
    def change(self) -> float | None:
        if self.against is None:
            return 0.0
        return self.against.changes[0].change if self.against.changes else None


class ComparisonResult(Struct, kw_only=True):
    """The result of `fitprof compare`."""

    comparisons: list[Comparison]  # each later side against the first
    ranking: list[RankedRun]  # the fastest first
    metrics: list[str]
    checks: list[Check]
    regression: bool
    mlflow_link: str | None = None


def compare_all(
    sides: list[Side], metrics: Sequence[str], limits: Sequence[Limit]
) -> ComparisonResult:
    baseline, pairs = sides[0], _against_the_first(sides)
    checks = []
    for pair, side in zip(pairs, sides[1:]):
        if pair.failure is None and (limits or len(pairs) == 1):
            require_steps(side)
            checks += [gate.check(limit, pair, baseline, side) for limit in limits]
    for metric in metrics:
        if all(gate.mean(side, metric) is None for side in sides):
            raise gate.missing(baseline, metric)
    # Without a gate, a run that was stopped on purpose is no regression.
    crashes = ("failed", "killed", "running") if limits else ("failed",)
    crashed = any(record.status in crashes for side in sides[1:] for record in side)
    groups = differences.grouped_by_seed(sides)
    ranked = pairs if len(groups) == len(sides) else _against_the_first(groups)
    return ComparisonResult(
        comparisons=pairs,
        ranking=_ranking(groups, ranked, metrics),
        metrics=list(metrics),
        checks=checks,
        regression=crashed or any(check.verdict == "failed" for check in checks),
    )


def _against_the_first(sides: list[Side]) -> list[Comparison]:
    first, *names = differences.names(sides)
    return [compare(sides[0], side, (first, name)) for side, name in zip(sides[1:], names)]


def _ranking(
    groups: list[Side], pairs: list[Comparison], metrics: Sequence[str]
) -> list[RankedRun]:
    names = [pairs[0].names[0], *(pair.names[1] for pair in pairs)]
    differing = differences.differing_settings(groups)
    rows = [
        RankedRun(
            name=name,
            runs=[record.name for record in group],
            settings=differences.in_short(differing, index),
            verdict=" | ".join(dict.fromkeys(map(verdict, group))),
            cause=_cause(group[0]),
            failure=failure(group),
            figures={metric: gate.mean(group, metric) for metric in (*_SHOWN, *metrics)},
            phase_shares=_phase_shares(group),
            against=pairs[index - 1] if index else None,
        )
        for index, (name, group) in enumerate(zip(names, groups))
    ]
    return sorted(rows, key=lambda r: (bool(r.failure), math.inf if r.change is None else r.change))


def _cause(record: Record) -> Finding | None:
    found = findings(record)
    return next(iter(found), None) if record.stage == TRACE_STAGE else first_fault(found)


def _phase_shares(group: Side) -> dict[str, float]:
    timed = [record.steps for record in group if record.steps]
    return {
        phase: fmean(steps.phases_ms.get(phase, 0.0) / steps.total_ms for steps in timed)
        for phase in (timed[0].phases_ms if timed else ())
    }
