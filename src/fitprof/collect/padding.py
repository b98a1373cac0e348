"""The share of a batch's positions that are padding."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.padding_free import is_padding_free
from fitprof.collect.steps.step import Step

_MOST_MASKS = 32


class PaddingCollector(Collector):
    """Counts the zeros in `attention_mask`, after steps that are not clean anyway."""

    part, kind = "measuring padding", "steps"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._clock, self._mask = context.clock, None
        self._counting: deque[tuple[torch.Tensor, int, Any]] = deque()
        self._padding_free = False
        self._masks = self._positions = self._real = self._up_to_longest = 0

    def batch_arrives(self, batch: Any) -> None:
        if isinstance(batch, list | tuple) and batch:
            batch = batch[0]
        self._padding_free |= is_padding_free(batch)
        wanted = self._masks < _MOST_MASKS and isinstance(batch, Mapping)
        mask = batch["attention_mask"] if wanted and "attention_mask" in batch else None
        plain = type(mask) is torch.Tensor and mask.dim() == 2 and not mask.is_nested
        self._mask = mask if plain and (mask.is_cpu or self._clock) else None  # type: ignore[union-attr]

    def step_ends(self, step: Step) -> None:
        mask: Any = self._mask
        self._mask = None
        if mask is not None and not (step.clean or step.window or step.cut_short):
            used = mask != 0
            counts = torch.stack((used.sum(), used.any(0).sum() * len(mask)))
            real = counts.to("cpu", non_blocking=True)  # no wait for the device
            mark = self._clock.mark() if self._clock and not mask.is_cpu else None
            self._counting.append((real, mask.numel(), mark))
            self._masks += 1

    def steps_timed(self, steps: list[Step]) -> None:
        while self._counting:
            real, positions, mark = self._counting[0]
            if mark is not None and self._clock and not self._clock.reached(mark):
                return
            self._counting.popleft()
            self._real, self._positions = self._real + int(real[0]), self._positions + positions
            self._up_to_longest += int(real[1])

    def detach(self) -> None:
        self._counting.clear()

    def result(self) -> Measurements:
        if not self._real:
            return Measurements(padding=0.0 if self._padding_free else None)
        needless = 1 - self._up_to_longest / self._positions
        return Measurements(padding=1 - self._real / self._positions, needless_padding=needless)
