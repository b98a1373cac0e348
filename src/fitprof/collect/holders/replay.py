"""Replays a recorded step's allocations with a change, through the model of torch's allocator."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fitprof.analysis.memory.history import NEVER, Allocation
from fitprof.estimator.devices.allocator import Block, CachingAllocator, OutOfMemory
from fitprof.record import memory

_SPARE = 0.02  # of the memory, for what a replay cannot know


class Demand(NamedTuple):
    """One allocation of a step."""

    size: int
    born: int
    freed: int
    stream: int
    by_sample: bool  # it shrinks with the batch
    is_gradient: bool = False  # of a weight, which accumulation keeps from batch to batch


@dataclass
class StepReplay:
    """A step's demands, beside the bytes that stand through it."""

    demands: list[Demand]
    standing_bytes: int
    gradient_bytes: int

    def peak_bytes(self) -> int:
        """Of the demands alone."""
        now = most = 0
        for _, sign, place in self._events(range(len(self.demands))):
            now += sign * self.demands[place].size
            most = max(most, now)
        return most

    def _events(self, places: Iterable[int]) -> list[tuple[int, int, int]]:
        pairs = (((self.demands[n].born, 1, n), (self.demands[n].freed, -1, n)) for n in places)
        return sorted(event for pair in pairs for event in pair)

    def fits(
        self, limit: int, share: float = 1.0, accumulates: bool = False, caching: bool = True
    ) -> bool:
        """With that share of the batch. Twice, as a step finds the last one's cache."""
        room = (1 - _SPARE) * limit - self.standing_bytes - self.gradient_bytes * accumulates
        if not caching:
            return self.peak_bytes() <= room
        allocator, blocks = CachingAllocator(room), dict[int, Block]()
        events = self._events(
            n for n, d in enumerate(self.demands) if not (d.is_gradient and accumulates)
        )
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


def demands(allocations: list[Allocation], weights: list[int], autocast: bool) -> list[Demand]:
    """Of a step's own. What has a weight's size is its gradient, or its copy in 16 bits."""
    copies, found = Counter(size // 2 for size in weights * autocast), []
    sizes = {*weights, *copies}
    for each in (each for each in allocations if each.born >= 0):
        kind, lasts = each.origin.kind, each.freed == NEVER
        if lasts and kind in (memory.OPTIMIZER_STATE, memory.WEIGHTS):
            continue  # it is among the standing bytes
        by_sample = kind not in (memory.OPTIMIZER_STATE, memory.WEIGHTS)
        if kind == memory.GRADIENTS:
            by_sample = not (lasts or each.size in sizes)
        elif by_sample and copies[each.size] > 0:
            copies[each.size], by_sample = copies[each.size] - 1, False
        is_gradient = lasts and kind == memory.GRADIENTS
        found.append(Demand(each.size, each.born, each.freed, each.stream, by_sample, is_gradient))
    return found


def resized(
    whole: list[Demand], recorded: list[Allocation], failed: list[Allocation]
) -> list[Demand]:
    """A whole step's demands at the sizes of one that failed, as far as that one came.

    The two steps' allocations are paired line by line. A size that the failed step did not reach
    grows as much as any did.
    """
    by_line: defaultdict[object, list[int]] = defaultdict(list)
    for each in reversed(failed):
        by_line[each.origin] += [each.size] * (each.born >= 0)
    exact, by_size = {}, dict[int, int]()
    for each in (each for each in recorded if each.born >= 0 and by_line[each.origin]):
        exact[each.born] = size = by_line[each.origin].pop()
        by_size[each.size] = max(size, by_size.get(each.size, 0))
    large = max(by_size.values(), default=0) / 100
    most = max((new / max(1, old) for old, new in by_size.items() if new >= large), default=1.0)
    return [
        d._replace(size=exact.get(d.born) or by_size.get(d.size) or round(most * d.size))
        if d.by_sample
        else d
        for d in whole
    ]
