"""Rules about what makes the host wait for the device. Only a replay tells what a wait costs."""

from collections import Counter

from msgspec.structs import replace

from fitprof.analysis.findings.finding import FAULT, TIP, Finding, Kind, matters
from fitprof.analysis.findings.line_rules import described, where
from fitprof.analysis.findings.options import option
from fitprof.analysis.findings.traced_step import Cost, TracedStep
from fitprof.analysis.graph import keys
from fitprof.analysis.units import plural, share
from fitprof.record import graph
from fitprof.record.graph import Part
from fitprof.record.parts import Record, Setup

_NO_LINE = {
    "loader": "The data loader",
    "transfer": "The batch's transfer",
    "optimizer": "The optimizer's step",
    "other": "The loop, a callback or a logger",
}
READ_LESS = (
    "Keep values on the GPU: avoid .item(), .cpu(), boolean masks, printing and branching on "
    "tensors, or read them only every N steps."
)


def host_sync(step: TracedStep, setup: Setup) -> Finding | None:
    """One wait may hide behind another, so the price is of all, and the line is the costliest."""
    costs = [cost for cost in step.with_role(graph.READ_BACK, graph.UPLOAD) if cost.part.syncs]
    most_ms = step.price(keys.SYNCS, None)
    if not (costs and matters(most_ms, step.step_ms)):
        return None
    lines = step.grouped(costs, lambda part: keys.sync(part.where))
    # A read-back comes before an upload that waits for the same work.
    key = max(lines, key=lambda each: (step.price(each, None), _weight(lines[each])))
    if step.price(key, None) < most_ms / 3:
        key = max(lines, key=lambda each: _weight(lines[each]))
    slowest = max(lines[key], key=lambda cost: _weight([cost])).part
    gain_ms = step.price(key, None)
    alone = gain_ms > 0.7 * most_ms
    count = sum(cost.part.syncs for cost in (lines[key] if alone else costs))
    place = step.line(slowest.where) if slowest.where else _NO_LINE.get(slowest.phase, "The step")
    uploads = slowest.role == graph.UPLOAD
    what = "copies to the GPU and blocks" if uploads else "reads back from the GPU"
    what = what if "::" in slowest.operator else "waits for the GPU"
    gain_ms = gain_ms if alone else most_ms
    there = (" there" if alone else " in all") * bool(slowest.where)
    evidence = (
        f"{place} {what}, in {slowest.operator}. The CPU synchronises {plural(count, 'time')} per "
        f"step{there}, and cannot run ahead. That costs "
        f"{step.of_step(gain_ms)}."
    )
    name, advice = "host_sync", READ_LESS
    if uploads and _in_model(slowest):
        name, gain_ms = "host_tensors", max(gain_ms, step.price(graph.UPLOAD, None))
        advice = (
            "Create that tensor once and keep it on the GPU, for example with register_buffer, or "
            "create it there with device=."
        )
    elif uploads:
        pin = f"Set {option(setup, 'pin')} {option(setup, 'on the loader')}, and copy"
        advice = f"{'Copy' if setup.pin_memory else pin} {option(setup, 'non-blocking')}."
    elif "::" not in slowest.operator:
        advice = "Remove the torch.cuda.synchronize() call, or make it only every N steps."
    kind: Kind = FAULT
    # The loop's own reads come with a feature, which the user may want to keep.
    if step.graph.sites and not (slowest.where or uploads):
        kind, advice = TIP, f"{option(setup, 'read less')}."
        if slowest.phase == "optimizer":
            advice = "A GradScaler waits in each step: use a fused optimizer, or bfloat16."
    return Finding(name, evidence, advice, max(most_ms, gain_ms), slowest.where, kind, gain_ms)


def _in_model(part: Part) -> bool:
    """Else what it copies is taken for the batch. A foreign trace's phases are guesses."""
    return part.phase == "forward" and bool(part.where or part.module)


def _weight(costs: list[Cost]) -> float:
    return sum(cost.part.wait_us + cost.part.host_us for cost in costs)


def host_tensors(step: TracedStep, setup: Setup) -> Finding | None:
    """Where making the tensor costs more than the wait for its copy."""
    costs = [cost for cost in step.with_role(graph.UPLOAD) if _in_model(cost.part)]
    gain_ms = step.price(graph.UPLOAD, None)
    if not (costs and matters(gain_ms, step.step_ms)) or gain_ms < 1.5 * step.price(
        keys.SYNCS, None
    ):
        return None
    where = step.most(costs, lambda part: part.where)
    evidence = (
        f"{step.line(where) if where else 'The forward pass'} makes tensors on the CPU and copies "
        f"them to the GPU in every step. That costs {step.of_step(gain_ms)}."
    )
    advice = (
        "Create them once and keep them on the GPU, for example with register_buffer, or create "
        "them there with device=."
    )
    return Finding("host_tensors", evidence, advice, gain_ms, where, expected_ms=gain_ms)


def with_idle_place(finding: Finding | None, step: TracedStep | None) -> Finding | None:
    """Adds to `device_idle` where the host was in most of the device's gaps."""
    if not (finding and finding.id == "device_idle" and step and step.graph.sites):
        return finding
    idle = Counter[tuple[str | None, str]]()
    for part in (part for part in step.graph.parts if part.phase != "loader"):
        idle[part.where, "" if part.where else part.phase] += round(part.idle_us)
    (at, phase), idle_us = max(idle.items(), key=lambda pair: pair[1], default=((None, ""), 0))
    if not idle_us or 4 * idle_us < idle.total():
        return finding
    place = f"at {step.line(at)}" if at else f"in the phase {phase}"
    more = f" For {share(idle_us / idle.total())} of that, the CPU is {place}."
    return replace(finding, evidence=finding.evidence + more, where=at)


def empty_cache(step: TracedStep | None, record: Record) -> Finding | None:
    """The samples see the call also where a library makes it."""
    sampled = [s for s in record.stacks if s.frames and s.frames[-1].name.endswith("empty_cache")]
    costs = step.with_role(graph.ALLOCATOR) if step else []
    sources = step.graph.sites if step else {}
    calls = (c.part.where for c in costs if "empty_cache" in str(sources.get(c.part.where or "")))
    at = next(calls, None)
    if not (record.steps and (at or sampled)):
        return None
    line = next((line for line in record.lines if "empty_cache" in (line.called or "")), None)
    gain_ms = step.price(graph.ALLOCATOR, None) if step and step.on_device else None
    most_ms = max(gain_ms or 0.0, sum(stack.ms for stack in sampled) * (gain_ms is None or not at))
    if not matters(most_ms, record.steps.total_ms, least_share=0.05):
        return None
    place = f" at {step.line(at)}" if step and at else f" at {described(line)}" if line else ""
    evidence = (
        f"torch.cuda.empty_cache() is called in every step{place}. It waits for the GPU and frees "
        "the cached memory, which the next step has to allocate again."
    )
    advice = (
        f"Remove the call{option(record.setup, 'keep the cache')}. It gives torch no more memory."
    )
    at = at or (where(line) if line else None)
    return Finding("empty_cache", evidence, advice, most_ms, at, expected_ms=gain_ms or None)


RULES = (host_sync, host_tensors)
