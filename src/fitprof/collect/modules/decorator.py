"""`fitprof.profile_modules`: the module table without a Trainer."""

import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, overload

import torch
from msgspec.structs import asdict
from torch import nn

from fitprof.analysis.derive.modules import with_estimated_work
from fitprof.collect.modules.timer import ModuleTimer, visible_modules, wrap_modules
from fitprof.collect.steps.clock import clock_for
from fitprof.estimator.api import model_job
from fitprof.estimator.batch_mapping import NotPlain, map_batch
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.isolation.child import ChildFailed, NoChild
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.estimator.shapes.sandbox import TRIAL_THREADS, is_constant
from fitprof.estimator.shapes.trial import Trial
from fitprof.private import autograd_api, torch_api
from fitprof.private.distributed_api import WholeWeights
from fitprof.private.names import Unsupported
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
        self.estimate: Callable[[nn.Module], StepCost | str] | None = None  # or why there is none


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


@functools.cache
def _obstacle() -> str | None:
    try:
        autograd_api.NODES.check()
        torch_api.CALLS.check()
    except Unsupported as error:
        return str(error)
    return None


def _instrument(kind: Any, profile_gpu: bool, skip_first: bool) -> None:
    plain_call, plain_repr = kind.__call__, kind.__repr__

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        traced = torch.compiler.is_compiling() or torch_api.is_jit_tracing()
        if traced or TRIAL_THREADS or _obstacle():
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
            state.estimate = state.estimate or _estimator(self, args, kwargs)
            return _timed(state.timer, self, functools.partial(plain_call, self), args, kwargs)
        finally:
            state.busy = False

    @functools.wraps(plain_repr)
    def describe(self: nn.Module) -> str:
        if obstacle := _obstacle():
            return f"{plain_repr(self)}\nfitprof cannot time modules on this torch: {obstacle}"
        state = _states.get(self)
        if state is None or state.estimate is None or not (timer := state.timer) or not timer.steps:
            return f"{plain_repr(self)}\nfitprof: no call has been timed yet"
        timer.read_device()
        cost = state.estimate(self)
        state.estimate = lambda _: cost
        rows = timer.rows(self, WholeWeights(self))
        rows = rows if isinstance(cost, str) else with_estimated_work(rows, cost)
        content = views.modules(rows, len(rows), least_share=0.0, whole=True)
        table = terminal.table(content, whole_rows=True)
        if isinstance(cost, str):
            source = f"There are no FLOPs and no activations: {cost}."
        else:
            inputs = cost.inputs or "its inputs"
            source = f"FLOPs and activations are estimated for a training step on {inputs}."
            source += "".join(f" {note}" for note in cost.notes)
        return f"{plain_repr(self)}\n{terminal.inert(source)}\n{table}"

    kind.__call__, kind.__repr__ = call, describe


def _estimator(model: nn.Module, args: Any, kwargs: Any) -> Callable[[nn.Module], StepCost | str]:
    """Keeps what the estimate of this call needs, so that only a model that is printed pays."""

    def hollow(tensor: torch.Tensor) -> torch.Tensor:
        if is_constant(tensor, False) or tensor.layout != torch.strided or tensor.is_nested:
            return tensor.detach()
        return torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)

    modes = {name: module.training for name, module in model.named_modules()}
    mixed = {
        k: torch.get_autocast_dtype(k) for k in ("cpu", "cuda") if torch.is_autocast_enabled(k)
    }
    try:
        return functools.partial(_estimate, map_batch((args, kwargs), hollow), modes, mixed)
    except NotPlain:  # its tensors cannot be replaced, and must not be kept
        cost = _estimate((args, kwargs), modes, mixed, model)
        return lambda _: cost


def _estimate(
    inputs: Any, modes: dict[str, bool], mixed: dict[str, torch.dtype], model: nn.Module
) -> StepCost | str:
    """Only ever in a child, so that the model is not called once more in this process."""

    def prepare(trial: Trial) -> Callable[[Any], None]:
        for name, module in model.named_modules():
            module.training = modes.get(name, module.training)
        for kind, dtype in mixed.items():
            torch.autocast(kind, dtype).__enter__()
        return job.prepare(trial)

    try:
        torch_api.load_compiler()
        job = model_job(model, inputs, None, None)
        if not job.in_child:
            return f"fitprof has no model of a device of type {job.device.type}"
        deadline = time.monotonic() + _ESTIMATE_TIMEOUT_S
        return StepCost(**asdict(replace(job, prepare=prepare, deadline=deadline).estimate()))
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
