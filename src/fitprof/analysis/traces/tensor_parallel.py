"""Scales one rank's operators to the whole model's, under tensor parallelism.

An operator on DTensors shows the whole shapes. A matmul that is split by its columns hands its
part on as a plain tensor, up to the matmul that is split by its rows. What lies between, such as
attention over this rank's heads, is done once on each rank.
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces.events import Events

_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")


def parts(
    events: Events, parent: NDArray[Any], rows: NDArray[Any], passes: NDArray[Any]
) -> NDArray[Any]:
    """For each of these outermost operators, the number of ranks that its work is split over."""
    found = np.ones(len(rows), int)
    if "_ToTorchTensor" not in events.names:
        return found
    subclass = events.named("PythonSubclass".__eq__)
    # A DTensor's operator calls itself on this rank's part. Old versions mark no subclass.
    outer = np.where((parent >= 0) & subclass[parent], parent[parent], parent)
    inner = np.flatnonzero((outer >= 0) & (events.name == events.name[outer]))
    local = {int(outer[row]): row for row in inner[np.argsort(events.start[inner])]}
    on_subclass = set(parent[subclass].tolist())
    on_subclass |= {r for r in local if _shapes(events, r)[0] != _shapes(events, local[r])[0]}
    matmuls = events.named(_MATMULS.__contains__)
    gathers = np.sort(events.start[events.named(lambda n: "functional::all_gather" in n)])
    ranks, place = 1, (-1, -1)
    for index in np.argsort(events.start[rows], kind="stable"):
        row, earlier = int(rows[index]), place
        place = (passes[index], np.searchsorted(gathers, events.end[row]))
        ranks = ranks if place == earlier else 1
        if matmuls[row] and row in local:
            whole, own = (_shapes(events, each)[-1] for each in (row, local[row]))
            if whole != own:  # split by its columns, or by its rows
                ranks = round(whole[-1] / max(1, own[-1]))
        elif row not in on_subclass:
            found[index] = ranks
    return found


def _shapes(events: Events, row: int) -> list[list[int]]:
    """Those of its inputs that have any."""
    shapes: list[list[int]] = msgspec.json.decode(events.inputs[row][0] or b"[]")
    return [shape for shape in shapes if shape] or [[1]]
