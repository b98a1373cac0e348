"""Every private name of torch.distributed that fitprof needs. Tests fail when one changes."""

from collections import defaultdict
from itertools import repeat
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn


def default_store() -> Any:
    """The key-value store that the ranks met through."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_sharded(model: torch.nn.Module) -> bool:
    """By FSDP, by a DTensor's layout, or by DeepSpeed's third stage."""
    marks = ("_is_flat_param", "_fsdp_flattened", "_local_tensor", "ds_id")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def tensor_parallel_ranks(model: nn.Module, sharding_ranks: int = 1) -> int:
    """How many ranks hold a weight's parts in the forward pass: its mesh, without FSDP2's."""
    if hasattr(model, "_get_fsdp_state"):
        state: Any = model._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        sharding_ranks = groups[0].mesh_info.mesh.size() if groups[0] else sharding_ranks
    meshes = (getattr(weight, "device_mesh", None) for weight in model.parameters(recurse=False))
    own = (mesh.size() // sharding_ranks for mesh in meshes if mesh is not None)
    return max([1, *own, *(tensor_parallel_ranks(c, sharding_ranks) for c in model.children())])


class Weight(NamedTuple):
    """One weight, whole."""

    elements: int
    itemsize: float  # half a byte in 4 bits
    trains: bool


class WholeWeights:
    """The sizes of a model's weights as they are without sharding."""

    def __init__(self, model: nn.Module) -> None:
        # FSDP keeps a unit's weights in one flat tensor, and a module sees a shard or nothing.
        self._flat: defaultdict[nn.Module, dict[Any, Weight]] = defaultdict(dict)
        for unit in model.modules():
            flat = getattr(vars(unit).get("_handle"), "flat_param", None)
            if flat is not None:
                self._add(flat)

    def _add(self, flat: Any) -> None:
        sizes = {}
        originals = flat._params or repeat(flat)
        for (name, module, _), shape, own in zip(flat._param_infos, flat._shapes, originals):
            weight = Weight(shape.numel(), flat.itemsize, own.requires_grad)
            sizes[module, name] = self._flat[module][module, name] = weight
        for _, module, _, name, first_owner, _ in flat._shared_param_infos:
            self._flat[module][first_owner, name] = sizes[first_owner, name]

    def of(self, module: nn.Module) -> list[Weight]:
        """Its weights, with its children's. Shared ones come once."""
        sizes: dict[Any, Weight] = {}
        for part in module.modules():
            sizes |= self._flat.get(part, {})
            for weight in () if part in self._flat else part.parameters(recurse=False):
                if not (nn.parameter.is_lazy(weight) or hasattr(weight, "_is_flat_param")):
                    sizes[id(weight)] = _whole(weight)
        return list(sizes.values())


def _whole(weight: nn.Parameter) -> Weight:
    if shape := getattr(getattr(weight, "quant_state", None), "shape", None):  # bitsandbytes'
        return Weight(prod(shape), 0.5, weight.requires_grad)
    elements = getattr(weight, "ds_numel", weight.numel())
    return Weight(elements, weight.itemsize, weight.requires_grad)
