"""Finds the device's events whose recorded times cannot be true, as some tracers give them."""

import numpy as np

from fitprof.analysis.traces.events import DEVICE, KERNEL, Events
from fitprof.analysis.units import plural, us

_OVERTAKERS = 3  # an event may overlap the next on its stream, but these cannot all end before it
_LEAST_US, _OUTLASTS, _LEAST_OUTLASTING_US = 1000, 20, 1e6
_FAR_US = 600e6


def with_possible_times(events: Events) -> tuple[Events, list[str]]:
    """The events, and a warning for each kind of repair."""
    device = events.of_kind(*DEVICE)
    astray = np.zeros(len(device), bool)
    if not device.all():  # a start of 0 is how some tracers say that they have none
        first, last = events.start[~device].min(), events.end[~device].max()
        reach_us = max(_FAR_US, _OUTLASTS * (last - first))
        astray = device & ((events.start < first - reach_us) | (events.start > last + reach_us))
    if astray.any():
        events = events.select(np.flatnonzero(~astray))
        events.begin_at(float(events.start.min()))
    warnings = _cut_impossible(events)
    if lost := events.untimed + int(astray.sum()):
        warnings.append(
            f"The trace has {plural(lost, 'device event')} whose time cannot be true: it is "
            "missing, negative, or far outside the trace. Such an event is left out, so the "
            "device's times are lower bounds."
        )
    return events, warnings


def _cut_impossible(events: Events) -> list[str]:
    """Ends each where the next on its stream starts, or with the trace.

    A duration is impossible if the third event after it on its stream ends over 1 ms before it
    does, or if it is over 1 s, and twenty times the rest of the trace, which it outlasts.
    """
    work = np.flatnonzero(events.of_kind(*DEVICE))
    rows = work[np.lexsort((events.start[work], events.thread[work]))]
    early, late = rows[:-_OVERTAKERS], rows[_OVERTAKERS:]
    overtaken = events.thread[early] == events.thread[late]
    overtaken &= events.end[early] - events.end[late] > _LEAST_US
    ends = {int(rows[n]): float(events.start[rows[n + 1]]) for n in np.flatnonzero(overtaken)}
    last_start = float(events.start.max())
    beyond = events.duration[work] > max(_OUTLASTS * last_start, _LEAST_OUTLASTING_US)
    others_end = float(np.delete(events.end, work[beyond]).max(initial=last_start))
    outlasts = beyond & (events.end[work] > 2 * others_end)
    ends = dict.fromkeys(work[outlasts].tolist(), others_end) | ends
    if not ends:
        return []
    worst = max(ends, key=events.duration.__getitem__)
    what = "kernel" if (events.kind[list(ends)] == KERNEL).all() else "device event"
    warning = (
        f"The trace has {plural(len(ends), what)} whose duration cannot be true: "
        f"{events.names[events.name[worst]][:80]} is said to take {us(events.duration[worst])}, "
        "and would overlap the later work of its stream, or outlast the trace. Such an event is "
        "counted up to the start of the next, so the device's times are upper bounds."
    )
    for row, end in ends.items():
        events.end[row], events.duration[row] = end, end - events.start[row]
    return [warning]
