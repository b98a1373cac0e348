"""Describes a Trainer's run."""

import inspect
import math
from functools import partial
from typing import Any

import lightning.pytorch
import pytorch_lightning

from fitprof.collect.run import SHARDED, RunInfo, SideSteps
from fitprof.loops.description import (
    ddp_in,
    describe_machine,
    describe_optimizers,
    describe_precision,
    spans_devices,
)
from fitprof.loops.lightning.planning import planned_step, setting_of, trainer_shards
from fitprof.loops.lightning.side_steps import TrialStep, copied_step
from fitprof.private import distributed_api, lightning_api
from fitprof.tracking.destination import Destination

HOOK_WORD = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}
STEP_METHOD = {stage: f"{word}_step" for stage, word in HOOK_WORD.items()}
STEP_METHOD["fit"] = "training_step"
_LOADERS = {"fit": "train_dataloader", "validate": "val_dataloaders"}
_WHY_ABSENT = {
    "transfer": "The transfer is absent: the step moves its own batch, so it is in forward.",
    "backward": "Backward is absent: no timed step called it through Lightning. A plain "
    "loss.backward() counts as forward; self.manual_backward(loss) is told apart.",
    "optimizer": "The optimizer's time is absent: no timed step ran it.",
}
_LIGHTNINGS_OWN = [
    kind
    for package in (lightning.pytorch, pytorch_lightning)
    for kind in (package.Callback, package.LightningModule)
]


def overrides(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    function = getattr(method, "__func__", method)
    return callable(method) and all(function is not getattr(k, hook, None) for k in _LIGHTNINGS_OWN)


def _is_a(value: Any, *words: str) -> bool:
    """By the names of its classes, since both Lightning packages and their plugins have them."""
    return any(word in kind.__name__ for kind in value.__class__.__mro__ for word in words)


def is_spawned(trainer: Any) -> bool:
    """Whether its ranks are children of the process that called it, as under `ddp_spawn`."""
    return _is_a(trainer.strategy.launcher, "MultiProcessingLauncher", "XLALauncher")


def first_rank_lives(trainer: Any) -> bool:
    return any(rank.is_alive() for rank in getattr(trainer.strategy.launcher, "procs", ())[:1])


def takes_iterator(model: Any, stage: str) -> bool:
    return (
        "dataloader_iter" in inspect.signature(getattr(type(model), STEP_METHOD[stage])).parameters
    )


def describe(trainer: Any, stage: str, given_peak: float | None) -> RunInfo:
    model, strategy = trainer.lightning_module, trainer.strategy
    setup = describe_machine(model, strategy.root_device, trainer.world_size, trainer.num_devices)
    describe_precision(setup, str(trainer.precision), given_peak)
    sampling = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    setup.strategy, setup.log_every_n_steps = type(strategy).__name__, trainer.log_every_n_steps
    setup.data_replicas = sampling.get("num_replicas", trainer.world_size)
    setup.loggers = ", ".join(type(logger).__name__ for logger in trainer.loggers) or None
    if stage == "fit":
        setup.accumulate_grad_batches = trainer.accumulate_grad_batches
        setup.manual_optimization = not model.automatic_optimization
        # A module's own hook may clip with no value set on the Trainer.
        own_clipping = overrides(model, "configure_gradient_clipping")
        setup.gradient_clipping = bool(trainer.gradient_clip_val) or own_clipping
        describe_optimizers(setup, trainer.optimizers)
    setup.sharded, obstacle = _is_a(strategy, "FSDP", "ModelParallel", "DeepSpeed"), None
    setup.sharded |= distributed_api.is_sharded(model)
    if setup.sharded and (setup.tensor_parallel or not trainer_shards(trainer)):
        obstacle = SHARDED
    elif takes_iterator(model, stage):
        obstacle = "training_step takes dataloader_iter, so no batch comes before it"
    return RunInfo(
        stage,
        model,
        strategy.root_device,
        setup,
        optimizers=lambda: trainer.optimizers,
        loaders=lambda: getattr(trainer, _LOADERS.get(stage, f"{stage}_dataloaders")),
        epoch_length=lambda: n if math.isfinite(n := trainer.num_training_batches) else None,
        rank=trainer.global_rank,
        wrapper=strategy.model,
        ddp=ddp_in(strategy.model),
        root_dir=trainer.default_root_dir,
        data_parallel=spans_devices(model),
        dry_run=bool(trainer.fast_dev_run),  # under which Lightning's loggers are off too
        other_profiler=_is_a(trainer.profiler, "PyTorchProfiler"),
        loggers=[each for each in trainer.loggers if each is not _mlflow_logger(trainer)],
        why_absent=_WHY_ABSENT,
        side_steps=SideSteps(
            partial(TrialStep, trainer),
            partial(planned_step, trainer),
            partial(setting_of, trainer),
        ),
        copy_step=partial(copied_step, model, None, trainer),
        obstacle=obstacle,
        owner=trainer,
    )


def _mlflow_logger(trainer: Any) -> Any:
    return next((each for each in trainer.loggers if _is_a(each, "MLFlowLogger")), None)


def logger_run(trainer: Any) -> Destination | None:
    logger = _mlflow_logger(trainer)
    return Destination(logger.experiment.tracking_uri, logger.run_id) if logger else None


def planned_length(trainer: Any, stage: str) -> tuple[float, float]:
    """The most batches and epochs that are left to run."""
    if stage != "fit":
        batches = getattr(trainer, f"num_{'val' if stage == 'validate' else stage}_batches")
        return sum(batches) if isinstance(batches, list) else batches, 1
    endless = trainer.max_epochs in (None, -1)
    epochs = math.inf if endless else trainer.max_epochs - trainer.current_epoch
    an_epoch, done = trainer.num_training_batches, lightning_api.batches_done_in_epoch(trainer)
    batches = an_epoch * epochs - done if epochs and an_epoch else 0
    if trainer.max_steps != -1 and trainer.lightning_module.automatic_optimization:
        updates = trainer.max_steps - trainer.global_step
        batches = min(batches, updates * trainer.accumulate_grad_batches)
        if 0 < an_epoch < math.inf and trainer.accumulate_grad_batches == 1:
            epochs = min(epochs, math.ceil(batches / an_epoch))
    return batches, epochs
