"""The memory replay: runs a sequence of allocations, and finds its peak and what makes that up.

An estimate replays its tape as it was recorded. A plan replays it with a strategy's additions.
"""

import math
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from fitprof.estimator.devices.allocator import Block, CachingAllocator, OutOfMemory
from fitprof.estimator.tape import KINDS, ROUNDING, Event, Tape


class Allocations:
    """What an allocator is asked for, in order. Memory is named by slots, the tape's first."""

    def __init__(self, tape: Tape) -> None:
        self.actions: list[int] = []  # a slot is allocated, or its complement `~slot` is freed
        self.kinds = list(tape.kinds)
        self.streams = [0] * len(tape.sizes)


class Usage(NamedTuple):
    """The result of a replay."""

    totals: list[int]  # the allocated bytes after each action
    peak_bytes: int
    reserved_bytes: int
    retries: int  # how often the allocator had to empty its cache


def as_recorded(tape: Tape) -> Allocations:
    allocations = Allocations(tape)
    allocations.actions = tape.standing + [
        slot if event == Event.ALLOCATE else ~slot
        for event, slot in tape.events
        if event in (Event.ALLOCATE, Event.FREE)
    ]
    return allocations


def replay(
    allocations: Allocations, sizes: list[int], caching: bool, limit: float = math.inf
) -> Usage:
    """With `caching`, through CUDA's caching allocator. Raises `OutOfMemory` at the limit."""
    totals = list(accumulate(sizes[a] if a >= 0 else -sizes[~a] for a in allocations.actions))
    requested = max(totals, default=0)
    if requested > limit:
        raise OutOfMemory
    if not caching:
        return Usage(totals, requested, requested, 0)
    allocator, streams, totals = CachingAllocator(limit), allocations.streams, []
    blocks: list[Block | None] = [None] * len(sizes)
    for action in allocations.actions:
        if action < 0:
            if (block := blocks[~action]) is not None:
                allocator.free(block)
        elif sizes[action]:
            blocks[action] = allocator.allocate(sizes[action], streams[action])
        totals.append(allocator.allocated)
    return Usage(totals, max(totals, default=0), allocator.most_reserved, allocator.retries)


def alive_at_peak(allocations: Allocations, usage: Usage) -> set[int]:
    alive: set[int] = set()
    if usage.totals:
        for action in allocations.actions[: usage.totals.index(usage.peak_bytes) + 1]:
            alive ^= {max(action, ~action)}
    return alive


def peak_parts(allocations: Allocations, sizes: list[int], usage: Usage) -> dict[str, int]:
    """The bytes of each kind. They add up to the peak, with the allocator's rounding."""
    parts = Counter[str]()
    for slot in alive_at_peak(allocations, usage):
        parts[allocations.kinds[slot]] += sizes[slot]
    parts[ROUNDING] = usage.peak_bytes - parts.total()
    return {kind: parts[kind] for kind in KINDS if parts[kind]}
