"""Advice for a first forward pass that ran out of memory, in a loop that has no estimate."""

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
from fitprof.estimator.planning.api import model_step
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.remedies import Remedies
from fitprof.estimator.planning.setting import usual
from fitprof.estimator.routes import MODELS_ERRORS
from fitprof.private import torch_api


def advice(run: RunInfo, frames: list[FrameType], limit: int, timeout_s: float) -> str | None:
    """The traceback has the model's arguments, so its call can run on shapes in a child."""
    calls = (torch_api.module_call(frame) for frame in frames)
    call = next((each for each in calls if each and each[0] is run.model), None)
    gpu, setup, optimizers = Gpu.of(run.device), run.setup, run.optimizers()
    if call is None or gpu is None or setup.sharded or len(optimizers) > 1:
        return None
    strategy, batches = "ddp" if run.ddp else None, setup.accumulate_grad_batches or 1
    setting = usual(strategy, setup.world_size, setup.precision or "32-true", False, batches)
    with suppress(Obstacle, NoChild, ChildFailed, *MODELS_ERRORS):
        step = model_step(run.model, call[1:], _loss, next(iter(optimizers), None))
        step.device = run.device
        planner = Planner(step, may_copy=False)
        planner.deadline = time.monotonic() + timeout_s
        remedies = Remedies(planner, setting, gpu, gpu_table.of_device(gpu.name), limit)
        if change := remedies.cheapest(partial(option, setup)):
            return f"Use {change}. By a replay of the model's call, the step then fits."
    return None


def _loss(output: Any) -> torch.Tensor:
    """The model's own, or else one that takes as much memory as cross entropy does."""
    tensors = [
        t for t in torch_api.tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad
    ]
    own = [tensor for tensor in tensors if not tensor.dim()]
    return torch.stack(own or [t.float().log_softmax(-1).square().sum() for t in tensors]).sum()
