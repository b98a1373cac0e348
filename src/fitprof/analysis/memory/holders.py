"""Who holds the memory at a history's peak, by line and by kind."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import PurePath

import numpy as np
from msgspec.structs import replace

from fitprof.analysis.memory.history import NEVER, Allocation, History
from fitprof.record import memory
from fitprof.record.memory import Holder, MemoryUse, Shortage

_MOST_HOLDERS, _MOST_POINTS = 60, 300


def at_peak(
    history: History, owner: Callable[[Allocation, str], Holder] | None = None
) -> MemoryUse:
    """`owner` may know better than an allocation's stack and the kind that it suggests."""
    return _at(history, peak_event(history), history.most_reserved_bytes, owner or holder)


def at_failure(history: History) -> MemoryUse | None:
    """At its last one."""
    if (failure := history.failure) is None:
        return None
    use = _at(history, failure.event, failure.reserved_bytes, holder)
    use.shortage = Shortage(
        requested_bytes=failure.size,
        where=failure.origin.where,
        free_bytes=failure.free_bytes,
        fragmented_bytes=max(0, failure.reserved_bytes - use.peak_bytes),
    )
    return use


def _at(
    history: History, event: int, reserved: int, owner: Callable[[Allocation, str], Holder]
) -> MemoryUse:
    kinds, alive = Kinds(history, event), history.alive(event)
    return MemoryUse(
        peak_bytes=sum(each.size for each in alive),
        reserved_bytes=reserved,
        holders=summed(owner(each, kinds.of(each)) for each in alive),
        course=course(history),
    )


def peak_event(history: History) -> int:
    return int(_totals(history).argmax()) - 1


class Kinds:
    """The allocations' kinds at one event, as far as their stacks and lifetimes tell."""

    def __init__(self, history: History, event: int) -> None:
        passes = (memory.ACTIVATIONS, memory.GRADIENTS, memory.OPTIMIZER_STATE)
        made = [a for a in history.allocations if a.born >= 0 and a.origin.kind in passes]
        made = [each for each in made if not each.origin.recomputed]
        # A step ends where a forward pass follows a backward pass or an update.
        ends = [a.born for a, b in pairwise(made) if a.origin.kind != b.origin.kind == passes[0]]
        self._ends, self._first = ends, made[0].born if made else NEVER
        self._step = bisect_right(ends, event - 1)

    def of(self, allocation: Allocation) -> str:
        kind, step = allocation.origin.kind, bisect_right(self._ends, allocation.born - 1)
        if kind is None:
            return memory.OLDER if allocation.born < 0 else memory.OTHER
        if kind == memory.OPTIMIZER_STATE:
            lasts = (
                allocation.freed == NEVER or bisect_right(self._ends, allocation.freed) > step + 1
            )
            return kind if lasts else memory.TEMPORARIES
        of_a_step = kind in (memory.ACTIVATIONS, memory.OTHER) and allocation.born >= self._first
        return memory.KEPT if of_a_step and step < self._step else kind


def holder(allocation: Allocation, kind: str) -> Holder:
    _, where, function, library, _ = allocation.origin
    return Holder(kind=kind, bytes=allocation.size, where=where, function=function, library=library)


def summed(holders: Iterable[Holder]) -> list[Holder]:
    """By kind and line, the largest first. The smallest lose their lines."""
    sums: dict[tuple[str, str | None, str | None], Holder] = {}
    libraries: dict[tuple[str, str | None, str | None], Counter[str | None]] = {}
    for each in holders:
        key = each.kind, each.where, each.name
        sums.setdefault(key, replace(each, bytes=0)).bytes += each.bytes
        libraries.setdefault(key, Counter())[each.library] += each.bytes
    for key, each in sums.items():
        each.library = libraries[key].most_common(1)[0][0]
    found = sorted((each for each in sums.values() if each.bytes), key=lambda each: -each.bytes)
    rest = Counter[str]()
    for each in found[_MOST_HOLDERS:]:
        rest[each.kind] += each.bytes
    smaller = (Holder(kind=kind, bytes=size, name="smaller holders") for kind, size in rest.items())
    return sorted([*found[:_MOST_HOLDERS], *smaller], key=lambda each: -each.bytes)


def _totals(history: History) -> np.ndarray:
    """The bytes in use before the first event, and after each."""
    changes = np.zeros(history.events + 2, np.int64)
    sizes = [each.size for each in history.allocations]
    np.add.at(changes, [each.born + 1 for each in history.allocations], sizes)
    ends = [min(each.freed, history.events) + 1 for each in history.allocations]
    np.subtract.at(changes, ends, sizes)
    return np.cumsum(changes[:-1])


def course(history: History) -> list[tuple[int, int, str]]:
    """The lowest and the highest point of each stretch, so that the peak is among them."""
    totals, made = _totals(history), [each for each in history.allocations if each.born >= 0]
    births, stride = [each.born for each in made], -(-len(totals) * 2 // _MOST_POINTS)
    points = set()
    for start in range(0, len(totals), stride):
        stretch = totals[start : start + stride]
        points |= {start + int(stretch.argmin()), start + int(stretch.argmax())}

    def line(point: int) -> str:
        if not (place := bisect_right(births, point - 1)):
            return "at the start"
        last = made[place - 1].origin
        return PurePath(last.where).name if last.where else last.kind or "no line"

    return [(point, int(totals[point]), line(point)) for point in sorted(points)] * bool(made)
