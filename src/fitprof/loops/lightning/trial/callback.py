"""`TrialCallback`: cuts a fit down to a few timed passes, reports them, and ends the trial."""

import gc
import math
import time
from functools import partial
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from fitprof.collect.steps.batches import batch_size_of, flatten_loaders
from fitprof.loops.lightning.callback import ProfilingCallback
from fitprof.loops.lightning.trial import changes, workload
from fitprof.muting import mute
from fitprof.private import lightning_api
from fitprof.tune import protocol
from fitprof.tune.inside import running_trial
from fitprof.tune.stopwatch import Stopwatch

_LEAST_MEASURE_S = 2.0
_OF_THE_SET_UP = 0.25  # a trial that is slow to start may as well measure longer
_COMPARED_UPDATES = 4
_OPEN_VALIDATION = "A validation loader has no length, so only its first batches are counted."


def add_trial(trainer: Any, model: Any, fit_place: str | None) -> Any:
    """Returns the model to fit."""
    trial, profiler = running_trial(), None
    if trial.config.profile:
        light = dict.fromkeys(("mlflow", "trace", "modules", "lines", "estimate", "verbose"), False)
        settings: dict[str, Any] = light | {"output_dir": trial.folder / protocol.PROFILE}
        trainer.callbacks.append(profiler := ProfilingCallback(**settings))
    trainer.callbacks.insert(0, TrialCallback(profiler, fit_place))
    return changes.change_model(model, trial.config.changes)


class TrialCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """It comes first among the callbacks. Rank 0 decides for all ranks where an epoch ends."""

    _watch: Stopwatch

    def __init__(self, profiler: ProfilingCallback | None, fit_place: str | None) -> None:
        self._profiler, self._fit_place = profiler, fit_place
        self._config = running_trial().config
        self._found: dict[str, Any] = {}
        self._began: float | None = None
        self._done = self._steps = 0  # batches of this epoch, and of the trial
        self._first_mark = self._next_mark = 0
        self._fit_started = self._validates = False
        self._validation_batches: list[float] = []
        self._validation_marks: list[tuple[int, int]] = []
        self._last_end = self._waited_s = self._stepped_s = 0.0
        self._losses: list[torch.Tensor] = []
        self._compared = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for callback in list(trainer.callbacks):
            if isinstance(callback, ProfilingCallback) and callback is not self._profiler:
                trainer.callbacks.remove(callback)
        for callback in trainer.checkpoint_callbacks:
            mute(callback, "on_*")
        self._found["threads"] = torch.get_num_threads()
        changes.change_process(self._config.changes)
        lightning_api.before_loader_starts(trainer, "fit", partial(self._training_loads, trainer))
        lightning_api.before_loader_starts(trainer, "val", partial(self._validation_loads, trainer))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit_started = True
        running_trial().heartbeat(time.perf_counter())

    def _begin(self) -> None:
        if self._began is None and self._fit_started:
            self._began = time.perf_counter()

    def _training_loads(self, trainer: Any) -> None:
        self._begin()
        for loader in flatten_loaders(trainer.train_dataloader):
            settings = changes.loader_settings(loader) | {"batch_size": batch_size_of(loader)}
            self._found = settings | self._found
            changes.change_loader(loader, self._config.changes, trains=True)

    def _validation_loads(self, trainer: Any) -> None:
        self._begin()
        for loader in flatten_loaders(trainer.val_dataloaders):
            changes.change_loader(loader, self._config.changes, trains=False)
        if self._steps and not trainer.sanity_checking:
            if not self._validation_marks:
                self._validation_batches = list(trainer.num_val_batches)
            marks = self._watch.validation_begins(self._validation_batches, _now(trainer))
            self._validation_marks = trainer.strategy.broadcast(marks)
            lightning_api.limit_validation(trainer, [most for _, most in self._validation_marks])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trial = running_trial()
        trial.overlay.training = True
        for saver in (trainer, trainer.strategy):
            mute(saver, "save_checkpoint", "remove_checkpoint")
        self._begin()
        if self._config.changes.get("gc"):
            gc.freeze()
        affordable_s = min(_OF_THE_SET_UP * trial.age_s(), self._config.most_measure_s)
        measure_s = max(_LEAST_MEASURE_S, affordable_s)
        loaders = flatten_loaders(trainer.train_dataloader)
        workers = max(changes.loader_settings(each).get("num_workers", 0) for each in loaders)
        length, accumulation = workload.fit_length(trainer), trainer.accumulate_grad_batches
        self._watch = Stopwatch(length, workers, accumulation, measure_s, self._began or 0.0)
        self._first_mark = self._next_mark = self._watch.first_mark()
        self._compared = _COMPARED_UPDATES * accumulation if self._config.draws is not None else 0
        self._validates = length.closed().validations(math.inf) != 0
        lightning_api.validate_at_epoch_end(trainer, self._validates)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        lightning_api.validate_at_epoch_end(trainer, self._validates)
        if self._done:
            enough = self._watch.epoch_ends(_now(trainer))
            if trainer.strategy.broadcast(enough):
                self._report(trainer)
            self._done = 0
        self._first_mark = self._next_mark = self._watch.first_mark()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps:
            self._watch.epoch_ends(_now(trainer))
            self._report(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._steps < self._compared:
            torch.manual_seed(1000 * (self._config.draws or 0) + 1000 + self._steps)
        if self._done >= self._first_mark:
            self._waited_s += time.perf_counter() - self._last_end

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._steps < self._compared:
            self._losses.append(loss.detach().clone())

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._steps < self._compared:  # the loader's draws must not depend on the step's
            torch.manual_seed(self._steps)
        now = time.perf_counter()
        if self._done >= self._first_mark:
            self._stepped_s += now - self._last_end
        self._done, self._steps, self._last_end = self._done + 1, self._steps + 1, now
        running_trial().heartbeat(now)
        if trainer.is_last_batch:
            self._watch.loader_ends(self._done, _now(trainer))
        elif trainer.global_step == trainer.max_steps or trainer.should_stop:
            self._watch.mark(self._done, _now(trainer))
        elif self._done == self._next_mark:
            following = self._watch.mark(self._done, _now(trainer))
            self._next_mark = trainer.strategy.broadcast(following)
            if self._next_mark is None:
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
                self._watch.validation_mark(dataloader_idx, batch_idx + 1, _now(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._validation_marks:
            self._watch.validation_ends(_now(trainer))

    def _report(self, trainer: Any) -> None:
        if self._profiler:
            self._profiler.teardown(trainer, trainer.lightning_module, "fit")
        measurement = self._measurement(trainer) if trainer.is_global_zero else None
        running_trial().end(protocol.MEASUREMENT, measurement)

    def _measurement(self, trainer: Any) -> protocol.Measurement:
        whole = self._watch.projection()
        described = workload.workload(trainer, self._found, self._fit_place)
        described.loader_starts = max(
            whole.length.epochs, whole.length.validations(whole.training_s)
        )
        described.epoch_batches = whole.length.epoch_batches
        losses = (float(loss.float().mean()) for loss in self._losses)
        return protocol.Measurement(
            workload=described,
            training_s=whole.training_s,
            step_s=whole.step_s,
            first_s=whole.first_s,
            batches=whole.length.batches,
            samples=workload.samples(trainer, whole.length),
            wait_share=self._waited_s / self._stepped_s if self._stepped_s else 0.5,
            length=workload.in_words(whole.length),
            losses=[loss if math.isfinite(loss) else None for loss in losses],
            notes=workload.caveats(trainer, self._watch.length)
            + [_OPEN_VALIDATION] * self._watch.validation_is_open(),
        )


def _now(trainer: Any) -> float:
    """The time at which the device has done what it was given."""
    device = trainer.strategy.root_device
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu" and hasattr(torch, device.type):
        getattr(torch, device.type).synchronize()
    return time.perf_counter()
