"""Finds the place whose operators take far longer than their floor, whether or not it knows why.

A model's layers never run at the device's limit, and that is no fault. So each part is first
allowed what its kind usually takes, and only the rest counts as its excess.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fitprof.analysis.findings.finding import FAULT, TIP, Kind, matters
from fitprof.analysis.findings.traced_step import Cost, TracedStep
from fitprof.analysis.graph import keys
from fitprof.record.graph import COPY, NEEDED, READ_BACK, Part, is_installed

# Shares of a step. A library's line must cost more, since its authors have looked at it.
_FAULT, _LIBRARYS_FAULT, _LOOPS_FAULT, _TIP = 0.28, 0.45, 0.15, 0.18
USUAL = 2.5  # times its floor, for a kernel that is well used
FAR = 10  # times its floor, for a large matmul that something is wrong with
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


class Place(NamedTuple):
    """Some parts, and what a step would gain if they took their floor."""

    costs: list[Cost]
    gain_ms: float
    is_loop: bool = False


def slowest_place(step: TracedStep) -> tuple[Place, Kind] | None:
    """The largest excess that is a fault, or else the most costly work outside the layers."""
    own = [cost for cost in step.with_role(NEEDED, COPY, READ_BACK) if cost.part.phase != "loader"]
    places = [*_loops(step, own), *_places(step, own, _excess_ms)]
    faults = [place for place in places if _is_fault(step, place)]
    if faults:
        return _whole(step, _most_exact(faults), own), FAULT
    places += _places(step, own, _costly_ms)
    tips = [place for place in places if matters(place.gain_ms, step.step_ms, _TIP)]
    return (_most_exact(tips), TIP) if tips else None


def _most_exact(places: list[Place]) -> Place:
    """The first that has most of the largest gain: a line says more than its function."""
    most_ms = max(place.gain_ms for place in places)
    return next(place for place in places if place.gain_ms >= 0.7 * most_ms)


def _whole(step: TracedStep, place: Place, own: list[Cost]) -> Place:
    """A line that is rewritten also loses its Python, and its operators without a floor."""
    lines = {cost.part.where for cost in place.costs if not is_layer(cost.part)}
    rest = [c for c in own if c.part.where in lines and c not in place.costs]
    rest = [c for c in rest if not (c.part.kind or c.part.in_layer or is_layer(c.part))]
    if place.is_loop or step.on_device:
        return place
    return Place(place.costs + rest, place.gain_ms + sum(cost.ms for cost in rest))


def _is_fault(step: TracedStep, place: Place) -> bool:
    where = step.most(place.costs, lambda part: part.where)
    least = _LOOPS_FAULT if place.is_loop else _FAULT
    least = max(least, _LIBRARYS_FAULT * bool(where and is_installed(where)))
    return matters(place.gain_ms, step.step_ms, least)


def is_layer(part: Part) -> bool:
    return part.in_layer or not part.where or bool(_LAYER.fullmatch(part.origin))


def is_fill(part: Part) -> bool:
    """The gradient of a view is a whole tensor of zeros, which is then added to the others."""
    views = part.origin in ("aten::select", "aten::slice", "aten::narrow")
    fills = part.operator.endswith(("select_backward", "slice_backward"))
    return fills or (views and part.phase == "backward")


def is_small(cost: Cost) -> bool:
    return cost.ms < _SMALL_MS * cost.part.calls


def on_host_ms(step: TracedStep, cost: Cost) -> float:
    """Of operators that a run on a device computes on the CPU."""
    part = cost.part
    long = step.on_device and part.calls and cost.host_ms > 4 * _SMALL_MS * part.calls
    return (
        cost.host_ms if long and not (part.launches or part.syncs) and "::" in part.operator else 0
    )


def _excess_ms(step: TracedStep, cost: Cost) -> float:
    """Pointwise work counts whole, since its bytes are mostly temporaries."""
    part = cost.part
    if host_ms := on_host_ms(step, cost):
        return host_ms
    if not part.operator or cost.floor_ms is None or cost.compute_ms is None or is_small(cost):
        return 0.0
    if part.kind:
        # A layer's depthwise convolution is always far from it.
        usual = part.in_layer and not part.kind.startswith("matrix")
        far = not usual and cost.ms > FAR * cost.floor_ms
        large = cost.floor_ms > _SMALL_MS * part.calls and "attention" not in part.origin
        return cost.ms - USUAL * cost.floor_ms if far and large else 0.0
    needed = is_layer(part) or _GATHERS.fullmatch(part.origin)
    return cost.ms - cost.compute_ms if is_fill(part) or not needed else 0.0


def _costly_ms(step: TracedStep, cost: Cost) -> float:
    """All work outside the layers, and a layer's if it is far from its floor."""
    part = cost.part
    if not (part.operator or part.launches) or not part.where or is_small(cost):
        return 0.0
    if not is_layer(part):
        return cost.ms * (0.5 * (not is_installed(part.where)) if part.kind else 1.0)
    if cost.floor_ms is None:
        return 0.0
    if part.in_layer or is_installed(part.where):
        return 0.6 * max(0.0, cost.ms - 2 * USUAL * cost.floor_ms)
    return max(0.0, cost.ms - USUAL * cost.floor_ms)


def _places(
    step: TracedStep, own: list[Cost], measure: Callable[[TracedStep, Cost], float]
) -> Iterator[Place]:
    """By line, by function, and by the operator that several lines call."""
    costs = [c for c in own if c.part.phase != "optimizer" and measure(step, c) > 0]
    ways: tuple[Callable[[Part], str | None], ...] = (
        lambda part: part.where and keys.line(part.where),
        lambda part: step.function(part.where),
        lambda part: part.origin and keys.operator(part.origin),
    )
    for way in ways:
        for key, group in step.grouped(costs, way).items():
            yield Place(group, step.price(key, sum(measure(step, cost) for cost in group)))


def _loops(step: TracedStep, own: list[Cost]) -> Iterator[Place]:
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
            if is_fill(cost.part):
                gain_ms += cost.ms
            elif floor_ms is not None and not (large and not cost.part.kind):
                gain_ms += max(0.0, cost.ms - (2 if large else 1.2) * floor_ms)
        yield Place(group, step.price(keys.loop(key), gain_ms), is_loop=True)
