"""The user's optimizer, made over for shadows."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from fitprof.estimator.ledger import OPTIMIZER_STATE
from fitprof.estimator.sandbox import Sandbox
from fitprof.private import torch_api


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def clone(optimizer: Optimizer, sandbox: Sandbox, memo: dict[int, Any] | None = None) -> Optimizer:
    """Copies every attribute. A plain copy drops a subclass's own, and keeps the real weights."""
    memo = {} if memo is None else memo
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    for group in optimizer.param_groups:
        memo.update({id(weight): sandbox.adopt(weight) for weight in group["params"]})
    for leaf in torch_api.tree_leaves(list(optimizer.state.values())):
        if isinstance(leaf, torch.Tensor):
            memo[id(leaf)] = sandbox.adopt(leaf, OPTIMIZER_STATE)
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer) and id(value) not in memo:
            clone(value, sandbox, memo)
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            vars(twin)[name] = OrderedDict()
        elif not hasattr(type(optimizer), name):  # a scheduler wraps `step`, bound to the original
            vars(twin)[name] = copy.deepcopy(value, memo)
    return follow_device(twin)


def idle(optimizer: Any, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Optimizer:
    """One that holds the same groups and never changes a weight."""
    groups = [
        {**group, "params": [stand_in(weight) for weight in group["params"]]}
        for group in optimizer.param_groups
    ]
    return _Idle(groups, {})


class _Idle(Optimizer):
    def step(self, closure: Any = None) -> Any:
        return closure() if closure else None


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
