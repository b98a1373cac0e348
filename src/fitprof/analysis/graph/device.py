"""The device's work in the analysed steps, and what each piece of it and the host waited for.

A trace shows no dependencies, so they are read from its times: a kernel that began later than its
launch and its stream allow, just as one on another stream ended, waited for that one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.graph.host import Host, Rows, Times
from fitprof.analysis.traces import kernel_names
from fitprof.analysis.traces.events import DEVICE, RUNTIME
from fitprof.analysis.traces.operators import at, launches

_LONGEST_LATENCY_US = 50  # from a launch, or from the end of what it waits for, to a kernel's start
_BLOCKED_US = 100  # a launch that takes longer beside a busy device waits for room in the queue
_FREES = ("cudaFree", "hipFree")  # these wait for the device too


class Work(NamedTuple):
    """Kernels and copies, in the order of their launches."""

    rows: Rows
    launched: Times
    stream: NDArray[Any]
    us: Times
    latency_us: Times  # after its launch
    gap_us: Times  # after what it waited for on the device
    after: NDArray[Any]  # the place of the work on another stream that it waited for, or -1


class Waits(NamedTuple):
    """The host's waits for the device, in their order."""

    rows: Rows  # the runtime's calls
    began: Times
    ended: Times  # when the device was done; the rest of the call is the host's own time
    after: NDArray[Any]  # the place of the work that it waited for, or -1
    syncs: NDArray[Any]  # else a full queue blocked a launch


def device_side(host: Host) -> tuple[Work, Waits]:
    events = host.events
    calls = np.flatnonzero(host.in_steps(events.of_kind(RUNTIME)))
    rows = np.flatnonzero(events.of_kind(*DEVICE))
    launch = launches(events)[rows]
    joined = np.isin(launch, calls)
    if joined.any():  # the others were launched before these steps, or after them
        rows, launch = rows[joined], launch[joined]
        late = (events.duration[launch] > _BLOCKED_US) & (events.start[rows] >= events.end[launch])
        launched = np.where(late, events.end[launch], events.start[launch])
    else:
        rows = rows[host.in_steps(np.ones(len(events.kind), bool))[rows]]
        launched = events.start[rows]
    order = np.lexsort((events.start[rows], launched))
    work = _work(host, rows[order], launched[order])
    return work, _waits(host, work, calls[np.argsort(events.start[calls], kind="stable")])


def _last_ended(ends: Times, launched: Times, by: Times, before: Times) -> NDArray[Any]:
    """The place of the work that ended last by each time, if it was launched before `before`."""
    order = np.argsort(ends, kind="stable")
    found = at(order, np.searchsorted(ends[order], by, side="right") - 1)
    return np.where(at(launched, found, np.inf) <= before, found, -1)


def _work(host: Host, rows: Rows, launched: Times) -> Work:
    events = host.events
    starts, ends = events.start[rows], events.end[rows]
    stream = np.unique(events.thread[rows], return_inverse=True)[1]
    free = np.full(len(rows), -np.inf)  # when its stream was
    for each in range(stream.max(initial=-1) + 1):
        places = np.flatnonzero(stream == each)
        free[places[1:]] = np.maximum.accumulate(ends[places])[:-1]
    after = _last_ended(ends, launched, starts, launched)
    other_end = at(ends, after, -np.inf)
    waited = (other_end > np.maximum(free, launched)) & (after < np.arange(len(rows)))
    waited &= starts - other_end < _LONGEST_LATENCY_US
    # On busy streams, some kernel has always just ended.
    waited &= starts - np.maximum(free, launched) > _LONGEST_LATENCY_US / 2
    ready = np.where(waited, other_end, free)
    queued = ready > launched

    def delay(since: Times, decided: NDArray[Any]) -> Times:
        """As measured where that decided the start, and else the usual one."""
        measured = (starts - since).clip(0, _LONGEST_LATENCY_US)
        usual = np.median(measured[decided]) if decided.any() else 0.0
        delays: Times = np.where(decided, measured, np.minimum(usual, measured))
        return delays

    latency_us, gap_us = delay(launched, ~queued), delay(ready, queued)
    us = (ends - np.maximum(starts, free)).clip(min=0)  # kernels of one stream may overlap a little
    return Work(rows, launched, stream, us, latency_us, gap_us, np.where(waited, after, -1))


def _waits(host: Host, work: Work, calls: Rows) -> Waits:
    events = host.events
    syncs = events.named(lambda name: kernel_names.synchronises(name) or name in _FREES)[calls]
    began, returned = events.start[calls], events.end[calls]
    after = _last_ended(events.end[work.rows], work.launched, returned, began)
    # With no such work, a synchronisation waited for the steps before these.
    ended = np.where(after >= 0, at(events.end[work.rows], after), returned).clip(began, returned)
    blocked = (after >= 0) & (ended - began > _BLOCKED_US) & (returned - ended < ended - began)
    # If launches go on meanwhile, another thread waits.
    first, last = (np.searchsorted(work.launched, times) for times in (began + 1, ended - 1))
    kept = (syncs | blocked) & (last <= first)
    return Waits(calls[kept], began[kept], ended[kept], after[kept], syncs[kept])
