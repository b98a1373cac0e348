"""Which findings `fitprof tune` has fixes for."""

from fitprof.analysis.findings.finding import Finding
from fitprof.record.parts import Record

# Each with the `--allow` that its fixes need.
_TUNABLE = {
    "loader_bound": None,
    "loader_startup": None,
    "cpu_contention": None,
    "gc_pauses": None,
    "slow_transfer": None,
    "recomputation": None,
    "needless_all_reduce": None,
    "ddp_options": None,
    "empty_cache": None,
    "cudnn_benchmark": "rounding",
    "slow_optimizer": "rounding",
    "slow_precision": "rounding",
    "no_tensor_cores": "rounding",
    "device_idle": "rounding",
    "small_batch": "batch",
}


def tune_command(record: Record, found: list[Finding], command: str | None) -> str | None:
    """The command that tries the fixes, or None if there is none to try."""
    needs = [_TUNABLE[finding.id] for finding in found if finding.id in _TUNABLE]
    if not needs or record.stage != "fit":
        return None
    options = [f"--allow {name}" for name in dict.fromkeys(needs) if name]
    return " ".join(["fitprof tune", *options, "--", command or "python YOUR_SCRIPT.py"])
