"""Adapts the user's optimizer to fake tensors. It is the child's own, or a copy."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from fitprof.estimator.shapes.sandbox import Sandbox
from fitprof.estimator.tape import OPTIMIZER_STATE
from fitprof.private import torch_api

_LEAST_PAGED = 100_000  # elements


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def adopt(optimizer: Optimizer, sandbox: Sandbox) -> Optimizer:
    """Puts fake tensors in place of its weights and its state, and takes its hooks off."""
    as_state = partial(sandbox.adopt, kind=OPTIMIZER_STATE)
    for group in optimizer.param_groups:
        group["params"] = [sandbox.adopt(weight) for weight in group["params"]]
    for key in list(optimizer.state):
        state = torch_api.tree_map_only(torch.Tensor, as_state, optimizer.state.pop(key))
        optimizer.state[sandbox.adopt(key) if isinstance(key, torch.Tensor) else key] = state
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks") and isinstance(value, dict):
            value.clear()
        elif isinstance(value, Optimizer) and optimizer not in _optimizers_in(value):
            adopt(value, sandbox)
    return follow_device(optimizer)


def _optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


def idle(optimizer: Any, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Optimizer:
    """One that holds the same groups and never changes a weight."""
    groups = [
        {**group, "params": [stand_in(weight) for weight in group["params"]]}
        for group in optimizer.param_groups
    ]
    return _Idle(groups, {})


class _Idle(Optimizer):
    """An optimizer that changes no weight."""

    def step(self, closure: Any = None) -> Any:
        return closure() if closure else None


def page_out(optimizer: Any, paged: list[int]) -> None:
    """bitsandbytes keeps a paged optimizer's larger state in managed memory. `paged` gets sizes."""

    def state_for(weight: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if weight.numel() < _LEAST_PAGED:
            return torch.zeros_like(weight, dtype=dtype)
        paged.append(weight.numel() * dtype.itemsize)
        return weight.new_zeros((), dtype=dtype).expand(weight.shape)

    if getattr(optimizer, "is_paged", False):
        vars(optimizer)["get_state_buffer"] = state_for


def follow_device(optimizer: Optimizer) -> Optimizer:
    """On CUDA, torch defaults to its foreach kernels, but only for plain tensors."""
    for group in optimizer.param_groups:
        undecided = group.get("foreach", False) is None and not group.get("fused")
        if (
            undecided
            and not group.get("differentiable")
            and all(p.is_cuda for p in group["params"])
        ):
            group["foreach"] = True
    return optimizer
