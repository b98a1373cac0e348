"""The regression gate: checks a candidate's metrics against limits on their change."""

import difflib
import math
from typing import NamedTuple

from msgspec import Struct

from fitprof.analysis.compare import Comparison
from fitprof.analysis.differences import Side
from fitprof.analysis.metrics import prefix, summary
from fitprof.record.parts import Record
from fitprof.record.storage import InputError

STEP = "step/total_ms"


class Limit(NamedTuple):
    """The most that a metric may change, as a fraction of the baseline's."""

    metric: str
    allowed: float
    falls: bool = False  # a fall is what is limited
    needs_interval: bool = False  # without one, it passes


class Check(Struct):
    """The result of one limit for one candidate."""

    candidate: str
    metric: str
    limit: float  # negative for a fall
    before: float
    after: float
    change: float | None  # None from a baseline of 0, and to NaN or infinity
    verdict: str  # passed, failed, or unclear: past the limit, but not clearly


def _fraction(text: str, option: str) -> float:
    """A bare number could be either a percentage or a fraction."""
    try:
        value = float(text.removesuffix("%")) / 100
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (value and not text.endswith("%")):
        raise InputError(f"{option} is not allowed: give a percentage, such as 5%")
    return value


def parse_limit(text: str) -> Limit:
    """Reads `memory/peak_bytes=10%`. A minus sign limits a fall, as does any limit on a rate."""
    metric, _, amount = (part.strip() for part in text.rpartition("="))
    if not metric:
        raise InputError(f"--limit {text} is not allowed: give METRIC=PERCENT, as run/wall_s=5%")
    allowed = abs(_fraction(amount, f"--limit {text}"))
    return Limit(
        metric, allowed, amount.startswith("-") or metric.endswith(("_per_s", "/mfu", "/hfu"))
    )


def parse_fail_over(text: str) -> Limit:
    """The limit on the step time. It fails only if the whole 95% interval is past it."""
    if (allowed := _fraction(text, f"--fail-over {text}")) < 0:
        raise InputError(f"--fail-over {text} is not allowed: give a percentage, such as 5%")
    return Limit(STEP, allowed, needs_interval=True)


def own_name(record: Record, metric: str) -> str:
    """A metric's name without the prefix that it has in MLflow."""
    return metric.removeprefix(prefix(record)).removeprefix("profile/")


def _logged(record: Record) -> dict[str, float]:
    return record.logged | {name: float(text) for name, text in record.logged_non_finite.items()}


def figures(record: Record) -> dict[str, float]:
    """All that can be limited or shown: fitprof's metrics, the user's, and the later stages'."""
    found = _logged(record) | summary(record)
    for name, stage in record.stages.items():
        found = _logged(stage) | found | {f"{name}/{k}": v for k, v in summary(stage).items()}
    return found


def mean(side: Side, metric: str) -> float | None:
    values = [figures(record).get(own_name(record, metric)) for record in side]
    return None if None in values else sum(value or 0.0 for value in values) / len(values)


def missing(side: Side, metric: str) -> InputError:
    record = next(record for record in side if mean([record], metric) is None)
    close = difflib.get_close_matches(own_name(record, metric), figures(record), n=3)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return InputError(f"run {record.name} has no metric {metric}.{hint}")


def check(limit: Limit, comparison: Comparison, baseline: Side, candidate: Side) -> Check:
    """A step's times and rates must be past the limit with their whole interval."""
    metric, sign = own_name(baseline[0], limit.metric), -1 if limit.falls else 1
    timed = (c for c in comparison.changes if c.name.startswith(("step/", "throughput/")))
    known = next((change for change in timed if change.name == metric), None)
    before, after = (
        (known.before, known.after) if known else (mean(baseline, metric), mean(candidate, metric))
    )
    if before is None or after is None:
        raise missing(baseline if before is None else candidate, limit.metric)
    if not math.isfinite(after):  # it would compare as within any limit
        return Check(
            comparison.names[1], metric, sign * limit.allowed, before, after, None, "failed"
        )
    if not math.isfinite(before):
        raise InputError(
            f"{limit.metric} is {before} in the baseline, so no limit can be set on it"
        )
    change = (after - before) / abs(before) if before else None
    past = sign * (after - before) > limit.allowed * abs(before) * (1 + 1e-9)
    nearest = (known.high if limit.falls else known.low) if known else None
    clear = not limit.needs_interval if nearest is None else sign * nearest > limit.allowed
    verdict = "passed" if not past else "failed" if clear else "unclear"
    return Check(comparison.names[1], metric, sign * limit.allowed, before, after, change, verdict)
