"""Which memory is alive when."""

from collections import Counter
from typing import Any

import torch

PARAMETERS, BUFFERS, INPUTS = "parameters", "buffers", "inputs"
ACTIVATIONS, GRADIENTS = "activations", "gradients"
OPTIMIZER_STATE, TEMPORARIES = "optimizer state", "temporaries"
_ORDER = (PARAMETERS, BUFFERS, INPUTS, ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, TEMPORARIES)
_CUDA_BLOCK = 512  # the caching allocator rounds every request up to this


class Entry:
    """One allocation. What it is for may become known only later."""

    __slots__ = ("born", "died", "kind", "origin", "size")

    def __init__(self, size: int, kind: str, born: int) -> None:
        self.size, self.kind, self.born = size, kind, born
        self.died: int | None = None
        self.origin: Any = None  # the module call and the operator that made it


class Ledger:
    """Counts the memory of one kind of device."""

    def __init__(self, device: torch.device) -> None:
        self.entries: list[Entry] = []
        self.peak = 0
        self.blocks = 0  # that are alive
        self._device_type = device.type
        self._granule = _CUDA_BLOCK if device.type == "cuda" else 1
        self._alive = self._clock = self._peak_at = self._peak_scratch = 0

    def allocate(self, size: int, device: torch.device, kind: str) -> Entry:
        size = -(-size // self._granule) * self._granule if device.type == self._device_type else 0
        self._clock += 1
        # What was there before the step was there all along, whenever it is first used.
        found_late = kind != TEMPORARIES
        entry = Entry(size, kind, 0 if found_late else self._clock)
        self.entries.append(entry)
        self._alive += size
        self.blocks += 1
        self.peak += size * found_late
        return entry

    def free(self, entry: Entry) -> None:
        self._clock += 1
        entry.died = self._clock
        self._alive -= entry.size
        self.blocks -= 1

    def check_peak(self, scratch: int = 0) -> None:
        if self._alive + scratch > self.peak:
            self.peak, self._peak_at, self._peak_scratch = (
                self._alive + scratch,
                self._clock,
                scratch,
            )

    def peak_parts(self) -> dict[str, int]:
        parts = Counter({TEMPORARIES: self._peak_scratch})
        for entry in self.entries:
            if entry.born <= self._peak_at and (entry.died is None or entry.died > self._peak_at):
                parts[entry.kind] += entry.size
        return {kind: parts[kind] for kind in _ORDER if parts[kind]}
