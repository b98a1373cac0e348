"""Turns the first fit of an unchanged script into a trial. It runs as Python starts."""

import inspect
import random
import traceback
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any

from fitprof.imports import after_import
from fitprof.loops import accelerate
from fitprof.loops.planning import script
from fitprof.loops.trial import failures, places, skipping, updates
from fitprof.muting import mute_loggers
from fitprof.private.transformers_api import TRAINER_MODULE
from fitprof.tune.arguments import MIXED_PRECISION, OF_DDP
from fitprof.tune.inside import running_trial

_FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")


def attach() -> None:
    trial = running_trial()
    trial.confine()
    if trial.config.plan is not None:
        script.attach()
        return
    after_import("torch", _prepare_torch)
    after_import("torch.utils.checkpoint", skipping.watch_checkpointing)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, _prepare_lightning)
    after_import("transformers.training_args", _later("training_arguments", "attach"))
    after_import(TRAINER_MODULE, _prepare_hugging_face)
    after_import("fitprof.loops.plain", _prepare_profiler)
    after_import(accelerate.MODULE, _prepare_accelerate)
    if trial.config.draws is not None:  # the script's own seeds come later, and so they hold
        random.seed(0)
        after_import("numpy.random", lambda module: module.seed(0))
        after_import("torch", lambda module: module.manual_seed(0))


def _later(module: str, function: str) -> Callable[..., Any]:
    """An adapter imports its framework, so it is imported only once that is complete."""
    return lambda *args: getattr(import_module(f"fitprof.loops.trial.{module}"), function)(*args)


def _prepare_torch(torch: Any) -> None:
    changes = running_trial().config.changes
    places.on_creation(torch.utils.data.DataLoader, "dataset")
    fused = {"fused": True} if changes.get("fused_optimizer") else {}
    for name in _FUSABLE:
        places.on_creation(getattr(torch.optim, name), None, **fused)
    flags = {name: changes[name] for name in OF_DDP if name in changes}
    places.on_creation(torch.nn.parallel.DistributedDataParallel, None, **flags)
    skipping.watch_empty_cache(torch.cuda)
    updates.watch(torch)


def _prepare_lightning(package: Any) -> None:
    trial, kind = running_trial(), package.Trainer
    precision = trial.config.changes.get("precision")
    places.on_creation(kind, None, **({"precision": precision} if precision else {}))
    kind.log_dir = property(lambda _: str(trial.scratch))
    mute_loggers(package.loggers.Logger)
    original = kind.fit

    @wraps(original)
    def fit(trainer: Any, model: Any, *arguments: Any, **options: Any) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        if any(isinstance(f.f_locals.get("self"), package.tuner.Tuner) for f, _ in frames):
            with updates.expected():  # a part of the script's set-up
                original(trainer, model, *arguments, **options)
            return
        with failures.ending_the_trial():
            model = _later("lightning", "add_trial")(trainer, model)
            original(trainer, model, *arguments, **options)

    kind.fit = fit


def _prepare_hugging_face(module: Any) -> None:
    original = module.Trainer.train

    @wraps(original)
    def train(trainer: Any, *arguments: Any, **options: Any) -> None:
        with failures.ending_the_trial():
            _later("hugging_face", "run")(
                trainer, partial(original, trainer, *arguments, **options)
            )

    module.Trainer.train = train


def _prepare_profiler(module: Any) -> None:
    _later("plain", "attach")(module.Profiler)


def _prepare_accelerate(module: Any) -> None:
    precision = running_trial().config.changes.get("precision")
    mixed = MIXED_PRECISION.get(str(precision))
    original = module.Accelerator.__init__

    @wraps(original)
    def create(self: Any, *arguments: Any, **options: Any) -> None:
        forced = {"mixed_precision": mixed} if mixed else {}
        original(self, *arguments, **options | forced)
        places.note_call("Accelerator")

    module.Accelerator.__init__ = create
    accelerate.attach(module, dict)
