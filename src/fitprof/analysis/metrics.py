"""A record's summary, under the names that MLflow gets."""

import hashlib
import math
import re
from collections.abc import Mapping

from msgspec.structs import asdict

from fitprof.analysis.ranks import straggler
from fitprof.analysis.restarts import restarts
from fitprof.record.parts import PHASES, Point, Rank, Record, Steps, Trace

_MAX_KEY = 250
_MAX_SECTION_METRICS = 100

Figures = Mapping[str, object]


def metrics(record: Record) -> dict[str, float]:
    named = {prefix(record) + name: value for name, value in summary(record).items()}
    for stage in record.stages.values():
        named |= metrics(stage)
    return {valid_key(key): value for key, value in named.items()}


def prefix(record: Record) -> str:
    return "profile/" if record.stage == "fit" else f"profile/{record.stage}/"


def summary(record: Record) -> dict[str, float]:
    """One value a figure, without the prefix. What is absent is left out."""
    trace = main_trace(record)
    groups: dict[str, Figures] = {
        "step": _step(record.steps) if record.steps else {},
        "run": _run(record),
        "throughput": _throughput(record),
        "estimate": _estimate(record),
        "memory": {
            "peak_bytes": record.memory.peak_bytes,
            "reserved_bytes": record.memory.reserved_bytes,
            "workers_peak_bytes": record.memory.workers_peak_bytes,
            "process_peak_bytes": record.memory.process_peak_bytes,
        },
        "benchmark": asdict(record.benchmark) if record.benchmark else {},
        "trace": trace.figures if trace else {},
        "ranks": _ranks(record),
        "job": _job(record),
        "device": _device(record),
    }
    longest = sorted(record.sections.items(), key=lambda item: -item[1].total_ms)
    for name, section in longest[:_MAX_SECTION_METRICS]:
        groups[f"sections/{name}"] = asdict(section)
    return {
        f"{group}/{name}": float(value)
        for group, figures in groups.items()
        for name, value in figures.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def live_metrics(record: Record, point: Point) -> dict[str, float]:
    values: dict[str, float | None] = {
        "process_memory_bytes": point.process_bytes,
        "device_memory_bytes": point.device_bytes,
    }
    if point.total_ms:
        values["total_ms"] = point.total_ms
        # A phase that took no time at all was not seen.
        values |= {f"{name}_ms": ms for name, ms in zip(PHASES, point.phases_ms) if ms}
        if point.samples:
            scope = "samples" if record.setup.world_size == 1 else "rank_samples"
            values[f"{scope}_per_s"] = 1000 * point.samples / point.total_ms
    return {f"{prefix(record)}live/{k}": float(v) for k, v in values.items() if v is not None}


def live_means(record: Record) -> dict[str, float]:
    """The whole run's figures, under the names of the series."""
    if (steps := record.steps) is None:
        return {}
    whole = Point(step=0, steps=0, global_step=0, total_ms=steps.total_ms, samples=steps.samples)
    whole.phases_ms = [steps.phases_ms.get(name, 0.0) for name in PHASES]
    return live_metrics(record, whole)


def valid_key(key: str) -> str:
    """A key that MLflow accepts on every system. A hash keeps changed keys distinct."""
    parts = [re.sub(r"[^\w.\- ]", "_", part) for part in key.split("/")]
    safe = "/".join(part if part.strip(".") else "_" for part in parts)
    if safe == key and len(key) <= _MAX_KEY:
        return key
    group, _, last = safe.rpartition("/")
    last = last[-40:]
    digest = hashlib.sha256(key.rpartition("/")[0].encode(errors="replace")).hexdigest()[:8]
    if last != key.rpartition("/")[2]:
        last += "-" + hashlib.sha256(key.encode(errors="replace")).hexdigest()[:8]
    return f"{group[: _MAX_KEY - 60]}-{digest}/{last}" if group else last


def main_trace(record: Record) -> Trace | None:
    """The trace that represents the run: the lowest rank's longest, latest scheduled one."""
    analysed = [trace for trace in reversed(record.traces) if trace.figures]
    return min(
        analysed,
        key=lambda trace: (trace.reason != "schedule", trace.rank, -trace.figures.get("steps", 0)),
        default=None,
    )


def _compute_ms(steps: Steps) -> float:
    return sum(steps.phases_ms.get(name, 0.0) for name in ("forward", "backward", "optimizer"))


def _step(steps: Steps) -> Figures:
    phases = steps.phases_ms
    loader, compute = phases.get("loader"), _compute_ms(steps)
    return {
        "total_ms": steps.total_ms,
        **{f"{name}_ms": value for name, value in phases.items()},
        "p50_ms": steps.p50_ms,
        "p95_ms": steps.p95_ms,
        "count": steps.count,
        "host_loader_ms": steps.host_loader_ms,
        "loader_share": None if loader is None else loader / steps.total_ms,
        "loader_overhead": None if loader is None or not compute else loader / compute,
    }


def _all_ranks(record: Record) -> list[Rank]:
    """Every rank's figures, or none: a part of the job must not pass for the whole."""
    if record.setup.world_size == 1:
        totals = record.totals
        return [Rank(rank=0, samples=totals.samples, tokens=totals.tokens, steps=record.steps)]
    return record.ranks if len(record.ranks) == record.setup.world_size else []


def _job_sum(record: Record, values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return None
    # Ranks that hold parts of one model see the same batch.
    return sum(known) * record.setup.data_replicas / record.setup.world_size


def _run(record: Record) -> Figures:
    totals, ranks = record.totals, _all_ranks(record)
    if not totals.wall_s:
        return {}
    told = record.stage == "fit" and record.setup.loop != "plain"  # of validation and checkpoints
    return {
        "steps": totals.steps,
        "samples": _job_sum(record, [rank.samples for rank in ranks]),
        "tokens": _job_sum(record, [rank.tokens for rank in ranks]),
        "wall_s": totals.wall_s,
        "loader_startup_s": totals.loader_startup_s,
        "validation_s": totals.validation_s if told or totals.validations else None,
        "checkpoint_s": totals.checkpoint_s if told else None,
        "profiler_s": totals.profiler_s,
        "steps_s": totals.steps_s,
        "epoch_hooks_s": totals.epoch_hooks_s,
        "setup_s": totals.setup_s,
        "unaccounted_s": totals.unaccounted_s,
    }


def _throughput(record: Record) -> Figures:
    def rate(steps: Steps | None, unit: str) -> float | None:
        amount = getattr(steps, unit, None)
        return 1000 * amount / steps.total_ms if steps and amount else None

    figures = {
        f"{unit}_per_s": _job_sum(record, [rate(rank.steps, unit) for rank in _all_ranks(record)])
        for unit in ("samples", "tokens")
    }
    if (tokens := figures["tokens_per_s"]) and record.padding is not None:
        figures["unpadded_tokens_per_s"] = tokens * (1 - record.padding)
    cost, setup = record.estimate, record.setup
    if cost and record.steps and record.steps.estimated_step_ms:
        steps_per_s = 1000 / record.steps.estimated_step_ms
        flops = record.steps.flops or cost.forward_flops + cost.backward_flops
        macs = record.steps.macs or cost.forward_macs + cost.backward_macs
        own, job = rate(record.steps, "samples"), figures["samples_per_s"]
        devices = job / own if job and own else 1 if setup.world_size == 1 else None
        if devices:
            figures["tflops_per_s"] = devices * flops * steps_per_s / 1e12
        # The first release stored no kinds of work, and one peak for the whole run.
        if peak := record.steps.peak_flops or (not cost.macs_by_kind and setup.peak_flops):
            one_mac = 2 * steps_per_s / peak / (setup.tensor_parallel or 1)
            figures["mfu"] = one_mac * (macs - (record.steps.recomputed_macs or 0))
            if record.steps.recomputed_macs is not None:
                figures["hfu"] = one_mac * macs
    return figures


def _estimate(record: Record) -> Figures:
    cost, measured = record.estimate, record.memory.peak_bytes
    if cost is None:
        return {}
    figures = asdict(cost)
    del figures["backward_passes"]
    if cost.peak_bytes and measured and record.memory.comparable:
        figures["peak_error"] = (cost.peak_bytes - measured) / measured
    if predicted := record.prediction:
        figures["step_ms"] = predicted.step_ms
        alike = record.memory.comparable and not record.setup.compiled
        if alike and record.steps and (compute_ms := _compute_ms(record.steps)):
            figures["step_error"] = predicted.step_ms / compute_ms - 1
    return figures


def _job(record: Record) -> Figures:
    found = restarts(record.attempts)
    return {k: v for k, v in found._asdict().items() if k != "repeated_s"} if found else {}


def _device(record: Record) -> Figures:
    """Means over the job's GPUs, and the sum of their energy. Ranks may share one."""
    uses = (
        [record.machine]
        if record.setup.world_size == 1
        else [r.machine for r in _all_ranks(record)]
    )
    known = [use.gpu for use in uses if use and use.gpu]
    gpus = list({gpu.uuid: gpu for gpu in known}.values()) if len(known) == len(uses) else []
    figures = {}
    for name in ("utilization", "power_w", "energy_j", "throttled_share"):
        if (values := [getattr(gpu, name) for gpu in gpus]) and None not in values:
            figures[name] = sum(values) / (1 if name == "energy_j" else len(values))
    return figures


def _ranks(record: Record) -> Figures:
    if record.setup.world_size == 1:
        return {}
    lag = straggler(record.ranks)
    return {
        "count": record.setup.world_size,
        "slowest": lag.rank if lag else None,
        "imbalance": lag.ms / lag.step_ms if lag else None,
        "lag_ms": record.straggling.lag_ms if record.straggling else None,
    }
