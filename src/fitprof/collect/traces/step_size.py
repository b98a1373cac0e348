"""Signs of how many events a step has in a trace. torch gives no count until it is too late."""

import math

from fitprof import host
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.step import Step
from fitprof.collect.traces.standing_memory import StandingMemory
from fitprof.private import autograd_api

_LEAST_EVENTS_A_NODE = 8  # of autograd's graph, forward and backward together


class StepSize:
    """Watches steps' sizes. `least_events` bounds the step that has begun, by the one before."""

    def __init__(self, run: RunInfo) -> None:
        self.least_events = 0
        self._model, self._optimizers = run.model, run.optimizers
        self._last_index = -2
        self._nodes = self._states = self._usual_growth = 0
        self._heap_bytes: int | None = None

    def step_begins(self, step: Step, before_window: bool) -> None:
        """`before_window` also measures what an untraced step adds to the heap, which is slow."""
        follows, self._last_index = step.index == self._last_index + 1, step.index
        self.least_events = self.graph_events() * follows
        self._nodes = autograd_api.next_sequence_number()
        self._states = self._count_states()
        earlier, self._heap_bytes = self._heap_bytes, host.heap_bytes() if before_window else None
        if follows and earlier and self._heap_bytes:
            self._usual_growth = max(0, self._heap_bytes - earlier)

    def graph_events(self) -> int:
        """The events of the autograd graph that was built since the last step began."""
        return _LEAST_EVENTS_A_NODE * int(autograd_api.next_sequence_number() - self._nodes)

    def _count_states(self) -> int:
        return sum(len(getattr(optimizer, "state", ())) for optimizer in self._optimizers())

    def others_growth(self, step: Step) -> float:
        """How many bytes the heap may have gained in this step besides the recording."""
        if not step.index:
            return math.inf  # gradients, and whatever libraries load
        growth: float = self._usual_growth  # as of a data set that caches
        if step.at_loader_boundary and step.batch:  # no earlier batch was freed
            growth += 4 * step.batch.sizes[1]
        if self._count_states() > self._states:
            growth += StandingMemory(self._model, self._optimizers()).bytes_left()
        return growth
