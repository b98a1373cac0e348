"""Advice from the model's failed call, whose arguments the traceback has. It runs in a child."""

import time
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch

from fitprof.analysis.findings.options import option
from fitprof.collect.run import RunInfo
from fitprof.estimator.devices import gpu_table
from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.isolation.child import ChildFailed, NoChild
from fitprof.estimator.planning.model_step import model_step
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.remedies import Remedies
from fitprof.estimator.planning.setting import Setting, usual
from fitprof.estimator.routes import MODELS_ERRORS
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.private import torch_api

_FAILURES = (Obstacle, NoChild, ChildFailed, StopIteration, *MODELS_ERRORS)
_FOR_THE_MODEL = 0.7  # of the room; the loss and the metrics come after its call


class _WithoutGradients(torch.nn.Module):
    """A module as validation calls it."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            self.module(*args, **kwargs)


class ModelCall:
    """Its methods give None if the call cannot be replayed."""

    def __init__(self, run: RunInfo, frames: list[FrameType], timeout_s: float) -> None:
        own = set(map(id, run.model.modules()))
        calls = filter(None, map(torch_api.module_call, frames))
        self._call = next((each for each in calls if id(each[0]) in own), None)
        self._run, self._gpu, self._timeout_s = run, Gpu.of(run.device), timeout_s

    def first_step(self, limit: int) -> str | None:
        """For a loop that has no estimate. `limit` is for the whole step."""
        run, setup, optimizers = self._run, self._run.setup, self._run.optimizers()
        if self._call is None or self._call[0] is not run.model or len(optimizers) > 1:
            return None
        strategy, batches = "ddp" if run.ddp else None, setup.accumulate_grad_batches or 1
        setting = usual(strategy, setup.world_size, setup.precision or "32-true", False, batches)
        with suppress(*_FAILURES):
            remedies = self._remedies(
                run.model, _loss, next(iter(optimizers), None), setting, limit
            )
            if change := remedies.cheapest(partial(option, setup)):
                return f"Use {change}. By a replay of the model's call, the step then fits."
        return None

    def validation(self, room: int) -> str | None:
        """`room` is what the pass may take besides the weights."""
        if self._call is None:
            return None
        module = self._call[0]
        weights = sum(each.nbytes for each in (*module.parameters(), *module.buffers()))
        setting = usual(None, 1, self._run.setup.precision or "32-true", False, 1)
        with suppress(*_FAILURES):
            limit = weights + int(_FOR_THE_MODEL * room)
            remedies = self._remedies(_WithoutGradients(module), None, None, setting, limit)
            given = next(t for t in tensors_in(self._call[1:]) if t.dim()).shape[0]
            if 0 < (most := remedies.largest_batch()) < given:
                return (
                    f"Use a validation batch of {most}. By a replay of the model's call, it fits."
                )
        return None

    def _remedies(
        self, model: Any, loss: Any, optimizer: Any, setting: Setting, limit: int
    ) -> Remedies:
        if self._call is None or self._gpu is None or self._run.setup.sharded:
            raise Obstacle("the call cannot run alone")
        step = model_step(model, self._call[1:], loss, optimizer)
        step.device = self._run.device
        planner = Planner(step, may_copy=False)
        planner.deadline = time.monotonic() + self._timeout_s
        return Remedies(planner, setting, self._gpu, gpu_table.of_device(self._gpu.name), limit)


def _loss(output: Any) -> torch.Tensor:
    """The model's own, or else one that takes as much memory as cross entropy does."""
    tensors = [
        t for t in torch_api.tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad
    ]
    own = [tensor for tensor in tensors if not tensor.dim()]
    return torch.stack(own or [t.float().log_softmax(-1).square().sum() for t in tensors]).sum()
