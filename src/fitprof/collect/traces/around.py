"""The compute of the clean steps before a run's first trace on a GPU, and after it."""

from fitprof.analysis.derive.measurements import AroundTrace
from fitprof.analysis.derive.traces import comparable
from fitprof.collect.steps.slots import BACKWARD, FORWARD, OPTIMIZER
from fitprof.collect.steps.step import Step

_MOST_STEPS, _MOST_KINDS = 40, 64


class StepsAroundTrace:
    """Keeps like steps together, and leaves out the loader, whose first batches lie ready."""

    def __init__(self) -> None:
        self.full = self._traced = False
        self._kinds: dict[object, AroundTrace] = {}

    def add(self, step: Step) -> None:
        self._traced |= step.window is not None
        kind = (step.batch and step.batch.layout, step.updates)
        has_room = not self._traced and len(self._kinds) < _MOST_KINDS
        if step.clean and not self.full and (kind in self._kinds or has_room):
            times = self._kinds.setdefault(kind, AroundTrace([], []))[self._traced]
            times.append(sum(step.spent.get(p, 0.0) for p in (FORWARD, BACKWARD, OPTIMIZER)) / 1e6)
            del times[:-_MOST_STEPS]
            if self._traced and len(times) == _MOST_STEPS:
                self.full = comparable(list(self._kinds.values())) is not None

    def result(self) -> list[AroundTrace] | None:
        """None before any trace."""
        kinds = [AroundTrace([*before], [*after]) for before, after in self._kinds.values()]
        return kinds if self._traced else None
