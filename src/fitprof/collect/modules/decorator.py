"""`fitprof.profile_modules`: the module table without a Trainer."""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from msgspec.structs import asdict
from torch import nn

from fitprof.collect.modules.timer import ModuleTimer, visible_modules, wrap_modules
from fitprof.collect.steps.clock import clock_for
from fitprof.estimator.api import model_job
from fitprof.estimator.isolation.child import ChildFailed, NoChild
from fitprof.estimator.shapes.sandbox import TRIAL_THREADS
from fitprof.estimator.shapes.shadow import Obstacle
from fitprof.estimator.shapes.trial import tensors_in
from fitprof.private import torch_api
from fitprof.record.parts import StepCost
from fitprof.render import terminal, views

M = TypeVar("M", bound=type[nn.Module])
_ESTIMATE_TIMEOUT_S = 30.0


class _State:
    """What is known of one decorated model."""

    def __init__(self) -> None:
        self.timer: ModuleTimer | None = None
        self.calls = 0
        self.busy = False
        self.cost: StepCost | str | None = None  # the estimate, or why there is none


# Kept beside the model, which so pickles, copies and loads as before.
_states: "weakref.WeakKeyDictionary[nn.Module, _State]" = weakref.WeakKeyDictionary()


@overload
def profile_modules(enable: M, /) -> M: ...


@overload
def profile_modules(
    enable: bool = True, profile_gpu: bool = True, skip_first: bool = True
) -> Callable[[M], M]: ...


def profile_modules(enable: Any = True, profile_gpu: bool = True, skip_first: bool = True) -> Any:
    """Decorates an `nn.Module` class. Run a model of it, and `print(model)` shows the times.

    Args:
        enable: False leaves the class as it is.
        profile_gpu: Also time the device, which synchronises once a call.
        skip_first: Leave out the first call, which pays for warming up.
    """
    if isinstance(enable, type):  # used without parentheses
        return profile_modules()(enable)

    def decorate(kind: M) -> M:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise TypeError(f"profile_modules decorates an nn.Module class, not {kind!r}")
        if enable:
            _instrument(kind, profile_gpu, skip_first)
        return kind

    return decorate


def _instrument(kind: Any, profile_gpu: bool, skip_first: bool) -> None:
    plain_call, plain_repr = kind.__call__, kind.__repr__

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or TRIAL_THREADS:
            return plain_call(self, *args, **kwargs)
        state = _states.setdefault(self, _State())
        state.calls += not state.busy
        if state.busy or (skip_first and state.calls == 1):
            return plain_call(self, *args, **kwargs)
        if state.timer is None:
            clocks = (clock_for(t.device) for t in (*self.parameters(), *tensors_in(args)))
            state.timer = ModuleTimer(next(filter(None, clocks), None) if profile_gpu else None)
        state.busy = True
        try:
            if state.cost is None and not any(map(nn.parameter.is_lazy, self.parameters())):
                state.cost = _estimate(self, args, kwargs)
            return _timed(state.timer, self, functools.partial(plain_call, self), args, kwargs)
        finally:
            state.busy = False

    @functools.wraps(plain_repr)
    def describe(self: nn.Module) -> str:
        timer = _states[self].timer if self in _states else None
        if timer is None or not timer.steps:
            return f"{plain_repr(self)}\nfitprof: no call has been timed yet"
        timer.read_device()
        cost = _states[self].cost or "the model's lazy parameters had no shapes yet"
        rows = timer.rows(self, None if isinstance(cost, str) else cost)
        table = terminal.table(views.modules(rows, len(rows), least_share=0.0, whole=True))
        if isinstance(cost, str):
            source = f"There are no FLOPs and no activations: {cost}."
        else:
            source = f"FLOPs and activations are estimated for a training step on {cost.inputs}."
            source += "".join(f" {note}" for note in cost.notes)
        return f"{plain_repr(self)}\n{terminal.inert(source)}\n{table}"

    kind.__call__, kind.__repr__ = call, describe


def _estimate(model: nn.Module, args: Any, kwargs: Any) -> StepCost | str:
    """Only ever in a child, so that the model is not called once more in this process."""
    try:
        torch_api.load_compiler()
        job = model_job(model, (args, kwargs), None, None)
        if not job.in_child:
            return f"fitprof has no model of a device of type {job.device.type}"
        job.deadline = time.monotonic() + _ESTIMATE_TIMEOUT_S
        return StepCost(**asdict(job.estimate()))
    except (Obstacle, NoChild, ChildFailed) as obstacle:
        return str(obstacle)


def _timed(timer: ModuleTimer, model: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
    timer.end_step(count=False)  # the last call's backward pass is over by now
    timer.note_inputs("", (args, kwargs))
    timer.disown((args, kwargs))
    unwrap = wrap_modules(visible_modules(model), timer)
    timer.steps += 1
    timer.resume()
    try:
        output = call(*args, **kwargs)
    finally:
        timer.pause()
        unwrap()
    timer.claim_for_root(output)
    timer.keep_hooks()
    return output
