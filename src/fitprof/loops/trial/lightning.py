"""`TrialCallback`: the trial of a Lightning Trainer's fit. A later turn is more of its epochs."""

import math
import time
from functools import partial
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from fitprof.collect.run import RunInfo
from fitprof.collect.steps.batches import flatten_loaders
from fitprof.loops.description import ddp_in
from fitprof.loops.lightning.callback import ProfilingCallback
from fitprof.loops.lightning.description import describe, planned_length
from fitprof.loops.trial import changes, places, updates
from fitprof.loops.trial.accumulation import AccumulationByHand
from fitprof.loops.trial.fit import TimedFit, light_profile
from fitprof.muting import mute
from fitprof.private import lightning_api
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import FitFacts
from fitprof.tune.stopwatch import FitLength

_STOPS_EARLY = "If the fit stops early, one-time costs matter more than is projected."


def add_trial(trainer: Any, model: Any) -> Any:
    """Returns the model to fit."""
    config, profiler = running_trial().config, None
    places.note_call("fit")
    if config.profile:
        trainer.callbacks.append(profiler := ProfilingCallback(**light_profile()))
    made = {"Trainer": places.of([trainer]), "fit": [*filter(None, [places.called.get("fit")])]}
    trainer.callbacks.insert(0, TrialCallback(profiler, made))
    changes.change_model(model, config.changes)
    return torch.compile(model) if config.changes.get("compile") else model


def _fit_length(trainer: Any) -> FitLength:
    batches, epochs = planned_length(trainer, "fit")
    if trainer.max_steps != -1:  # under manual optimization, this takes one update a batch
        left = trainer.max_steps - trainer.global_step
        batches = min(batches, left * trainer.accumulate_grad_batches)
    length = FitLength(trainer.num_training_batches, epochs, batches)
    if not trainer.enable_validation:
        return length
    return length._replace(
        validate_batches=trainer.val_check_batch or math.inf,
        validate_epochs=trainer.check_val_every_n_epoch or math.inf,
        validate_s=lightning_api.validation_interval_s(trainer) or math.inf,
    )


class _LightningFit(TimedFit):
    """One Trainer's fit, in one rank."""

    def __init__(self, trainer: Any, made: dict[str, list[str]]) -> None:
        super().__init__()
        self._trainer, self._made, self.device = trainer, made, trainer.strategy.root_device

    def describe(self) -> RunInfo:
        return describe(self._trainer, "fit", None)

    def loaders(self) -> tuple[list[Any], list[Any]]:
        trainer = self._trainer
        return flatten_loaders(trainer.train_dataloader), flatten_loaders(trainer.val_dataloaders)

    def add_facts(self, facts: FitFacts) -> None:
        facts.places |= self._made

    def broadcast(self, value: Any) -> Any:
        return self._trainer.strategy.broadcast(value)


class TrialCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """It comes first among the callbacks."""

    _fit: _LightningFit
    _length: FitLength

    def __init__(self, profiler: ProfilingCallback | None, made: dict[str, list[str]]) -> None:
        self._profiler, self._made = profiler, made
        self._began: float | None = None
        self._fit_started = self._validates = False
        self._steps_left = 0
        self._validation_batches: list[float] = []
        self._validation_marks: list[tuple[int, int]] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        updates.follow()
        self._fit = _LightningFit(trainer, self._made)
        for callback in list(trainer.callbacks):
            if isinstance(callback, ProfilingCallback) and callback is not self._profiler:
                trainer.callbacks.remove(callback)
        for callback in trainer.checkpoint_callbacks + trainer.early_stopping_callbacks:
            mute(callback, "on_*")
        lightning_api.before_loader_starts(trainer, "fit", self._training_loads)
        lightning_api.before_loader_starts(trainer, "val", partial(self._validation_loads, trainer))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit_started = True
        running_trial().heartbeat(time.perf_counter())

    def _begin(self) -> float:
        if self._began is None and self._fit_started:
            self._began = time.perf_counter()
        return self._began or 0.0

    def _training_loads(self) -> None:
        self._begin()
        for loader in self._fit.loaders()[0]:
            changes.change_loader(loader, running_trial().config.changes, trains=True)

    def _validation_loads(self, trainer: Any) -> None:
        self._begin()
        for loader in self._fit.loaders()[1]:
            changes.change_loader(loader, running_trial().config.changes)
        if self._fit.steps and not trainer.sanity_checking:
            if not self._validation_marks:
                self._validation_batches = list(trainer.num_val_batches)
            marks = self._fit.watch.validation_begins(self._validation_batches, self._fit.now())
            self._validation_marks = self._fit.broadcast(marks)
            lightning_api.limit_validation(trainer, [most for _, most in self._validation_marks])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for saver in (trainer, trainer.strategy):
            mute(saver, "save_checkpoint", "remove_checkpoint")
        if not pl_module.automatic_optimization:
            ddp = ddp_in(trainer.strategy.model)
            self._fit.by_hand = AccumulationByHand(trainer.optimizers, ddp)
        if trainer.early_stopping_callback or trainer.fast_dev_run:
            self._fit.notes.append(_STOPS_EARLY)
        self._length, self._steps_left = (
            _fit_length(trainer),
            trainer.max_steps - trainer.global_step,
        )
        self._validates = self._length.closed().validations(math.inf) != 0
        self._turn_begins(trainer, self._begin())
        lightning_api.validate_at_epoch_end(trainer, self._validates)

    def _turn_begins(self, trainer: Any, began: float) -> None:
        self._fit.change_process()
        accumulation = None if self._fit.by_hand else trainer.accumulate_grad_batches
        self._fit.timing_begins(self._length, accumulation, began)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        lightning_api.validate_at_epoch_end(trainer, self._validates)
        if self._fit.done and self._fit.epoch_ends(self._fit.now()):
            self._report(trainer, running_trial().config.stays)
            # A schedule may refuse more steps than the fit was to have.
            for each in trainer.lr_scheduler_configs:
                each.scheduler.step = lambda *_, **__: None
            self._prolong(trainer, self._steps_left)
            self._training_loads()
            self._turn_begins(trainer, self._fit.now())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if running_trial().config.stays:
            self._prolong(trainer, 1)

    def _prolong(self, trainer: Any, steps: int) -> None:
        """So that another epoch begins, in which the next turn can."""
        loop = trainer.fit_loop
        if trainer.max_epochs not in (None, -1):
            loop.max_epochs = max(trainer.max_epochs, trainer.current_epoch + 2)
        if trainer.max_steps != -1:
            loop.epoch_loop.max_steps = max(trainer.max_steps, trainer.global_step + steps)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit.steps:
            self._fit.epoch_ends(self._fit.now())
            self._report(trainer, goes_on=False)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        self._fit.batch_begins(batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        self._fit.hear_loss(loss)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        ends_fit = trainer.global_step == trainer.max_steps or trainer.should_stop
        if self._fit.batch_ends(trainer.is_last_batch, ends_fit):
            lightning_api.end_epoch(trainer)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        running_trial().heartbeat(time.perf_counter())
        if self._validation_marks:
            first, most = self._validation_marks[dataloader_idx]
            unsized = math.isinf(self._validation_batches[dataloader_idx])
            if batch_idx + 1 in (first, most) or (unsized and batch_idx >= first):
                self._fit.watch.validation_mark(dataloader_idx, batch_idx + 1, self._fit.now())

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._validation_marks:
            self._fit.watch.validation_ends(self._fit.now())

    def _report(self, trainer: Any, goes_on: bool) -> None:
        if profiler := self._profiler:
            profiler.teardown(trainer, trainer.lightning_module, "fit")
            self._profiler = None
            trainer.callbacks = [each for each in trainer.callbacks if each is not profiler]
        self._fit.report(goes_on)
