"""A model of torch's CUDA caching allocator, with its default settings.

It hands out whole cached blocks when the rest would be small, so it counts more than was asked for.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict

_MIB = 1 << 20
GRANULE = 512
_LARGEST_SMALL = _MIB  # small and large requests have a pool each, on each stream
_SMALL_SEGMENT, _MEDIUM_SEGMENT, _LARGEST_MEDIUM = 2 * _MIB, 20 * _MIB, 10 * _MIB

Pool = list[tuple[int, int, "Block"]]  # cached blocks, by size and then by address


class OutOfMemory(Exception):
    """A new segment would pass the allocator's limit."""


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Block:
    """A part of one segment, in use or cached."""

    __slots__ = ("address", "after", "before", "in_use", "pool", "size")

    def __init__(self, size: int, address: int, pool: Pool) -> None:
        self.size, self.address, self.pool, self.in_use = size, address, pool, False
        self.before: Block | None = None
        self.after: Block | None = None


class CachingAllocator:
    """The allocator. At its limit, it gives unused segments back and tries again."""

    def __init__(self, limit: float = math.inf) -> None:
        self.allocated = self.reserved = self.most_reserved = self.retries = 0
        self._limit, self._next_address = limit, 0
        self._pools: defaultdict[int, Pool] = defaultdict(list)

    def allocate(self, size: int, stream: int = 0) -> Block:
        size = -(-size // GRANULE) * GRANULE
        small = size <= _LARGEST_SMALL
        pool = self._pools[2 * stream + small]
        best = bisect_left(pool, (size,))
        block = pool.pop(best)[2] if best < len(pool) else self._new_segment(size, pool)
        remainder = block.size - size
        if remainder > (0 if small else _LARGEST_SMALL):
            rest = Block(remainder, block.address + size, pool)
            rest.before, rest.after = block, block.after
            if block.after is not None:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(pool, (remainder, rest.address, rest))
        block.in_use = True
        self.allocated += block.size
        return block

    def _new_segment(self, wanted: int, pool: Pool) -> Block:
        large = _MEDIUM_SEGMENT if wanted < _LARGEST_MEDIUM else round_up(wanted, 2 * _MIB)
        size = _SMALL_SEGMENT if wanted <= _LARGEST_SMALL else large
        if self.reserved + size > self._limit:
            self._release()
            if self.reserved + size > self._limit:
                raise OutOfMemory
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        self._next_address += size
        return Block(size, self._next_address - size, pool)

    def _release(self) -> None:
        self.retries += 1
        for pool in self._pools.values():
            self.reserved -= sum(size for size, _, c in pool if not (c.before or c.after))
            pool[:] = [cached for cached in pool if cached[2].before or cached[2].after]

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        block.in_use, pool, before, after = False, block.pool, block.before, block.after
        if before is not None and not before.in_use:
            del pool[bisect_left(pool, (before.size, before.address))]
            block = _joined(before, block)
        if after is not None and not after.in_use:
            del pool[bisect_left(pool, (after.size, after.address))]
            block = _joined(block, after)
        insort(pool, (block.size, block.address, block))


def _joined(first: Block, second: Block) -> Block:
    first.size, first.after = first.size + second.size, second.after
    if second.after is not None:
        second.after.before = first
    return first
