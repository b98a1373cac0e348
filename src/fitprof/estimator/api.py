"""`fitprof.estimate`."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fitprof.estimator import optimizers
from fitprof.estimator.result import Estimate
from fitprof.estimator.routes import Job
from fitprof.estimator.shadow import NeedsValues, Obstacle
from fitprof.estimator.trial import Trial, tensors_in


def estimate(
    model_or_function: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Callable[..., Optimizer] | Optimizer | None = None,
) -> Estimate:
    """The FLOPs and memory of a training step, from shapes alone. The model stays as it was.

    Args:
        model_or_function: Called as `model_or_function(*inputs, **kwargs)`.
        inputs: Real or meta tensors, or anything that holds them.
        kwargs: Keyword inputs.
        loss: Maps the output to a scalar. The default is the sum of its floating tensors.
        optimizer: A class, a factory that takes the parameters, or an instance.
    """
    if not callable(model_or_function):
        raise TypeError(
            f"estimate takes a module or a function, not {type(model_or_function).__name__}"
        )
    if not (optimizer is None or callable(optimizer) or isinstance(optimizer, Optimizer)):
        raise TypeError(f"optimizer must be a class, a factory or an instance, not {optimizer!r}")
    job = model_job(model_or_function, (inputs, dict(kwargs or {})), loss, optimizer)
    try:
        return job.estimate()
    except NeedsValues as obstacle:
        reason = str(obstacle)
    except Obstacle as obstacle:
        raise ValueError(f"there is no estimate: {obstacle}") from None
    try:
        result = job.estimate(compute=True)
    except Obstacle as obstacle:
        raise ValueError(f"there is no estimate, on shapes or on values: {obstacle}") from None
    result.notes.insert(0, real_step_note(reason))
    return result


def real_step_note(reason: str) -> str:
    return f"The estimate's route is a real step, run apart and then undone, since {reason}."


def model_job(
    model: Callable[..., Any],
    inputs: tuple[Any, dict[str, Any]],
    loss: Callable[[Any], Tensor] | None,
    optimizer: Callable[..., Optimizer] | Optimizer | None,
    deadline: float = math.inf,
) -> Job:
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    weights = owner.parameters() if isinstance(owner, nn.Module) else ()
    devices = (tensor.device for tensor in chain(weights, tensors_in(inputs)))
    device = next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))

    def prepare(trial: Trial) -> Callable[[Any], None]:
        if isinstance(owner, nn.Module):
            trial.sandbox.add_model(owner)
        trial.sandbox.protect((model, loss))
        return ModelStep(trial, model, loss, optimizer)

    return Job(prepare, inputs, device, deadline)


class ModelStep:
    """Forward, zero_grad, backward and the optimizer's step, in Lightning's order."""

    def __init__(self, trial: Trial, model: Callable[..., Any], loss: Any, optimizer: Any) -> None:
        self._trial, self._model, self._loss = trial, model, loss
        self._factory, self._optimizer = None, None
        if isinstance(optimizer, Optimizer):
            with trial.optimizing():
                self._optimizer = optimizers.clone(optimizer, trial.sandbox)
        else:
            self._factory = optimizer

    def __call__(self, inputs: tuple[Any, dict[str, Any]]) -> None:
        trial = self._trial
        losses = self._losses(self._model(*inputs[0], **inputs[1]))
        trial.drop_gradients()
        if losses:
            with torch.autocast(trial.machine.device.type, enabled=False):
                torch.autograd.backward(losses)
        del losses
        # Only now are all of a plain function's parameters known.
        if self._factory and self._optimizer is None and trial.sandbox.parameters:
            self._optimizer = optimizers.follow_device(
                self._factory(list(trial.sandbox.parameters))
            )
        if self._optimizer:
            trial.step(self._optimizer)

    def _losses(self, output: Any) -> list[Tensor]:
        self._trial.forward_ends()
        if self._loss is None:
            with self._trial.uncounted():
                floating = (t for t in tensors_in(output) if t.requires_grad)
                return [(t.real if t.is_complex() else t).sum() for t in floating]
        value = self._loss(output)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError(f"loss must give a tensor with one element, and gave {value!r}")
        return [value] if value.requires_grad else []
