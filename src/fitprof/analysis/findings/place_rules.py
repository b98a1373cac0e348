"""The rule about the slowest place in a step graph: its evidence, and a remedy if one is known."""

import re
from pathlib import PurePath

from fitprof.analysis.findings.finding import TIP, Finding, Kind
from fitprof.analysis.findings.places import (
    FAR,
    USUAL,
    Place,
    is_fill,
    is_layer,
    is_small,
    on_host_ms,
    slowest_place,
)
from fitprof.analysis.findings.traced_step import Cost, TracedStep
from fitprof.analysis.units import ms, share, size
from fitprof.record.graph import COPY, NEEDED, is_installed

_REMEDIES = {
    r"cross_entropy_loss|_log_softmax\w*|nll_loss\w*": (
        "The logits are large. Compute them and the loss only for the positions that have a label, "
        "or use a fused or chunked loss."
    ),
    r"(select|slice)_backward": (
        "Each index or slice gets a gradient as large as the whole tensor. Split the tensor once, "
        "with unbind() or split(), or work on all of it at once."
    ),
    r"cat|concat\w*|[hv]?stack": (
        "Copy less: concatenate only once and not piece by piece, or write into a tensor that is "
        "allocated once."
    ),
    r"_?index\w*|gather|scatter\w*|masked_\w+|nonzero|one_hot": (
        "Index less data, or in another way: index_select, F.embedding, gather or torch.where may "
        "be much faster than advanced indexing, a mask or a one-hot tensor."
    ),
    r"to|_to_copy|copy_|clone|contiguous|reshape|repeat\w*|new_empty_strided|type_as": (
        "Avoid the copy: keep one dtype, device and memory layout, use expand() or a view, and "
        "do not write into slices of a tensor that needs a gradient."
    ),
    r"(new_)?(zeros|ones|full|eye|arange|tri[lu]|rand\w*)(_like)?|fill_|zero_|normal_|uniform_": (
        "Make that tensor once, for example as a buffer of the module, and reuse it."
    ),
}
_TEMPORARIES = (
    "Avoid the large intermediate tensors: use a matmul, a fused function or in-place operations, "
    "compute it once or less of it, or use torch.compile."
)
VECTORISE = (
    "Replace the loop with operations on whole tensors, or with torch._foreach_ operations for a "
    "list of tensors."
)
LESS_WORK = (
    "Check that the step needs all of this work: do it once, less often or on less data, or use a "
    "cheaper algorithm."
)
_SLOW_KERNEL = (
    "Check its inputs' dtype, memory layout and shapes, and on a CPU for denormal numbers "
    "(torch.set_flush_denormal(True))."
)


def slow_operator(step: TracedStep) -> Finding | None:
    found = slowest_place(step)
    return _finding(step, *found) if found else None


def _finding(step: TracedStep, place: Place, kind: Kind) -> Finding:
    costs, name = place.costs, "slow_operator"
    calls = [cost for cost in costs if cost.part.operator] or costs
    slowest = max(calls, key=lambda cost: step.spent_ms([cost]))
    fills = _leading_fills(step, calls)
    operator = step.most(fills or calls, lambda part: part.operator)
    operator = operator or "kernels that it launches itself"
    spent_ms = max(place.gain_ms, sum(cost.ms for cost in costs))
    remedy = next(
        (text for names, text in _REMEDIES.items() if re.fullmatch(f"aten::({names})", operator)),
        "",
    )
    top = [cost for cost in calls if cost.part.operator == operator]
    large = 3 * step.spent_ms(top) > step.spent_ms(costs) and not all(map(is_small, top))
    stands_out = bool(fills) or large
    if place.is_loop and not (remedy and stands_out):
        name, where = "operator_loop", step.most(costs, lambda part: part.loop)
        count = sum(c.part.launches if step.on_device else c.part.calls for c in calls)
        what = "launches {:,.0f} kernels" if step.on_device else "calls {:,.0f} operators"
        evidence = (
            f"The loop at {step.line(where or '')} {what.format(count)} in each step, mostly "
            f"{operator}, and takes {step.of_step(spent_ms)}."
        )
        advice = VECTORISE
    else:
        costs = top if place.is_loop else costs
        where = step.most(costs, lambda part: part.where)
        evidence = f"{_subject(step, costs, where)} takes {step.of_step(spent_ms)} in {operator}"
        others = [o for o in step.grouped(calls, lambda part: part.operator) if o != operator][:2]
        if others and not place.is_loop and step.spent_ms(top) < 0.7 * step.spent_ms(calls):
            evidence += f"{', ' if others[1:] else ' and '}{' and '.join(others)}"
        evidence += f", {_against_floor(step, costs)}."
        advice = remedy or _remedy(step, slowest)
    where, through = _users_line(step, costs, where)
    if kind == TIP:
        return Finding(name, evidence + through, advice, spent_ms, where, TIP)
    return Finding(name, evidence + through, advice, spent_ms, where, expected_ms=place.gain_ms)


def _leading_fills(step: TracedStep, calls: list[Cost]) -> list[Cost]:
    """The views' gradients, if they take most of the time. Adding them up may be slower still."""
    with_sums = [cost for cost in calls if is_fill(cost.part)]
    leads = 2 * step.spent_ms(with_sums) > step.spent_ms(calls)
    leads &= not all(map(is_small, with_sums))
    return [cost for cost in with_sums if leads and cost.part.operator.endswith("_backward")]


def _subject(step: TracedStep, costs: list[Cost], where: str | None) -> str:
    lines = step.grouped(costs, lambda part: part.where)
    module = step.most(costs, lambda part: part.module if part.in_layer else None)
    if 2 * step.spent_ms(c for c in costs if c.part.module == module) < step.spent_ms(costs):
        module = None
    subject = step.line(where) if where else f"the module {module}" if module else "the model"
    others = [w for w in [*lines][1:] if 8 * step.spent_ms(lines[w]) > step.spent_ms(costs)]
    if others:
        subject += f", with {' and '.join(PurePath(each).name for each in others[:2])},"
    elif len(lines) > 1:
        subject += ", with other lines,"
    if where and module:
        subject = f"{subject.removesuffix(',')}, in the module {module},"
    backward = [cost for cost in costs if cost.part.phase == "backward"]
    if step.spent_ms(backward) > 0.8 * step.spent_ms(costs):
        return f"The backward pass of {subject}"
    return subject if where else subject[0].upper() + subject[1:]


def _against_floor(step: TracedStep, costs: list[Cost]) -> str:
    spent_ms, phases = sum(cost.ms for cost in costs), step.grouped(costs, lambda part: part.phase)
    phase = f"in {' and '.join(list(phases)[:2])}".replace("other", "the loop's own code")
    if sum(on_host_ms(step, cost) for cost in costs) > spent_ms:
        return f"{phase}, on the CPU"
    if 2 * sum(cost.ms for cost in costs if cost.floor_ms is None) >= spent_ms:
        return f"{phase}; its FLOPs are unknown"
    if 4 * sum(cost.ms for cost in costs if cost.part.role == COPY) > 3 * spent_ms:
        return f"{phase}, and computes nothing"
    if 2 * sum(cost.ms for cost in costs if cost.part.kind) < spent_ms:
        moved, compute_ms = sum(c.part.bytes for c in costs), sum(c.compute_ms or 0 for c in costs)
        return f"{phase}; it moves {size(moved)} for FLOPs that need {ms(compute_ms)}"
    floor_ms = sum(cost.floor_ms or 0.0 for cost in costs)
    return f"{phase}, at {share(floor_ms / spent_ms)} of the device's limit"


def _remedy(step: TracedStep, cost: Cost) -> str:
    if on_host_ms(step, cost):
        return "Do that work on the GPU, once before training, or in the data loader's workers."
    if cost.floor_ms is None:
        return LESS_WORK
    if cost.part.kind or is_layer(cost.part):
        return _SLOW_KERNEL if cost.ms > 2 * USUAL * cost.floor_ms else LESS_WORK
    pointwise = cost.part.role == NEEDED and cost.ms < 4 * FAR * cost.floor_ms
    return _TEMPORARIES if pointwise else LESS_WORK


def _users_line(step: TracedStep, costs: list[Cost], where: str | None) -> tuple[str | None, str]:
    """For a library's line, the user's own that led there, and a sentence that says so."""
    entry = step.most(costs, lambda part: part.entry)
    if not (where and is_installed(where)):
        return where, ""
    module = step.most(costs, lambda part: None if part.in_layer else part.module)
    through = f" It runs in your model's {module}." if module else ""
    if entry and not is_installed(entry):
        return entry, f"{through} It is called from {step.line(entry)}."
    return where, through
