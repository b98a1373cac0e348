"""The roofline model: achieved FLOP/s and bandwidth as shares of the device's peaks."""

from typing import NamedTuple

from fitprof.record.parts import Limits, Module, Rate, Record

_TYPES = {"bf": "bfloat16", "16": "float16", "64": "float64"}


class Roofline(NamedTuple):
    """The achieved rates. Without known limits, the last two are absent."""

    flops_per_s: float
    bytes_per_s: float
    bound: str | None  # compute or memory: the limit that this work would meet first
    of_limit: float | None


def roofline(
    flops: float, moved_bytes: float, seconds: float, peak: float | None, limits: Limits | None
) -> Roofline:
    rates = (flops / seconds, moved_bytes / seconds)
    if not peak or limits is None or not limits.bytes_per_s:
        return Roofline(*rates, None, None)
    compute, memory = rates[0] / peak, rates[1] / limits.bytes_per_s
    return Roofline(*rates, "compute" if compute >= memory else "memory", max(compute, memory))


def peak_for(kind: str, limits: Limits | None) -> float | None:
    rates = limits.flops_per_s if limits else {}
    return rates.get(kind) or rates.get(f"matrix {kind.partition(' ')[2]}")


def main_type(record: Record) -> str:
    """The dtype of most matmuls."""
    kinds = record.estimate.macs_by_kind if record.estimate else {}
    by_precision = _TYPES.get((record.setup.precision or "")[:2], "float32")
    return max(kinds, key=kinds.__getitem__).partition(" ")[2] if kinds else by_precision


def step_peak(record: Record) -> float | None:
    given = record.steps.peak_flops if record.steps else None
    return given or peak_for(f"matrix {main_type(record)}", record.limits)


def of_operator(rate: Rate, limits: Limits | None) -> Roofline | None:
    peak = peak_for(rate.kind, limits)
    return roofline(rate.flops, rate.bytes, rate.us / 1e6, peak, limits) if rate.us > 0 else None


def module_ms(row: Module) -> float:
    if row.device_forward_ms is not None:
        return row.device_forward_ms + (row.device_backward_ms or 0.0)
    return row.forward_ms + (row.backward_ms or 0.0)


def of_module(row: Module, record: Record) -> Roofline | None:
    flops = (row.forward_flops or 0) + (row.backward_flops or 0)
    return of_work(flops, row.moved_bytes, module_ms(row), record)


def of_work(flops: int, moved_bytes: int | None, ms: float, record: Record) -> Roofline | None:
    if not moved_bytes or ms <= 0:
        return None
    return roofline(flops, moved_bytes, ms / 1000, step_peak(record), record.limits)


def passes_ms(record: Record) -> float:
    phases = record.steps.phases_ms if record.steps else {}
    return phases.get("forward", 0.0) + phases.get("backward", 0.0)


def of_passes(record: Record) -> Roofline | None:
    """Forward and backward of the clean steps, on one device."""
    steps, cost = record.steps, record.estimate
    if steps is None or not steps.flops or cost is None or passes_ms(record) <= 0:
        return None
    flops, whole = steps.flops / (record.setup.tensor_parallel or 1), cost.modules.get("")
    moved = (
        whole.moved_bytes * flops / max(1, cost.forward_flops + cost.backward_flops) if whole else 0
    )
    return roofline(flops, moved, passes_ms(record) / 1000, step_peak(record), record.limits)
