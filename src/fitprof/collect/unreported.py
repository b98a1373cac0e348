"""Times what Lightning does not report: optimizers stepped by hand, and waits for other ranks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from fitprof.collect.tap import Fail
from fitprof.collect.timer import FORWARD, OPTIMIZER, SlotTimer
from fitprof.record.parts import REDUCING


def _guarded(work: Callable[[str], None], fail: Fail) -> Callable[[str], None]:
    def guarded(slot: str) -> None:
        try:
            work(slot)
        except Exception as error:  # noqa: BLE001  # the boundary
            fail(error)

    return guarded


def watch_optimizers(
    optimizers: Iterable[Any], timer: SlotTimer, fail: Fail
) -> list[Callable[[], None]]:
    """Returns what takes the hooks off. A closure's work is forward and backward."""

    def push_in_step(slot: str) -> None:
        if timer.step is not None:
            timer.push(slot)

    enter, leave = (torch.compiler.disable(_guarded(w, fail)) for w in (push_in_step, timer.pop))

    def run(closure: Callable[[], Any]) -> Any:
        enter(FORWARD)
        try:
            return closure()
        finally:
            leave(FORWARD)

    def before(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        enter(OPTIMIZER)
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": partial(run, closure)}
        if len(args) == 2 and callable(args[1]):
            return (args[0], partial(run, args[1])), kwargs
        return None

    handles = []
    for optimizer in optimizers:
        with suppress(AttributeError):  # not every optimizer is torch's
            handles.append(optimizer.register_step_pre_hook(before))
            handles.append(optimizer.register_step_post_hook(lambda *_: leave(OPTIMIZER)))
    return [handle.remove for handle in handles]


class _TimedReduce:
    def __init__(self, reduce: Callable[..., Any], timer: SlotTimer, fail: Fail) -> None:
        self._reduce, self._timer = reduce, timer
        self._enter, self._leave = _guarded(timer.push, fail), _guarded(timer.pop, fail)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._timer.slot is not FORWARD:
            return self._reduce(*args, **kwargs)
        self._enter(REDUCING)
        try:
            return self._reduce(*args, **kwargs)
        finally:
            self._leave(REDUCING)

    def __eq__(self, other: object) -> bool:
        """`self.log` raises if its reduction differs from the last call's."""
        return bool(self._reduce == getattr(other, "_reduce", other))

    def __hash__(self) -> int:
        return hash(self._reduce)


def watch_reductions(strategy: Any, timer: SlotTimer, fail: Fail) -> Callable[[], None]:
    """With `sync_dist=True`, every rank's forward would look as slow as the slowest's."""
    if "reduce" in vars(strategy):
        return lambda: None
    strategy.reduce = _TimedReduce(strategy.reduce, timer, fail)
    return lambda: vars(strategy).pop("reduce", None)
