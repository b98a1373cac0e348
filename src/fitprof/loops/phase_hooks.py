"""Finds forward, backward and the optimizer in a loop that reports none of them, by hooks."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from fitprof.collect.steps.timer import BACKWARD, FORWARD, OPTIMIZER, OTHER, VALIDATION
from fitprof.estimator.shapes.sandbox import TRIAL_THREADS
from fitprof.estimator.shapes.trial import tensors_in
from fitprof.guard import Guard
from fitprof.private import torch_api
from fitprof.session.events import LoopEvents

# Without it, as in older versions of torch, the loss's own backward pass counts as forward.
_on_node_creation = getattr(torch.autograd.graph, "node_creation_hook", None)


def hook_optimizers(
    optimizers: Iterable[Any], before: Callable[[], Any], after: Callable[[], Any], undo: ExitStack
) -> None:
    """A compiled step is left whole, and is then not seen."""

    def hook(work: Callable[[], Any]) -> Callable[..., None]:
        hidden = torch.compiler.disable(work)

        def call(*_: Any) -> None:
            if not torch.compiler.is_compiling():
                hidden()

        return call

    for optimizer in optimizers:
        with suppress(AttributeError):  # not every optimizer is torch's
            undo.enter_context(optimizer.register_step_pre_hook(hook(before)))
            undo.enter_context(optimizer.register_step_post_hook(hook(after)))


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and in place of a container such as a ModuleList that one's."""
    for child in module.children():
        yield from _callable_parts(child) if type(child).forward is nn.Module.forward else [child]


class PhaseHooks:
    """Follows one thread's calls of a model, the backward passes through them, and the updates.

    Forward lasts from the model's call until backward begins, so it holds the loss. If no backward
    pass follows, it ends with the call. A call without gradients is validation if it comes between
    steps, or in eval mode after its step's backward pass.
    """

    def __init__(self, model: nn.Module, events: LoopEvents, guard: Guard, undo: ExitStack) -> None:
        self.fail = guard.fail
        self.autocast: torch.dtype | None = None  # of the last forward pass
        self.saw_forward = self.saw_backward = self.saw_gradients = False
        self._model, self._events, self._timer = model, events, events.timer
        self._guard, self._undo, self._thread = guard, undo, threading.get_ident()
        self._device_type = next((weight.device.type for weight in model.parameters()), "cpu")
        self._on, self._has_parts = True, False
        self._marking = ExitStack()
        self.reset()
        # A compiled function around these must not take them in.
        self.enter: Any = torch.compiler.disable(self._enter)
        self.leave: Any = torch.compiler.disable(self._leave)
        self._node_runs = torch.compiler.disable(self._first_node_runs)

    def attach(self, optimizers: Iterable[Any]) -> None:
        self._undo.callback(self.detach)
        self._undo.callback(torch_api.wrap_call(self._model, "", self))
        if type(self._model).forward is nn.Module.forward:
            self.follow_parts()
        before, after = (partial(self._guard, self._update, begins) for begins in (True, False))
        hook_optimizers(optimizers, before, after, self._undo)

    def follow_parts(self) -> None:
        """For a loop that calls the model's parts or its methods, and never the model."""
        for part in () if self._has_parts else _callable_parts(self._model):
            self._undo.callback(torch_api.wrap_call(part, "", self))
        self._has_parts = True

    def detach(self) -> None:
        self._on = False
        if self._here():
            self._marking.close()

    def reset(self) -> None:
        """Ends what a step has left open."""
        if self._timer.slot is FORWARD:
            self._timer.relabel(OTHER)
        self._marking.close()
        self._base, self._in_call, self._in_backward, self._validating = OTHER, False, False, False

    def _here(self) -> bool:
        return threading.get_ident() == self._thread and torch_api.running_node() is None

    def _enter(self, name: str, args: Any, kwargs: Any) -> str | None:
        """Returns the slot that the call interrupts."""
        if self._in_call or TRIAL_THREADS or not self._here():
            return None
        timer, step, earlier = self._timer, self._timer.step, self._timer.slot
        gradients, self._in_backward = torch.is_grad_enabled(), False
        self.saw_gradients |= gradients
        after_training = step is None or (step.backward_passes and not self._model.training)
        if after_training and self.saw_backward and not gradients:
            if earlier is not VALIDATION:
                self._events.validation_call(again=self._validating)
            self._validating = True
        elif step is None:
            return None
        else:
            self.saw_forward, self._validating = True, False
            mixed = torch.is_autocast_enabled(self._device_type)
            self.autocast = torch.get_autocast_dtype(self._device_type) if mixed else None
            self._marking.close()
            timer.switch(FORWARD)
        self._in_call = True
        return earlier

    def _leave(self, earlier: str, output: Any) -> None:
        self._in_call = False
        if self._validating:
            self._events.validation_ends()
        if self._validating or not torch.is_grad_enabled():
            if earlier is not FORWARD:
                self._timer.switch(earlier)
                return
        else:
            for tensor in tensors_in(output, 3):
                self._mark(tensor.grad_fn)
            self._events.loss_ready(output)
        self._timer.split()
        if _on_node_creation is not None:
            self._marking.enter_context(_on_node_creation(partial(self._guard, self._mark)))

    def _mark(self, node: Any) -> None:
        """Any of the nodes from the model's output to the loss may be the first to run."""
        if node is not None and self._on and not self._in_backward:
            node.register_prehook(self._node_runs)

    def _first_node_runs(self, gradients: Any) -> None:
        if self._on and not self._in_backward:
            self._guard(self._backward_begins)

    def _backward_begins(self) -> None:
        if (step := self._timer.step) is None:
            return
        self._in_backward = self.saw_backward = True
        step.backward_passes += 1
        self._timer.switch(BACKWARD)
        # A pass that builds a graph, as for a gradient penalty, is on the way to the loss.
        then = FORWARD if torch.is_grad_enabled() else self._base
        torch_api.after_backward(partial(self._guard, self._backward_ends, then))

    def _backward_ends(self, then: str) -> None:
        if self._in_backward:
            self._in_backward = False
            self._timer.switch(then)

    def _update(self, begins: bool) -> None:
        if (step := self._timer.step) is not None and self._here():
            self.reset()
            step.stepped, self._base = True, OPTIMIZER if begins else OTHER
            self._timer.switch(self._base)
