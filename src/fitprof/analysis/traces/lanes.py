"""A trace's events by what they are to a step, and what the host was doing at any time."""

from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces import kernel_names, names
from fitprof.analysis.traces.events import (
    ANNOTATION,
    DEVICE,
    GARBAGE,
    KERNEL,
    LINE,
    OPERATOR,
    RUNTIME,
    Events,
    Mask,
)
from fitprof.analysis.traces.operators import (
    ANNOTATION_NAMES,
    at,
    covering,
    launches,
    steps_of,
)

_SAMPLES = (np.arange(9) + 0.5) / 9  # of a gap, for what the host mostly does in it


class Lanes:
    """Masks of the events. Without a device, the operators are the compute."""

    def __init__(self, events: Events, parent: NDArray[Any]) -> None:
        self.events, self.parent, self.steps = events, parent, steps_of(events)
        host, kernels = events.of_kind(OPERATOR, ANNOTATION), events.of_kind(KERNEL)
        self.device = events.of_kind(*DEVICE)
        self.loader = host & events.named(lambda name: name.startswith(names.LOADER_ANNOTATION))
        self.communication = kernels & events.named(kernel_names.communicates)
        self.on_host = not self.communication.any()
        if self.on_host:  # gloo's collectives run on threads of the host
            self.communication = host & events.named(kernel_names.on_host)
        workers = np.setdiff1d(events.thread[self.communication], events.thread[self.steps])
        operators = events.of_kind(OPERATOR) & ~np.isin(events.thread, workers)
        operators &= ~events.named(lambda name: name.startswith(ANNOTATION_NAMES))
        self.operators: Mask = operators & ~self.communication & ~at(operators, parent, False)
        self.compute: Mask = kernels & ~self.communication
        if not kernels.any():
            self.compute = operators & events.named(lambda name: name.startswith("aten::"))

    @cached_property
    def launch(self) -> NDArray[Any]:
        return launches(self.events)

    @cached_property
    def spans(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The starts and ends of the steps. A trace without markers is one."""
        events = self.events
        if len(self.steps):
            return events.start[self.steps], events.end[self.steps]
        return np.zeros(1), events.end.max(keepdims=True)

    @cached_property
    def step(self) -> NDArray[Any]:
        """For each event, the place of the step that began or launched it, or -1."""
        launched = at(self.events.start, self.launch, self.events.start)
        starts, ends = self.spans
        found = np.searchsorted(starts, launched, side="right") - 1
        known = self.launch >= 0
        found[(launched > ends[-1]) & (known | ~self.device)] = -1
        if known.any():  # work before the first whose launch is known is an earlier step's
            found[self.device & (self.events.start < self.events.start[known].min())] = -1
        return found

    def gaps(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The starts and ends of the stretches without compute, copies or communication."""
        busy = self.device if self.device.any() else self.operators
        starts, ends = self.events.merged(busy | self.communication)
        first, last = min(self.spans[0][0], 0.0), self.events.end.max()
        return np.append(first, ends), np.append(starts, last)

    def lines(self, times: NDArray[Any]) -> list[str | None]:
        """The user's line at each time, as "file:line"."""
        events = self.events
        known = events.of_kind(LINE) & ~events.named(names.NO_LINE.__eq__)
        rows = covering(events, known, times).tolist()
        return [events.name_at(row) if row >= 0 else None for row in rows]

    def described(self, where: str | None) -> str | None:
        """Such as "model.py:31 in Net.forward"."""
        site = self.events.sites.get(where or "")
        function = f" in {site[0]}" if isinstance(site, list | tuple) and site else ""
        return where and PurePath(where).name + function

    def during(self, starts: NDArray[Any], ends: NDArray[Any]) -> list[tuple[str, str | None]]:
        """What the host does for most of each stretch, and at which line."""
        events = self.events
        times = (starts[:, None] + (ends - starts)[:, None] * _SAMPLES).ravel()
        own = events.of_kind(ANNOTATION) & events.named(names.OWN_ANNOTATION.__eq__)
        rows = np.full(len(times), -1)
        for spans in (events.of_kind(RUNTIME), self.operators, self.loader, own):
            rows = np.where((inside := covering(events, spans, times)) >= 0, inside, rows)
        doing = [_activity(events.name_at(row)) if row >= 0 else "Python" for row in rows.tolist()]
        for place in np.flatnonzero(covering(events, events.of_kind(GARBAGE), times) >= 0).tolist():
            doing[place] = "garbage collection"
        seen = list(zip(doing, self.lines(times)))
        each = (seen[n : n + len(_SAMPLES)] for n in range(0, len(seen), len(_SAMPLES)))
        return [max(samples, key=samples.count) for samples in each]


def _activity(name: str) -> str:
    if name.startswith(names.LOADER_ANNOTATION):
        return "the data loader"
    own = name == names.OWN_ANNOTATION
    return "fitprof's own work" if own else name.removeprefix(names.BACKWARD_NODE)[:80]
