"""Findings and the verdict: pure rules over a record, ranked by the time that a fix can save."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprof.analysis import roofline
from fitprof.analysis.findings import (
    attention_rules,
    compute_rules,
    device_rules,
    host_rules,
    line_rules,
    loader_rules,
    machine_rules,
    memory_rules,
    place_rules,
    rank_rules,
    role_rules,
    run_rules,
    setup_rules,
    step_rules,
    sync_rules,
)
from fitprof.analysis.findings.finding import FAULT, Finding, matters
from fitprof.analysis.findings.ranking import bounded, ranked
from fitprof.analysis.findings.traced_step import TracedStep, is_replayed
from fitprof.analysis.metrics import main_trace
from fitprof.analysis.units import share
from fitprof.record.job import Job
from fitprof.record.parts import TRACE_STAGE, Record, Setup, Steps, Trace

__all__ = [
    "Finding",
    "findings",
    "first_fault",
    "job_findings",
    "too_short",
    "trace_findings",
    "unexplained_share",
    "verdict",
    "why_unknown",
]

LEAST_STEPS = 3
_NEAR_ITS_LIMIT = 0.1  # of the device's peak; above it, a run can be healthy without sampled lines
_MOSTLY_EXPLAINED = 1 / 3  # of a step, that may be unexplained in a healthy run


def findings(record: Record) -> list[Finding]:
    if record.stage == TRACE_STAGE and record.traces:
        return trace_findings(record.traces[0])
    found = [rule(record) for rule in run_rules.MEMORY_RULES]
    step = TracedStep.of(record)
    if (steps := record.steps) and steps.count >= LEAST_STEPS:
        found += [bounded(each, steps.total_ms) for each in _in_steps(record, steps, step)]
        found += [rule(record, steps) for rule in run_rules.TIME_RULES]
        found += run_rules.slow_epoch_hooks(record, steps)
    functions = {line_rules.where(line): line.function for line in record.lines}
    functions |= {w: site.function for w, site in step.graph.sites.items()} if step else {}

    def function(where: str) -> tuple[str, str]:
        return where.rpartition(":")[0], functions.get(where, where).rpartition(".")[2]

    others = ranked([line_rules.with_caller(each, record) for each in found], function)
    if shortage := memory_rules.out_of_memory(record):
        faults = (each for each in others if each.kind == FAULT)  # a tip may be a larger batch
        return [shortage, *(each for each in faults if each.id != "memory_near_limit")]
    return others


def _in_steps(record: Record, steps: Steps, step: TracedStep | None) -> Iterator[Finding | None]:
    yield loader_rules.loader_bound(record, steps)
    yield from (rule(record, steps) for rule in (*host_rules.RULES, *machine_rules.RULES))
    if record.setup.splits_time:
        yield rank_rules.straggler(record, steps)
        yield from (rule(record, steps) for rule in step_rules.RULES)
        yield from (rule(record, steps, step) for rule in compute_rules.RULES)
        yield line_rules.slow_line(record, steps, step)
        yield step_rules.slow_hooks(record, steps, step)
        if record.conditions and not (step and step.has_lines):
            yield line_rules.sampled_operators(record, steps)
    if found := record.conditions:
        yield from (rule(found, record, steps, step) for rule in setup_rules.RULES)
    if trace := main_trace(record):
        traced = device_rules.TracedSteps(trace, record.setup, steps)
        yield from (sync_rules.with_idle_place(r(traced), step) for r in device_rules.RULES)
        yield rank_rules.exposed_communication(traced)
        if not (step and step.on_device):
            yield line_rules.at_longest_wait(device_rules.host_sync(traced), record)
    yield sync_rules.empty_cache(step, record)
    if step is not None:
        yield place_rules.slow_operator(step)
        yield from (rule(step) for rule in attention_rules.RULES)
        yield from (rule(step, record, steps) for rule in role_rules.RULES)
        yield from (rule(step, record.setup) for rule in sync_rules.RULES)


def trace_findings(trace: Trace, *more: Finding | None) -> list[Finding]:
    """The findings that a trace supports with nothing else known of its run."""
    if trace.device_unread:  # any wait of the host may be hidden by that device's work
        return []
    traced = device_rules.TracedSteps(trace, Setup(), None)
    step = TracedStep(trace.graph, None, None) if trace.graph and is_replayed(trace.graph) else None
    rules = (device_rules.loader_bound, *device_rules.RULES, rank_rules.exposed_communication)
    found = [sync_rules.with_idle_place(rule(traced), step) for rule in rules]
    if step is None:
        found.append(device_rules.host_sync(traced))
    else:
        found += [rule(step, traced.setup) for rule in sync_rules.RULES]
    return ranked([*(bounded(each, traced.step_ms) for each in found), *more], lambda where: where)


def job_findings(job: Job, traces: list[Trace]) -> list[Finding]:
    """The straggler, and the findings of the rank that waits least, which sets the pace."""
    rank = min(job.ranks, key=lambda each: each.exposed_us)
    trace = next(trace for trace in traces if (trace.file, trace.rank) == (rank.file, rank.rank))
    rows = job.collectives
    if job.replayed_us is not None:  # what is left of the exposed time once no rank waits
        left_us = min(r.exposed_us - r.step_us + (r.replayed_us or 0.0) for r in job.ranks)
        exposed = {"exposed_communication_us": left_us * max(1, trace.steps or trace.batches)}
        trace = replace(trace, steady=(trace.steady or trace.figures) | exposed)
    found = trace_findings(replace(trace, collectives=rows), rank_rules.traced_straggler(job))
    of_job = ("straggler", "exposed_communication")
    return [
        each if each.id in of_job else replace(each, evidence=f"Rank {rank.rank}: {each.evidence}")
        for each in found
    ]


def first_fault(found: list[Finding]) -> Finding | None:
    return next((finding for finding in found if finding.kind == FAULT), None)


def verdict(record: Record) -> str:
    if record.status == "failed":
        return "failed"
    fault = None if record.hang else first_fault(findings(record))
    return fault.id if fault else "unknown" if why_unknown(record) else "healthy"


def too_short(record: Record) -> bool:
    return record.steps is None or record.steps.count < LEAST_STEPS


def unexplained_share(record: Record) -> float | None:
    """Of a step, what has neither a floor nor a line. None without a step graph."""
    step = TracedStep.of(record)
    return step.unexplained_ms / step.step_ms if step and step.step_ms else None


def why_unknown(record: Record) -> str | None:
    """What keeps a run without faults from being called healthy."""
    if record.hang:
        return "the job hangs"
    if record.stage == TRACE_STAGE:
        return "a trace alone cannot show that a run is healthy"
    if record.steps is None or too_short(record):
        count = record.steps.count if record.steps else "no"
        return f"the run has {count} clean steps, and a verdict needs {LEAST_STEPS}"
    if not record.setup.splits_time:
        return "on this device, a step's time cannot be split into its phases"
    achieved, step_ms = roofline.of_passes(record), record.steps.total_ms
    of_limit = (achieved and achieved.of_limit) or 0.0
    # The first release sampled no lines, and its runs keep their verdict.
    if "lines" in record.settings and not (record.stacks or of_limit >= _NEAR_ITS_LIMIT):
        return "no fault was found, but no lines were sampled to show where the time goes"
    # Nor did the releases that stored no conditions look inside the model's operators.
    if record.conditions is None or of_limit >= 3 * _NEAR_ITS_LIMIT:
        return None
    part, why = unexplained_share(record), "it has no known floor, or no traced step shows it"
    if part is None:
        part = roofline.passes_ms(record) / step_ms * (of_limit < _NEAR_ITS_LIMIT)
        why = "it is in the model's operators, and no trace shows them"
    if matters(part * step_ms, step_ms, _MOSTLY_EXPLAINED):
        return f"no fault was found, but {share(part)} of a step is unexplained: {why}"
    return None
