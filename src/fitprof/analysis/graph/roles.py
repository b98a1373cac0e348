"""The phase and the role of each slice of the host's timeline."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.graph.device import Work
from fitprof.analysis.graph.host import Host, Rows
from fitprof.analysis.graph.slices import BRIEF_GAP_US, Slices, span
from fitprof.analysis.graph.work import MATH_KERNEL
from fitprof.analysis.traces import kernel_names, names
from fitprof.analysis.traces.events import (
    ALLOCATION,
    DEVICE_MEMORY,
    HOST_MEMORY,
    NODE,
    Mask,
)
from fitprof.analysis.traces.operators import at, covering
from fitprof.record import graph
from fitprof.record.parts import PHASES

LOADER, TRANSFER, FORWARD, BACKWARD, OPTIMIZER, OTHER = range(len(PHASES))
# Where several hold, the last one counts.
ROLES = (
    *(graph.NEEDED, graph.COPY, graph.MATH_ATTENTION, graph.PARTLY_UNUSED, graph.UNUSED),
    *(graph.RECOMPUTED, graph.COMMUNICATION, graph.READ_BACK, graph.UPLOAD, graph.ALLOCATOR),
)
_COLLECTIVES = ("c10d::", "_c10d_functional", "torch::distributed::", "torch.distributed.")


def phases(slices: Slices) -> NDArray[Any]:
    host, events = slices.host, slices.host.events

    def within(prefix: str) -> Rows:
        spans = host.mask & events.named(lambda name: name.startswith(prefix))
        return covering(events, spans, slices.middle)

    marked = within(names.PHASE_ANNOTATION)
    phase = np.full(len(slices.us), OTHER if (marked >= 0).any() else FORWARD)
    if not (marked >= 0).any():
        phase[within("Optimizer.") >= 0] = OPTIMIZER
        phase[within("enumerate(DataLoader)") >= 0] = LOADER
    for place, name in enumerate(PHASES):
        phase[within(names.PHASE_ANNOTATION + name) >= 0] = place
    both = within(names.PHASE_ANNOTATION + names.BOTH_PASSES)
    last_node = np.maximum.accumulate(np.where(slices.node >= 0, slices.middle, -1.0))
    phase[(both >= 0) & (last_node > events.start[both])] = BACKWARD
    phase[(slices.node >= 0) & ((marked < 0) | (both >= 0))] = BACKWARD
    return phase


def roles(slices: Slices, phase: NDArray[Any], work: Work) -> NDArray[Any]:
    host, events, call = slices.host, slices.host.events, slices.call

    def named(*prefixes: str) -> Mask:
        return events.named(lambda name: name.startswith(prefixes))

    def unused(name: str) -> Mask:
        numbers = events.key[events.of_kind(NODE) & named(name)]
        forward = at(host.forward, slices.node)
        found: Mask = slices.backward & (forward >= 0) & np.isin(events.key[forward], numbers)
        return found

    math = host.holding(np.flatnonzero(named(MATH_KERNEL)))
    starts, ends = events.merged(events.named(kernel_names.on_host))
    awaits = (span(starts, ends, slices.middle) >= 0) & (slices.us > BRIEF_GAP_US)
    awaits &= (slices.operator_row < 0) & (phase == BACKWARD) & (slices.node < 0)
    syncs, uploads = _syncs(slices, work)
    holds = (
        (call >= 0) & slices.work.counted[call] & (slices.work.flops[call] == 0),
        at(math, slices.source_call, False),
        unused(names.PARTLY_UNUSED_NODE),
        unused(names.UNUSED_NODE),
        slices.recomputes,
        at(named(*_COLLECTIVES), call, False) | awaits,
        syncs,
        uploads,
        _in_allocator(slices),
    )
    return np.select(holds[::-1], range(len(holds), 0, -1), 0)


def _syncs(slices: Slices, work: Work) -> tuple[Mask, Mask]:
    """The calls that wait for the device, and those of them that only copy to it."""
    host, events, waits = slices.host, slices.host.events, slices.sync >= 0
    allocators = allocating_on_host(host)
    copies = waits & at(events.named("aten::copy_".__eq__), slices.inner, False)
    # Without the copies' own events, where the result is allocated tells the direction.
    copies &= ~np.isin(at(host.parent, slices.inner), at(host.parent, allocators))
    reads = waits & ~copies
    reads[slices.of_work[events.named(lambda name: "DtoH" in name)[work.rows]]] = True
    syncs = host.holding(slices.inner[waits])
    uploads = syncs & ~host.holding(slices.inner[reads])
    return waits | at(syncs, slices.call, False), at(uploads, slices.call, False)


def _in_allocator(slices: Slices) -> Mask:
    """Giving cached memory back, and getting it again. Not every tracer records those calls."""
    host, events = slices.host, slices.host.events
    empties = [n for n, site in events.sites.items() if "empty_cache" in str(site)]
    found = np.isin(slices.where, [events.names.index(n) for n in empties if n in events.names])
    if slices.allocates.any():
        return found | (covering(events, slices.allocates, slices.middle) >= 0)
    rows = np.flatnonzero(events.of_kind(ALLOCATION) & events.named(DEVICE_MEMORY.__eq__))
    rows = rows[np.argsort(events.start[rows], kind="stable")]
    grown = rows[1:][np.diff(events.key[rows]) > 0]
    grown = grown[host.in_steps(events.of_kind(ALLOCATION))[grown]]
    found[slices.of(events.start[grown]) - 1] = True
    return found


def allocating_on_host(host: Host) -> Rows:
    """The events in which the host's memory is allocated."""
    events = host.events
    made = events.of_kind(ALLOCATION) & events.named(HOST_MEMORY.__eq__) & (events.link > 0)
    rows: Rows = host.parent[made]
    return rows
