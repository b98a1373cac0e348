"""Marks the end of a backward pass, in which a rank only waits for the others' gradients."""

from typing import Any

from fitprof.collect.steps.slots import BACKWARD, GRADIENT_WAIT
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.private import autograd_api
from fitprof.session.events import LoopEvents


class GradientWait:
    """Without other ranks, it does nothing."""

    def __init__(self, events: LoopEvents, notifier: Notifier, world_size: int) -> None:
        self._events, self._guard = events, Guard("timing the wait for gradients", notifier)
        self._guard.on = world_size > 1

    def before_pass(self, loss: Any) -> None:
        if self._guard.on and (node := getattr(loss, "grad_fn", None)) is not None:
            self._guard(autograd_api.at_last_gradient, node, self._begins)

    def inside_pass(self) -> None:
        self._guard(autograd_api.after_gradients, self._begins)

    def _begins(self) -> None:
        if self._events.slot is BACKWARD:
            self._guard(self._events.switch, GRADIENT_WAIT)
