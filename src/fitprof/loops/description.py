"""Describes what the runs of every loop have: a machine, a model, loaders and optimizers."""

import inspect
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DistributedSampler

import fitprof
from fitprof.collect.run import SHARDED, RunInfo
from fitprof.collect.steps.batches import OneLoader, batch_size_of, flatten_loaders
from fitprof.costs.matrix import MATRIX
from fitprof.estimator.devices.peak_flops import peak_flops
from fitprof.estimator.devices.tf32 import uses_tf32
from fitprof.loops.cores import cores_of_rank, ranks_on_this_host
from fitprof.loops.wrappers import inner_model
from fitprof.private import distributed_api, torch_api
from fitprof.record.parts import Setup
from fitprof.record.redact import redact

_MOST_HYPERPARAMETERS = 200
_BITS = {torch.bfloat16: "bf16", torch.float16: "16", torch.float32: "32", torch.float64: "64"}


def describe_machine(
    model: torch.nn.Module, device: torch.device, world_size: int, ranks_here: int
) -> Setup:
    setup = Setup(
        model=type(model).__name__,
        device=_device_name(device),
        device_type=device.type,
        world_size=world_size,
        data_replicas=world_size,
        tensor_parallel=ranks
        if (ranks := distributed_api.tensor_parallel_ranks(model)) > 1
        else None,
        compiled=any(map(torch_api.is_compiled, model.modules())),
        cpu_cores=cores_of_rank(world_size, max(1, ranks_here)),
        torch_threads=torch.get_num_threads(),
        versions=_versions(),
        hyperparameters=_hyperparameters(model),
    )
    with suppress(RuntimeError):  # it refuses to be read once its successor is set
        setup.matmul_precision = torch.get_float32_matmul_precision()
    return setup


def rank_and_world_size() -> tuple[int, int]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def describe_own_loop(
    called: torch.nn.Module, optimizers: Sequence[Any], loader: Callable[[], Any]
) -> RunInfo:
    """A fit outside Lightning, from the objects that its loop uses."""
    model, (rank, world_size) = inner_model(called), rank_and_world_size()
    devices = (weight.device for weight in model.parameters())
    device = next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))
    setup = describe_machine(model, device, world_size, ranks_on_this_host(world_size))
    setup.model = type(torch_api.uncompiled(model)).__name__
    describe_optimizers(setup, optimizers)
    run = RunInfo("fit", model, device, setup, lambda: optimizers, lambda: OneLoader(loader()))
    run.rank, run.data_parallel, setup.sharded = (
        rank,
        spans_devices(called),
        distributed_api.is_sharded(called),
    )
    setup.data_replicas = world_size // (setup.tensor_parallel or 1)
    run.ddp = ddp_in(called)
    run.epoch_length = lambda: _length(loader())
    if setup.sharded:
        run.obstacle = SHARDED
    return run


def ddp_in(wrapper: torch.nn.Module | None) -> torch.nn.Module | None:
    modules = wrapper.modules() if wrapper is not None else ()
    return next(
        (m for m in modules if isinstance(m, torch.nn.parallel.DistributedDataParallel)), None
    )


def spans_devices(model: torch.nn.Module) -> bool:
    wrappers = (each for each in model.modules() if isinstance(each, torch.nn.DataParallel))
    return any(len(wrapper.device_ids) > 1 for wrapper in wrappers)


def describe_replicas(setup: Setup, loader: Any) -> None:
    """Ranks that share a batch, as a pipeline's stages do, are one replica to its sampler."""
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if isinstance(sampler := getattr(owner, "sampler", None), DistributedSampler):
            setup.data_replicas = min(setup.world_size, sampler.num_replicas)


def _length(loader: Any) -> int | None:
    with suppress(TypeError):
        return len(loader)
    return None


def precision(model: torch.nn.Module, autocast: torch.dtype | None) -> str | None:
    """By Lightning's names."""
    if autocast in _BITS:
        return f"{_BITS[autocast]}-mixed"
    return next((f"{_BITS[w.dtype]}-true" for w in model.parameters() if w.dtype in _BITS), None)


def describe_precision(setup: Setup, precision: str | None, given_peak: float | None) -> None:
    setup.precision, setup.peak_flops = precision, given_peak
    if setup.device_type == "cuda" and precision and given_peak is None:
        setup.peak_flops = peak_flops(setup.device or "", precision, uses_tf32(MATRIX))


def describe_loaders(setup: Setup, loaders: Any) -> None:
    each = flatten_loaders(loaders)
    first = each[0] if each else None
    setup.batch_size = batch_size_of(first)
    if isinstance(first, torch.utils.data.DataLoader):
        setup.num_workers, setup.pin_memory = first.num_workers, first.pin_memory
        setup.persistent_workers = first.persistent_workers
        setup.iterable_dataset = isinstance(first.dataset, torch.utils.data.IterableDataset)


def describe_optimizers(setup: Setup, optimizers: Sequence[Any]) -> None:
    if not optimizers:
        return
    setup.optimizer = ", ".join(dict.fromkeys(type(each).__name__ for each in optimizers))
    group: dict[str, Any] = next(iter(optimizers[0].param_groups), {})
    foreach = group.get("foreach", False)
    foreach = setup.device_type == "cuda" if foreach is None else foreach
    setup.optimizer_kernels = "fused" if group.get("fused") else "foreach" if foreach else "loop"
    # torch refuses fused kernels beside these two options, and for complex weights.
    refuses = group.get("foreach") or group.get("differentiable")
    refuses = refuses or not all(weight.is_floating_point() for weight in group.get("params", ()))
    takes = "fused" in inspect.signature(type(optimizers[0])).parameters
    setup.optimizer_can_fuse = takes and not refuses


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
