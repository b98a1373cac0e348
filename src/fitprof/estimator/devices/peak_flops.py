"""Devices' dense peaks, without structured sparsity. docs/estimator.md has the sources."""

import re

import torch

# A device's name, and its TFLOP/s in float32, TF32 and 16 bits with float32 accumulation.
# The first match counts. An MI250 shows as two devices, each with half the card's peak.
_PEAKS: list[tuple[str, float, float | None, float]] = [
    (r"V100S", 16.4, None, 130),
    (r"V100.PCIE", 14, None, 112),
    (r"V100", 15.7, None, 125),
    (r"T4", 8.1, None, 65),
    (r"A100", 19.5, 156, 312),
    (r"A10", 31.2, 62.5, 125),
    (r"A40", 37.4, 74.8, 149.7),
    (r"L4", 30.3, 60, 121),
    (r"L40S", 91.6, 183, 362),
    (r"H100 PCIe", 51.2, 378, 756),
    (r"H[12]00 NVL", 60, 417.5, 835.5),
    (r"H[12]00", 66.9, 494.7, 989.4),
    (r"B200", 75, 1100, 2250),
    (r"RTX 3080$", 29.8, 29.8, 59.5),
    (r"RTX 3090$", 35.6, 35.6, 71),
    (r"RTX 4080$", 48.7, 48.7, 97.5),
    (r"RTX 4090$", 82.6, 82.6, 165.2),
    (r"RTX 5090$", 104.8, 104.8, 209.5),
    (r"RTX A6000$", 38.7, 77.4, 154.8),
    (r"MI250X(?!.*MI250)", 47.9, None, 191.5),
    (r"(?<!/)(?<!/ )MI250", 45.3, None, 181),
    (r"MI300X", 163.4, 653.7, 1307.4),
    (r"MI300A", 122.6, 490.3, 980.6),
]


def peak_flops(device_name: str, precision: str, tf32: bool) -> float | None:
    """None for an unknown device, a slice of one, or a precision that the table lacks."""
    matches = (row for row in _PEAKS if re.search(rf"\b{row[0]}\b", device_name, re.IGNORECASE))
    row = next(matches, None)
    if row is None or "MIG" in device_name:
        return None
    _, plain, fast, half = row
    if precision.startswith("32"):
        return 1e12 * (fast if tf32 and fast else plain)
    if precision.startswith("16") or (
        precision.startswith("bf16") and not re.search("V100|T4", row[0])
    ):
        return 1e12 * half
    return None


def uses_tf32(model: torch.nn.Module) -> bool:
    """cuDNN's convolutions use it by default; matrix products only when told to."""
    convolutions = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    convolves = any(isinstance(module, convolutions) for module in model.modules())
    try:
        return torch.backends.cuda.matmul.allow_tf32 or (
            convolves and torch.backends.cudnn.allow_tf32
        )
    except RuntimeError:  # these flags refuse to be read once their successors are set
        return True
