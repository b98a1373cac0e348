"""Whether a change moves the first losses by more than rounding would."""

from collections.abc import Sequence
from statistics import fmean

from fitprof.record.tuning import Changes
from fitprof.tune.protocol import FitFacts

ROUNDING = (
    *("fused_optimizer", "channels_last", "compile", "matmul_precision", "precision"),
    *("attention", "cudnn_benchmark"),
)
CHECKED = (*ROUNDING, "broadcast_buffers")
_FULL_PRECISION = 0.002
_SHORT_PRECISION = 0.02  # bfloat16 has 8 bits, so one rounding is up to 0.4%

Losses = Sequence[float | None]


def tolerance(workload: FitFacts, changes: Changes) -> float:
    """A GPU's convolutions take TF32 by default, and its kernels vary with the layout."""
    short = any("16" in str(each) for each in (workload.setup.precision, changes.get("precision")))
    return _SHORT_PRECISION if short or workload.setup.device_type != "cpu" else _FULL_PRECISION


def compared(workload: FitFacts, changes: Changes, losses: Losses) -> Losses:
    """Under float16, the scaler skips the first updates while it finds its scale."""
    scaled = "16-mixed" in (workload.setup.precision, changes.get("precision"))
    return losses[: workload.accumulation] if scaled else losses


def distance(reference: Losses, losses: Losses) -> float | None:
    """The largest difference, as a share of the reference's size. None if there is none to take."""
    pairs = [(ours, theirs) for ours, theirs in zip(reference, losses) if ours is not None]
    if not pairs:
        return None
    size = fmean(abs(ours) for ours, _ in pairs)
    largest = max(float("inf") if b is None else abs(a - b) for a, b in pairs)
    return largest / size if size else float("inf") if largest else 0.0
