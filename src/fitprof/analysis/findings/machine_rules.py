"""Rules about a throttled GPU and saturated storage."""

from fitprof.analysis import machine
from fitprof.analysis.findings.finding import Finding, matters
from fitprof.analysis.findings.line_rules import with_lines
from fitprof.analysis.findings.step_rules import takes
from fitprof.record.machine import HEAT, POWER_CAP, GpuUse
from fitprof.record.parts import Record, Steps

LESS_STORAGE = (
    "Copy the data to a local or faster disk, pack small files into large shards, or find what "
    "else uses that storage."
)
_CURES = {
    HEAT: "Have its cooling checked, or move the job to another node.",
    POWER_CAP: "Raise its limit with nvidia-smi --power-limit, or move the job to another node.",
}


def _cure(gpu: GpuUse) -> str:
    other = "Have its power supply and cooling checked, or move the job to another node."
    return _CURES.get(gpu.throttled_by or "", other)


def gpu_throttled(record: Record, steps: Steps) -> Finding | None:
    """A busy GPU at its default power cap runs as it was built to."""
    uses = [(rank.rank, rank.machine) for rank in record.ranks] or [(0, record.machine)]
    throttled = [
        (machine.lost_to_throttling(gpu), rank, gpu)
        for rank, use in uses
        if use
        and (gpu := use.gpu)
        and (gpu.throttled_by != POWER_CAP or machine.has_lowered_limit(gpu))
    ]
    if not throttled:
        return None
    lost, rank, worst = max(throttled, key=lambda each: each[0])
    if not matters(lost * steps.total_ms, steps.total_ms):
        return None
    evidence = f"On rank {rank}, " * (record.setup.world_size > 1) + machine.throttling(worst)
    return Finding("gpu_throttled", evidence, _cure(worst), lost * steps.total_ms)


def storage_saturated(record: Record, steps: Steps) -> Finding | None:
    wait_ms = (steps.host_phases_ms or steps.phases_ms).get("loader", 0.0)
    if not (
        record.machine and machine.is_saturated(record.machine) and matters(wait_ms, steps.total_ms)
    ):
        return None
    evidence = f"{takes('The data loader', wait_ms, steps)}. {machine.storage_wait(record.machine)}"
    lines = (line for line in record.lines if line.phase == "loader")
    return with_lines(
        Finding("storage_saturated", evidence, LESS_STORAGE, wait_ms), lines, "its time"
    )


RULES = (gpu_throttled, storage_saturated)
