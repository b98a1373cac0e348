"""Cuts the host's timeline into slices, and gives each its line, operator, phase and role."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.graph.device import Waits, Work
from fitprof.analysis.graph.host import Host, Rows, Times, at
from fitprof.analysis.graph.work import MATH_KERNEL, CallWork
from fitprof.analysis.traces import kernel_names, names
from fitprof.analysis.traces.events import (
    ALLOCATION,
    ANNOTATION,
    DEVICE_MEMORY,
    HOST_MEMORY,
    LINE,
    NODE,
    OPERATOR,
    RUNTIME,
    Mask,
)
from fitprof.analysis.traces.operators import covering
from fitprof.record import graph
from fitprof.record.parts import PHASES

LOADER, TRANSFER, FORWARD, BACKWARD, OPTIMIZER, OTHER = range(len(PHASES))
# Where several hold, the last one counts.
ROLES = (
    *(graph.NEEDED, graph.COPY, graph.MATH_ATTENTION, graph.PARTLY_UNUSED, graph.UNUSED),
    *(graph.RECOMPUTED, graph.COMMUNICATION, graph.READ_BACK, graph.UPLOAD, graph.ALLOCATOR),
)
_COLLECTIVES = ("c10d::", "_c10d_functional", "torch::distributed::", "torch.distributed.")
_ALLOCATES = ("cudaMalloc", "cudaFree", "hipMalloc", "hipFree")
_ANNOTATION_US, _EVENT_US, _CALL_US = 15, 0.5, 0.7  # measured costs; the last is a Python call's
_LEAST_WAIT_US = 200  # for a gap between operators, beside a collective on another thread


class Slices:
    """Stretches in which the host does one thing. Every attribute is an array over them."""

    def __init__(self, host: Host, work: Work, waits: Waits) -> None:
        events, self._host = host.events, host
        self._lines = host.in_steps(events.of_kind(LINE))
        self._allocates = host.in_steps(events.of_kind(RUNTIME))
        self._allocates &= events.named(_ALLOCATES.__contains__)
        rows = np.concatenate(
            (np.flatnonzero(host.mask | self._lines | self._allocates), waits.rows)
        )
        edges: tuple[Times, ...] = (
            events.start[rows],
            events.end[rows],
            waits.ended,
            host.step_starts,
            host.step_ends,
        )
        edges += (events.start[host.in_steps(events.of_kind(ALLOCATION))],) * bool(len(work.rows))
        self.edges = np.unique(np.concatenate(edges).clip(host.step_starts[0], host.step_ends[-1]))
        self.us, self.middle = np.diff(self.edges), (self.edges[:-1] + self.edges[1:]) / 2
        self.inner = host.innermost(self.middle)
        self.step = _span(host.step_starts, host.step_ends, self.middle)
        own = host.nearest(host.mask & events.named(names.OWN_ANNOTATION.__eq__))
        self.step[at(own, self.inner) >= 0] = -1
        self.call, self.node = at(host.call, self.inner), at(host.node, self.inner)
        # The engine's time between two nodes belongs to the second.
        between = np.append(False, np.append((self.node[:-2] >= 0) & (self.node[2:] >= 0), False))
        between = np.flatnonzero(
            between[: len(self.us)] & (self.node < 0) & (self.us < _LEAST_WAIT_US)
        )
        self.node[between] = self.node[between + 1]
        self.waiting = _span(waits.began, waits.ended, self.middle) >= 0
        syncs = waits.rows[waits.syncs]
        self._sync = at(syncs, _span(events.start[syncs], events.end[syncs], self.middle))
        self.of_work, self.of_wait = self.of(work.launched), self.of(waits.began)
        self.device_us = self.summed(self.of_work, work.us)
        self.overhead_us = self._overhead_us()
        by_call = np.bincount(self.call + 1, self.device_us, len(events.kind) + 1)[1:]
        self.work = CallWork(host, by_call)
        self._find_places()
        self.phase = self._phases()
        self.role = self._roles(work)

    def of(self, times: Times) -> NDArray[Any]:
        return (np.searchsorted(self.edges, times, side="right") - 1).clip(0, len(self.us) - 1)

    def summed(self, slices: NDArray[Any], values: Any = None) -> NDArray[Any]:
        return np.bincount(slices, values, len(self.us)).astype(float)

    def _overhead_us(self) -> Times:
        """How much tracing slowed each slice, by what its events usually cost."""
        host, events = self._host, self._host.events
        rows = np.flatnonzero(host.in_steps(events.of_kind(RUNTIME, ALLOCATION)) | host.mask)
        weights = np.where(events.kind[rows] == ANNOTATION, _ANNOTATION_US, _EVENT_US) / 4
        found = np.zeros(len(self.us))
        for edge in (self.of(events.start[rows]), self.of(events.end[rows])):  # on both sides
            found += self.summed(edge, weights) + self.summed((edge - 1).clip(min=0), weights)
        calls = np.zeros(len(events.kind))
        calls[list(events.python_calls)] = list(events.python_calls.values())
        line = np.where(self.call < 0, covering(events, self._lines, self.middle), -1)
        python_us = np.bincount(line + 1, self.us)[line + 1]
        found += _CALL_US * at(calls, line, 0) * self.us / python_us
        return found

    def _find_places(self) -> None:
        """Names are by their number in `Events.names`."""
        host, events = self._host, self._host.events
        self._recomputes = at(host.recomputes, self.call, False)
        backward = (self.node >= 0) & ~self._recomputes
        source = np.where(backward, at(host.forward, self.node), self.inner)
        forward_at = at((events.start + events.end) / 2, source)
        line = covering(events, self._lines, np.where(backward, forward_at, self.middle))
        line[at(events.named(names.NO_LINE.__eq__), line, False)] = -1
        module = at(host.module, source)
        self.where, self.loop = at(events.name, line), at(events.key, line)
        self.entry = at(events.link, line)
        self.module = at(events.name, module)
        self.in_layer = (module >= 0) & (events.start[module] >= at(events.start, line))
        # Outside any call, a custom Function or a compiled graph may do work of its own.
        is_work = events.of_kind(OPERATOR) & ~host.is_node & ~events.named(_only_marks)
        holder = at(host.nearest(is_work & host.mask), self.inner)
        # A compiled or scripted graph is to its line what a layer is.
        graphs = host.nearest(is_work & host.mask & (host.call < 0))
        around = at(graphs, source)
        self.in_layer |= (around >= 0) & (events.start[around] >= at(events.start, line))
        self.operator_row = np.where(self.call >= 0, self.call, holder)
        self.operator_row = np.where(self.operator_row >= 0, self.operator_row, self._sync)
        self.operator = at(events.name, self.operator_row)
        self.source_call = np.where(at(host.call, source) >= 0, at(host.call, source), source)
        self.origin = np.where(backward, at(events.name, self.source_call), self.operator)
        self.no_grad = (self.node < 0) & ~at(host.holding(host.forward), self.call, True)
        self._backward = backward

    def _phases(self) -> NDArray[Any]:
        host, events = self._host, self._host.events

        def within(prefix: str) -> Rows:
            spans = host.mask & events.named(lambda name: name.startswith(prefix))
            return covering(events, spans, self.middle)

        marked = within(names.PHASE_ANNOTATION)
        phase = np.full(len(self.us), OTHER if (marked >= 0).any() else FORWARD)
        if not (marked >= 0).any():
            phase[within("Optimizer.") >= 0] = OPTIMIZER
            phase[within("enumerate(DataLoader)") >= 0] = LOADER
        for place, name in enumerate(PHASES):
            phase[within(names.PHASE_ANNOTATION + name) >= 0] = place
        both = within(names.PHASE_ANNOTATION + names.BOTH_PASSES)
        last_node = np.maximum.accumulate(np.where(self.node >= 0, self.middle, -1.0))
        phase[(both >= 0) & (last_node > events.start[both])] = BACKWARD
        phase[(self.node >= 0) & ((marked < 0) | (both >= 0))] = BACKWARD
        return phase

    def _roles(self, work: Work) -> NDArray[Any]:
        host, events, call = self._host, self._host.events, self.call

        def named(*prefixes: str) -> Mask:
            return events.named(lambda name: name.startswith(prefixes))

        def unused(name: str) -> Mask:
            numbers = events.key[events.of_kind(NODE) & named(name)]
            forward = at(host.forward, self.node)
            found: Mask = self._backward & (forward >= 0) & np.isin(events.key[forward], numbers)
            return found

        math = host.holding(np.flatnonzero(named(MATH_KERNEL)))
        starts, ends = events.merged(events.named(kernel_names.on_host))
        awaits = (_span(starts, ends, self.middle) >= 0) & (self.us > _LEAST_WAIT_US)
        awaits &= (self.operator_row < 0) & (self.phase == BACKWARD) & (self.node < 0)
        syncs, uploads = self._syncs(work)
        holds = (
            (call >= 0) & self.work.counted[call] & (self.work.flops[call] == 0),
            at(math, self.source_call, False),
            unused(names.PARTLY_UNUSED_NODE),
            unused(names.UNUSED_NODE),
            self._recomputes,
            at(named(*_COLLECTIVES), call, False) | awaits,
            syncs,
            uploads,
            self._in_allocator(),
        )
        return np.select(holds[::-1], range(len(holds), 0, -1), 0)

    def _syncs(self, work: Work) -> tuple[Mask, Mask]:
        """The calls that wait for the device, and those of them that only copy to it."""
        host, events, waits = self._host, self._host.events, self._sync >= 0
        made = events.of_kind(ALLOCATION) & events.named(HOST_MEMORY.__eq__) & (events.link > 0)
        allocators = host.parent[made]
        self.allocates_on_host = host.holding(allocators)
        copies = waits & at(events.named("aten::copy_".__eq__), self.inner, False)
        # Without the copies' own events, where the result is allocated tells the direction.
        copies &= ~np.isin(at(host.parent, self.inner), at(host.parent, allocators))
        reads = waits & ~copies
        reads[self.of_work[events.named(lambda name: "DtoH" in name)[work.rows]]] = True
        syncs = host.holding(self.inner[waits])
        uploads = syncs & ~host.holding(self.inner[reads])
        return waits | at(syncs, self.call, False), at(uploads, self.call, False)

    def _in_allocator(self) -> Mask:
        """Giving cached memory back, and getting it again. Not every tracer records those calls."""
        host, events = self._host, self._host.events
        empties = [n for n, site in events.sites.items() if "empty_cache" in str(site)]
        found = np.isin(self.where, [events.names.index(n) for n in empties if n in events.names])
        if self._allocates.any():
            return found | (covering(events, self._allocates, self.middle) >= 0)
        rows = np.flatnonzero(events.of_kind(ALLOCATION) & events.named(DEVICE_MEMORY.__eq__))
        rows = rows[np.argsort(events.start[rows], kind="stable")]
        grown = rows[1:][np.diff(events.key[rows]) > 0]
        grown = grown[host.in_steps(events.of_kind(ALLOCATION))[grown]]
        found[self.of(events.start[grown]) - 1] = True
        return found


def _span(starts: Times, ends: Times, times: Times) -> NDArray[Any]:
    """For each time, the place of the span that holds it, or -1."""
    places = np.searchsorted(starts, times, side="right") - 1
    return np.where(at(ends, places, -np.inf) >= times, places, -1)


def _only_marks(name: str) -> bool:
    return name.startswith((names.STEP_ANNOTATION, "enumerate(DataLoader)", "Optimizer."))
