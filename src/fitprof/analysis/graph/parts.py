"""Sums the slices up into parts: one line's calls of one operator, in the median step."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.graph.device import Waits, Work
from fitprof.analysis.graph.roles import FORWARD, OTHER, ROLES
from fitprof.analysis.graph.slices import Slices
from fitprof.analysis.traces.events import Events
from fitprof.analysis.traces.names import MODULE_ANNOTATION
from fitprof.analysis.traces.operators import at
from fitprof.record.graph import Part
from fitprof.record.parts import PHASES

_MOST_PARTS = 200
_BRIEF_US = 300


def _labels(slices: Slices) -> dict[str, NDArray[Any]]:
    """The slices that agree in all of these make one part."""
    costs, call = slices.work, slices.call
    return {
        "phase": slices.phase,
        "role": slices.role,
        "where": slices.where,
        "loop": slices.loop,
        "entry": slices.entry,
        "in_layer": slices.in_layer,
        "operator": slices.operator,
        "origin": slices.origin,
        "kind": at(costs.kind, call),
        "counted": np.where(call >= 0, costs.counted[call], _holds_no_work(slices)),
        "no_grad": slices.no_grad & np.isin(slices.phase, (FORWARD, OTHER)),
    }


def numbered(slices: Slices) -> NDArray[Any]:
    """Each slice's part."""
    part = np.zeros(len(slices.us), int)
    for values in _labels(slices).values():  # one at a time, since sorting whole rows is slow
        part = np.unique(part * (values.max() + 2) + values + 1, return_inverse=True)[1]
    return part


def _by_step(slices: Slices, part: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """The sum of each part in each step."""
    count, rows = part.max() + 1, slices.step.max() + 2
    return np.bincount((slices.step + 1) * count + part, values, rows * count).reshape(rows, -1)[1:]


def _median(by_step: NDArray[Any]) -> NDArray[Any]:
    """The lower one, so that a pause in one step is no cause."""
    median: NDArray[Any] = np.sort(by_step, axis=0)[(len(by_step) - 1) // 2]
    return median


def without_pauses(slices: Slices, part: NDArray[Any]) -> NDArray[Any]:
    """The host's own time in the steps, with each part cut to little more than its usual."""
    host_us = slices.us * (~slices.waiting & (slices.step >= 0))
    by_step = _by_step(slices, part, host_us)
    most_us = 1.5 * _median(by_step) + _BRIEF_US
    left: NDArray[Any] = np.minimum(1, most_us / by_step.clip(min=1))[slices.step, part]
    return left * host_us  # type: ignore[no-any-return]


def summed_parts(
    events: Events, slices: Slices, part: NDArray[Any], work: Work, waits: Waits, shared: int
) -> list[Part]:
    costs, labels = slices.work, _labels(slices)
    firsts = np.unique(part, return_index=True)[1]
    rows, begins = np.unique(slices.operator_row, return_index=True)
    rows, begins = rows[rows >= 0], begins[rows >= 0]
    figures = {
        "calls": slices.summed(begins),
        "overhead_us": slices.overhead_us,
        "host_us": slices.us * ~slices.waiting,
        "wait_us": slices.us * slices.waiting,
        "syncs": slices.summed(slices.of_wait[waits.syncs]),
        "launches": slices.summed(slices.of_work),
        "device_us": slices.device_us,
        "idle_us": _idle_us(events, slices, work),
        "flops": slices.summed(begins, costs.flops[rows]),
        "bytes": slices.summed(begins, costs.bytes[rows]),
    }
    medians = {name: _median(_by_step(slices, part, v)) / shared for name, v in figures.items()}
    cost = medians["host_us"] + medians["wait_us"] + medians["device_us"]
    order = np.lexsort((-cost, medians["syncs"] == 0))
    modules = _main_modules(events, slices, part)
    texts: dict[str, Any] = {"phase": PHASES, "role": ROLES, "kind": costs.kinds}
    found = []
    for place in order[cost[order] > 0][:_MOST_PARTS].tolist():
        fields: dict[str, Any] = {n: round(float(v[place]), 1) for n, v in medians.items()}
        for name, values in labels.items():
            value = values[firsts[place]].item()
            if isinstance(value, bool) or value >= 0:
                fields[name] = (
                    value if values.dtype == bool else texts.get(name, events.names)[value]
                )
        fields["module"] = modules.get(place)
        found.append(Part(**fields))
    rest = order[cost[order] > 0][_MOST_PARTS:]
    for phase in np.unique(slices.phase[firsts[rest]]).tolist():
        small = rest[slices.phase[firsts[rest]] == phase]
        sums: dict[str, Any] = {n: round(float(v[small].sum()), 1) for n, v in medians.items()}
        found.append(Part(phase=PHASES[phase], operator="smaller parts", **sums))
    return found


def _holds_no_work(slices: Slices) -> Any:
    """Outside any call: a custom Function's or a compiled graph's own kernels cannot be counted."""
    long = (slices.operator_row >= 0) & (slices.us > _BRIEF_US) & ~slices.waiting
    return (slices.device_us == 0) & ~long


def _idle_us(events: Events, slices: Slices, work: Work) -> NDArray[Any]:
    if not len(work.rows):
        return np.zeros(len(slices.us))
    mask = np.zeros(len(events.kind), bool)
    mask[work.rows] = True
    busy_us = np.diff(events.covered_until(mask, slices.edges))
    idle: NDArray[Any] = (slices.us - busy_us).clip(min=0)
    return idle


def _main_modules(events: Events, slices: Slices, part: NDArray[Any]) -> dict[int, str]:
    """For each part, the innermost module that has over half of its time, if one has."""
    us, width = slices.us + slices.device_us, slices.module.max() + 2
    pairs, pair = np.unique(part * width + slices.module + 1, return_inverse=True)
    shares = np.bincount(pair, us) / np.bincount(part, us)[pairs // width]
    sums: defaultdict[tuple[int, str], float] = defaultdict(float)
    for place, module, share in zip(*(v.tolist() for v in (*np.divmod(pairs, width), shares))):
        name = events.names[module - 1].removeprefix(MODULE_ANNOTATION) if module else ""
        while name:
            sums[place, name] += share
            name = name.rpartition(".")[0]
    return dict(sorted((key for key in sums if sums[key] > 0.5), key=lambda key: len(key[1])))
