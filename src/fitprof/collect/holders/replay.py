"""Replays a recorded step's allocations with a change, through the model of torch's allocator."""

from dataclasses import dataclass
from typing import NamedTuple

from fitprof.estimator.devices.allocator import Block, CachingAllocator, OutOfMemory

_AT_ONCE = 1e-6
_SPARE = 0.02  # of the memory, for what a replay cannot know


class Demand(NamedTuple):
    """One allocation of a step."""

    size: int
    born: float  # these two order the events
    freed: float
    stream: int
    by_sample: bool  # it shrinks with the batch
    is_gradient: bool = False  # of a weight, which accumulation keeps from batch to batch


@dataclass
class StepReplay:
    """A step's demands, beside the bytes that stand through it."""

    demands: list[Demand]
    standing_bytes: int
    gradient_bytes: int
    whole: bool  # else the demands end with the error

    def peak_bytes(self) -> int:
        """Of the demands alone."""
        now = most = 0
        for _, sign, place in self._events():
            now += sign * self.demands[place].size
            most = max(most, now)
        return most

    def _events(self, accumulates: bool = False) -> list[tuple[float, int, int]]:
        """A gradient that is added to an earlier one is freed at once."""
        found: list[tuple[float, int, int]] = []
        for place, each in enumerate(self.demands):
            freed = each.born + _AT_ONCE if each.is_gradient and accumulates else each.freed
            found += [(each.born, 1, place), (freed, -1, place)]
        return sorted(found)

    def fits(
        self, limit: int, share: float = 1.0, accumulates: bool = False, caching: bool = True
    ) -> bool:
        """With that share of the batch. Twice, as a step finds the last one's cache."""
        room = (1 - _SPARE) * limit - self.standing_bytes - self.gradient_bytes * accumulates
        if not caching:
            return self.peak_bytes() <= room
        allocator, blocks = CachingAllocator(room), dict[int, Block]()
        events = self._events(accumulates)
        try:
            for _, sign, place in events * 2:
                demand = self.demands[place]
                if sign < 0:
                    allocator.free(blocks.pop(place))
                else:
                    size = round(demand.size * (share if demand.by_sample else 1))
                    blocks[place] = allocator.allocate(max(1, size), demand.stream)
        except OutOfMemory:
            return False
        return room >= 0
