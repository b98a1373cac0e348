"""The step that a plan makes of a model or a function."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fitprof.estimator.api import ModelStep, owner_of
from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.blocks import Named
from fitprof.estimator.planning.recording import PlannedStep, PrecisionWrapper, TrialModel
from fitprof.estimator.shapes.trial import Trial


def model_step(
    model: Callable[..., Any],
    inputs: tuple[Any, dict[str, Any]],
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Callable[..., Optimizer] | Optimizer | None = None,
    block: Named | Sequence[Named] | None = None,
) -> PlannedStep:
    owner = owner_of(model) or nn.Module()
    found = blocks.find(owner, block)

    def opened(trial: Trial) -> TrialModel:
        own_model, own_loss, own_optimizer, own_owner, own_blocks = trial.own(
            (model, loss, optimizer, owner, found)
        )

        def start(precision: PrecisionWrapper) -> ModelStep:
            return ModelStep(
                trial,
                precision.forward(own_model),
                own_loss and precision.loss(own_loss),
                own_optimizer,
            )

        return TrialModel(own_owner, [], own_blocks, start)

    return PlannedStep(owner, inputs, opened, block=block)
