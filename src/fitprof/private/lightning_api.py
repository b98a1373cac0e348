"""Every private name of Lightning that fitprof needs. tests/private fails when one changes."""

import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any

from fitprof.private.methods import wrap_method

# The actions that Lightning reports to its profiler.
EPOCH = "run_training_epoch"
BATCH = "run_training_batch"
MANUAL_OPTIMIZER_STEP = "optimizer_step"
SAVE_CHECKPOINT = "save_checkpoint"
FABRIC_LOADER = "_dataloader"  # the attribute in which Fabric's wrapper keeps a loader
FETCH = {
    "fit": "[_TrainingEpochLoop].train_dataloader_next",
    "validate": "[_EvaluationLoop].val_next",
    "test": "[_EvaluationLoop].test_next",
    "predict": "[_PredictionLoop].predict_next",
}


def before_loader_starts(
    trainer: Any, stage: str, action: Callable[[], None]
) -> Callable[[], None]:
    """Has `action` called when the loader is ready and has no iterator yet. No hook is.

    The stage "val" is a fit's validation. Returns what undoes this.
    """
    loop = (
        trainer.fit_loop.epoch_loop.val_loop
        if stage == "val"
        else getattr(trainer, f"{stage}_loop")
    )
    name = "_load_combined_loader_states" if stage == "fit" else "reset"

    def announced(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        action()
        return method(*args, **kwargs)

    return wrap_method(loop, name, announced)


def on_logged_batch_size(
    trainer: Any, stage: str, hear: Callable[[int], None]
) -> Callable[[], None]:
    """`hear` gets each `batch_size` that this stage gives to `self.log`. Returns the undoing."""
    loops = {"fit": trainer.fit_loop.epoch_loop, "validate": trainer.validate_loop}
    results = loops.get(stage, trainer.test_loop)._results

    def extract(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batch_size = args[1] if len(args) > 1 else kwargs.get("batch_size")
        if isinstance(batch_size, Integral) and int(batch_size) > 0:  # a tensor would synchronise
            hear(int(batch_size))
        return method(*args, **kwargs)

    # torch.compile never sees this method.
    return wrap_method(results, "_extract_batch_size", extract)


def logging_step(trainer: Any) -> int:
    """The x value under which the Trainer's loggers get this batch's metrics."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def batches_done_in_epoch(trainer: Any) -> int:
    """A checkpoint from between two epochs still has the count of the earlier one."""
    epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop.batch_progress
    return int(batches.current.completed) if epochs.current.ready > epochs.current.processed else 0


def trainer_of(module: Any) -> Any:
    """The Trainer that a module is attached to, or None. The public property raises for none."""
    return vars(module).get("_trainer")


def inside_fabric_module(module: Any) -> Any:
    """What Fabric's wrapper calls, such as DDP or a compiled module. Any other module is itself."""
    return dict(module.named_children()).get("_forward_module", module)


def fabric_precision(module: Any) -> str | None:
    """The precision of the Fabric that has set this module up, or None."""
    plugin = getattr(vars(module).get("_strategy"), "precision", None)
    return getattr(plugin, "precision", None)


def on_failure(trainer: Any, action: Callable[[BaseException], None]) -> Callable[[], None]:
    """Has `action` hear what a stage raises. A rank that `ddp_spawn` started calls no hook for it.

    Returns what undoes this.
    """

    def run_stage(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            try:
                action(error)
            except RuntimeError:  # SIGTERM came first, and Lightning's handler met a dead rank
                action(error)
            raise

    return wrap_method(trainer, "_run_stage", run_stage)


def validation_interval_s(trainer: Any) -> float | None:
    return getattr(trainer, "_val_check_time_interval", None)


def validate_at_epoch_end(trainer: Any, wanted: bool) -> None:
    """For a trial only: validation then follows each epoch's last batch and no other, or none."""
    trainer._val_check_time_interval, trainer.val_check_batch = None, float("inf")
    trainer.check_val_every_n_epoch = 1 if wanted else sys.maxsize


def end_epoch(trainer: Any) -> None:
    """Makes the running batch the last of its epoch."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def limit_validation(trainer: Any, batches: list[int]) -> None:
    """Sets how many batches a fit's validation takes from each loader, before they start."""
    trainer.fit_loop.epoch_loop.val_loop._max_batches = batches


def logged_metrics(trainer: Any) -> dict[str, float]:
    """What `self.log` last gave. `callback_metrics` may reduce them first, among all ranks."""
    values = trainer._logger_connector._callback_metrics.items()
    single = {k: v.item() for k, v in values if hasattr(v, "numel") and v.numel() == 1}
    return {name: float(value) for name, value in single.items() if not isinstance(value, complex)}
