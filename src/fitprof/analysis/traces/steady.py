"""The part of a trace that repeats: without the GPU's start-up, and without an empty last step."""

import numpy as np

from fitprof.analysis.traces import kernel_names
from fitprof.analysis.traces.events import DEVICE, OPERATOR, RUNTIME, Events
from fitprof.analysis.traces.operators import at, launches, steps_of

_STARTING_US = 100_000  # no call of the runtime takes this long beside an idle device later on
_BRIEF = 0.1  # of the other steps


def steady_part(events: Events) -> tuple[Events, float]:
    """The same events if all of it is steady, and the microseconds of start-up."""
    steps = steps_of(events)
    if not len(steps):
        return _after_startup(events)
    last, starts = steps[-1], events.start[events.of_kind(OPERATOR)]
    # A profiler that stops within its active steps has begun one more.
    brief = len(steps) > 1 and events.duration[last] < _BRIEF * events.duration[steps[:-1]].min()
    if brief and not (starts > events.start[last]).any():
        return events.select(np.delete(np.arange(len(events.kind)), last)), 0.0
    return events, 0.0


def _after_startup(events: Events) -> tuple[Events, float]:
    """Creating the context and loading libraries show as long calls that wait for no work."""
    device = events.of_kind(*DEVICE)
    slow = events.of_kind(RUNTIME) & (events.duration > _STARTING_US)
    slow &= ~events.named(lambda name: kernel_names.synchronises(name) or "Memcpy" in name)
    starts, ends = (events.covered_until(device, t[slow]) for t in (events.start, events.end))
    slow[slow] = ends - starts < _BRIEF * events.duration[slow]
    later = np.flatnonzero(device & (events.start >= events.end[slow].max(initial=0.0)))
    if not (slow.any() and len(later)):
        return events, 0.0
    first = later[[events.start[later].argmin()]]
    launched = at(events.start, launches(events)[first], events.start[first])
    begins = float(max(launched[0], events.end[slow].max()))
    found = events.select(np.flatnonzero(events.end > begins))
    found.start = found.start.clip(min=begins)
    found.duration = found.end - found.start
    found.begin_at(begins)
    return found, begins
