"""Findings and the verdict: pure rules over a record, ranked by the time that a fix can save."""

from msgspec.structs import replace

from fitprof.analysis import roofline
from fitprof.analysis.findings import (
    compute_rules,
    device_rules,
    host_rules,
    line_rules,
    run_rules,
    step_rules,
)
from fitprof.analysis.findings.finding import Finding
from fitprof.analysis.metrics import main_trace
from fitprof.record.parts import SYNC, Record, Setup, Trace

__all__ = ["Finding", "findings", "too_short", "trace_findings", "verdict", "why_unknown"]

LEAST_STEPS = 3
_NEAR_ITS_LIMIT = 0.1  # of the device's peak; above it, a run can be healthy without sampled lines
# A finding is left out if one of these causes explains half of its cost.
_CAUSES = {
    "stalls": ("gc_pauses", "cpu_contention", "loader_bound", "slow_hooks", "slowdown"),
    "device_idle": ("slow_line", "gc_pauses", "debug_mode", "cpu_contention"),
    "host_sync": ("debug_mode",),
    "slow_optimizer": ("slow_line",),
    "slow_precision": ("no_tensor_cores",),
}


def findings(record: Record) -> list[Finding]:
    found = [rule(record) for rule in run_rules.MEMORY_RULES]
    if (steps := record.steps) and steps.count >= LEAST_STEPS:
        rules = step_rules.RULES + compute_rules.RULES
        chosen = rules if record.setup.splits_time else step_rules.RULES_WITHOUT_A_SPLIT
        found += [rule(record, steps) for rule in chosen + run_rules.TIME_RULES + host_rules.RULES]
        found += run_rules.slow_epoch_hooks(record, steps)
        if trace := main_trace(record):
            traced = device_rules.TracedSteps(trace, record.setup, steps)
            found += [_located(rule(traced), record) for rule in device_rules.RULES]
    return _ranked(found)


def trace_findings(trace: Trace) -> list[Finding]:
    """The findings that a trace supports with nothing else known of its run."""
    traced = device_rules.TracedSteps(trace, Setup(), None)
    return _ranked([rule(traced) for rule in (device_rules.loader_bound, *device_rules.RULES)])


def verdict(record: Record) -> str:
    if record.status == "failed":
        return "failed"
    found = [] if record.hang else findings(record)
    return found[0].id if found else "unknown" if why_unknown(record) else "healthy"


def too_short(record: Record) -> bool:
    return record.steps is None or record.steps.count < LEAST_STEPS


def why_unknown(record: Record) -> str | None:
    """What keeps a run without findings from being called healthy."""
    if record.hang:
        return "the job hangs"
    if too_short(record):
        count = record.steps.count if record.steps else "no"
        return f"the run has {count} clean steps, and a verdict needs {LEAST_STEPS}"
    if not record.setup.splits_time:
        return "on this device, a step's time cannot be split into its phases"
    achieved = roofline.of_passes(record)
    efficient = achieved is not None and (achieved.of_limit or 0.0) >= _NEAR_ITS_LIMIT
    # The first release sampled no lines, and its runs keep their verdict.
    if "lines" in record.settings and not (record.stacks or efficient):
        return "no fault was found, but no lines were sampled to show where the time goes"
    return None


def _located(finding: Finding | None, record: Record) -> Finding | None:
    line = next((line for line in record.lines if line.activity == SYNC), None)
    if finding is None or finding.id != "host_sync" or line is None:
        return finding
    evidence = f"{finding.evidence} The longest wait is at {line_rules.described(line)}."
    return replace(finding, evidence=evidence, where=line_rules.where(line))


def _ranked(found: list[Finding | None]) -> list[Finding]:
    """The largest saving first, without the symptoms that another finding explains."""
    real = [finding for finding in found if finding]

    def explained(finding: Finding) -> bool:
        if finding.id == "small_batch":  # it is what is left when nothing else explains the step
            return any(other.saving_ms for other in real if other is not finding)
        causes = (other for other in real if other.id in _CAUSES.get(finding.id, ()))
        return any(2 * (cause.saving_ms or 0.0) >= (finding.saving_ms or 0.0) for cause in causes)

    # A straggler's delay is also its slow phase's finding; which rank it is says more.
    return sorted(
        (finding for finding in real if not explained(finding)),
        key=lambda finding: -(finding.saving_ms or 0) * (1.25 if finding.id == "straggler" else 1),
    )
