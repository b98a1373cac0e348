"""Which operators each traced step called in its forward and backward passes, with what inputs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.graph.host import Host
from fitprof.analysis.traces import tensor_parallel
from fitprof.analysis.traces.events import ANNOTATION, KERNEL, OPERATOR, Events
from fitprof.analysis.traces.names import (
    BACKWARD_NODE,
    BOTH_PASSES,
    PHASE_ANNOTATION,
    STEP_ANNOTATION,
)
from fitprof.analysis.traces.operators import ancestor, at, covering, device_times
from fitprof.costs.traced import OperatorCall

_SHARDING_HOOKS = ("FSDP::", "FullyShardedDataParallel._")
_PASSES = [PHASE_ANNOTATION + name for name in ("forward", "backward", BOTH_PASSES)]


def calls_by_step(
    events: Events, parent: NDArray[Any], wanted: Callable[[str], bool]
) -> list[tuple[OperatorCall, int, int]]:
    """The outermost calls of the wanted operators, each with its count and its step."""
    operators, annotations = events.of_kind(OPERATOR), events.of_kind(ANNOTATION)
    candidates = operators & events.named(wanted)
    rows = np.flatnonzero(candidates)
    starts = events.start[rows]
    # By time, since a device's backward pass runs on a thread of its own.
    passes = covering(events, annotations & events.named(_PASSES.__contains__), starts)
    steps = covering(events, annotations & events.named(_is_step), starts)
    nodes = ancestor(parent, events.named(lambda name: name.startswith(BACKWARD_NODE)), rows)
    kept = (passes >= 0) & (steps >= 0) & (ancestor(parent, candidates, rows) < 0)
    # FSDP divides and adds up gradients in its hooks, which is no work of the model's.
    hooks = events.named(lambda name: name.startswith(_SHARDING_HOOKS))
    kept &= ancestor(parent, hooks, rows) < 0
    parts = tensor_parallel.parts(events, parent, rows[kept], passes[kept])
    active = np.zeros(len(parent), bool)
    active[parent[(parent >= 0) & ~events.named(lambda name: name.endswith("detach"))]] = True
    again = _recomputing(events, parent, rows[kept & (nodes >= 0)])

    def name(row: int) -> str:
        return events.names[int(events.name[row])]

    found: Counter[tuple[OperatorCall, int]] = Counter()
    for row, step, node, count in zip(rows[kept], steps[kept], nodes[kept], parts.tolist()):
        node_name = name(node).removeprefix(BACKWARD_NODE) if node >= 0 else None
        call = OperatorCall(name(row), events.inputs[row], node_name, not active[row], row in again)
        found[call, int(name(step).removeprefix(STEP_ANNOTATION))] += count
    return [(call, count, step) for (call, step), count in found.items()]


def _recomputing(events: Events, parent: NDArray[Any], rows: NDArray[Any]) -> set[int]:
    """Of these calls in backward nodes, those that repeat the forward pass."""
    if not (events.key[rows] >= 0).any():  # none records a graph, as such calls do
        return set()
    host = Host(events, parent, most_steps=None)
    host.link()
    return set(rows[at(host.recomputes, host.call[rows], False)].tolist())


def timed_calls(
    events: Events, parent: NDArray[Any], wanted: Callable[[str], bool]
) -> list[tuple[OperatorCall, int, float]]:
    """The count and the microseconds of the outermost calls, on the device if there is one."""
    candidates = events.of_kind(OPERATOR) & events.named(wanted)
    rows = np.flatnonzero(candidates)
    rows, on_device = rows[ancestor(parent, candidates, rows) < 0], device_times(events, parent)
    if on_device is None and events.of_kind(KERNEL).any():
        return []  # the operators' own times are of launches
    times = events.duration if on_device is None else on_device
    found: dict[OperatorCall, tuple[int, float]] = {}
    for row, name, us in zip(rows.tolist(), events.name[rows].tolist(), times[rows].tolist()):
        call = OperatorCall(events.names[name], events.inputs[row], None, False)
        count, total_us = found.get(call, (0, 0.0))
        found[call] = (count + 1, total_us + us) if us > 0 else (count, total_us)
    return [(call, count, us) for call, (count, us) in found.items() if count]


def _is_step(name: str) -> bool:
    return name.startswith(STEP_ANNOTATION) and name.removeprefix(STEP_ANNOTATION).isdecimal()
