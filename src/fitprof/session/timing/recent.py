"""The latest clean steps one by one, by which ranks are compared with each other."""

from collections import deque

from fitprof.collect.steps.slots import BACKWARD, FORWARD, GRADIENT_WAIT, LOADER
from fitprof.collect.steps.step import Step
from fitprof.record.job import RankStep
from fitprof.record.parts import LOGGING, REDUCING

_MOST_IN_ALL, _MOST, _LEAST = 1 << 16, 1024, 64  # rank 0 receives those of every rank


class RecentSteps:
    """Keeps none in a run of one rank."""

    def __init__(self, world_size: int) -> None:
        most = max(_LEAST, min(_MOST, _MOST_IN_ALL // world_size)) if world_size > 1 else 0
        self._steps: deque[Step] = deque(maxlen=most)
        self.extend = self._steps.extend

    def result(self) -> list[RankStep]:
        return [_times(step) for step in self._steps if step.clean and step.spent]


def _times(step: Step) -> RankStep:
    def ms(*slots: str) -> float:
        return sum(step.spent.get(slot, 0.0) for slot in slots) / 1e6

    total_ms = ms(*step.spent)
    own_ms = total_ms - ms(GRADIENT_WAIT, LOGGING, REDUCING)
    times = (total_ms, own_ms, own_ms - ms(FORWARD, BACKWARD), ms(LOADER), step.garbage_ns / 1e6)
    total_ms, own_ms, outside_ms, loader_ms, garbage_ms = (round(each, 3) for each in times)
    elements = step.batch.sizes[1] if step.batch else 0
    return RankStep(
        step.index, step.updates, total_ms, own_ms, outside_ms, loader_ms, garbage_ms, elements
    )
