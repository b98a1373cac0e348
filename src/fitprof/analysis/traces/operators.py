"""Time and memory by operator, from how the host's events nest."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces.events import (
    ALLOCATION,
    ANNOTATION,
    DEVICE,
    DEVICE_MEMORY,
    HOST_MEMORY,
    OPERATOR,
    RUNTIME,
    Events,
    Mask,
)
from fitprof.analysis.traces.names import STEP_ANNOTATION
from fitprof.record.parts import Operator

# Traces from 2021 file annotations under operators.
ANNOTATION_NAMES = ("ProfilerStep#", "enumerate(DataLoader)", "Optimizer.")
_ROUNDING_US = 0.0005


def at(values: NDArray[Any], rows: NDArray[Any], absent: Any = -1) -> NDArray[Any]:
    """The values at these rows, some of which may be -1."""
    return np.where(rows >= 0, values[rows], absent) if len(values) else np.full(len(rows), absent)


def parents(events: Events) -> NDArray[Any]:
    """For each event of the host, the row of the one that encloses it on its thread, or -1."""
    rows = np.flatnonzero(events.of_kind(OPERATOR, ANNOTATION, RUNTIME, ALLOCATION))
    keys = (events.kind[rows] == RUNTIME, -events.duration[rows], events.start[rows])
    rows = rows[np.lexsort((*keys, events.thread[rows]))]
    found = array("i", [-1]) * len(events.kind)
    starts, ends, threads = events.start.data, events.end.data, events.thread.data
    open_rows: list[int] = []
    thread = -1
    for row in rows.data:
        if threads[row] != thread:
            thread, open_rows = threads[row], []
        middle = (starts[row] + ends[row]) / 2 + _ROUNDING_US  # its ends may be rounded outwards
        while open_rows and ends[open_rows[-1]] <= middle:
            open_rows.pop()
        if open_rows:
            found[row] = open_rows[-1]
        open_rows.append(row)
    return np.asarray(found)


def steps_of(events: Events) -> NDArray[Any]:
    """The rows of the host's step markers, in their order."""
    marks = events.named(lambda name: name.startswith(STEP_ANNOTATION))
    rows = np.flatnonzero(events.of_kind(OPERATOR, ANNOTATION) & marks)
    return rows[np.argsort(events.start[rows], kind="stable")]


def covering(events: Events, spans: Mask, times: NDArray[Any]) -> NDArray[Any]:
    """For each time, the row of the span that holds it, or -1. The spans do not overlap."""
    ordered = np.flatnonzero(spans)[np.argsort(events.start[spans], kind="stable")]
    if not len(ordered):
        return np.full(len(times), -1)
    places = np.searchsorted(events.start[ordered], times, side="right") - 1
    inside = (places >= 0) & (times <= events.end[ordered[places]])
    return np.where(inside, ordered[places], -1)


def ancestor(parent: NDArray[Any], kind: Mask, rows: NDArray[Any]) -> NDArray[Any]:
    """For each row, the nearest event of that kind around it, or -1."""
    found: NDArray[Any] = parent[rows]
    while (climbing := (found >= 0) & ~kind[found]).any():
        found[climbing] = parent[found[climbing]]
    return found


def operator_table(events: Events, parent: NDArray[Any]) -> list[Operator]:
    """One row an operator, the longest self time first, as torch's `key_averages` counts them."""
    rows = len(parent)
    is_operator = _operators(events)
    inner = (parent >= 0) & ~events.of_kind(ALLOCATION)
    self_us = events.duration - np.bincount(parent[inner], events.duration[inner], rows)
    # An operator that only forwards to another overload of itself is one call.
    only_child = np.bincount(parent[inner], minlength=rows)[parent] == 1
    is_call = is_operator & ~(inner & only_child & (events.name[parent] == events.name))

    def by_name(values: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(events.name[mask], values[mask], len(events.names))

    counts = np.bincount(events.name[is_call], minlength=len(events.names))
    columns = {
        "self_us": by_name(self_us.clip(min=0), is_operator),
        "total_us": by_name(events.duration, is_call),
    }
    del self_us
    for column, own in (
        ("device_us", _device_time(events, parent)),
        ("cpu_bytes", _allocated(events, parent, HOST_MEMORY)),
        ("device_bytes", _allocated(events, parent, DEVICE_MEMORY)),
    ):
        if own is not None:
            columns[f"self_{column}"] = by_name(own, is_operator)
            columns[column] = by_name(_with_children(own, parent), is_call)
    table = []
    for name in np.flatnonzero(counts):
        figures: dict[str, Any] = {
            column: round(float(values[name]), 3 if column.endswith("_us") else None)
            for column, values in columns.items()
        }
        count = int(counts[name])
        mean_us = round(figures["total_us"] / count, 3)
        table.append(Operator(name=events.names[name], count=count, mean_us=mean_us, **figures))
    return sorted(table, key=lambda operator: (-operator.self_us, operator.name))


def launches(events: Events) -> NDArray[Any]:
    """For each event of the device, the row of the runtime's call that launched it, or -1."""
    calls = np.flatnonzero(events.of_kind(RUNTIME) & (events.key >= 0))
    return _joined(events.key, calls, events.of_kind(*DEVICE) & (events.key >= 0))


def launchers(events: Events, parent: NDArray[Any]) -> NDArray[Any]:
    """For each event of the device, the row of the innermost operator around its launch, or -1.

    Its external id is often not that operator's, so it stands in for a launch that was not recorded
    only in a trace where no recorded launch contradicts it.
    """
    launch, operators = launches(events), _operators(events)
    rows, found = np.flatnonzero(launch >= 0), np.full(len(parent), -1)
    found[rows] = ancestor(parent, operators, launch[rows])
    has_id = events.of_kind(*DEVICE) & (events.link > 0) & (events.link != events.key)
    by_id = _joined(events.link, np.flatnonzero(operators), has_id)
    both = (found >= 0) & (by_id >= 0)
    if (found[both] != by_id[both]).any():
        return found
    return np.where(found >= 0, found, by_id)


def _joined(ids: NDArray[Any], others: NDArray[Any], mask: Mask) -> NDArray[Any]:
    """For each row in the mask, the one among `others` with the same id, or -1."""
    others, found = others[np.argsort(ids[others], kind="stable")], np.full(len(ids), -1)
    nearest = at(others, np.searchsorted(ids[others], ids[mask]).clip(max=len(others) - 1))
    found[mask] = np.where(at(ids, nearest) == ids[mask], nearest, -1)
    return found


def _operators(events: Events) -> Mask:
    return events.of_kind(OPERATOR) & ~events.named(lambda name: name.startswith(ANNOTATION_NAMES))


def device_times(events: Events, parent: NDArray[Any]) -> NDArray[Any] | None:
    """For each operator, that of the work which it and its children launched."""
    own = _device_time(events, parent)
    return None if own is None else _with_children(own, parent)


def _device_time(events: Events, parent: NDArray[Any]) -> NDArray[Any] | None:
    """None if no work leads to an operator."""
    rows = launchers(events, parent)
    known = rows >= 0
    return np.bincount(rows[known], events.duration[known], len(rows)) if known.any() else None


def _allocated(events: Events, parent: NDArray[Any], where: str) -> NDArray[Any] | None:
    mask = events.of_kind(ALLOCATION) & events.named(where.__eq__) & (parent >= 0)
    return np.bincount(parent[mask], events.link[mask], len(parent)) if mask.any() else None


def _with_children(own: NDArray[Any], parent: NDArray[Any]) -> NDArray[Any]:
    total = own.astype(float)
    rows = np.flatnonzero(own)
    values = total[rows]
    while len(rows):
        inside = parent[rows] >= 0
        rows, values = parent[rows][inside], values[inside]
        np.add.at(total, rows, values)
    return total
