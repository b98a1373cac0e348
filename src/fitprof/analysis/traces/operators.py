"""Time and memory by operator, from how the host's events nest."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces.events import (
    ALLOCATION,
    ANNOTATION,
    COPY,
    DEVICE_MEMORY,
    HOST_MEMORY,
    KERNEL,
    MEMSET,
    OPERATOR,
    RUNTIME,
    Events,
    Mask,
)
from fitprof.record.parts import Operator

# Traces from 2021 file annotations under operators.
_ANNOTATION_NAMES = ("ProfilerStep#", "enumerate(DataLoader)", "Optimizer.")
_ROUNDING_US = 0.0005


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
    is_operator = events.of_kind(OPERATOR) & ~events.named(
        lambda n: n.startswith(_ANNOTATION_NAMES)
    )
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
        ("device_us", _device_time(events, is_operator)),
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


def device_times(events: Events, parent: NDArray[Any]) -> NDArray[Any] | None:
    """For each operator, that of the work which it and its children launched."""
    own = _device_time(events, events.of_kind(OPERATOR))
    return None if own is None else _with_children(own, parent)


def _device_time(events: Events, is_operator: NDArray[Any]) -> NDArray[Any] | None:
    work = events.of_kind(KERNEL, COPY, MEMSET) & (events.link > 0)
    launchers = np.flatnonzero(is_operator)
    if not work.any() or not len(launchers):
        return None
    launchers = launchers[np.argsort(events.link[launchers], kind="stable")]
    places = np.searchsorted(events.link[launchers], events.link[work])
    rows = launchers[places.clip(max=len(launchers) - 1)]
    matched = events.link[rows] == events.link[work]
    return np.bincount(rows[matched], events.duration[work][matched], len(is_operator))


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
