"""Cuts the host's timeline into slices, and gives each its line, module and operator."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.graph.device import Waits, Work
from fitprof.analysis.graph.host import Host, Times
from fitprof.analysis.graph.work import CallWork
from fitprof.analysis.traces import names
from fitprof.analysis.traces.events import (
    ALLOCATION,
    ANNOTATION,
    LINE,
    OPERATOR,
    RUNTIME,
)
from fitprof.analysis.traces.operators import at, covering

_ALLOCATES = ("cudaMalloc", "cudaFree", "hipMalloc", "hipFree")
_ANNOTATION_US, _EVENT_US, _CALL_US = 15, 0.5, 0.7  # measured costs; the last is a Python call's
BRIEF_GAP_US = 200  # between operators; a longer one is a wait, or other work


class Slices:
    """Stretches in which the host does one thing. Every attribute is an array over them."""

    phase: NDArray[Any]  # `roles` finds these two
    role: NDArray[Any]

    def __init__(self, host: Host, work: Work, waits: Waits) -> None:
        events, self.host = host.events, host
        self._lines = host.in_steps(events.of_kind(LINE))
        self.allocates = host.in_steps(events.of_kind(RUNTIME))
        self.allocates &= events.named(_ALLOCATES.__contains__)
        rows = np.concatenate(
            (np.flatnonzero(host.mask | self._lines | self.allocates), waits.rows)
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
        self.step = span(host.step_starts, host.step_ends, self.middle)
        own = host.nearest(host.mask & events.named(names.OWN_ANNOTATION.__eq__))
        self.step[at(own, self.inner) >= 0] = -1
        self.call, self.node = at(host.call, self.inner), at(host.node, self.inner)
        # The engine's time between two nodes belongs to the second.
        between = np.append(False, np.append((self.node[:-2] >= 0) & (self.node[2:] >= 0), False))
        between = np.flatnonzero(
            between[: len(self.us)] & (self.node < 0) & (self.us < BRIEF_GAP_US)
        )
        self.node[between] = self.node[between + 1]
        self.waiting = span(waits.began, waits.ended, self.middle) >= 0
        syncs = waits.rows[waits.syncs]
        self.sync = at(syncs, span(events.start[syncs], events.end[syncs], self.middle))
        self.of_work, self.of_wait = self.of(work.launched), self.of(waits.began)
        self.device_us = self.summed(self.of_work, work.us)
        self.overhead_us = self._overhead_us()
        by_call = np.bincount(self.call + 1, self.device_us, len(events.kind) + 1)[1:]
        self.work = CallWork(host, by_call)
        self._find_places()

    def of(self, times: Times) -> NDArray[Any]:
        return (np.searchsorted(self.edges, times, side="right") - 1).clip(0, len(self.us) - 1)

    def summed(self, slices: NDArray[Any], values: Any = None) -> NDArray[Any]:
        return np.bincount(slices, values, len(self.us)).astype(float)

    def _overhead_us(self) -> Times:
        """How much tracing slowed each slice, by what its events usually cost."""
        host, events = self.host, self.host.events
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
        host, events = self.host, self.host.events
        self.recomputes = at(host.recomputes, self.call, False)
        backward = (self.node >= 0) & ~self.recomputes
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
        self.operator_row = np.where(self.operator_row >= 0, self.operator_row, self.sync)
        self.operator = at(events.name, self.operator_row)
        self.source_call = np.where(at(host.call, source) >= 0, at(host.call, source), source)
        self.origin = np.where(backward, at(events.name, self.source_call), self.operator)
        self.no_grad = (self.node < 0) & ~at(host.holding(host.forward), self.call, True)
        makes_node = np.zeros(len(events.kind), bool)  # as a compiled graph does for all its calls
        makes_node[host.forward[host.forward >= 0]] = True
        self.no_grad &= at(host.nearest(makes_node), self.inner) < 0
        self.backward = backward


def span(starts: Times, ends: Times, times: Times) -> NDArray[Any]:
    """For each time, the place of the span that holds it, or -1."""
    places = np.searchsorted(starts, times, side="right") - 1
    return np.where(at(ends, places, -np.inf) >= times, places, -1)


def _only_marks(name: str) -> bool:
    return name.startswith((names.STEP_ANNOTATION, "enumerate(DataLoader)", "Optimizer."))
