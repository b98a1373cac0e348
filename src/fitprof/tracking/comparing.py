"""`fitprof.compare`: finds the runs, and compares them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from fitprof.analysis import gate
from fitprof.analysis.differences import Side
from fitprof.analysis.ranking import ComparisonResult, compare_all
from fitprof.analysis.traces.analyse import analyse_with_work, is_trace
from fitprof.analysis.traces.as_record import as_record
from fitprof.record.parts import Record
from fitprof.record.storage import InputError
from fitprof.render import comparison, links, markdown, pages, terminal
from fitprof.tracking import lookup

Source = Record | str | os.PathLike[str]
_MOST_SWEEP_METRICS = 2


class RunComparison(ComparisonResult, kw_only=True):
    """Runs compared with a baseline. Get one from `fitprof.compare`; print it, or show it."""

    @property
    def headline(self) -> str:
        """The run, the amount and the cause, in a sentence."""
        return comparison.headline(self)

    def to_markdown(self) -> str:
        return markdown.comparison(self)

    def __str__(self) -> str:
        return terminal.comparison(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return pages.comparison_fragment(self)


def compare(
    baseline: Source | Sequence[Source],
    *others: Source | Sequence[Source],
    metrics: Sequence[str] = (),
    limits: Mapping[str, str] | None = None,
    tracking_uri: str | None = None,
) -> RunComparison:
    """Compares each of the others with the baseline, as `fitprof compare` does.

    Each is a profile, a folder, a file, an MLflow run id or a torch trace, or a list of those.
    `metrics` are shown beside the speed. `limits`, such as `{"run/wall_s": "5%"}`, decide
    `regression`.
    """
    sides = [_side(each, tracking_uri) for each in (baseline, *others)]
    parsed = [gate.parse_limit(f"{metric}={most}") for metric, most in (limits or {}).items()]
    shown = [metrics] if isinstance(metrics, str) else metrics
    return compare_sides(sides, shown, parsed, tracking_uri)


def _side(given: Any, tracking_uri: str | None) -> Side:
    sources = given if isinstance(given, list | tuple) else [given]
    if not sources or not all(isinstance(each, Record | str | os.PathLike) for each in sources):
        raise InputError(f"{given!r} is not a profile, a path, a run id, or a list of those")
    return [s if isinstance(s, Record) else run_or_trace(s, tracking_uri) for s in sources]


def run_or_trace(source: str | os.PathLike[str], tracking_uri: str | None) -> Record:
    path = Path(source).expanduser()
    if not is_trace(path):
        return lookup.load(source, tracking_uri)
    return as_record(analyse_with_work(path, by_step=False, bars=0), os.fspath(source))


def compare_sides(
    sides: list[Side], metrics: Sequence[str], limits: Sequence[gate.Limit], uri: str | None
) -> RunComparison:
    if len(sides) < 2:
        raise InputError(f"a comparison needs two profiled runs, and there are {len(sides)}")
    wanted = [*metrics, *(limit.metric for limit in limits)]
    sides = [[_completed(record, wanted, uri) for record in side] for side in sides]
    result = RunComparison(**asdict(compare_all(sides, metrics, limits)))
    result.mlflow_link = links.compare_link([run.tracking for side in sides for run in side])
    return result


def _completed(record: Record, wanted: list[str], uri: str | None) -> Record:
    """What a profile lacks may have been logged in its MLflow run."""
    run = record.tracking
    if run and run.run_id and any(gate.mean([record], metric) is None for metric in wanted):
        with suppress(InputError):  # the metric is then reported as missing
            return replace(record, logged=lookup.run_metrics(run, uri) | record.logged)
    return record


def compare_sweep(folders: list[Path]) -> RunComparison:
    """With the first validation metrics beside the speed."""
    sides = baseline_first([[lookup.load(folder)] for folder in folders])
    names = [*sides[0][0].logged, *sides[0][0].logged_non_finite]
    logged = (name for name in names if name.startswith(("val", "eval")))
    return compare_sides(sides, list(logged)[:_MOST_SWEEP_METRICS], [], None)


def baseline_first(sides: list[Side]) -> list[Side]:
    """For runs in no given order: the baseline is the first that finished with figures."""
    complete = (side for side in sides if all(r.steps and r.status == "finished" for r in side))
    baseline = next(complete, None)
    return sorted(sides, key=lambda side: side is not baseline)
