"""Attaches a session to a Trainer, for one fit or evaluation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fitprof.collect.steps.batches import flatten_loaders
from fitprof.guard import Guard
from fitprof.loops.description import describe_loaders
from fitprof.loops.gradient_wait import GradientWait
from fitprof.loops.lightning import description, hooks
from fitprof.loops.lightning.actions import Actions
from fitprof.loops.lightning.profiler_proxy import ProfilerProxy
from fitprof.private import lightning_api
from fitprof.private.lightning_api import before_loader_starts
from fitprof.private.methods import wrap_method
from fitprof.session.events import LoopEvents
from fitprof.session.launch import Launch
from fitprof.session.session import Session
from fitprof.settings import Settings

T = TypeVar("T")


class Stage:
    """One stage of a Trainer. It attaches in `setup` and begins later: a Tuner's trials do not."""

    def __init__(
        self,
        callback: Any,
        settings: Settings,
        trainer: Any,
        name: str,
        session: Session,
        launch: Launch | None,
    ) -> None:
        self.trainer, self.name = trainer, name
        self.fetches = description.takes_iterator(trainer.lightning_module, name)
        self.events: LoopEvents | None = None
        self.has_logging_step = False
        self._callback, self._settings, self._launch = callback, settings, launch
        self._session, self.guard, self._undo = session, session.guard, session.undo
        self._proxy = ProfilerProxy(trainer.profiler, session.guard)

    def attach(self, failed: Callable[[BaseException], None]) -> None:
        self.trainer.profiler = self._proxy
        self._undo.callback(self._remove_proxy)
        announce = partial(self.guard, self._loader_ready)
        self._hook("timing the loader's start", before_loader_starts, self.name, announce)
        if description.is_spawned(self.trainer):
            self._hook("hearing of a rank's exception", lightning_api.on_failure, failed)

    def _private(self, part: str, use: Callable[..., T], *args: Any) -> T | None:
        """A private name that this Lightning lacks costs only the part that uses it."""
        return Guard(part, self._session.notifier)(use, self.trainer, *args)

    def _hook(self, part: str, install: Callable[..., Callable[[], None]], *args: Any) -> None:
        if undo := self._private(part, install, *args):
            self._undo.callback(undo)

    def _remove_proxy(self) -> None:
        self._proxy.follow(None)
        if self.trainer.profiler is self._proxy:
            self.trainer.profiler = self._proxy.inner

    def begin(self) -> None:
        trainer, settings = self.trainer, self._settings
        run = self._run = description.describe(trainer, self.name, settings.peak_flops)
        manual = self.name == "fit" and not trainer.lightning_module.automatic_optimization
        own_run = partial(description.logger_run, trainer)
        events = self.events = self._session.begin(run, self._launch, own_run)
        self._gradient_wait = GradientWait(events, self._session.notifier, trainer.world_size)
        if manual:
            hooks.watch_optimizers(trainer.optimizers, events, self.guard, self._undo)
        if trainer.world_size > 1 and not run.setup.compiled:
            hooks.watch_reductions(trainer.strategy, events, self.guard, self._undo)
        if self.name != "predict" and not self.fetches:
            hear = partial(self.guard, events.batch_shown, None)
            self._hook(
                "reading logged batch sizes", lightning_api.on_logged_batch_size, self.name, hear
            )
        actions = Actions(
            trainer, self.name, events, self.guard, self._callback, settings.spans or {}
        )
        self._proxy.follow(actions.span_for)
        if self.name == "fit":
            starts = partial(self.guard, self._validates, actions)
            self._hook("timing validation's start", before_loader_starts, "val", starts)
            logging_step = self._private("following the loggers' step", lightning_api.logging_step)
            self.has_logging_step = logging_step is not None
        if manual and run.setup.compiled:
            self._proxy.hide_from_compiler()

    def _validates(self, actions: Actions) -> None:
        loaders = flatten_loaders(self.trainer.val_dataloaders)
        restarted = (each for each in loaders if not getattr(each, "persistent_workers", True))
        if self.events is not None:
            self.events.validation_loader_ready(loaders)
        actions.validation_starts_loader(sum(each.num_workers for each in restarted))

    def loss_ready(self, loss: Any) -> None:
        if self.events is not None:
            self.events.loss_ready(loss)
            self._gradient_wait.before_pass(loss)

    def _loader_ready(self) -> None:
        if self.events is None and self.name != "fit":
            self.begin()
        if self.events and any(each is self._callback for each in self.trainer.callbacks):
            self.events.loader_ready()

    def keep_logged(self) -> None:
        logged = self._private("keeping the logged metrics", lightning_api.logged_metrics)
        self._session.keep_logged(logged or {})

    def loop_starts(self) -> None:
        if self.events is None and self.name != "fit":  # its loader's start went unseen
            self.begin()
        if self.events is not None:
            describe_loaders(self._run.setup, self._run.loaders())
            self._session.send_params()
            planned = description.planned_length
            length = self._private("foreseeing the run's length", planned, self.name)
            self._session.loop_starts(*length or (math.inf, math.inf))
            if self.name != "fit":
                self.events.epoch_begins()
            else:
                self._session.resumes(self.trainer.ckpt_path, lambda: self.trainer.global_step)
                self._undo.callback(wrap_method(self.trainer, "save_checkpoint", self._saves))

    def _saves(self, save: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        self.guard(self._session.saves_checkpoint, args[0] if args else kwargs.get("filepath"))
        return save(*args, **kwargs)
