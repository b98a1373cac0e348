"""The step that a plan makes of a LightningModule which has no Trainer."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fitprof.estimator.api import ModelStep
from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.recording import PlannedStep, PrecisionWrapper, TrialModel
from fitprof.estimator.shapes import optimizers
from fitprof.estimator.shapes.trial import Trial
from fitprof.loops.lightning.side_steps import TrialStep
from fitprof.muting import NullObject
from fitprof.private import torch_api

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LENGTH = 100_000  # in steps, for schedules, on which no cost depends


def defines(model: Any, method: str) -> bool:
    """Whether it is a LightningModule with such a method of its own."""
    kinds = type(model).__mro__
    base = next((kind for kind in reversed(kinds) if "manual_backward" in vars(kind)), None)
    return base is not None and getattr(type(model), method) is not getattr(base, method)


def configured(model: Any) -> Any:
    """The model with its layers. If `configure_model` makes them, it does so on a copy."""
    if not defines(model, "configure_model") or any(True for _ in model.parameters()):
        return model
    model = copy.deepcopy(model)
    model.trainer = _stand_in(model)
    with torch.device("meta"):
        model.configure_model()
    return model


def training_step(model: nn.Module, given: Arguments, optimizer: Any, block: Any) -> PlannedStep:
    """Several inputs are a batch that is a tuple, and keyword inputs one that is a dict."""
    inputs, named = given
    batch = named if not inputs else inputs[0] if len(inputs) == 1 else inputs

    def start(trial: Trial, own: Any, trainer: Any, precision: PrecisionWrapper) -> Any:
        return TrialStep(trainer, trial, 0, precision.forward)

    return _step(model, batch, optimizer, block, start)


def forward_step(
    model: nn.Module, given: Arguments, loss: Any, optimizer: Any, block: Any
) -> PlannedStep:
    def start(trial: Trial, own: Any, trainer: Any, precision: PrecisionWrapper) -> Any:
        own_loss, first = trial.own(loss), next(iter(trainer.optimizers), None)
        return ModelStep(
            trial, precision.forward(own), own_loss and precision.loss(own_loss), first
        )

    return _step(model, given, optimizer, block, start)


def _step(
    model: nn.Module, inputs: Any, optimizer: Any, block: Any, start: Callable[..., Any]
) -> PlannedStep:
    found = blocks.find(model, block)

    def opened(trial: Trial) -> TrialModel:
        own, own_optimizer, own_blocks = trial.own((model, optimizer, found))

        def started(precision: PrecisionWrapper) -> Any:
            trainer = own.trainer = _stand_in(own, precision.name)
            trainer.optimizers = _optimizers(own, own_optimizer)
            return start(trial, own, trainer, precision)

        return TrialModel(own, [], own_blocks, started)

    return PlannedStep(model, inputs, opened, block=block)


def _optimizers(model: Any, given: Any) -> list[Optimizer]:
    if given is not None:
        made = given if isinstance(given, Optimizer) else given(list(model.parameters()))
    else:
        made = model.configure_optimizers() if defines(model, "configure_optimizers") else None
    leaves = torch_api.tree_leaves(made)
    return [optimizers.follow_device(leaf) for leaf in leaves if isinstance(leaf, Optimizer)]


def _stand_in(model: Any, precision: str = "32-true") -> Any:
    """What a module reads of a Trainer, at the first step of a fit on one device."""
    return SimpleNamespace(
        lightning_module=model,
        precision=precision,
        strategy=NullObject(),
        optimizers=[],
        loggers=[],
        logger=None,
        default_root_dir=".",
        datamodule=None,
        is_global_zero=True,
        training=True,
        **dict.fromkeys(("accumulate_grad_batches", "max_epochs"), 1),
        **dict.fromkeys(("world_size", "num_devices", "num_nodes"), 1),
        **dict.fromkeys(("global_step", "current_epoch", "global_rank", "local_rank"), 0),
        **dict.fromkeys(
            ("estimated_stepping_batches", "max_steps", "num_training_batches"), _LENGTH
        ),
    )
