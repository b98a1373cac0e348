"""Finds the place whose operators take far longer than their floor, whether or not it knows why.

A model's layers never run at the device's limit, and that is no fault. So each part is first
allowed what its kind usually takes, and only the rest counts as its excess.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from fitprof.analysis.findings.finding import FAULT, TIP, Finding, Kind, matters
from fitprof.analysis.findings.traced_step import Cost, TracedStep
from fitprof.analysis.graph import keys
from fitprof.analysis.units import ms, share, size
from fitprof.record.graph import COPY, NEEDED, READ_BACK, Part, is_installed

# Shares of a step. A library's line must cost more, since its authors have looked at it.
_FAULT, _LIBRARYS_FAULT, _LOOPS_FAULT, _TIP = 0.28, 0.45, 0.15, 0.18
_USUAL = 2.5  # times its floor, for a kernel that is well used
_FAR = 10  # times its floor, for a large matmul that something is wrong with
_SMALL_MS = 0.06  # a call that is shorter is mostly overhead
_MANY_CALLS = 40
# torch's layers as functions. The model needs them as it needs the modules that call them.
_LAYER = re.compile(
    r"aten::_?(linear|conv\w*|\w*pool\w*|\w+_norm|\w*dropout\w*|(log_)?softmax|upsample\w*|embedding"
    r"|\w*relu\w*|gelu|silu|elu|mish|hard\w+|cross_entropy_loss|nll_loss\w*|scaled_dot\w+|lstm|gru"
    r"|rnn_\w+)"
)
# The fastest ways to join and split tensors or pass a graph's messages, which compute nothing.
_GATHERS = re.compile(
    r"aten::(index_(select|add_?|reduce_?)|scatter_(add|reduce)_?|gather"
    r"|cat|stack|unbind|split|chunk)"
)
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


class _Place(NamedTuple):
    """Some parts, and what a step would gain if they took their floor."""

    costs: list[Cost]
    gain_ms: float
    is_loop: bool = False


def slow_operator(step: TracedStep) -> Finding | None:
    """The largest excess that is a fault, or else the most costly work outside the layers."""
    own = [cost for cost in step.with_role(NEEDED, COPY, READ_BACK) if cost.part.phase != "loader"]
    places = [*_loops(step, own), *_places(step, own, _excess_ms)]
    faults = [place for place in places if _is_fault(step, place)]
    if faults:
        return _finding(step, _whole(step, _most_exact(faults), own), FAULT)
    places += _places(step, own, _costly_ms)
    tips = [place for place in places if matters(place.gain_ms, step.step_ms, _TIP)]
    return _finding(step, _most_exact(tips), TIP) if tips else None


def _most_exact(places: list[_Place]) -> _Place:
    """The first that has most of the largest gain: a line says more than its function."""
    most_ms = max(place.gain_ms for place in places)
    return next(place for place in places if place.gain_ms >= 0.7 * most_ms)


def _whole(step: TracedStep, place: _Place, own: list[Cost]) -> _Place:
    """A line that is rewritten also loses its Python, and its operators without a floor."""
    lines = {cost.part.where for cost in place.costs if not _is_layer(cost.part)}
    rest = [c for c in own if c.part.where in lines and c not in place.costs]
    rest = [c for c in rest if not (c.part.kind or c.part.in_layer or _is_layer(c.part))]
    if place.is_loop or step.on_device:
        return place
    return _Place(place.costs + rest, place.gain_ms + sum(cost.ms for cost in rest))


def _is_fault(step: TracedStep, place: _Place) -> bool:
    where = step.most(place.costs, lambda part: part.where)
    least = _LOOPS_FAULT if place.is_loop else _FAULT
    least = max(least, _LIBRARYS_FAULT * bool(where and is_installed(where)))
    return matters(place.gain_ms, step.step_ms, least)


def _is_layer(part: Part) -> bool:
    return part.in_layer or not part.where or bool(_LAYER.fullmatch(part.origin))


def _fills(part: Part) -> bool:
    """The gradient of a view is a whole tensor of zeros, which is then added to the others."""
    views = part.origin in ("aten::select", "aten::slice", "aten::narrow")
    fills = part.operator.endswith(("select_backward", "slice_backward"))
    return fills or (views and part.phase == "backward")


def _is_small(cost: Cost) -> bool:
    return cost.ms < _SMALL_MS * cost.part.calls


def _on_host_ms(step: TracedStep, cost: Cost) -> float:
    """Of operators that a run on a device computes on the CPU."""
    part = cost.part
    long = step.on_device and part.calls and cost.host_ms > 4 * _SMALL_MS * part.calls
    return (
        cost.host_ms if long and not (part.launches or part.syncs) and "::" in part.operator else 0
    )


def _excess_ms(step: TracedStep, cost: Cost) -> float:
    """Pointwise work counts whole, since its bytes are mostly temporaries."""
    part = cost.part
    if host_ms := _on_host_ms(step, cost):
        return host_ms
    if not part.operator or cost.floor_ms is None or cost.compute_ms is None or _is_small(cost):
        return 0.0
    if part.kind:
        # A layer's depthwise convolution is always far from it.
        usual = part.in_layer and not part.kind.startswith("matrix")
        far = not usual and cost.ms > _FAR * cost.floor_ms
        large = cost.floor_ms > _SMALL_MS * part.calls and "attention" not in part.origin
        return cost.ms - _USUAL * cost.floor_ms if far and large else 0.0
    needed = _is_layer(part) or _GATHERS.fullmatch(part.origin)
    return cost.ms - cost.compute_ms if _fills(part) or not needed else 0.0


def _costly_ms(step: TracedStep, cost: Cost) -> float:
    """All work outside the layers, and a layer's if it is far from its floor."""
    part = cost.part
    if not (part.operator or part.launches) or not part.where or _is_small(cost):
        return 0.0
    if not _is_layer(part):
        return cost.ms * (0.5 * (not is_installed(part.where)) if part.kind else 1.0)
    if cost.floor_ms is None:
        return 0.0
    if part.in_layer or is_installed(part.where):
        return 0.6 * max(0.0, cost.ms - 2 * _USUAL * cost.floor_ms)
    return max(0.0, cost.ms - _USUAL * cost.floor_ms)


def _places(
    step: TracedStep, own: list[Cost], measure: Callable[[TracedStep, Cost], float]
) -> Iterator[_Place]:
    """By line, by function, and by the operator that several lines call."""
    costs = [c for c in own if c.part.phase != "optimizer" and measure(step, c) > 0]
    ways: tuple[Callable[[Part], str | None], ...] = (
        lambda part: part.where and keys.line(part.where),
        lambda part: step.function(part.where),
        lambda part: part.origin and keys.operator(part.origin),
    )
    for way in ways:
        for key, group in step.grouped(costs, way).items():
            yield _Place(group, step.price(key, sum(measure(step, cost) for cost in group)))


def _loops(step: TracedStep, own: list[Cost]) -> Iterator[_Place]:
    """Vectorised, a loop would take what its FLOPs and its pointwise bytes do."""
    for key, group in step.grouped(own, lambda part: step.function(part.loop)).items():
        calls = [cost for cost in group if cost.part.operator]
        # A loop that is mostly Python is a slow line, which the samples time better.
        if sum(c.part.calls for c in calls) < _MANY_CALLS or 5 * step.spent_ms(calls) < sum(
            cost.host_ms for cost in group
        ):
            continue
        gain_ms = sum(cost.host_ms for cost in group) * step.on_device
        for cost in group:
            floor_ms = cost.compute_ms if cost.part.kind else cost.floor_ms
            large = cost.ms > 5 * _SMALL_MS * cost.part.calls > 0 and cost.part.role != COPY
            if _fills(cost.part):
                gain_ms += cost.ms
            elif floor_ms is not None and not (large and not cost.part.kind):
                gain_ms += max(0.0, cost.ms - (2 if large else 1.2) * floor_ms)
        yield _Place(group, step.price(keys.loop(key), gain_ms), is_loop=True)


def _finding(step: TracedStep, place: _Place, kind: Kind) -> Finding:
    costs, name = place.costs, "slow_operator"
    calls = [cost for cost in costs if cost.part.operator] or costs
    slowest = max(calls, key=lambda cost: step.spent_ms([cost]))
    operator = step.most(calls, lambda part: part.operator) or "kernels that it launches itself"
    spent_ms = max(place.gain_ms, sum(cost.ms for cost in costs))
    remedy = next(
        (text for names, text in _REMEDIES.items() if re.fullmatch(f"aten::({names})", operator)),
        "",
    )
    top = [cost for cost in calls if cost.part.operator == operator]
    stands_out = 3 * step.spent_ms(top) > step.spent_ms(costs) and not all(map(_is_small, top))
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
        others = [*step.grouped(calls, lambda part: part.operator)][1:3]
        if others and not place.is_loop and step.spent_ms(top) < 0.7 * step.spent_ms(calls):
            evidence += f"{', ' if others[1:] else ' and '}{' and '.join(others)}"
        evidence += f", {_against_floor(step, costs)}."
        advice = remedy or _remedy(step, slowest)
    where, through = _users_line(step, costs, where)
    if kind == TIP:
        return Finding(name, evidence + through, advice, spent_ms, where, TIP)
    return Finding(name, evidence + through, advice, spent_ms, where, expected_ms=place.gain_ms)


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
    if sum(_on_host_ms(step, cost) for cost in costs) > spent_ms:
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
    if _on_host_ms(step, cost):
        return "Do that work on the GPU, once before training, or in the data loader's workers."
    if cost.floor_ms is None:
        return LESS_WORK
    if cost.part.kind or _is_layer(cost.part):
        return _SLOW_KERNEL if cost.ms > 2 * _USUAL * cost.floor_ms else LESS_WORK
    pointwise = cost.part.role == NEEDED and cost.ms < 4 * _FAR * cost.floor_ms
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
