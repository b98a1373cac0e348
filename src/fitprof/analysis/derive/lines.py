"""Brings the sampled lines to milliseconds a step."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprof.analysis.derive.measurements import Measurements, SampledLines, with_notes
from fitprof.analysis.findings.finding import matters
from fitprof.record.parts import Record
from fitprof.settings import Settings

_MOST_LINES, _MOST_STACKS = 100, 200
_NONE = "No lines were sampled: the run was too short, or its steps were too quick."


def with_lines(record: Record, measured: Measurements, settings: Settings) -> Record:
    if measured.step_lines is None:
        return record
    tables = list(_with_scales(record, measured))
    lines = [
        replace(line, ms=scale * line.ms, own_ms=scale * line.own_ms)
        for table, scale in tables
        for line in table.lines
    ]
    stacks = [replace(s, ms=scale * s.ms) for table, scale in tables for s in table.stacks]
    record = replace(
        record,
        lines=sorted(lines, key=lambda line: -line.ms)[:_MOST_LINES],
        stacks=sorted(stacks, key=lambda stack: -stack.ms)[:_MOST_STACKS],
    )
    return with_notes(record, "lines", [] if stacks else [_NONE])


def _with_scales(record: Record, measured: Measurements) -> Iterator[tuple[SampledLines, float]]:
    totals, workers = record.totals, measured.worker_lines
    worker_scale = workers and _worker_scale(record, workers)
    if workers and worker_scale:
        yield workers, worker_scale
    for slot, table in (measured.step_lines or {}).items():
        if not (slot == "loader" and worker_scale):
            yield table, 1 / table.steps
    hooks_s = totals.epoch_hooks | totals.validation_parts
    for name, table in (measured.hook_lines or {}).items():
        if name in hooks_s and totals.steps:
            yield table, 1000 * hooks_s[name] / totals.steps / table.ms


def _worker_scale(record: Record, workers: SampledLines) -> float | None:
    """To the time that one batch takes. None unless the steps wait for the loader."""
    if (steps := record.steps) is None or not workers.ms:
        return None
    wait_ms = (steps.host_phases_ms or steps.phases_ms).get("loader", 0.0)
    if not matters(wait_ms, steps.total_ms):
        return None
    # The workers deliver one batch a step between them. If the steps wait long for that, a
    # worker was idle only before they began.
    batch_ms = steps.total_ms * (record.setup.num_workers or 1)
    return batch_ms / (workers.ms + workers.idle_ms * (wait_ms <= steps.total_ms / 3))
