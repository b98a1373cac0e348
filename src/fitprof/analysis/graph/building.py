"""Builds a trace's step graph, and has it replayed."""

from contextlib import suppress

import msgspec
import numpy as np

from fitprof.analysis.graph.causes import replays
from fitprof.analysis.graph.device import Waits, Work, device_side
from fitprof.analysis.graph.host import Host, Rows
from fitprof.analysis.graph.parts import numbered, summed_parts, without_pauses
from fitprof.analysis.graph.replay import Replay, Scenario
from fitprof.analysis.graph.roles import OPTIMIZER, phases, roles
from fitprof.analysis.graph.slices import Slices
from fitprof.analysis.traces.events import ALLOCATION, ANNOTATION, COPY, OPERATOR, Events
from fitprof.analysis.traces.operators import at
from fitprof.record.graph import Lookup, Site, StepGraph
from fitprof.record.storage import InputError

_MOST_EVENTS = 300_000  # in the analysed steps; more would take seconds
_MOST_LOOKUPS = 200
# A loop is no walk through a model's layers with this many calls of each module, or operators.
_LEAST_REUSE, _MOSTLY_OPERATORS = 4, 25


def step_graph(events: Events, parent: Rows, batches: int) -> StepGraph | None:
    """In a trace without steps, each of the loader's `batches` is one."""
    if not events.of_kind(OPERATOR, ANNOTATION).any():
        return None
    host = Host(events, parent)
    if len(host.rows) > _MOST_EVENTS:
        raise InputError(f"its first steps have over {_MOST_EVENTS:,} operators")
    if host.step_ends[-1] <= host.step_starts[0]:
        return None
    host.link()
    work, waits = device_side(host)
    slices, shared = Slices(host, work, waits), 1 if host.marked else max(1, batches)
    slices.phase = phases(slices)
    slices.role = roles(slices, slices.phase, work)
    compiled = host.mask & events.named(lambda name: name.startswith("Torch-Compiled Region"))
    _drop_loops_over_layers(host, slices, np.flatnonzero(compiled))
    if slices.step.max() < 0:
        return None
    sites, part = _sites(events), numbered(slices)
    found = StepGraph(
        parts=summed_parts(events, slices, part, work, waits, shared),
        lookups=_lookups(host, slices),
    )
    named = {where for p in found.parts for where in (p.where, p.loop, p.entry)}
    found.sites = {where: site for where, site in sites.items() if where in named}
    copies = events.duration * events.of_kind(COPY)
    found.pageable = bool(2 * copies[events.named(_is_pageable)].sum() > copies.sum())
    found.by_function = events.by_function
    found.math_attention = slices.work.why_math_attention(on_device=bool(len(work.rows)))
    steps = len(host.step_starts) * shared
    found.compiled_calls = float(compiled.sum()) / steps
    found.reducing_steps = _reducing_steps(host, slices)
    made = events.of_kind(ALLOCATION) & (events.link > 0)
    again = at(host.recomputes, at(host.call, parent[made]), False)
    found.recomputed_bytes = int(events.link[made][again].sum() / steps) or None
    last = max(slices.edges[-1], events.end[work.rows].max(initial=0.0))
    found.traced_us = round(float(last - slices.edges[0]), 1)
    if len(work.rows):
        found.replayed_us = _unchanged(events, slices, work, waits)
        found.replays = replays(
            events, slices, without_pauses(slices, part), work, waits, sites, steps
        )
    return found


def _is_pageable(name: str) -> bool:
    return "Pageable" in name


def _sites(events: Events) -> dict[str, Site]:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(events.sites, dict[str, Site])
    return {}


def _unchanged(events: Events, slices: Slices, work: Work, waits: Waits) -> float:
    """Work from before the steps is not in the graph, so waits for it stay as they were."""
    earlier = np.zeros(len(slices.us), bool)
    for began, ended in zip(waits.began[waits.after < 0], waits.ended[waits.after < 0]):
        earlier[slices.of(began) : slices.of(ended)] = True
    firsts = work.rows[np.unique(work.stream, return_index=True)[1]]
    same = Scenario(
        slices.us * (earlier | ~slices.waiting), work.us, np.ones(len(waits.rows), bool)
    )
    free = events.start[firsts] - slices.edges[0]
    return round(float(Replay(slices.edges, work, waits).ends([same], 1, free)[0, 0]), 1)


def _drop_loops_over_layers(host: Host, slices: Slices, compiled: Rows) -> None:
    """A compiled model shows no modules, so a loop that calls its graphs is taken for one."""
    around = slices.loop[slices.of(host.events.start[compiled] - 1)]
    slices.loop[np.isin(slices.loop, around)] = -1
    rows = np.flatnonzero(host.module == np.arange(len(host.module)))
    rows = rows[host.node[rows] < 0]
    loops, steps = slices.loop[slices.of(host.events.start[rows])], len(host.step_starts)
    for loop in np.unique(loops[loops >= 0]):
        called = host.events.name[rows[loops == loop]]
        calls = np.unique(slices.call[(slices.loop == loop) & (slices.node < 0)])
        reused = len(called) >= _LEAST_REUSE * steps * len(np.unique(called))
        if not (reused or len(calls) > _MOSTLY_OPERATORS * len(called)):
            slices.loop[slices.loop == loop] = -1


def _lookups(host: Host, slices: Slices) -> list[Lookup]:
    """Of the first step."""
    found = []
    for row, rows, width, looked_up in slices.work.lookups():
        if slices.step[place := slices.of(host.events.start[row])] == 0:
            where = host.events.names[slices.where[place]] if slices.where[place] >= 0 else None
            found.append(Lookup(where, rows, width, looked_up))
    return sorted(found, key=lambda lookup: -lookup.rows * lookup.width)[:_MOST_LOOKUPS]


def _reducing_steps(host: Host, slices: Slices) -> int:
    """DDP launches its all-reduces from the nodes that hand weights their gradients."""
    events = host.events
    reduces = at(events.named(lambda name: name.startswith("c10d::allreduce")), slices.call, False)
    reduces &= at(events.named(lambda name: name.endswith("AccumulateGrad")), slices.node, False)
    updates = at(events.named(lambda name: name.startswith("Optimizer.step")), slices.inner, False)
    updates |= (slices.phase == OPTIMIZER) & (slices.call >= 0)
    return len(set(slices.step[reduces].tolist()) - set(slices.step[updates].tolist()) - {-1})
