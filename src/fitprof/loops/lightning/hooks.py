"""Times what Lightning does not report: optimizers stepped by hand, and waits for other ranks."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from fitprof.collect.steps.slots import FORWARD, OPTIMIZER
from fitprof.guard import Guard
from fitprof.private.methods import wrap_method
from fitprof.record.parts import REDUCING
from fitprof.session.events import LoopEvents


def watch_optimizers(
    optimizers: Iterable[Any], events: LoopEvents, guard: Guard, undo: ExitStack
) -> None:
    """A closure's work is forward and backward."""
    enter = torch.compiler.disable(lambda slot: guard(events.enter, slot))
    update = torch.compiler.disable(lambda: guard(events.enter, OPTIMIZER, True))
    leave = torch.compiler.disable(lambda slot: guard(events.leave, slot))

    def run(closure: Callable[[], Any]) -> Any:
        enter(FORWARD)
        try:
            return closure()
        finally:
            leave(FORWARD)

    def before(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        update()
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": partial(run, closure)}
        if len(args) == 2 and callable(args[1]):
            return (args[0], partial(run, args[1])), kwargs
        return None

    for optimizer in optimizers:
        with suppress(AttributeError):  # not every optimizer is torch's
            undo.enter_context(optimizer.register_step_pre_hook(before))
            undo.enter_context(optimizer.register_step_post_hook(lambda *_: leave(OPTIMIZER)))


def watch_reductions(strategy: Any, events: LoopEvents, guard: Guard, undo: ExitStack) -> None:
    """With `sync_dist=True`, every rank's forward would look as slow as the slowest's."""

    def timed(reduce: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if events.slot is not FORWARD:
            return reduce(*args, **kwargs)
        guard(events.enter, REDUCING)
        try:
            return reduce(*args, **kwargs)
        finally:
            guard(events.leave, REDUCING)

    undo.callback(wrap_method(strategy, "reduce", timed))
