"""`fitprof.estimate`, and the training step that it makes of a model or a function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fitprof.estimator import batch_search, memory
from fitprof.estimator.batches import Recordings
from fitprof.estimator.devices.gpu import Gpu, copy_to_host
from fitprof.estimator.errors import NeedsValues, Obstacle
from fitprof.estimator.isolation.child import KilledForMemory
from fitprof.estimator.result import SEARCH, Estimate
from fitprof.estimator.routes import DEPENDS_ON_VALUES, MADE_UP, EstimateJob, same_work
from fitprof.estimator.shapes import optimizers
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.estimator.shapes.sandbox import is_constant
from fitprof.estimator.shapes.trial import Trial
from fitprof.private import torch_api

_MOST_AUDITED_FLOPS, _MOST_AUDITED_BYTES = 5e10, 1 << 30


def estimate(
    model_or_function: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Callable[..., Optimizer] | Optimizer | None = None,
) -> Estimate:
    """The FLOPs and memory of a training step, from shapes alone. The model stays as it was.

    It calls the model, in a forked child where one can run, and otherwise on a copy.

    Args:
        model_or_function: Called as `model_or_function(*inputs, **kwargs)`.
        inputs: Real or meta tensors, or anything that holds them.
        kwargs: Keyword inputs.
        loss: Maps the output to a scalar. The default is the sum of its floating tensors.
        optimizer: A class, a factory that takes the parameters, or an instance.
    """
    check_step("estimate", model_or_function, optimizer)
    torch_api.load_compiler()
    job = model_job(model_or_function, Arguments(inputs, dict(kwargs or {})), loss, optimizer)
    try:
        return _by_any_route(job)
    except (Obstacle, KilledForMemory) as obstacle:
        raise ValueError(f"there is no estimate: {obstacle}") from None


def check_step(caller: str, model: Any, optimizer: Any) -> None:
    if not callable(model):
        raise TypeError(f"{caller} takes a module or a function, not {type(model).__name__}")
    if not (optimizer is None or callable(optimizer) or isinstance(optimizer, Optimizer)):
        raise TypeError(f"optimizer must be a class, a factory or an instance, not {optimizer!r}")


def _by_any_route(job: EstimateJob) -> Estimate:
    real_step = job.real_step(in_child=job.device.type == "cpu")
    try:
        on_shapes = _run(job)
    except NeedsValues as obstacle:
        reason, result = str(obstacle), _run(real_step)
    else:
        if MADE_UP not in on_shapes.notes or not _is_cheap(on_shapes):
            return on_shapes
        try:  # there is no trace to check the placeholder values, so a real step does
            reason, result = DEPENDS_ON_VALUES, _run(real_step)
        except (NeedsValues, KilledForMemory):  # its tensors are on the meta device, or too large
            return on_shapes
        if same_work(on_shapes, result):
            return on_shapes
    result.notes.insert(0, f"This estimate ran a real step on a copy of the model, since {reason}.")
    return result


def _is_cheap(cost: Estimate) -> bool:
    flops = cost.forward_flops + cost.backward_flops
    return flops <= _MOST_AUDITED_FLOPS and (cost.peak_bytes or 0) <= _MOST_AUDITED_BYTES


def _run(job: EstimateJob) -> Estimate:
    result = job.estimate_with_fallback()
    vars(result)[SEARCH] = partial(_largest_batch, job)
    return result


def _largest_batch(job: EstimateJob, limit: float, dim: int) -> int:
    recordings = Recordings(job, dim)

    def allocations_at(size: int) -> tuple[memory.Allocations, list[int]]:
        tape, sizes = recordings.sizes(size)
        return memory.as_recorded(tape), sizes

    return batch_search.largest_batch(allocations_at, limit, caching=job.device.type == "cuda")


def constants_of(model: Any, inputs: Any) -> Iterator[Tensor]:
    """The tensors whose values a run on shapes keeps, the inputs' first."""
    yield from (tensor for tensor in tensors_in(inputs) if is_constant(tensor, False))
    for module in model.modules() if isinstance(model, nn.Module) else ():
        yield from (t for t in module.buffers(recurse=False) if is_constant(t, True))
        plain = (value for value in vars(module).values() if type(value) is Tensor)
        yield from (tensor for tensor in plain if is_constant(tensor, False))


def owner_of(model: Any) -> nn.Module | None:
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def model_job(
    model: Callable[..., Any],
    inputs: tuple[Any, dict[str, Any]],
    loss: Callable[[Any], Tensor] | None,
    optimizer: Callable[..., Optimizer] | Optimizer | None,
) -> EstimateJob:
    owner = owner_of(model)
    weights = owner.parameters() if owner is not None else ()
    devices = (tensor.device for tensor in chain(weights, tensors_in(inputs)))
    device = next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))

    def prepare(trial: Trial) -> Callable[[Any], None]:
        own_model, own_loss, own_optimizer = trial.own((model, loss, optimizer))
        if (own_owner := owner_of(own_model)) is not None:
            trial.sandbox.add_model(own_owner)
        return ModelStep(trial, own_model, own_loss, own_optimizer)

    copies, in_child = copy_to_host(constants_of(owner, inputs)), device.type in ("cpu", "cuda")
    return EstimateJob(prepare, inputs, device, Gpu.of(device), copies, in_child)


class Arguments(NamedTuple):
    """The arguments of a model's call. An estimate names its input tensors after these fields."""

    inputs: tuple[Any, ...]
    kwargs: dict[str, Any]


class ModelStep:
    """Forward, zero_grad, backward and the optimizer's step, in Lightning's order."""

    def __init__(self, trial: Trial, model: Callable[..., Any], loss: Any, optimizer: Any) -> None:
        self._trial, self._model, self._loss = trial, model, loss
        self._factory, self._optimizer = None, None
        if isinstance(optimizer, Optimizer):
            with trial.optimizing():
                self._optimizer = optimizers.adopt(optimizer, trial.sandbox)
        else:
            self._factory = optimizer

    def __call__(self, inputs: tuple[Any, dict[str, Any]]) -> None:
        trial = self._trial
        losses = self._losses(self._model(*inputs[0], **inputs[1]))
        trial.drop_gradients()
        if losses:
            # Any region, even a disabled one, would keep the casts of recomputed blocks cached.
            kind = trial.interpreter.device.type
            is_casting = torch.is_autocast_enabled(kind)
            with torch.autocast(kind, enabled=False) if is_casting else nullcontext():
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
            with self._trial.interpreter.counter.paused():
                floating = (t for t in tensors_in(output) if t.requires_grad)
                return [(t.real if t.is_complex() else t).sum() for t in floating]
        value = self._loss(output)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError(f"loss must give a tensor with one element, and gave {value!r}")
        return [value] if value.requires_grad else []
