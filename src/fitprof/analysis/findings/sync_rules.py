"""Rules about what makes the host wait for the device. Only a replay tells what a wait costs."""

from collections import Counter

from msgspec.structs import replace

from fitprof.analysis.findings.finding import FAULT, TIP, Finding, Kind, matters
from fitprof.analysis.findings.line_rules import described, where
from fitprof.analysis.findings.options import option
from fitprof.analysis.findings.place_rules import VECTORISE
from fitprof.analysis.findings.traced_step import Cost, TracedStep
from fitprof.analysis.graph import keys
from fitprof.analysis.units import plural, share
from fitprof.record import graph
from fitprof.record.graph import Part
from fitprof.record.parts import Record, Setup

_MANY_LAUNCHES = 50
_BULK_US = 100  # a copy that takes longer is of data, and not of a value to look at
_NO_LINE = {
    "loader": "The data loader",
    "transfer": "The batch's transfer",
    "optimizer": "The optimizer's step",
    "other": "The loop, a callback or a logger",
}
_READ_LESS = (
    "Keep values on the GPU: avoid .item(), .cpu(), boolean masks, printing and branching on "
    "tensors, or read them only every N steps."
)


def host_sync(step: TracedStep, setup: Setup) -> Finding | None:
    """One wait may hide behind another, so the price is of all, unless one line has most of it."""
    costs = [cost for cost in step.with_role(graph.READ_BACK, graph.UPLOAD) if cost.part.syncs]
    most_ms = step.price(keys.SYNCS, None)
    if matters(own_ms := step.price(keys.OWN_SYNCS, None), step.step_ms):
        costs, most_ms = [cost for cost in costs if cost.part.where], own_ms
    elif step.has_lines:
        costs = [cost for cost in costs if not cost.part.where]
    if not (costs and matters(most_ms, step.step_ms)):
        return None
    lines = step.grouped(costs, lambda part: keys.sync(part.where))
    key = max(lines, key=lambda each: step.price(each, None))
    if step.price(key, None) < most_ms / 3:
        key = max(lines, key=lambda each: _weight(lines[each]))
    slowest = max(lines[key], key=lambda cost: _weight([cost])).part
    alone = step.price(key, None) > 0.7 * most_ms
    gain_ms = step.price(key, None) if alone else most_ms
    count = sum(cost.part.syncs for cost in (lines[key] if alone else costs))
    place = step.line(slowest.where) if slowest.where else _NO_LINE.get(slowest.phase, "The step")
    what = "reads back from the GPU" if "::" in slowest.operator else "waits for the GPU"
    what = "copies to the GPU and blocks" if slowest.role == graph.UPLOAD else what
    if _copies_data(slowest):
        what = "copies from the GPU and blocks"
    if step.graph.pageable and "blocks" in what:
        what += ", with pageable memory"
    there = (" there" if alone else " in all") * bool(slowest.where)
    name = "host_sync"
    if slowest.role == graph.UPLOAD and _in_model(step, slowest):
        name, gain_ms = "host_tensors", max(gain_ms, step.price(graph.UPLOAD, None))
    evidence = (
        f"{place} {what}, in {slowest.operator}. The CPU synchronises {plural(count, 'time')} per "
        f"step{there}, and cannot run ahead. That costs {step.of_step(gain_ms)}."
    )
    kind, advice = _advice(step, slowest, setup)
    return Finding(name, evidence, advice, max(most_ms, gain_ms), slowest.where, kind, gain_ms)


def _advice(step: TracedStep, part: Part, setup: Setup) -> tuple[Kind, str]:
    """The loop's own reads come with a feature that the user may want, so those are tips."""
    if part.role == graph.UPLOAD and _in_model(step, part):
        return FAULT, _keep_on_gpu(step, part.where)
    if part.role == graph.UPLOAD:
        pin = f"Set {option(setup, 'pin')} {option(setup, 'on the loader')}"
        if setup.loop is None and step.has_lines and not (part.where or setup.pin_memory):
            return FAULT, f"{pin}."  # Lightning's own copy does not block
        pin = pin if setup.pin_memory is False else "Keep the batch in pinned memory"
        copy = "Copy" if setup.pin_memory else f"{pin}, and copy"
        return FAULT, f"{copy} {option(setup, 'non-blocking')}."
    if _copies_data(part):
        return FAULT, "Copy into pinned memory with non_blocking=True, or keep it on the GPU."
    own = bool(part.where or not step.has_lines)
    if "scaler.step(" in step.line(part.where or "") or (part.phase == "optimizer" and not own):
        return TIP, "A GradScaler waits in each step. Use a fused optimizer, or bfloat16."
    if own:
        explicit = "Remove the torch.cuda.synchronize() call, or make it only every N steps."
        return FAULT, _READ_LESS if "::" in part.operator else explicit
    if setup.loop == "hugging_face" and part.operator == "aten::is_nonzero":
        return TIP, "Set logging_nan_inf_filter=False, so that the Trainer does not read the loss."
    return TIP, f"{option(setup, 'read less')}."


def _keep_on_gpu(step: TracedStep, where: str | None) -> str:
    there = ", or create it there with device=" * ("device=" not in step.line(where or ""))
    return f"Create that tensor once and keep it on the GPU, as with register_buffer{there}."


def _copies_data(part: Part) -> bool:
    copies = part.role == graph.READ_BACK and part.operator in ("aten::to", "aten::copy_")
    return copies and part.device_us > _BULK_US * part.syncs


def _in_model(step: TracedStep, part: Part) -> bool:
    """Else what it copies is taken for the batch. A foreign trace's phases are guesses."""
    return part.phase == "forward" and bool((part.where and step.has_lines) or part.module)


def _weight(costs: list[Cost]) -> float:
    return sum(cost.part.wait_us + cost.part.host_us for cost in costs)


def host_tensors(step: TracedStep, setup: Setup) -> Finding | None:
    """Where making the tensor costs more than the wait for its copy."""
    costs = [cost for cost in step.with_role(graph.UPLOAD) if _in_model(step, cost.part)]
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
    return Finding(
        "host_tensors", evidence, _keep_on_gpu(step, where), gain_ms, where, expected_ms=gain_ms
    )


def with_idle_place(finding: Finding | None, step: TracedStep | None) -> Finding | None:
    """Adds to `device_idle` where the host was in most of the device's gaps."""
    if not (finding and finding.id == "device_idle" and step):
        return finding
    idle, launches = Counter[tuple[str | None, str]](), Counter[str]()
    for part in (part for part in step.graph.parts if part.phase != "loader"):
        idle[part.where, "" if part.where else part.phase] += round(part.idle_us)
        launches[part.operator] += round(part.launches)
    for operator, count in launches.most_common(1):
        if operator and count >= max(_MANY_LAUNCHES, 0.75 * launches.total()):
            evidence = f"{finding.evidence} A loop over {operator} launches {count:,} of them."
            finding = replace(finding, evidence=evidence, advice=VECTORISE)
    (at, phase), idle_us = max(idle.items(), key=lambda pair: pair[1], default=((None, ""), 0))
    if not (idle_us and (at or step.has_lines)) or 4 * idle_us < idle.total():
        return finding
    place = f"at {step.line(at)}" if at else f"in the phase {phase}"
    more = f" For {share(idle_us / idle.total())} of the wait, the CPU is {place}."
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
    advice = "Remove the call. It gives torch no more memory."
    if record.setup.loop == "hugging_face" and not place:
        advice = "Remove torch_empty_cache_steps from TrainingArguments."
    at = at or (where(line) if line else None)
    return Finding("empty_cache", evidence, advice, most_ms, at, expected_ms=gain_ms or None)


RULES = (host_sync, host_tensors)
