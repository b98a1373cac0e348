"""The host's operators in the analysed steps: how they nest, and each backward one's forward."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces.events import ANNOTATION, OPERATOR, Events, Mask
from fitprof.analysis.traces.names import (
    BACKWARD_NODE,
    GRAPH_STEPS,
    MODULE_ANNOTATION,
)
from fitprof.analysis.traces.operators import ancestor, at, steps_of

Rows = NDArray[Any]  # of `Events`, with -1 for none
Times = NDArray[Any]


def _is_operator(name: str) -> bool:
    """Unlike autograd's nodes, a custom Function or a compiled region, which hold operators."""
    return name.startswith("triton_") or ("::" in name and "autograd::" not in name)


class Host:
    """The thread that runs the steps, and those that run their backward passes.

    They take turns, so they make one timeline. A *call* is an outermost operator: the one that a
    line or a node of the backward pass asked for.
    """

    def __init__(self, events: Events, parent: Rows, most_steps: int | None = GRAPH_STEPS) -> None:
        self.events, self.parent = events, parent
        ranges = events.of_kind(OPERATOR, ANNOTATION)
        self.is_node = ranges & events.named(lambda name: name.startswith(BACKWARD_NODE))
        steps = steps_of(events)[:most_steps]
        self.marked = bool(len(steps))
        if self.marked:
            self.step_starts, self.step_ends = events.start[steps], events.end[steps]
            threads = events.thread[steps]
        else:
            self.step_starts, self.step_ends = np.zeros(1), events.end[ranges].max(keepdims=True)
            threads = np.array([np.bincount(events.thread[ranges]).argmax()])
        ranges &= np.isin(events.thread, [*threads, *np.unique(events.thread[self.is_node])])
        self.mask: Mask = ranges & self.in_steps(np.ones(len(ranges), bool))
        rows = np.flatnonzero(self.mask)
        self.rows = rows[np.lexsort((-events.duration[rows], events.start[rows]))]
        self.is_node &= self.mask

    def in_steps(self, mask: Mask) -> Mask:
        """Those of the events that overlap the time from the first step to the last."""
        events, first, last = self.events, self.step_starts[0], self.step_ends[-1]
        found: Mask = mask & (events.end >= first) & (events.start <= last)
        return found

    def link(self) -> None:
        """Finds, by row, the call, the node and the module that each event is or is in."""
        events = self.events
        is_module = self.mask & events.named(lambda name: name.startswith(MODULE_ANNOTATION))
        self.node, self.module = self.nearest(self.is_node), self.nearest(is_module)
        self.call = self.outermost(
            self.mask & events.of_kind(OPERATOR) & events.named(_is_operator)
        )
        self.calls = self.rows[self.call[self.rows] == self.rows]
        self.recomputes = self._recomputes(is_module)
        self.forward = self._forwards()

    def nearest(self, kind: Mask) -> Rows:
        found = np.full(len(kind), -1)
        found[self.rows] = np.where(
            kind[self.rows], self.rows, ancestor(self.parent, kind, self.rows)
        )
        return found

    def outermost(self, kind: Mask) -> Rows:
        rows = np.flatnonzero(kind)
        outer = np.zeros(len(kind), bool)
        outer[rows[ancestor(self.parent, kind, rows) < 0]] = True
        return self.nearest(outer)

    def innermost(self, times: Times) -> Rows:
        """The event that runs at each time."""
        started = np.searchsorted(self.events.start[self.rows], times, side="right") - 1
        found = at(self.rows, started)
        while (ended := (found >= 0) & (self.events.end[found] < times)).any():
            found[ended] = self.parent[found[ended]]
        return found

    def holding(self, rows: Rows) -> Mask:
        """By row, the calls that hold one of these events."""
        found = np.zeros(len(self.call), bool)
        calls = at(self.call, rows)
        found[calls[calls >= 0]] = True
        return found

    def _recomputes(self, is_module: Mask) -> Mask:
        """The calls that activation checkpointing makes inside a node.

        They alone record a graph there, and so have a sequence number. In a pass that is itself
        differentiated all calls do, up to the node's last.
        """
        events, count = self.events, len(is_module)
        inside = self.calls[self.node[self.calls] >= 0]
        numbered, nodes = events.key[inside] >= 0, self.node[inside]
        last_numbered, last_plain = np.zeros(count), np.zeros(count)
        np.maximum.at(last_numbered, nodes[numbered], events.end[inside[numbered]])
        np.maximum.at(last_plain, nodes[~numbered], events.end[inside[~numbered]])
        holds = last_plain > last_numbered
        inner = np.flatnonzero(self.is_node | is_module)
        outer = ancestor(self.parent, self.is_node, inner)
        holds[outer[outer >= 0]] = True
        found = np.zeros(count, bool)
        found[inside] = holds[nodes] & (events.end[inside] <= last_numbered[nodes])
        return found

    def _forwards(self) -> Rows:
        """For each node, the operator that made it. One without a number has the last node's."""
        events, rows = self.events, self.rows
        numbered = rows[(events.key[rows] >= 0) & ~self.is_node[rows]]
        numbered = numbered[~at(self.is_node, self.parent[numbered], False)]
        # Operators that make no node show the next one's number, so the last is the one that did.
        made: tuple[dict[int, int], dict[int, int]] = ({}, {})  # each thread counts by itself
        keys, in_node = events.key[numbered].tolist(), (self.node[numbered] >= 0).tolist()
        for row, key, inside in zip(numbered.tolist(), keys, in_node):
            made[inside][key] = row
        nodes = rows[self.is_node[rows]]
        nested = (ancestor(self.parent, self.is_node, nodes) >= 0).tolist()
        found, last = np.full(len(self.call), -1), -1
        for node, key, inside in zip(nodes.tolist(), events.key[nodes].tolist(), nested):
            last = last if key < 0 else made[inside].get(key, made[not inside].get(key, -1))
            found[node] = last
        return found
