"""Plans the first fit of a Lightning script."""

import inspect
from collections.abc import Sized
from functools import partial, wraps
from importlib import import_module
from typing import Any

from torch.utils.data import DataLoader

from fitprof.estimator.planning.setting import LIGHTNING
from fitprof.imports import after_import
from fitprof.loops.lightning.planning import count_devices, planned_step
from fitprof.loops.planning import script
from fitprof.loops.planning.deepspeed import zero_settings
from fitprof.loops.planning.job import ScriptJob
from fitprof.loops.trial import failures
from fitprof.muting import NullObject, mute, mute_loggers
from fitprof.tune.inside import running_trial

_ALONE: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}
_ALONE |= {"precision": "32-true", "plugins": None, "sync_batchnorm": False, "profiler": None}
_ALONE |= {"num_sanity_val_steps": 0, "limit_val_batches": 0, "fast_dev_run": False}
_STRATEGIES = ("DDPStrategy", "FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
_SHARDING = {"FULL_SHARD": "fsdp", "SHARD_GRAD_OP": "zero2", "NO_SHARD": "ddp"}
_OWN_POLICY = "The script's auto_wrap_policy is taken to wrap the repeated block; --block names it."
_arguments: dict[int, dict[str, Any]] = {}  # of each Trainer and strategy, by its id
_fully_sharded: list[dict[str, Any]] = []  # the arguments of each call


class _Mesh(NullObject):
    """A device mesh that has a script shard its model, and not split it."""

    def __init__(self, ranks: int = 2) -> None:
        self.size = lambda *_: ranks

    def __getitem__(self, name: str) -> "_Mesh":
        return _Mesh(1 if name == "tensor_parallel" else 2)


def attach(package: Any) -> None:
    for name in _STRATEGIES:
        _remember_arguments(getattr(package.strategies, name), {})
    _remember_arguments(package.Trainer, _ALONE)
    package.Trainer.log_dir = property(lambda _: str(running_trial().scratch))
    # A script may divide its batch size by these.
    package.Trainer.world_size = property(lambda trainer: _devices(trainer) or 1)
    package.Trainer.num_nodes = property(_nodes)
    package.Trainer.num_devices = property(lambda t: max(1, t.world_size // t.num_nodes))
    package.LightningModule.cuda = lambda module, *_, **__: module
    mute_loggers(package.loggers.Logger)
    for name in ("validate", "test", "predict"):  # without weights, there is nothing to evaluate
        setattr(package.Trainer, name, lambda *_, **__: [{}])
    for name in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
        after_import(name, lambda module: setattr(module, "fully_shard", _fully_shard))
    original = package.Trainer.fit

    class AtFirstBatch(package.Callback):  # type: ignore[misc]
        """Plans, in place of the first step."""

        def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
            _plan(trainer, batch)

    @wraps(original)
    def fit(trainer: Any, model: Any, *arguments: Any, **options: Any) -> None:
        ours = (each for each in trainer.callbacks if type(each).__module__.startswith("fitprof."))
        for callback in (*ours, *trainer.checkpoint_callbacks):
            mute(callback, "on_*", "setup")
        trainer.callbacks.insert(0, AtFirstBatch())
        if _is_a(_arguments[id(trainer)].get("strategy"), "ModelParallelStrategy"):
            type(model).device_mesh = _Mesh()
        with failures.ending_the_trial():
            original(trainer, model, *arguments, **options | {"ckpt_path": None})

    package.Trainer.fit = fit


def _remember_arguments(kind: Any, forced: dict[str, Any]) -> None:
    original = kind.__init__

    @wraps(original)
    def create(self: Any, *arguments: Any, **options: Any) -> None:
        named = inspect.signature(original).bind(self, *arguments, **options).arguments
        _arguments[id(self)] = named | options
        original(self, *arguments, **options | forced)

    kind.__init__ = create


def _nodes(trainer: Any) -> int:
    return int(_arguments[id(trainer)].get("num_nodes", 1))


def _own_devices(trainer: Any) -> int | None:
    count = count_devices(_arguments[id(trainer)].get("devices"), _nodes(trainer))
    return count or script.launched_ranks()


def _devices(trainer: Any) -> int | None:
    """Those that the plan is for, if it is for one number."""
    asked = (running_trial().config.plan or {}).get("devices", ())
    return asked[0] if len(asked) == 1 else _own_devices(trainer)


def _fully_shard(module: Any, **options: Any) -> Any:
    _fully_sharded.append(options)
    return module


def _is_a(strategy: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(strategy).__mro__)


def _plan(trainer: Any, batch: Any) -> None:
    given, job = _arguments[id(trainer)], ScriptJob(LIGHTNING)
    plugins = given.get("plugins")
    named = (
        getattr(each, "precision", None)
        for each in (plugins if isinstance(plugins, list) else [plugins])
    )
    job.settings = {
        "devices": _own_devices(trainer),
        "precision": given.get("precision") or next(filter(None, named), None),
        "accumulation": trainer.accumulate_grad_batches,
    }
    if _nodes(trainer) > 1 and job.settings["devices"]:
        job.gpus_per_node = job.settings["devices"] // _nodes(trainer)
    _add_strategy(job, given.get("strategy", "auto"))
    if isinstance(loader := trainer.train_dataloader, DataLoader):
        batch = job.largest_batch(batch, loader, partial(_as_in_the_step, trainer))
    job.samples = _samples(trainer, given, job.settings["devices"] or 1)
    job.deliver(lambda block: planned_step(trainer, batch, 0, block))


def _add_strategy(job: ScriptJob, strategy: Any) -> None:
    own, settings = _arguments.get(id(strategy), {}), job.settings
    if isinstance(strategy, str):
        settings["strategy"] = strategy
        job.sharding = {"in_blocks": False} if strategy.startswith("fsdp") else {}
    elif _is_a(strategy, "FSDPStrategy"):
        _add_fsdp(job, strategy, own)
    elif _is_a(strategy, "DeepSpeedStrategy"):
        settings |= zero_settings(strategy.config)
    elif _is_a(strategy, "ModelParallelStrategy"):
        _add_fsdp2(job, own)
    elif _is_a(strategy, "DDPStrategy"):
        settings["strategy"] = "ddp"
    elif not _is_a(strategy, "SingleDeviceStrategy"):
        settings["strategy"] = type(strategy).__name__  # which the plan refuses


def _add_fsdp(job: ScriptJob, strategy: Any, own: dict[str, Any]) -> None:
    policy, types = own.get("auto_wrap_policy"), strategy.mixed_precision
    job.settings |= {
        "strategy": _SHARDING.get(strategy.sharding_strategy.name, "hsdp"),
        "offload": "all" if strategy.cpu_offload.offload_params else None,
        "checkpointing": any(own.get(f"activation_checkpointing{end}") for end in ("", "_policy")),
    }
    job.sharding = {"flat": True, "skips_sync": True, "in_blocks": bool(policy), "reduced": None}
    if types is not None:
        job.sharding |= {"gathered": types.param_dtype, "reduced": types.reduce_dtype}
    if isinstance(policy, set):
        job.block = list(policy)
    elif policy:
        job.notes.append(_OWN_POLICY)


def _add_fsdp2(job: ScriptJob, own: dict[str, Any]) -> None:
    devices, tensor = job.settings["devices"] or 1, own.get("tensor_parallel_size", "auto")
    if tensor == "auto":  # Lightning then splits a model within each node
        data = own.get("data_parallel_size", "auto")
        tensor = devices // (own.get("num_nodes", 1) if data == "auto" else data)
    job.settings |= {
        "strategy": "fsdp2" if _fully_sharded else None,
        "tensor_parallel": max(1, tensor),
    }
    if _fully_sharded:
        first = _fully_sharded[0]
        types = first.get("mp_policy")
        job.sharding = {
            "gathered": types and types.param_dtype,
            "reduced": types and types.reduce_dtype,
            "reshards": first.get("reshard_after_forward") is not False,
            "in_blocks": len(_fully_sharded) > 1,
        }
        job.settings["offload"] = (
            "all" if _is_a(first.get("offload_policy"), "CPUOffloadPolicy") else None
        )


def _as_in_the_step(trainer: Any, batch: Any) -> Any:
    overrides = import_module("fitprof.loops.lightning.description").overrides
    model, hook = trainer.lightning_module, "on_before_batch_transfer"
    owner = model if overrides(model, hook) else trainer.datamodule or model
    return trainer.strategy.batch_to_device(getattr(owner, hook)(batch, 0))


def _samples(trainer: Any, given: dict[str, Any], devices: int) -> float | None:
    """Those of the whole job, where the script says how long it is."""
    loader, ends = trainer.train_dataloader, []
    if (size := getattr(loader, "batch_size", None)) and trainer.max_steps > 0:
        ends.append(trainer.max_steps * trainer.accumulate_grad_batches * size * devices)
    dataset, epochs = getattr(loader, "dataset", None), given.get("max_epochs") or 0
    if epochs > 0 and isinstance(dataset, Sized) and given.get("limit_train_batches") is None:
        ends.append(epochs * len(dataset))
    return min(ends, default=None)
