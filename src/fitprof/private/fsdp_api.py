"""The private names of FSDP and FSDP2 by which a step is run whole. Tests fail when one changes."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_WRAPPED, _CHECKPOINTED = "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
_FLAT = "_flat_param"


class UnitPolicy(NamedTuple):
    """How one unit is sharded."""

    flat: bool  # by FSDP, not FSDP2
    ranks: int  # among which its weights are divided
    reshards: bool  # after the forward pass
    gathered: torch.dtype | None
    reduced: torch.dtype | None
    offloads: bool


def inside(module: nn.Module) -> nn.Module:
    return dict(module.named_children()).get(_WRAPPED, module)


def _state(module: Any) -> Any:
    return module._get_fsdp_state()


def _policy(module: Any) -> UnitPolicy | None:
    if inside(module) is not module:
        kind, types = module.sharding_strategy.name, module.mixed_precision
        return UnitPolicy(
            True,
            1 if kind == "NO_SHARD" else module.world_size,
            kind not in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2"),
            types.param_dtype,
            types.reduce_dtype,
            module.cpu_offload.offload_params,
        )
    if not hasattr(type(module), "_get_fsdp_state"):
        return None
    state = _state(module)
    groups = vars(state).get("_fsdp_param_groups")  # older versions have one group
    group: Any = state._fsdp_param_group if groups is None else next(iter(groups), None)
    return UnitPolicy(
        False,
        getattr(group.mesh_info, "shard_mesh_size", 1) if group else 0,
        bool(group and group.post_forward_mesh_info),
        state._mp_policy.param_dtype,
        state._mp_policy.reduce_dtype,
        bool(group) and type(group.offload_policy) is not torch.distributed.fsdp.OffloadPolicy,
    )


def units(model: nn.Module) -> dict[nn.Module, UnitPolicy]:
    """The modules that are sharded as units, without their wrappers, the outermost first."""
    policies = ((module, _policy(module)) for module in model.modules())
    return {inside(module): policy for module, policy in policies if policy}


def class_name(module: nn.Module) -> str:
    """The user's own, behind the wrappers of sharding and checkpointing."""
    children = dict(module.named_children())
    if (inner := children.get(_WRAPPED, children.get(_CHECKPOINTED))) is not None:
        return class_name(inner)
    return type(module).__bases__[-1].__name__ if _policy(module) else type(module).__name__


def unshard(model: nn.Module, optimizers: Iterable[Any]) -> None:
    """Gives the model and its optimizers whole weights on the meta device. Only for a child."""
    wholes: dict[int, list[nn.Parameter]] = {}  # by the id of a shard
    held = []  # so that no id is used again
    for module in list(model.modules()):
        if inside(module) is not module:
            replaced = list(_unflatten(module))
        else:
            replaced = list(_unhook(module, wholes))
        held += replaced
        for shard, whole in replaced:
            wholes.setdefault(id(shard), []).append(whole)
    for module in list(model.modules()):
        children: Any = module._modules
        children.update({name: inside(child) for name, child in module.named_children()})
    for optimizer in optimizers:
        optimizer.state.clear()
        for group in optimizer.param_groups:
            group["params"] = [w for own in group["params"] for w in wholes.get(id(own), [own])]


def _whole(shape: torch.Size, shard: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=shard.dtype, device="meta"), shard.requires_grad)


def _unflatten(wrapper: Any) -> Iterator[tuple[Tensor, nn.Parameter]]:
    if wrapper._handle is None:
        return
    flat = wrapper._handle.flat_param
    inside(wrapper)._parameters.pop(_FLAT, None)
    for info, shape, shard in zip(flat._param_infos, flat._shapes, flat._params or repeat(flat)):
        whole = _whole(shape, shard)
        _put(info.module, info.param_name, whole)
        yield shard, whole
    for info in flat._shared_param_infos:
        _put(info.module, info.param_name, getattr(info.prim_module, info.prim_param_name))


def _put(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    vars(module).pop(name, None)
    module._parameters[name] = weight


def _unhook(
    module: Any, wholes: dict[int, list[nn.Parameter]]
) -> Iterator[tuple[Tensor, nn.Parameter]]:
    if hasattr(type(module), "_get_fsdp_state"):
        state = _state(module)
        state._pre_forward_hook_handle.remove()
        state._post_forward_hook_handle.remove()
    for name, shard in list(module.named_parameters(recurse=False)):
        if id(shard) in wholes:  # it is tied to an earlier one
            _put(module, name, wholes[id(shard)][0])
        elif hasattr(shard, "device_mesh"):
            _put(module, name, whole := _whole(shard.shape, shard))
            yield shard, whole
