"""The memory that a trace of the CPU does not show."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from fitprof.private import torch_api


class StandingMemory:
    """The CPU tensors that live through a whole trace, and so appear in none of its events."""

    def __init__(self, model: torch.nn.Module, optimizers: Iterable[Any]) -> None:
        tensors: list[Any] = [*model.parameters(), *model.buffers()]
        tensors += [weight.grad for weight in model.parameters()]
        for optimizer in optimizers:
            tensors += torch_api.tree_leaves(list(getattr(optimizer, "state", {}).values()))
        plain = (t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter))
        storages = (t.untyped_storage() for t in plain if t.is_cpu and t.layout == torch.strided)
        self._alive = weakref.WeakSet(storages)

    def bytes_left(self) -> int:
        return sum(storage.nbytes() for storage in self._alive)
