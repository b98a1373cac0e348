"""Devices' dense peaks, without structured sparsity. docs/gpus.md has the sources."""

from fitprof.estimator.devices import gpu_table

_DTYPES = {"32": "float32", "16": "float16", "bf16": "bfloat16"}


def peak_flops(device_name: str, precision: str, tf32: bool) -> float | None:
    """None for an unknown device, a MIG slice, or a precision that the table lacks."""
    gpu = gpu_table.of_device(device_name)
    return gpu.peak(_DTYPES.get(precision.partition("-")[0], ""), tf32) if gpu else None
