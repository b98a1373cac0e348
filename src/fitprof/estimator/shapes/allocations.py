"""The log of a run on shapes, from which its tape is made: allocations, frees and other events."""

from collections.abc import Iterable
from typing import Any

import torch

from fitprof.estimator.devices.allocator import GRANULE, round_up
from fitprof.estimator.tape import TEMPORARIES, WORKSPACES, Event


class Entry:
    """One allocation. What it is for may become known only later."""

    __slots__ = ("alive", "is_sum", "kind", "origin", "requested", "size")

    def __init__(self, requested: int, size: int, kind: str) -> None:
        self.requested, self.size, self.kind, self.alive = requested, size, kind, True
        self.origin: Any = None  # the module call and the operator that made it
        self.is_sum = False  # of two gradients, which autograd may add in place: not into a view


class AllocationLog:
    """Records the allocations on one type of device. Those elsewhere have the size 0."""

    def __init__(self, device: torch.device) -> None:
        self.entries: list[Entry] = []
        self.standing: list[Entry] = []
        self._device_type = device.type
        self._granule = GRANULE if device.type == "cuda" else 1
        # An entry stands here once when it is allocated, and again when it is freed.
        self._events: list[Entry | tuple[int, int]] = []

    def allocate(self, size: int, device: torch.device, kind: str) -> Entry:
        here = device.type == self._device_type
        entry = Entry(size, round_up(size, self._granule) * here, kind)
        self.entries.append(entry)
        if entry.size:
            # What was there before the step was there all along, whenever it is first used.
            (self._events if kind in (TEMPORARIES, WORKSPACES) else self.standing).append(entry)
        return entry

    def free(self, entry: Entry) -> None:
        entry.alive = False
        if entry.size:
            self._events.append(entry)

    def scratch(self, size: int, origin: Any) -> None:
        """A kernel's own memory. A size of 0 is kept, so that all batch sizes have one sequence."""
        entry = Entry(size, round_up(size, self._granule), TEMPORARIES)
        entry.origin = origin
        self._events += entry, entry

    def mark(self, event: Event, number: int = 0) -> None:
        self._events.append((event, number))

    def numbered(self) -> tuple[list[tuple[int, int]], dict[Entry, int], list[Entry]]:
        """The tape's events, each entry's slot, and the last entry in each slot."""
        log, entries = list(self._events), list(self.standing)
        slots = {entry: slot for slot, entry in enumerate(entries)}
        events: list[tuple[int, int]] = []
        for position, event in enumerate(log):
            if isinstance(event, tuple):
                events.append(event)
            elif event in slots:
                if entries[slots[event]] is event:  # else a sum has taken its place
                    events.append((Event.FREE, slots[event]))
            elif event.is_sum and (
                into := _summand(event, log[position + 2 : position + 5], slots)
            ):
                slots[event] = slots[into]
                entries[slots[event]] = event
            else:
                slots[event] = len(entries)
                entries.append(event)
                events.append((Event.ALLOCATE, slots[event]))
        return events, slots, entries


def _summand(total: Entry, after_call: Iterable[Any], slots: dict[Entry, int]) -> Entry | None:
    """Outside a dispatch mode, autograd adds in place into a summand that nothing else holds.

    Here that summand is freed right after the call.
    """
    for event in after_call:
        if not isinstance(event, Entry) or event not in slots:
            return None
        if event.size == total.size:
            return event
    return None
