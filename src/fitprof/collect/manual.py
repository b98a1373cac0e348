"""Times the optimizers of a module that steps them itself."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from fitprof.collect.timer import FORWARD, OPTIMIZER, SlotTimer


def watch_optimizers(optimizers: Iterable[Any], timer: SlotTimer) -> list[Callable[[], None]]:
    """Returns what takes the hooks off. A closure's work is forward and backward."""

    def timed(closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            enter(FORWARD)
            try:
                return closure()
            finally:
                leave(FORWARD)

        return run

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(slot: str) -> None:
        if timer.step is not None:
            timer.push(slot)

    leave = torch.compiler.disable(timer.pop)

    def before(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        enter(OPTIMIZER)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": timed(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], timed(args[1])), kwargs
        return None

    handles = []
    for optimizer in optimizers:
        with suppress(AttributeError):  # not every optimizer is torch's
            handles.append(optimizer.register_step_pre_hook(before))
            handles.append(optimizer.register_step_post_hook(lambda *_: leave(OPTIMIZER)))
    return [handle.remove for handle in handles]
