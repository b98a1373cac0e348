"""Looks through the wrappers that Fabric, Accelerate, DDP and DeepSpeed put around objects."""

import sys
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fitprof.private import lightning_api


def inner_model(model: nn.Module) -> nn.Module:
    """A compiled module stays as it is, since nothing may reach inside it."""
    inner: nn.Module = lightning_api.inside_fabric_module(model)
    if isinstance(inner, nn.parallel.DistributedDataParallel) or is_deepspeed(inner):
        inner = inner.get_submodule("module")
    return inner


def is_deepspeed(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def inner_optimizer(optimizer: Any) -> Any:
    """The one whose step runs hooks."""
    inner = getattr(optimizer, "optimizer", None)
    return (
        inner_optimizer(inner)
        if isinstance(inner, Optimizer) and inner is not optimizer
        else optimizer
    )


def inner_loader(loader: Any) -> Any:
    """Also looks through a tqdm bar."""
    attributes = getattr(loader, "__dict__", {})
    names = (lightning_api.FABRIC_LOADER, "base_dataloader", "iterable")
    inner = next((attributes[name] for name in names if attributes.get(name) is not None), None)
    return loader if inner is None else inner_loader(inner)


def read_ahead_to_its_end(loader: Any) -> bool:
    """Accelerate reads one batch ahead, so an epoch's last fetch takes no time."""
    return bool(getattr(loader, "__dict__", {}).get("end_of_dataloader"))
