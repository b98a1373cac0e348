"""Times what Lightning does not report: optimizers stepped by hand, and waits for other ranks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from fitprof.collect.timer import FORWARD, OPTIMIZER, SlotTimer
from fitprof.record.parts import REDUCING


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


class _TimedReduce:
    def __init__(self, reduce: Callable[..., Any], timer: SlotTimer) -> None:
        self._reduce, self._timer = reduce, timer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._timer.slot is not FORWARD:
            return self._reduce(*args, **kwargs)
        self._timer.push(REDUCING)
        try:
            return self._reduce(*args, **kwargs)
        finally:
            self._timer.pop(REDUCING)

    def __eq__(self, other: object) -> bool:
        """`self.log` raises if its reduction differs from the last call's."""
        return bool(self._reduce == getattr(other, "_reduce", other))

    def __hash__(self) -> int:
        return hash(self._reduce)


def watch_reductions(strategy: Any, timer: SlotTimer) -> Callable[[], None]:
    """With `sync_dist=True`, every rank's forward would look as slow as the slowest's."""
    if "reduce" in vars(strategy):
        return lambda: None
    strategy.reduce = _TimedReduce(strategy.reduce, timer)
    return lambda: vars(strategy).pop("reduce", None)
