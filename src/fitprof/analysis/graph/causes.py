"""The causes that a step on a device is replayed without. A rule asks for one by its key."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.graph import keys
from fitprof.analysis.graph.device import Waits, Work
from fitprof.analysis.graph.replay import Replay, Scenario
from fitprof.analysis.graph.roles import FORWARD, ROLES, allocating_on_host
from fitprof.analysis.graph.slices import Slices
from fitprof.analysis.traces import kernel_names
from fitprof.analysis.traces.events import Events, Mask
from fitprof.analysis.traces.operators import at
from fitprof.record import graph
from fitprof.record.graph import LEAST_LEFT, OVERHEADS, Site
from fitprof.record.parts import PHASES

_MOST_OF_A_KIND = 3
_LEAST_SHARE = 0.03  # of the host's time or the device's, for a cause to be replayed


class _Cause(NamedTuple):
    """The share of each slice that goes, with the work that it launches and the waits in it."""

    key: str
    removed: NDArray[Any]
    kernels: Mask | None = None  # if these go, and not what the slices launch


def replays(
    events: Events,
    slices: Slices,
    traced_us: Any,
    work: Work,
    waits: Waits,
    sites: dict[str, Site],
    steps: float,
) -> dict[str, list[float]]:
    replay, in_steps = Replay(slices.edges, work, waits), slices.step >= 0
    untraced = [_without_overhead(slices, traced_us, each) for each in OVERHEADS]
    untraced.append(0 * traced_us)
    causes = list(_causes(events, slices, work, sites, traced_us))
    scenarios = []
    for _, removed, kernels in causes:
        kept = (1 - removed) * in_steps
        device_us = work.us * (kept[slices.of_work] if kernels is None else ~kernels)
        still_waits = ~waits.syncs | (kept[slices.of_wait] > 0)
        scenarios += [(kept, host_us, device_us, still_waits) for host_us in untraced]
    step_us = replay.steady_us(Scenario(kept * us, *rest) for kept, us, *rest in scenarios) / steps
    by_cause = step_us.round(1).reshape(len(causes), -1).tolist()
    return {cause.key: times for cause, times in zip(causes, by_cause)}


def _without_overhead(slices: Slices, traced_us: Any, times: float) -> Any:
    """Slices are too short to take it from each, so it is taken from stretches of 16."""
    stretch = np.arange(len(traced_us)) // 16
    us, overhead_us = np.bincount(stretch, traced_us), np.bincount(stretch, slices.overhead_us)
    # A long slice among them, such as a sleep, is hardly changed.
    left = np.maximum(LEAST_LEFT, 1 - times * overhead_us / us.clip(min=1e-9))
    return traced_us * left[stretch]


def _causes(
    events: Events, slices: Slices, work: Work, sites: dict[str, Site], host_us: Any
) -> Iterator[_Cause]:
    idle = np.zeros(len(host_us))
    yield _Cause("", idle)
    communicates = events.named(kernel_names.communicates)[work.rows]
    role = {name: slices.role == place for place, name in enumerate(ROLES)}
    yield _Cause(graph.COMMUNICATION, role[graph.COMMUNICATION] * 1.0, communicates)
    for name in (graph.RECOMPUTED, graph.MATH_ATTENTION, graph.ALLOCATOR):
        if role[name].any():
            yield _Cause(name, role[name] * 1.0, _none(work) if name == graph.ALLOCATOR else None)
    if (unused := role[graph.UNUSED] + role[graph.PARTLY_UNUSED] / 2).any():
        yield _Cause(graph.UNUSED, unused)
    for place, name in enumerate(PHASES):
        yield _Cause(keys.phase(name), (slices.phase == place) * 1.0)

    functions = {name: keys.function(name, site) for name, site in sites.items()}
    numbers = {key: number for number, key in enumerate(dict.fromkeys(functions.values()))}
    of_name = np.array([numbers.get(functions.get(name, ""), -1) for name in events.names])
    function, labels = at(of_name, slices.where), list(numbers)
    if (syncs := role[graph.UPLOAD] | role[graph.READ_BACK]).any():
        yield _Cause(keys.SYNCS, syncs * 1.0, _none(work))
        if (own := syncs & (slices.where >= 0)).any():
            yield _Cause(keys.OWN_SYNCS, own * 1.0, _none(work))
        counts = np.bincount(slices.where[syncs] + 1, (slices.us + 1)[syncs])
        for where in np.argsort(-counts)[: 2 * _MOST_OF_A_KIND] - 1:
            if counts[where + 1]:
                key = keys.sync(events.names[where] if where >= 0 else None)
                yield _Cause(key, (syncs & (slices.where == where)) * 1.0, _none(work))
    if (uploads := role[graph.UPLOAD] & (slices.phase == FORWARD)).any():
        made = at(slices.host.holding(allocating_on_host(slices.host)), slices.call, False)
        made &= np.isin(function, function[uploads]) & (slices.phase == FORWARD)
        on_its_line = np.isin(slices.where, slices.where[uploads]) & (slices.where >= 0)
        on_its_line &= (slices.call < 0) & (slices.phase == FORWARD)
        yield _Cause(graph.UPLOAD, (uploads | made | on_its_line) * 1.0)

    def largest(groups: NDArray[Any]) -> set[int]:
        found: set[int] = set()
        for us in (host_us, slices.device_us):
            sums = np.bincount(groups + 1, us)[1:]
            top = np.argsort(-sums)[:_MOST_OF_A_KIND]
            found.update(top[sums[top] > _LEAST_SHARE * us.sum()].tolist())
        return found

    loop = at(of_name, slices.loop)
    for number in sorted(largest(slices.where)):
        yield _Cause(keys.line(events.names[number]), (slices.where == number) * 1.0)
    for number in sorted(largest(function)):
        yield _Cause(labels[number], (function == number) * 1.0)
    for number in sorted(largest(loop)):
        yield _Cause(keys.loop(labels[number]), (loop == number) * 1.0)
    for number in sorted(largest(slices.origin)):
        yield _Cause(keys.operator(events.names[number]), (slices.origin == number) * 1.0)


def _none(work: Work) -> Mask:
    return np.zeros(len(work.rows), bool)
