"""Finds the rare steps in which a loop of the user's own validates, samples or saves.

Which short trial meets one is chance. So they are taken out of its time, and tune adds their mean
cost to every trial alike.
"""

import gc
import time
from statistics import median
from typing import Any

import torch

_LEAST_S = 0.5
_TIMES_THE_USUAL = 20
_LEAST_UPDATES = 5


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


class Pauses:
    """Of one turn. It times whole updates, without their waits for the loader."""

    def __init__(self, accumulation: int, device: torch.device) -> None:
        self._accumulation, self._device = accumulation, device
        self._updates: list[float] = []
        self._events: list[Any] = []
        self._began = self._update_s = self.total_s = 0.0
        self._batches = self._collections = 0
        self._explained = False

    def batch_begins(self) -> None:
        self._collections, self._began = _full_collections(), time.perf_counter()
        self._explained |= not self._device_keeps_up()

    def _device_keeps_up(self) -> bool:
        """Else a long step may be the host's wait for many earlier ones."""
        if self._device.type != "cuda":
            return self._device.type == "cpu"
        self._events = [*self._events[-2:], torch.cuda.current_stream(self._device).record_event()]
        return bool(self._events[0].query())

    def batch_ends(self) -> float:
        """Returns the length of a pause that has just ended, or 0."""
        self._update_s += time.perf_counter() - self._began
        self._explained |= _full_collections() != self._collections  # which tune can remove
        self._batches += 1
        if self._batches % self._accumulation:
            return 0.0
        took_s, explained = self._update_s, self._explained
        self._update_s, self._explained = 0.0, False
        if took_s > _LEAST_S and len(self._updates) >= _LEAST_UPDATES and not explained:
            usual_s = median(self._updates)
            if took_s > _TIMES_THE_USUAL * usual_s:
                self.total_s += took_s - usual_s
                return took_s - usual_s
        self._updates.append(took_s)
        return 0.0
