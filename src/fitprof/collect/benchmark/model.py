"""Times a copy of a model alone, on one batch."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from fitprof.estimator.copying import Copier
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.shapes.sandbox import unnoticed
from fitprof.private import dispatch_api, torch_api

Forward = Callable[[Any], Any]  # from a batch to its loss
# Of a copier, a function that copies one weight, and one that runs and times a backward pass.
CopyStep = Callable[
    [Copier, Callable[[Tensor], Tensor], Callable[..., None]], tuple[nn.Module, Forward]
]
_LARGEST_COPIED_BYTES = 256 << 20  # past this, a plain tensor is taken to be data, and shared


def _alone(operator: Any, args: Any, kwargs: Any) -> Any:
    """Refuses collectives. Only one rank runs the benchmark, so they would hang."""
    if "c10d" in operator.namespace:
        raise Obstacle("the step communicates with other ranks")
    return operator(*args, **kwargs)


def _cloned(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class ModelBench:
    """Times the copy of a model and of its step that `copy_step` makes."""

    def __init__(
        self, model: nn.Module, copy_step: CopyStep, device: torch.device, one_rank: bool = False
    ) -> None:
        self._model, self._copy_step, self._device = model, copy_step, device
        self._one_rank = one_rank  # of several
        self._copies: dict[int, Tensor] = {}
        self._backward_s = 0.0

    def _copy(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            raise Obstacle("the model has lazy parameters that its first call creates")
        if id(tensor) not in self._copies:
            twin, is_weight = _cloned(tensor), isinstance(tensor, nn.Parameter)
            self._copies[id(tensor)] = nn.Parameter(twin, twin.requires_grad) if is_weight else twin
        return self._copies[id(tensor)]

    def _copy_if_small(self, tensor: Tensor) -> Tensor:
        small = tensor.numel() * tensor.element_size() <= _LARGEST_COPIED_BYTES
        return self._copy(tensor) if small or id(tensor) in self._copies else tensor

    @contextmanager
    def _opened(self) -> Iterator[Forward]:
        """From here on, `_model` is a copy."""
        with unnoticed(self._device), ExitStack() as undo:
            for tensor in (*self._model.parameters(), *self._model.buffers()):
                self._copy(tensor)
            for module in self._model.modules():
                if isinstance(module, torch.jit.ScriptModule):  # which the copy shares
                    undo.enter_context(torch_api.scripted_state(module, self._copy))
            copier = undo.enter_context(closing(Copier(self._copy_if_small)))
            self._model, forward = self._copy_step(copier, self._copy, self._backward)
            yield forward

    def _now(self) -> float:
        if self._device.type != "cpu":
            getattr(torch, self._device.type).synchronize()
        return time.perf_counter()

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if loss.requires_grad:
            start = self._now()
            loss.backward(*args, **kwargs)
            self._backward_s += self._now() - start

    def _iteration(self, step: Forward, batch: Any) -> tuple[float, float]:
        with closing(Copier(_cloned)) as copy:
            given, self._backward_s = copy(batch), 0.0
            self._model.zero_grad()
            start = self._now()
            loss = step(given)
            if isinstance(loss, Tensor):
                self._backward(loss)
            return self._now() - start - self._backward_s, self._backward_s

    def run(
        self, batch: Any, warmup: int, iterations: int, tick: Callable[[], None]
    ) -> dict[str, float | None]:
        """Mean milliseconds of eval forward, forward and backward."""
        with self._opened() as step:

            def timed(training: bool) -> list[float]:
                times = []
                with torch.set_grad_enabled(training):
                    if self._one_rank:
                        with dispatch_api.dispatch_mode(_alone):
                            self._iteration(step, batch)
                    for _ in range(warmup + iterations):
                        times.append(self._iteration(step, batch))
                        tick()
                return [1000 * fmean(column) for column in zip(*times[warmup:])]

            forward, backward = timed(training=True)
            self._model.eval()
            eval_forward, _ = timed(training=False)
        return {"eval_forward": eval_forward, "forward": forward, "backward": backward or None}
