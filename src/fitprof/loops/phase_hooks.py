"""Finds forward, backward and the optimizer in a loop that reports none of them, by hooks."""

import inspect
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from fitprof.collect.steps.slots import BACKWARD, FORWARD, OPTIMIZER, OTHER, VALIDATION
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.estimator.shapes.sandbox import TRIAL_THREADS
from fitprof.loops.gradient_wait import GradientWait
from fitprof.private import autograd_api, torch_api
from fitprof.record.notes import RoutineNote
from fitprof.record.parts import Setup
from fitprof.session.events import LoopEvents
from fitprof.session.session import Session

_MISSED = (
    "The optimizer also ran outside a step, and that work is not in the profile. steps() must be "
    "the outermost wrapper, as in steps(itertools.cycle(loader)), and one iterator must be kept."
)
_LOSS_IN_FORWARD = RoutineNote(
    "Before torch 2.14, backward shows only when it reaches the model. So forward includes the "
    "loss's own backward pass, and whatever the loop does between the loss and backward()."
)
_LONG_LOSS = RoutineNote(
    "The loop runs many operators after the model's call, and following each would slow it. So "
    "forward includes their backward pass."
)
_MOST_NODES = 100  # after the model's call; each costs about 6 µs to follow
_on_node_creation = getattr(torch.autograd.graph, "node_creation_hook", None)


def hook_optimizers(
    optimizers: Iterable[Any], before: Callable[[], Any], after: Callable[[], Any], undo: ExitStack
) -> None:
    for optimizer in optimizers:
        with suppress(AttributeError):  # not every optimizer is torch's
            undo.enter_context(optimizer.register_step_pre_hook(autograd_api.eager_hook(before)))
            undo.enter_context(optimizer.register_step_post_hook(autograd_api.eager_hook(after)))


def _is_container(module: nn.Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is nn.Module.forward


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and in place of a container such as a ModuleList that one's."""
    for child in module.children():
        yield from _callable_parts(child) if _is_container(child) else [child]


@dataclass
class Seen:
    """What the hooks have seen of one step."""

    forward: bool = False
    backward: bool = False
    update: bool = False
    mapped: bool = False  # the model ran under vmap, whose dimension a trace lacks


class PhaseHooks:
    """Follows one thread's calls of a model, the backward passes through them, and the updates.

    Forward lasts from the model's call to the last operator of the loss, or on a device's clock
    until backward begins. If no backward pass follows, it ends with the call.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Any],
        events: LoopEvents,
        session: Session,
        setup: Setup,
    ) -> None:
        self.fail = session.guard.fail
        self.autocast: torch.dtype | None = None  # of the last forward pass
        self.trains = bool(optimizers)  # or a backward pass has run
        self.attached = self.in_step = self.saw_forward = self.saw_gradients = False
        self.step, self._steps = Seen(), 0
        self._model, self._optimizers = model, optimizers
        self._events, self._notifier = events, session.notifier
        self._gradient_wait = GradientWait(events, session.notifier, setup.world_size)
        self._on_hosts_clock = setup.clock == "host"
        self._guard, self._undo, self._thread = session.guard, session.undo, threading.get_ident()
        self._evaluated_in: int | None = None  # the last step that evaluated before its backward
        self._device_type = next((weight.device.type for weight in model.parameters()), "cpu")
        self._on, self._has_parts, self._validating, self._missed = True, False, False, False
        self._marking, self._last_node_at = False, 0  # new nodes get a hook
        self._marker: Any = _on_node_creation and _on_node_creation(
            partial(self._guard, self._mark_new)
        )
        self._marks_nodes: bool | None = None
        self._nodes, self._long_loss = 0, False
        self._finds_compiled = autograd_api.watch_for_compiled_backward()
        self.backward_is_compiled = self._finds_compiled()
        self.reset()
        # A compiled function around these must not take them in.
        self.enter: Any = torch.compiler.disable(self._enter)
        self.leave: Any = torch.compiler.disable(self._leave)
        self._node_runs = autograd_api.eager_hook(self._first_node_runs)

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
            self._stop_marking()

    def _stop_marking(self) -> None:
        if self._marking:
            self._marking = False
            self._marker.__exit__(None, None, None)

    def reset(self) -> None:
        """Ends what a forward pass has left open."""
        if self._events.slot is FORWARD:
            self._events.switch(OTHER, since_ns=0)
        self._stop_marking()
        self._base, self._in_call, self._in_backward = OTHER, False, False
        # A step that only validated leads on to the next.
        self._validating &= self.in_step and not self.step.forward

    def step_ends(self) -> Seen:
        self.reset()
        seen, self.step = self.step, Seen()
        self._steps += seen.forward
        self.backward_is_compiled = not seen.backward and self._finds_compiled()
        return seen

    def in_eval_mode(self) -> bool:
        """A container's own mode says nothing: the loop sets those of its parts."""
        parts = _callable_parts(self._model) if _is_container(self._model) else [self._model]
        return not any(part.training for part in parts)

    def _validates(self) -> bool:
        """Whether a call without gradients is validation, and no part of the training."""
        if not (self.in_step and self.trains and self.in_eval_mode()):
            return self.trains and not self.in_step
        if self.step.backward:
            return True
        # One that comes before backward in every step makes targets, as pseudo-labels do.
        earlier, self._evaluated_in = self._evaluated_in, self._steps
        return earlier != self._steps - 1 and not self.step.forward

    def _here(self) -> bool:
        return threading.get_ident() == self._thread and autograd_api.running_node() is None

    def _enter(self, name: str, args: Any, kwargs: Any) -> str | None:
        """Returns the slot that the call interrupts."""
        if self._in_call or TRIAL_THREADS:
            return None
        if not self._here():
            if not self._in_backward and autograd_api.running_node() is not None:
                self._backward_begins(self._base)  # a checkpoint had hidden the model's nodes
            return None
        events, earlier = self._events, self._events.slot
        gradients, self._in_backward = torch.is_grad_enabled(), False
        self.saw_gradients |= gradients
        if earlier is VALIDATION:  # a whole pass is
            return None
        if not gradients and self._validates():
            if self._validating:  # then so was the time since the last call
                events.switch(VALIDATION, since_ns=0)
                events.switch(VALIDATION)
            else:
                events.validation_begins(in_step=True)
            self._validating = True
        elif not self.in_step:
            return None
        else:
            self.saw_forward, self.step.forward, self._validating = True, True, False
            mixed = torch.is_autocast_enabled(self._device_type)
            self.autocast = torch.get_autocast_dtype(self._device_type) if mixed else None
            self._stop_marking()
            events.switch(FORWARD)
        self._in_call = True
        return earlier

    def _leave(self, earlier: str, output: Any) -> None:
        self._in_call = False
        if self._validating:
            self._events.validation_ends()
        gradients = torch.is_grad_enabled()
        if self._validating or not (gradients or earlier is FORWARD):
            self._events.switch(earlier)
            return
        if self._marks_nodes is None:  # once: other hooks would have the pass compiled again
            self._marks_nodes = not autograd_api.compiles_backward()
        self._events.heartbeat()  # forward has lasted at least until now
        tensors = (output,) if type(output) is torch.Tensor else tensors_in(output, 3)
        for tensor in tensors if gradients else ():
            self._mark(tensor.grad_fn if self._marks_nodes else None)
            self.step.mapped |= autograd_api.is_mapped(tensor)
        self._events.loss_ready(output)
        follows, self._nodes = not self._long_loss or self._events.instrumented, 0
        if self._marker and self._marks_nodes and follows and not self._marking:
            self._marker.__enter__()
            self._marking = True
        if self.backward_is_compiled:  # nothing else would end the forward pass
            self._events.switch(OTHER)

    def _mark_new(self, node: Any) -> None:
        self._nodes += 1
        self._long_loss |= self._nodes > _MOST_NODES and not self._in_backward
        self._mark(node)

    def _mark(self, node: Any) -> None:
        """Any of the nodes from the model's output to the loss may be the first to run."""
        if node is not None and self._on and not self._in_backward:
            self._last_node_at = time.perf_counter_ns()
            node.register_prehook(self._node_runs)

    def _first_node_runs(self) -> None:
        if self._on and not self._in_backward:
            # A pass that builds a graph, as for a gradient penalty, is on the way to the loss.
            self._guard(self._backward_begins, FORWARD if torch.is_grad_enabled() else self._base)

    def _backward_begins(self, then: str) -> None:
        if not self.in_step:
            return
        self._in_backward = self.trains = self.step.backward = True
        if _on_node_creation is None:
            self._notifier.note("steps", _LOSS_IN_FORWARD)
        elif self._long_loss and not self._marking:
            self._notifier.note("steps", _LONG_LOSS)
        elif self._events.slot is FORWARD and self._on_hosts_clock:  # a device's cannot go back
            self._events.switch(OTHER, since_ns=self._last_node_at)
        self._events.enter(BACKWARD)
        self._gradient_wait.inside_pass()
        autograd_api.after_backward(partial(self._guard, self._backward_ends, then))

    def _backward_ends(self, then: str) -> None:
        if self._in_backward:
            self._in_backward = False
            self._events.leave(BACKWARD, then)

    def _update(self, begins: bool) -> None:
        if not self._here():
            return
        if self.in_step:
            self.reset()
            self.step.update, self._base = True, OPTIMIZER if begins else OTHER
            if begins:
                self._events.enter(OPTIMIZER, updates=True)
            else:
                self._events.leave(OPTIMIZER, OTHER)
        elif not self._missed:
            self._missed = True
            self._notifier.note("steps", _MISSED)
            self._notifier.warn(f"fitprof: {_MISSED}")
