"""Ways to get an estimate from a step: on shapes, on real values, and at another batch size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fitprof.estimator.result import Estimate, with_rerun
from fitprof.estimator.sandbox import FAILED_IN, Resize
from fitprof.estimator.shadow import Obstacle
from fitprof.estimator.trial import Trial, tensors_in
from fitprof.record.parts import StepCost

_MOST_REPEATED_INTEGERS = 1 << 22


@dataclass
class Job:
    """`prepare` sets a trial's sandbox up, and returns the step, a function of the inputs."""

    prepare: Callable[[Trial], Callable[[Any], None]]
    inputs: Any
    device: torch.device
    deadline: float = math.inf

    def estimate(self, compute: bool = False) -> Estimate:
        return with_rerun(self._run(compute), lambda size, dim: self._peak(compute, size, dim))

    def _run(self, compute: bool, resize: Resize | None = None, others: bool = False) -> StepCost:
        trial = Trial(self.device, compute, self.deadline)
        try:
            with trial.opened():
                step = self.prepare(trial)
                trial.sandbox.resize = resize if others else None
                trial.run(step, self.inputs, resize)
                return trial.result()
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
            where = vars(error).pop(FAILED_IN, None)
            if where and not isinstance(error, Obstacle):
                error.args = (f"{error}\nIn module {where}",)
            raise

    def _peak(self, compute: bool, size: int, dim: int) -> int:
        batches = (tensor.shape[dim] for tensor in tensors_in(self.inputs) if tensor.dim() > dim)
        given = next(batches, None)
        if not given:
            raise ValueError(f"no input has a dimension {dim} to take as the batch")

        def resize(tensor: Tensor) -> Tensor:
            along = dim if tensor.dim() > dim else 0
            if not tensor.dim() or tensor.shape[along] != given:
                return tensor
            small = tensor.numel() * size <= _MOST_REPEATED_INTEGERS * given
            keeps_values = compute or (small and not tensor.is_floating_point())
            source = tensor.detach() if keeps_values else tensor.detach().to("meta")
            # In order, so that lengths stay sorted.
            return source.index_select(
                along, torch.arange(size, device=source.device) * given // size
            )

        try:
            peak = self._run(compute, resize).peak_bytes
        except (RuntimeError, ValueError, IndexError):  # the loss may hold labels of its own
            peak = self._run(compute, resize, others=True).peak_bytes
        assert peak is not None
        return peak
