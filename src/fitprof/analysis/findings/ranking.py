"""Orders the findings, and leaves out each one whose cost another finding explains."""

from collections.abc import Callable

from msgspec.structs import replace

from fitprof.analysis.findings.finding import FAULT, TIP, Finding

_ON_HOST = ("slow_line", "gc_pauses", "debug_mode", "cpu_contention", "operator_loop")
_OF_PHASES = ("slow_hooks", "slow_optimizer", "slow_transfer")
_PLACED_TIPS = (
    "slow_operator",
    "forward_only",
    "repeated_forward",
    "math_attention",
    "host_sync",
    "padding",
    "checkpoint_interval",
)
# One delay may be several findings. Which rank or GPU it is says more, and when it began less.
_WEIGHTS = {"straggler": 1.25, "gpu_throttled": 1.25, "slowdown": 0.75}
_COMPILER = ("graph_breaks", "eager_fallback")
_WAITS = ("host_sync", "host_tensors", "empty_cache", "cudnn_benchmark")
# A finding is left out if one of these causes explains half of its cost.
_CAUSES = {
    "stalls": (
        "gc_pauses",
        "cpu_contention",
        "loader_bound",
        "slow_hooks",
        "slowdown",
        "straggler",
        "storage_saturated",
    ),
    "loader_bound": ("storage_saturated",),
    "straggler": ("gpu_throttled",),
    "device_idle": (*_ON_HOST, *_WAITS, *_COMPILER, *_OF_PHASES, "slow_operator", "straggler"),
    "host_sync": ("debug_mode", "straggler", "host_tensors", *_WAITS[2:]),
    "slow_optimizer": ("slow_line", "dense_embedding", "operator_loop"),
    "slow_precision": ("no_tensor_cores", "unused_gpu"),
    "exposed_communication": ("straggler", "needless_all_reduce", "ddp_options"),
    "needless_all_reduce": ("straggler",),
    "ddp_options": ("straggler",),
    "slow_operator": ("dense_embedding", "debug_mode"),
    "operator_loop": ("debug_mode",),
    "forward_only": ("unused_gpu",),
    "repeated_forward": ("forward_only", "unused_gradients"),
}
# Waiting for the device shows as these phases, which take no time once the host runs ahead.
_EXPOSED = ("loader_bound", "slow_transfer")
# Of two findings in one function, the one that comes first here says more.
_AT_A_LINE = (
    *("empty_cache", "gc_pauses", "graph_breaks", "host_tensors", "host_sync", "slow_hooks"),
    *("slowdown", "stalls", "math_attention", "operator_loop", "slow_operator", "slow_line"),
    "forward_only",
)


def ranked(found: list[Finding | None], function: Callable[[str], object]) -> list[Finding]:
    """Faults by their saving, then the tips about this code, then the general ones.

    `function` tells the one that a line is in.
    """
    real = [finding for finding in found if finding]
    # A loop's own read is a fault once it is why the device waits for its batches.
    real = [replace(f, kind=FAULT) if any(_exposes(f, each) for each in real) else f for f in real]

    def explains(cause: Finding, finding: Finding) -> bool:
        if finding.id == "small_batch":  # it is what is left when nothing else explains the step
            return bool(cause.saving_ms) and cause.kind != TIP
        if cause.kind == TIP and finding.kind != TIP:
            return False
        if _exposes(cause, finding):
            return True
        if cause.where and finding.where and {cause.id, finding.id} <= set(_AT_A_LINE):
            first = _AT_A_LINE.index(cause.id) < _AT_A_LINE.index(finding.id)
            same = function(cause.where) == function(finding.where)
            if cause.where == finding.where or (same and not _two_costs({cause.id, finding.id})):
                return _gain_ms(cause) >= (0.5 if first else 2.001) * _gain_ms(finding)
        known = cause.id in _CAUSES.get(finding.id, ())
        return known and 2 * (cause.saving_ms or 0.0) >= (finding.saving_ms or 0.0)

    def rank(finding: Finding) -> tuple[bool, bool, float]:
        gain_ms = _gain_ms(finding) * _WEIGHTS.get(finding.id, 1.0)
        return finding.kind == TIP, finding.kind == TIP and finding.id not in _PLACED_TIPS, -gain_ms

    kept = (f for f in real if not any(explains(other, f) for other in real if other is not f))
    return sorted(kept, key=rank)


def _two_costs(ids: set[str]) -> bool:
    """Whether findings at two lines of one function cannot be about the same time."""
    return ids == {"host_sync", "slow_operator"} or not ids.isdisjoint(("stalls", "slowdown"))


def _exposes(cause: Finding, finding: Finding) -> bool:
    kinds = finding.id in _EXPOSED and cause.id in _WAITS
    return kinds and _gain_ms(cause) >= 0.75 * (finding.saving_ms or 0.0)


def _gain_ms(finding: Finding) -> float:
    """A loader's wait is its cost, whatever its first remedy reaches."""
    known = finding.expected_ms is not None and finding.id != "loader_bound"
    return (finding.expected_ms if known else finding.saving_ms) or 0.0


def bounded(finding: Finding | None, step_ms: float) -> Finding | None:
    """For a cost within the steps, whose estimates may come from slower ones."""
    if finding is None or finding.saving_ms is None:
        return finding
    saving_ms = max(0.0, min(finding.saving_ms, step_ms))
    expected_ms = finding.expected_ms and min(finding.expected_ms, saving_ms)
    return replace(finding, saving_ms=saving_ms, expected_ms=expected_ms)
