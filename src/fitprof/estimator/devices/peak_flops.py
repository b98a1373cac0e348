"""Devices' dense peaks, without structured sparsity. docs/gpus.md has the sources."""

from collections.abc import Callable, Mapping

from fitprof.estimator.devices import gpu_table, limits

_DTYPES = {"32": "float32", "16": "float16", "bf16": "bfloat16"}
_NEGLIGIBLE = 0.01  # of a step's work, in a type that the table lacks


def peak_flops(device_name: str, precision: str, tf32: bool) -> float | None:
    """None for an unknown device, a MIG slice, or a precision that the table lacks."""
    gpu = gpu_table.of_device(device_name)
    return gpu.peak(_DTYPES.get(precision.partition("-")[0], ""), tf32) if gpu else None


def weighted_peak(
    device_name: str, macs_by_kind: Mapping[str, int], uses_tf32: Callable[[str], bool]
) -> float | None:
    """The rate of a step whose every matmul ran at the peak for its own kind and type."""
    found = limits.of_gpu(device_name, uses_tf32)
    peaks = found.flops_per_s if found else {}
    known = {kind: macs for kind, macs in macs_by_kind.items() if kind in peaks}
    known_macs, seconds = sum(known.values()), sum(known[kind] / peaks[kind] for kind in known)
    enough = known_macs > (1 - _NEGLIGIBLE) * sum(macs_by_kind.values())
    return known_macs / seconds if enough else None
