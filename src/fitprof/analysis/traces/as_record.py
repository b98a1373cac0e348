"""A trace as the record of a run, so that it can be compared as one is."""

from statistics import fmean, median

from fitprof.analysis.findings.device_rules import TracedSteps
from fitprof.record.parts import TRACE_STAGE, Point, Record, Setup, Steps, Totals, Trace
from fitprof.record.storage import InputError


def as_record(trace: Trace, name: str) -> Record:
    traced = TracedSteps(trace, Setup(), None)
    step_ms, count = traced.step_ms, round(traced.steps)
    if not step_ms > 0:
        raise InputError(f"{name} takes no time, so there is nothing to compare")
    # A host that runs ahead of its device has shorter steps than the job.
    times = [us for us in trace.step_times_us if us > 0] or [1.0]
    times_ms = [us * step_ms / fmean(times) for us in times]
    world_size = trace.rank_times and trace.rank_times.world_size
    record = Record(
        id="",
        name=name,
        stage=TRACE_STAGE,
        status="finished",
        setup=Setup(device=trace.device, world_size=world_size or 1),
        totals=Totals(steps=count),
        steps=Steps(
            count=count,
            total_ms=step_ms,
            phases_ms=_parts_ms(traced),
            p50_ms=median(times_ms),
            p95_ms=sorted(times_ms)[len(times_ms) * 95 // 100],
        ),
        series=[
            Point(step=n, steps=1, global_step=n, clean=1, total_ms=ms)
            for n, ms in enumerate(times_ms)
        ],
        traces=[trace],
    )
    peak = trace.figures.get("peak_device_bytes")
    record.memory.peak_bytes = None if peak is None else int(peak)
    return record


def _parts_ms(traced: TracedSteps) -> dict[str, float]:
    """They add up to the step. Each has only the time that those before it do not hide."""
    exposed_ms = traced.ms("exposed_communication_us")
    if "device_busy_us" not in traced.figures:
        parts = {"loader": traced.ms("loader_us"), "communication": exposed_ms}
        return {"compute": max(0.0, traced.step_ms - sum(parts.values()))} | parts
    parts = {"compute": traced.ms("compute_us"), "communication": exposed_ms}
    parts["copies"] = max(0.0, traced.ms("device_busy_us") - sum(parts.values()))
    parts["loader"] = traced.ms("exposed_loader_us")
    return parts | {"idle": max(0.0, traced.step_ms - sum(parts.values()))}
