"""Describes a run: what it is compared by, and what advice has to know."""

import inspect
import math
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fitprof
from fitprof.collect.batches import batch_size_of, flatten_loaders
from fitprof.collect.peaks import peak_flops, uses_tf32
from fitprof.private import lightning_api, torch_api
from fitprof.record.parts import Setup
from fitprof.record.redact import redact

_MOST_HYPERPARAMETERS = 200


def loaders_of(trainer: Any, stage: str) -> Any:
    names = {"fit": "train_dataloader", "validate": "val_dataloaders"}
    return getattr(trainer, names.get(stage, f"{stage}_dataloaders"))


def is_sharded(trainer: Any) -> bool:
    names = " ".join(kind.__name__ for kind in type(trainer.strategy).__mro__)
    return any(word in names for word in ("FSDP", "ModelParallel", "DeepSpeed"))


def describe_run(trainer: Any, stage: str, given_peak: float | None) -> Setup:
    model, device = trainer.lightning_module, trainer.strategy.root_device
    name, precision = _device_name(device), str(trainer.precision)
    sampling = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    setup = Setup(
        model=type(model).__name__,
        precision=precision,
        strategy=type(trainer.strategy).__name__,
        device=name,
        device_type=device.type,
        world_size=trainer.world_size,
        data_replicas=sampling.get("num_replicas", trainer.world_size),
        compiled=any(map(torch_api.is_compiled, model.modules())),
        loggers=", ".join(type(logger).__name__ for logger in trainer.loggers) or None,
        log_every_n_steps=trainer.log_every_n_steps,
        cpu_cores=max(1, _cores() // max(1, trainer.num_devices)),
        torch_threads=torch.get_num_threads(),
        peak_flops=given_peak,
        versions=_versions(),
        hyperparameters=_hyperparameters(model),
    )
    with suppress(RuntimeError):  # it refuses to be read once its successor is set
        setup.matmul_precision = torch.get_float32_matmul_precision()
    if device.type == "cuda" and given_peak is None:
        setup.peak_flops = peak_flops(name, precision, uses_tf32(model))
    if stage == "fit":
        setup.accumulate_grad_batches = trainer.accumulate_grad_batches
        _describe_optimizers(setup, trainer.optimizers)
    return setup


def describe_loaders(setup: Setup, loaders: Any) -> None:
    each = flatten_loaders(loaders)
    first = each[0] if each else None
    setup.batch_size = batch_size_of(first)
    if isinstance(first, torch.utils.data.DataLoader):
        setup.num_workers, setup.pin_memory = first.num_workers, first.pin_memory
        setup.persistent_workers = first.persistent_workers


def planned_length(trainer: Any, stage: str) -> tuple[float, float]:
    """The most batches and epochs that are left to run."""
    if stage != "fit":
        batches = getattr(trainer, f"num_{'val' if stage == 'validate' else stage}_batches")
        return sum(batches) if isinstance(batches, list) else batches, 1
    endless = trainer.max_epochs in (None, -1)
    epochs = math.inf if endless else trainer.max_epochs - trainer.current_epoch
    an_epoch = trainer.num_training_batches
    batches = (
        an_epoch * epochs - lightning_api.batches_done_in_epoch(trainer)
        if epochs and an_epoch
        else 0
    )
    if trainer.max_steps != -1 and trainer.lightning_module.automatic_optimization:
        batches = min(
            batches, (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
        )
        if 0 < an_epoch < math.inf and trainer.accumulate_grad_batches == 1:
            epochs = min(epochs, math.ceil(batches / an_epoch))
    return batches, epochs


def _describe_optimizers(setup: Setup, optimizers: list[Any]) -> None:
    if not optimizers:
        return
    setup.optimizer = ", ".join(dict.fromkeys(type(each).__name__ for each in optimizers))
    group: dict[str, Any] = next(iter(optimizers[0].param_groups), {})
    foreach = group.get("foreach", False)
    foreach = setup.device_type == "cuda" if foreach is None else foreach
    setup.optimizer_kernels = "fused" if group.get("fused") else "foreach" if foreach else "loop"
    setup.optimizer_can_fuse = "fused" in inspect.signature(type(optimizers[0])).parameters


def _device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return str(getattr(torch, device.type).get_device_name(device))
    if device.type != "cpu":
        return device.type
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return f"cpu ({line.partition(':')[2].strip()})"
    return f"cpu ({platform.processor() or platform.machine()})"


def _cores() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for library in ("pytorch-lightning", "lightning"):
        with suppress(metadata.PackageNotFoundError):
            versions["lightning"] = metadata.version(library)
    if accelerator := torch.version.cuda or torch.version.hip:
        versions["cuda" if torch.version.cuda else "rocm"] = accelerator
    return versions | {"fitprof": fitprof.__version__}


def _hyperparameters(model: Any) -> dict[str, str]:
    plain = {
        str(name): value
        for name, value in list(getattr(model, "hparams", {}).items())[:_MOST_HYPERPARAMETERS]
        if isinstance(value, str | int | float | None)
    }
    return {name: str(value)[:200] for name, value in redact(plain).items()}
