"""A steady step's peak, from the counters of a device's allocator. They are read, never reset.

A peak counter tells of a stretch of the run only if it changes in that stretch.
"""

from collections import defaultdict
from typing import Any

import torch

from fitprof.analysis.derive.measurements import AllocatorPeaks
from fitprof.analysis.derive.memory import SAME_PEAK
from fitprof.private import torch_api
from fitprof.record.parts import WARMUP_STEPS

BEFORE, WARMUP, STEADY, VALIDATION = "before", "warm-up", "steady", "validation"


class AllocatorCounters:
    """Gives each change of the counters to the `stretch` of the run in which it is seen."""

    def __init__(self, device: torch.device) -> None:
        self.stretch = BEFORE
        self._peaks: defaultdict[str, int] = defaultdict(int)
        self._most_reserved = self._reserved = 0
        self._device, self._module = device, getattr(torch, device.type)
        self._counters, self._freed, self._graphs = (0, 0), 0, torch_api.compiled_graphs()
        self._freed_at_begin = 0
        self._freed_by_step: dict[int, int] = {}
        self._total_bytes: int = self._module.get_device_properties(device).total_memory

    def read(self) -> int:
        """Returns the bytes that are allocated now."""
        stats: Any = self._module.memory_stats_as_nested_dict(self._device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        graphs, self._graphs = self._graphs, torch_api.compiled_graphs()
        stretch = WARMUP if self.stretch is STEADY and graphs != self._graphs else self.stretch
        before, self._counters = self._counters, (allocated["peak"], reserved["peak"])
        if allocated["peak"] != before[0]:
            self._peaks[stretch] = max(self._peaks[stretch], allocated["peak"])
        if stretch in (STEADY, VALIDATION):
            changed = reserved["peak"] != before[1]
            most = reserved["peak" if changed else "current"]
            self._most_reserved = max(self._most_reserved, most)
        self._freed, self._reserved = allocated["freed"], reserved["current"]
        return int(allocated["current"])

    def change_to(self, stretch: str) -> str:
        """Returns the stretch that ends."""
        self.read()
        ended, self.stretch = self.stretch, stretch
        return ended

    def step_begins(self, index: int) -> None:
        self.change_to(WARMUP if index < WARMUP_STEPS else STEADY)
        self._freed_at_begin = self._freed

    def step_ends(self, index: int, model: torch.nn.Module) -> None:
        self.read()
        freed = self._freed - self._freed_at_begin
        if not index:  # a later step frees the gradients of the one before
            gradients = (weight.grad for weight in model.parameters())
            freed += sum(g.nbytes for g in gradients if type(g) is torch.Tensor and not g.is_sparse)
        self._freed_by_step[index] = freed

    def result(self, may_autotune: bool) -> AllocatorPeaks:
        return AllocatorPeaks(
            steady=self._peaks[STEADY],
            warmup=self._peaks[WARMUP],
            validation=self._peaks[VALIDATION],
            warmup_was_steady=self._warmup_was_steady(may_autotune),
            reserved=self._most_reserved or self._reserved or None,
            device_total=self._total_bytes,
        )

    def _warmup_was_steady(self, may_autotune: bool) -> bool:
        """Whether the first steps took no memory for a moment that the later ones do not take."""
        first = [freed for index, freed in self._freed_by_step.items() if index < WARMUP_STEPS]
        later = [freed for index, freed in self._freed_by_step.items() if index >= WARMUP_STEPS]
        if not (first and later):
            return not may_autotune
        return max(first) - max(later) <= SAME_PEAK * self._peaks[WARMUP]
