"""Finds forward, backward and the optimizer in a loop that reports none of them, by hooks."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from fitprof.collect.steps.slots import BACKWARD, FORWARD, OPTIMIZER, OTHER, VALIDATION
from fitprof.collect.steps.timer import Step
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.estimator.shapes.sandbox import TRIAL_THREADS
from fitprof.private import autograd_api, torch_api
from fitprof.session.events import LoopEvents
from fitprof.session.session import Session

_MISSED = (
    "The optimizer also ran outside a step, and that work is not in the profile. steps() must be "
    "the outermost wrapper, as in steps(itertools.cycle(loader)), and one iterator must be kept."
)
_LOSS_IN_FORWARD = (
    "Before torch 2.14, backward shows only when it reaches the model. So forward includes the "
    "loss's own backward pass, and whatever the loop does between the loss and backward()."
)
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


def _is_container(module: nn.Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is nn.Module.forward


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and in place of a container such as a ModuleList that one's."""
    for child in module.children():
        yield from _callable_parts(child) if _is_container(child) else [child]


class PhaseHooks:
    """Follows one thread's calls of a model, the backward passes through them, and the updates.

    Forward lasts from the model's call to the last operator of the loss, or on a device's clock
    until backward begins. If no backward pass follows, it ends with the call.
    """

    def __init__(
        self, model: nn.Module, optimizers: list[Any], events: LoopEvents, session: Session
    ) -> None:
        self.fail = session.guard.fail
        self.autocast: torch.dtype | None = None  # of the last forward pass
        self.trains = bool(optimizers)  # or a backward pass has run
        self.attached = self.saw_forward = self.saw_gradients = False
        self._model, self._optimizers = model, optimizers
        self._events, self._timer, self._notifier = events, events.timer, session.notifier
        self._guard, self._undo, self._thread = session.guard, session.undo, threading.get_ident()
        self._evaluated_in: int | None = None  # the last step that evaluated before its backward
        self._device_type = next((weight.device.type for weight in model.parameters()), "cpu")
        self._on, self._has_parts, self._validating, self._missed = True, False, False, False
        self._marking, self._last_node_at = ExitStack(), 0
        self._marks_nodes: bool | None = None
        self.backward_is_compiled = autograd_api.watch_for_compiled_backward()
        self.reset()
        # A compiled function around these must not take them in.
        self.enter: Any = torch.compiler.disable(self._enter)
        self.leave: Any = torch.compiler.disable(self._leave)
        self._node_runs = autograd_api.node_hook(self._first_node_runs)

    def attach(self) -> None:
        autograd_api.PASSES.check()
        self._undo.callback(self.detach)
        self._follow(self._model)
        self.attached = True
        if _is_container(self._model):
            self.follow_parts()
        before, after = (partial(self._guard, self._update, begins) for begins in (True, False))
        hook_optimizers(self._optimizers, before, after, self._undo)

    def _follow(self, module: nn.Module) -> None:
        self._undo.callback(torch_api.wrap_call(module, "", self))

    def follow_again(self) -> None:
        if not torch_api.is_watched(self._model):
            self._follow(self._model)

    def follow_parts(self) -> None:
        """For a loop that calls the model's parts or its methods, and never the model."""
        for part in () if self._has_parts else _callable_parts(self._model):
            self._follow(part)
        self._has_parts = True

    def detach(self) -> None:
        self._on = False
        if self.attached and self._here():
            self._marking.close()

    def reset(self) -> None:
        """Ends what a step has left open."""
        if self._timer.slot is FORWARD:
            self._timer.relabel(OTHER)
        self._marking.close()
        self._base, self._in_call, self._in_backward = OTHER, False, False
        step = self._timer.step  # one that only validated leads on to the next
        self._validating &= step is not None and FORWARD not in step.spent

    def in_eval_mode(self) -> bool:
        """A container's own mode says nothing: the loop sets those of its parts."""
        parts = _callable_parts(self._model) if _is_container(self._model) else [self._model]
        return not any(part.training for part in parts)

    def _validates(self, step: Step | None) -> bool:
        """Whether a call without gradients is validation, and no part of the training."""
        if step is None or not (self.trains and self.in_eval_mode()):
            return step is None and self.trains
        if step.backward_passes:
            return True
        # One that comes before backward in every step makes targets, as pseudo-labels do.
        earlier, self._evaluated_in = self._evaluated_in, step.index
        return earlier != step.index - 1 and FORWARD not in step.spent

    def _here(self) -> bool:
        return threading.get_ident() == self._thread and autograd_api.running_node() is None

    def _enter(self, name: str, args: Any, kwargs: Any) -> str | None:
        """Returns the slot that the call interrupts."""
        if self._in_call or TRIAL_THREADS:
            return None
        if autograd_api.running_node() is not None and not self._in_backward:
            self._backward_begins(self._base)  # a checkpoint had hidden the model's nodes
        timer, step, earlier = self._timer, self._timer.step, self._timer.slot
        if not self._here():
            return None
        gradients, self._in_backward = torch.is_grad_enabled(), False
        self.saw_gradients |= gradients
        if earlier is VALIDATION:  # a whole pass is
            return None
        if not gradients and self._validates(step):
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
        gradients = torch.is_grad_enabled()
        if self._validating or not (gradients or earlier is FORWARD):
            self._timer.switch(earlier)
            return
        self._timer.split()
        if self._marks_nodes is None:  # once: other hooks would have the pass compiled again
            self._marks_nodes = not autograd_api.compiles_backward()
        for tensor in tensors_in(output, 3) if gradients else ():
            self._mark(tensor.grad_fn if self._marks_nodes else None)
            if self._timer.step is not None and autograd_api.is_mapped(tensor):
                self._timer.step.countable = False  # a trace lacks the mapped dimension
        self._events.output_ready(output)
        if _on_node_creation is not None and self._marks_nodes:
            self._marking.enter_context(_on_node_creation(partial(self._guard, self._mark)))
        self._timer.split(OTHER)  # this hook's own time
        if self.backward_is_compiled():  # nothing else would end the forward pass
            self._timer.switch(OTHER)

    def _mark(self, node: Any) -> None:
        """Any of the nodes from the model's output to the loss may be the first to run."""
        if node is not None and self._on and not self._in_backward:
            self._last_node_at = self._timer.now()
            node.register_prehook(self._node_runs)

    def _first_node_runs(self) -> None:
        if self._on and not self._in_backward:
            # A pass that builds a graph, as for a gradient penalty, is on the way to the loss.
            self._guard(self._backward_begins, FORWARD if torch.is_grad_enabled() else self._base)

    def _backward_begins(self, then: str) -> None:
        if (step := self._timer.step) is None:
            return
        self._in_backward = self.trains = True
        step.backward_passes += 1
        if _on_node_creation is None:
            self._notifier.note("steps", _LOSS_IN_FORWARD)
        elif self._timer.slot is FORWARD and self._timer.clock is None:
            self._timer.relabel(OTHER, since=self._last_node_at)
        self._timer.switch(BACKWARD)
        if self._events.has_other_ranks:
            autograd_api.after_gradients(partial(self._guard, self._events.gradients_ready))
        autograd_api.after_backward(partial(self._guard, self._backward_ends, then))

    def _backward_ends(self, then: str) -> None:
        if self._in_backward:
            self._in_backward = False
            self._timer.switch(then)

    def _update(self, begins: bool) -> None:
        if (step := self._timer.step) is not None and self._here():
            self.reset()
            step.stepped, self._base = True, OPTIMIZER if begins else OTHER
            self._timer.switch(self._base)
        elif self._timer.step is None and not self._missed and self._here():
            self._missed = True
            self._notifier.note("steps", _MISSED)
            self._notifier.warn(f"fitprof: {_MISSED}")
