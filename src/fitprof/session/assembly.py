"""Fills a record from the collectors, and says why each missing figure is missing."""

from collections.abc import Iterator

from fitprof.collect import timer
from fitprof.record.parts import Rank, Record, Totals
from fitprof.session import step_work
from fitprof.session.collectors import Collectors
from fitprof.session.ranks import Report
from fitprof.settings import Settings

_MOST_RANKS_WITH_TABLES = 8  # of further ranks' traces, only the figures are kept
_MOST_NOTES_OF_RANKS = 20


def fill(record: Record, collectors: Collectors, settings: Settings, wall_s: float) -> list[str]:
    """Returns the notes on the estimate."""
    ledger, loop, apart = collectors.ledger, collectors.loop, collectors.timer.apart
    first_startup = apart[timer.STARTUP] if loop.first_startup_ns is None else loop.first_startup_ns
    record.totals = Totals(
        steps=ledger.steps,
        samples=ledger.samples,
        tokens=ledger.tokens or None,
        epochs=loop.epochs,
        wall_s=wall_s,
        loader_startup_s=apart[timer.STARTUP] / 1e9,
        loader_restart_s=(apart[timer.STARTUP] - first_startup) / 1e9,
        validation_s=apart[timer.VALIDATION] / 1e9,
        validations=loop.validations,
        checkpoint_s=apart[timer.CHECKPOINT] / 1e9,
        checkpoints=loop.checkpoints,
        profiler_s=apart[timer.PROFILER] / 1e9,
        recompiles=collectors.recompiles,
        recompile_s=collectors.recompile_ns / 1e9,
    )
    if collectors.steps_guard.on:
        collectors.check_frozen()
        record.steps = ledger.result(on_device=record.setup.clock == "device")
    else:  # the counts stopped short
        record.steps, record.totals.steps = None, loop.steps
        record.totals.samples = record.totals.tokens = None
    record.series = ledger.series()
    work_notes = collectors.work_guard(step_work.fill, record, collectors, settings) or []
    if collectors.first_step is not None:
        record.benchmark = collectors.first_step.benchmark
    record.modules = (
        collectors.modules_guard(collectors.modules.rows, record.steps, record.estimate) or {}
    )
    record.sections = collectors.sections_guard(lambda: collectors.timings.sections) or {}
    record.traces = list(collectors.tracing.tracer.traces)
    _fill_memory(record, collectors)
    return work_notes


def _fill_memory(record: Record, collectors: Collectors) -> None:
    memory = record.memory = collectors.memory_guard(collectors.memory.result) or record.memory
    cost = record.estimate
    if peaks := collectors.tracing.tracer.cpu_peaks:
        memory.peak_bytes = max(peaks) + (cost.peak_parts.get("DDP buckets", 0) if cost else 0)
    elif memory.peak_bytes is None and record.setup.device_type != "cpu":
        traced = (int(trace.figures.get("peak_device_bytes", 0)) for trace in record.traces)
        memory.peak_bytes = max(traced, default=0) or None
    memory.comparable = not (collectors.ledger.shapes_vary or collectors.ledger.work_varies)


def notes(
    record: Record, collectors: Collectors, settings: Settings, on_work: list[str]
) -> Iterator[str]:
    tracing, fitting = collectors.tracing, record.stage == "fit"
    if collectors.steps_guard.on:
        yield from collectors.ledger.notes(record.steps, fitting)
    if record.setup.device_type not in ("cpu", "cuda"):
        yield "Times are by the host's clock: work that the device runs later is not followed."
    if not record.traces and record.status != "running":
        why = tracing.tracer.why_none(record.totals.steps, record.totals.epochs)
        why = (
            why
            if tracing.guard.on
            else "tracing failed"
            if tracing.wanted
            else "no rank in trace_ranks gave one"
        )
        yield f"No trace: {why}."
    yield from tracing.tracer.notes
    yield from on_work
    if record.memory.peak_bytes is None:
        yield "There is no measured peak: " + (
            "on the CPU it takes a trace of two or more steps, with profile_memory=True."
            if record.setup.device_type == "cpu"
            else "the device has no peak counter, or it stayed below an earlier peak."
        )
    if not record.modules and collectors.modules_guard.on:
        why = "the run was too short to spare a step" if settings.modules else "modules=False"
        yield f"There are no module times: {why}."
    if (
        fitting
        and settings.transforms
        and not (collectors.transforms and collectors.transforms.found)
    ):
        yield "No transform was found in the training set; fitprof.timed times any callable."
    if record.benchmark:
        yield from record.benchmark.notes


def own_figures(record: Record, rank: int) -> Rank:
    totals = record.totals
    return Rank(
        rank=rank,
        samples=totals.samples,
        tokens=totals.tokens,
        steps=record.steps,
        peak_bytes=record.memory.peak_bytes,
    )


def merge_ranks(record: Record, reports: list[Report]) -> list[str]:
    """Adds the other ranks to rank 0's record. Returns notes."""
    record.ranks = [own_figures(record, 0), *(report.figures for report in reports)]
    tracing = [report for report in reports if report.traces]
    for position, report in enumerate(tracing, 1):
        for trace in report.traces:
            if position >= _MOST_RANKS_WITH_TABLES:
                trace.operators, trace.top_kernels, trace.timeline = [], [], []
            record.traces.append(trace)
    found = [f"Rank {report.figures.rank}: {note}" for report in reports for note in report.notes]
    missing = sorted(
        set(range(record.setup.world_size))
        - {r.rank for r in record.ranks if r.samples is not None or r.steps}
    )
    del found[_MOST_NOTES_OF_RANKS:]
    if missing:
        shown = ", ".join(map(str, missing[:10])) + ", ..." * (len(missing) > 10)
        found.append(
            f"Ranks {shown} sent no figures, so the whole job's samples and throughput are absent."
        )
    return found
