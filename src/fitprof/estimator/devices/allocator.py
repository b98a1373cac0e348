"""torch's CUDA caching allocator, with its default settings.

It hands out whole cached blocks when the rest would be small, so it counts more than was asked for.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

_MIB = 1 << 20
GRANULE = 512
_LARGEST_SMALL = _MIB  # small and large requests have a pool each
_SMALL_SEGMENT, _MEDIUM_SEGMENT, _LARGEST_MEDIUM = 2 * _MIB, 20 * _MIB, 10 * _MIB


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(eq=False, slots=True)
class Chunk:
    """A stretch of one segment, in use or cached."""

    size: int
    address: int
    small: bool
    in_use: bool = False
    before: "Chunk | None" = None
    after: "Chunk | None" = None


def _order(chunk: Chunk) -> tuple[int, int]:
    return chunk.size, chunk.address


class CachingAllocator:
    """A model of the allocator, which counts allocated and reserved bytes."""

    def __init__(self) -> None:
        self.allocated = self.reserved = 0
        self._cached: dict[bool, list[Chunk]] = {True: [], False: []}

    def allocate(self, size: int) -> Chunk:
        size = round_up(size, GRANULE)
        small = size <= _LARGEST_SMALL
        pool = self._cached[small]
        best = bisect_left(pool, (size, 0), key=_order)
        chunk = pool.pop(best) if best < len(pool) else self._new_segment(size, small)
        spare = chunk.size - size
        if spare > (0 if small else _LARGEST_SMALL):
            rest = Chunk(spare, chunk.address + size, small, before=chunk, after=chunk.after)
            if chunk.after is not None:
                chunk.after.before = rest
            chunk.size, chunk.after = size, rest
            insort(pool, rest, key=_order)
        chunk.in_use = True
        self.allocated += chunk.size
        return chunk

    def _new_segment(self, size: int, small: bool) -> Chunk:
        medium = _MEDIUM_SEGMENT if size < _LARGEST_MEDIUM else round_up(size, 2 * _MIB)
        chunk = Chunk(_SMALL_SEGMENT if small else medium, self.reserved, small)
        self.reserved += chunk.size
        return chunk

    def free(self, chunk: Chunk) -> None:
        self.allocated -= chunk.size
        chunk.in_use, pool = False, self._cached[chunk.small]
        for neighbour in (chunk.before, chunk.after):
            if neighbour is not None and not neighbour.in_use:
                del pool[bisect_left(pool, _order(neighbour), key=_order)]
                chunk = _joined(*sorted((chunk, neighbour), key=lambda part: part.address))
        insort(pool, chunk, key=_order)


def _joined(first: Chunk, second: Chunk) -> Chunk:
    first.size, first.after = first.size + second.size, second.after
    if second.after is not None:
        second.after.before = first
    return first
