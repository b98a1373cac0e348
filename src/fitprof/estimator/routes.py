"""Ways to get an estimate from a step: on shapes, on real values, and at another batch size."""

import math
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fitprof.estimator.result import Estimate, with_rerun
from fitprof.estimator.sandbox import FAILED_IN, Resize
from fitprof.estimator.shadow import Obstacle
from fitprof.estimator.trial import Trial, tensors_in
from fitprof.record.parts import StepCost

_MODELS_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)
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
                trial.run(self.prepare(trial), self.inputs, resize, others)
                return trial.result()
        except BaseException as error:
            where = vars(error).pop(FAILED_IN, None)
            if where and isinstance(error, _MODELS_ERRORS) and not isinstance(error, Obstacle):
                error.args = (f"{error}\nIn module {where}",)
            cause: BaseException | None = error
            while cause is not None:  # their frames hold shadows
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise
        finally:
            trial.close()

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

        def resize_no_mask(tensor: Tensor) -> Tensor:
            return tensor if tensor.shape == (given, given) else resize(tensor)

        # The loss may hold labels of its own, and a square mask may be as long as the batch.
        for way, others in ((resize, False), (resize, True), (resize_no_mask, False)):
            with suppress(*_MODELS_ERRORS):
                return self._run(compute, way, others).peak_bytes or 0
        return self._run(compute, resize_no_mask, others=True).peak_bytes or 0
