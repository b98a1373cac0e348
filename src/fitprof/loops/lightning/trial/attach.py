"""Turns the first fit of an unchanged script into a trial. It runs as Python starts."""

import inspect
import random
import sys
import traceback
from functools import partial, wraps
from typing import Any

from fitprof.imports import after_import
from fitprof.muting import mute_loggers
from fitprof.record.redact import describe
from fitprof.tune import protocol
from fitprof.tune.inside import running_trial

_PASSED_OVER = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
)
_FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")


def attach() -> None:
    trial = running_trial()
    trial.confine()
    after_import("torch", _prepare_torch)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, _prepare_lightning)
    if trial.config.draws is not None:  # the script's own seeds come later, and so they hold
        random.seed(0)
        after_import("numpy.random", lambda module: module.seed(0))
        after_import("torch", lambda module: module.manual_seed(0))


def _caller() -> str | None:
    """The nearest line outside torch, Lightning and this file."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] not in _PASSED_OVER:
            return f"{frame.f_code.co_filename}:{line}"
    return None


def _on_creation(kind: type[Any], attribute: str | None = None, **forced: Any) -> None:
    """Notes where each instance, or else its `attribute`, is first seen, and forces arguments."""
    original = kind.__init__

    @wraps(original)
    def create(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options | forced)
        if place := _caller():
            key = id(getattr(self, attribute) if attribute else self)
            running_trial().places[key] = place

    kind.__init__ = create


def _prepare_torch(torch: Any) -> None:
    # Lightning makes a loader anew to give it a sampler. The dataset stays the same.
    _on_creation(torch.utils.data.DataLoader, "dataset")
    fused = {"fused": True} if running_trial().config.changes.get("fused_optimizer") else {}
    for name in _FUSABLE:
        _on_creation(getattr(torch.optim, name), None, **fused)


def _prepare_lightning(package: Any) -> None:
    trial, kind = running_trial(), package.Trainer
    precision = trial.config.changes.get("precision")
    _on_creation(kind, None, **({"precision": precision} if precision else {}))
    kind.log_dir = property(lambda _: str(trial.scratch))
    mute_loggers(package.loggers.Logger)
    original = kind.fit

    @wraps(original)
    def fit(trainer: Any, model: Any, *arguments: Any, **options: Any) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        if any(isinstance(f.f_locals.get("self"), package.tuner.Tuner) for f, _ in frames):
            original(trainer, model, *arguments, **options)  # a part of the script's set-up
        else:
            _try(trainer, model, partial(original, trainer), arguments, options)

    kind.fit = fit


def _try(trainer: Any, model: Any, fit: Any, arguments: Any, options: Any) -> None:
    failure = protocol.Failure("the fit trained on no batch")
    try:
        from fitprof.loops.lightning.trial.callback import add_trial

        fit(add_trial(trainer, model, _caller()), *arguments, **options)
    except BaseException as error:  # noqa: BLE001  # the script's own handlers must not run
        traceback.print_exc()
        memory = (MemoryError, sys.modules["torch"].OutOfMemoryError)
        # The CPU's allocator, and a rank that was spawned, raise no type of their own.
        worded = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        failure = protocol.Failure(describe(error), isinstance(error, memory) or worded)
    running_trial().end(protocol.FAILURE, failure)
