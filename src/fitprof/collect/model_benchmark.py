"""Times a copy of a model alone, on one batch."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from fitprof.collect.rehearsal import Rehearsal, Stepper, takes_iterator
from fitprof.estimator import optimizers
from fitprof.estimator.copying import Copier
from fitprof.estimator.isolation.muting import Sink
from fitprof.estimator.sandbox import unnoticed
from fitprof.estimator.shadow import Obstacle
from fitprof.estimator.trial import tensors_in
from fitprof.private import lightning_api, torch_api

Loss = Callable[[Any, Any], Any]
_LARGEST_COPIED_BYTES = 256 << 20  # past this, a plain tensor is taken to be data, and shared


class _Alone(torch_api.TorchDispatchMode):
    """Only one rank runs the benchmark, so a collective would hang."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Obstacle("the step communicates with other ranks")
        return func(*args, **(kwargs or {}))


def _cloned(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class ModelBench:
    def __init__(self, model: Any, loss: Loss | None, trainer: Any, device: torch.device) -> None:
        self._model, self._loss, self._trainer, self._device = model, loss, trainer, device
        self._copies: dict[int, Tensor] = {}
        self._backward_s = 0.0

    def _copy(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            raise Obstacle("the model has lazy parameters that its first call creates")
        if id(tensor) not in self._copies:
            twin = _cloned(tensor)
            is_weight = isinstance(tensor, nn.Parameter)
            self._copies[id(tensor)] = (
                nn.Parameter(twin, tensor.requires_grad) if is_weight else twin
            )
        return self._copies[id(tensor)]

    def _copy_if_small(self, tensor: Tensor) -> Tensor:
        small = tensor.numel() * tensor.element_size() <= _LARGEST_COPIED_BYTES
        return self._copy(tensor) if small or id(tensor) in self._copies else tensor

    @contextmanager
    def _opened(self) -> Iterator[Rehearsal]:
        """From here on, `_model` and `_loss` are copies."""
        trainer = self._trainer
        with unnoticed(self._device), ExitStack() as undo:
            for tensor in (*self._model.parameters(), *self._model.buffers()):
                self._copy(tensor)
            copy = undo.enter_context(closing(Copier(self._copy_if_small)))
            steppers: list[Stepper] = self._idle(trainer.optimizers if trainer else [])
            rehearsal = Rehearsal(trainer, copy, steppers, self._backward)
            copy.replaced |= rehearsal.special
            if trainer is None and (earlier := lightning_api.trainer_of(self._model)):
                copy.replaced[id(earlier)] = None
            model, self._loss = copy((self._model, self._loss))
            self._model = model
            for module in model.modules():
                if isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(torch_api.scripted_state(module, self._copy))
            manual = not getattr(model, "automatic_optimization", True)
            if trainer is None and self._loss is None and manual:
                leaves = torch_api.tree_leaves(model.configure_optimizers())
                own = [leaf for leaf in leaves if isinstance(leaf, torch.optim.Optimizer)]
                steppers += [Stepper(optimizers.idle(o, lambda w: w), Sink()) for o in own]
            rehearsal.dress(model)
            if hasattr(model, "lr_schedulers"):  # some refuse to be stepped this often
                count = len(trainer.lr_scheduler_configs) if trainer else 0
                vars(model)["lr_schedulers"] = lambda: [Sink()] * count if count > 1 else Sink()
            yield rehearsal

    def _idle(self, real: list[Any]) -> list[Stepper]:
        return [Stepper(optimizers.idle(each, self._copy), Sink()) for each in real]

    def _now(self) -> float:
        if self._device.type != "cpu":
            getattr(torch, self._device.type).synchronize()
        return time.perf_counter()

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if loss.requires_grad:
            start = self._now()
            loss.backward(*args, **kwargs)
            self._backward_s += self._now() - start

    def _forward(self, rehearsal: Rehearsal, batch: Any) -> Any:
        if self._loss is not None:
            return self._loss(self._model, batch)
        if hasattr(self._model, "manual_backward"):
            if takes_iterator(self._model):
                raise Obstacle("training_step takes dataloader_iter, not a batch")
            return rehearsal.training_step(self._model, batch, 0)
        output = (
            self._model(**batch)
            if isinstance(batch, dict)
            else self._model(next(tensors_in(batch)))
        )
        return sum(tensor.sum() for tensor in tensors_in(output) if tensor.is_floating_point())

    def _iteration(self, rehearsal: Rehearsal, batch: Any) -> tuple[float, float]:
        with closing(Copier(_cloned)) as copy:
            given, self._backward_s = copy(batch), 0.0
            self._model.zero_grad()
            start = self._now()
            loss = self._forward(rehearsal, given)
            if isinstance(loss, Tensor):
                self._backward(loss)
            return self._now() - start - self._backward_s, self._backward_s

    def run(
        self, batch: Any, warmup: int, iterations: int, tick: Callable[[], None]
    ) -> dict[str, float | None]:
        """Mean milliseconds of eval forward, forward and backward."""
        distributed = self._trainer is not None and self._trainer.world_size > 1
        with self._opened() as rehearsal:

            def timed(training: bool) -> list[float]:
                if training and self._trainer is None and not self._model.training:
                    self._model.train()
                elif not training:
                    self._model.eval()
                times = []
                with torch.set_grad_enabled(training):
                    if distributed:
                        with _Alone():  # type: ignore[no-untyped-call]
                            self._iteration(rehearsal, batch)
                    for _ in range(warmup + iterations):
                        times.append(self._iteration(rehearsal, batch))
                        tick()
                return [1000 * fmean(column) for column in zip(*times[warmup:])]

            (forward, backward), (eval_forward, _) = timed(training=True), timed(training=False)
        return {"eval_forward": eval_forward, "forward": forward, "backward": backward or None}
