"""`ProfilingCallback`: routes Lightning's hooks to a session."""

import functools
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from fitprof.guard import Guard
from fitprof.loops.base import BaseProfiler, guarded
from fitprof.loops.lightning.description import first_rank_lives, is_spawned
from fitprof.loops.lightning.stage import Stage
from fitprof.notifier import Notifier
from fitprof.private.lightning_api import logging_step
from fitprof.processes import terminating_later
from fitprof.session.ending import is_pruning
from fitprof.session.launch import Launch
from fitprof.session.orphan import finish_orphan
from fitprof.session.outcome import Outcome
from fitprof.session.session import Session
from fitprof.settings import SettingsError, takes_settings

_HUGGING_FACES_FIRST_HOOKS = ("on_init_end", "on_train_begin", "on_prediction_step", "on_log")


def _refuse_hugging_face(*_: Any, **__: Any) -> None:
    raise TypeError("in a transformers.Trainer, use fitprof.HuggingFaceCallback()")


@takes_settings
class ProfilingCallback(BaseProfiler, lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Estimates a Lightning Trainer's step, times it, traces it, and logs all that to MLflow."""

    _stage: Stage | None = None
    _launch: Launch | None = None  # of the process that spawned this one

    def _check_settings(self) -> None:
        hooks = [name for name in vars(lightning.pytorch.Callback) if name.startswith("on_")]
        for name, ends in (self._settings.spans or {}).items():
            for hook in set(ends) - set(hooks):
                raise SettingsError(
                    f"fitprof setting spans: {hook!r} in {name!r} is no Lightning hook. "
                    f"The hooks are: {', '.join(hooks)}"
                )

    def __getstate__(self) -> dict[str, Any]:
        launches = self._settings.enabled and self._session is None
        launch = self._guard()(Launch.for_child) if launches else None
        return super().__getstate__() | {"_stage": None, "_launch": launch}

    @guarded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ours = (each for each in trainer.callbacks if isinstance(each, ProfilingCallback))
        if self._session is None and next((c for c in ours if c._settings.enabled), None) is self:
            name, settings = getattr(stage, "value", stage), self._settings
            self._session = Session(settings, name, trainer.global_rank, self._mailbox)
            self._stage = Stage(self, settings, trainer, name, self._session, self._launch)
            self._stage.attach(functools.partial(self._end_spawned, trainer))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._keep_logged(trainer, getattr(stage, "value", stage))
        self._end(trainer, None)

    @guarded
    def _keep_logged(self, trainer: Any, name: str) -> None:
        if stage := self._running(trainer, name):
            stage.keep_logged()

    @guarded
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._session is None and is_spawned(trainer) and not first_rank_lives(trainer):
            self._end_orphan(exception)
        if self._stage is not None and is_pruning(exception):
            self._keep_logged(trainer, self._stage.name)
        self._end(trainer, exception)

    def _end_spawned(self, trainer: Any, error: BaseException) -> None:
        with terminating_later(True):
            self._end(trainer, error)

    def _end_orphan(self, error: BaseException) -> None:
        """A launcher kills a rank 0 that is stuck, and the system one that is too large."""
        outcome = self._mailbox.get()
        if outcome.run_dir and outcome.profile is None:
            guard = Guard("finishing the profile", Notifier(verbose=False, strict=False))
            if profile := guard(finish_orphan, Path(outcome.run_dir), error, self._settings):
                run_id = profile.tracking.run_id if profile.tracking else None
                self._mailbox.put(Outcome(profile, outcome.run_dir, run_id))

    @guarded
    def _end(self, trainer: Any, error: BaseException | None) -> None:
        if self._stage is None or self._stage.trainer is trainer:
            self._stage = None
            self._finish(error)

    def _running(self, trainer: Any, name: str) -> Stage | None:
        stage = self._stage
        ours = stage is not None and stage.name == name and stage.trainer is trainer
        return stage if ours and self._session and self._session.guard.on else None

    @guarded
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if stage := self._running(trainer, "fit"):
            stage.begin()

    @guarded
    def _loop_starts(self, trainer: Any, name: str) -> None:
        if stage := self._running(trainer, name):
            stage.loop_starts()
        self._pass_requests()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop_starts(trainer, "fit")

    @guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._running(trainer, "fit") and self._session and is_spawned(trainer):
            self._keep_logged(trainer, "fit")
            self._session.save()  # what a later hook raises reaches only the parent

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop_starts(trainer, "validate")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop_starts(trainer, "test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop_starts(trainer, "predict")

    @guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if (stage := self._running(trainer, "fit")) and stage.events:
            stage.events.validation_ends()

    @guarded
    def _batch_starts(self, trainer: Any, name: str, batch: Any, index: int, loader: int) -> None:
        if (stage := self._running(trainer, name)) and stage.events:
            step = logging_step(trainer) if stage.has_logging_step else None
            stage.events.batch_arrives(None if stage.fetches else batch, index, loader, step)
        elif name == "validate" and (stage := self._running(trainer, "fit")) and stage.events:
            stage.events.heartbeat()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch_starts(trainer, "fit", batch, batch_idx, 0)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch_starts(trainer, "validate", batch, batch_idx, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch_starts(trainer, "test", batch, batch_idx, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch_starts(trainer, "predict", batch, batch_idx, dataloader_idx)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (stage := self._stage) and stage.fetches and stage.trainer is trainer and stage.events:
            stage.guard(stage.events.batch_shown, batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        stage = None if torch.compiler.is_dynamo_compiling() else self._stage
        if stage is not None and stage.trainer is trainer:
            stage.guard(stage.loss_ready, loss)

    def __getattr__(self, name: str) -> Any:
        if name in _HUGGING_FACES_FIRST_HOOKS:
            return _refuse_hugging_face
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @functools.cached_property
    def state_key(self) -> str:
        """As Lightning's, which it asks for at every hook."""
        return type(self).__qualname__
