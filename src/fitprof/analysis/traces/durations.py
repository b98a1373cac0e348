"""Finds the kernels whose recorded duration cannot be true, as ROCm's tracer gives some."""

import numpy as np

from fitprof.analysis.traces.events import KERNEL, Events
from fitprof.analysis.units import plural, us

_OVERTAKERS = 3  # a kernel may overlap the next on its stream, but these cannot all end before it
_LEAST_US, _OUTLASTS, _LEAST_OUTLASTING_US = 1000, 100, 10e6


def cut_impossible_kernels(events: Events) -> list[str]:
    """Ends each where the next on its stream starts, or with the trace. Returns the warning.

    A duration is impossible if the third kernel after it on its stream ends over 1 ms before it
    does, or if it is over 10 s and a hundred times the rest of the trace.
    """
    kernels = np.flatnonzero(events.of_kind(KERNEL))
    rows = kernels[np.lexsort((events.start[kernels], events.thread[kernels]))]
    early, late = rows[:-_OVERTAKERS], rows[_OVERTAKERS:]
    overtaken = (events.thread[early] == events.thread[late]) & (
        events.end[early] > events.end[late]
    )
    overtaken &= events.end[early] - events.end[late] > _LEAST_US
    ends = {int(rows[n]): float(events.start[rows[n + 1]]) for n in np.flatnonzero(overtaken)}
    last_start = float(events.start.max())
    beyond = events.duration[kernels] > max(_OUTLASTS * last_start, _LEAST_OUTLASTING_US)
    others_end = float(np.delete(events.end, kernels[beyond]).max(initial=last_start))
    ends = {int(row): others_end for row in kernels[beyond] if events.end[row] > others_end} | ends
    if not ends:
        return []
    worst = max(ends, key=events.duration.__getitem__)
    warning = (
        f"The trace has {plural(len(ends), 'kernel')} whose duration cannot be true: "
        f"{events.names[events.name[worst]][:80]} is said to take {us(events.duration[worst])}, "
        "and would overlap the later kernels of its stream, or outlast the trace. Such a kernel is "
        "counted up to the start of the next, so the device's times are upper bounds."
    )
    for row, end in ends.items():
        events.end[row], events.duration[row] = end, end - events.start[row]
    return [warning]
