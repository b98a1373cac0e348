"""Puts fake tensors in place of a model's tensors, and follows the modules that run.

The model is the child process's own, or a copy.
"""

import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from fitprof.costs.table import USERS_RULES
from fitprof.estimator.devices.gpu import call_on_meta
from fitprof.estimator.devices.kernels import as_on_cuda
from fitprof.estimator.errors import NeedsValues, Obstacle
from fitprof.estimator.shapes import quantized
from fitprof.estimator.shapes.fake_tensor import FakeStorage, FakeTensor, TensorSpec, fake_tensor
from fitprof.estimator.shapes.interpreter import Interpreter
from fitprof.estimator.shapes.substitutes import Substitutes
from fitprof.estimator.tape import BUFFERS, INPUTS, PARAMETERS
from fitprof.private import autograd_api, dispatch_api, torch_api

Resize = Callable[[Tensor], Tensor]

_READS_SIZE = (Tensor.size, Tensor.__len__, Tensor.dim)  # as at the length of a data set
_READS_DEVICE = tuple(getattr(Tensor, name).__get__ for name in ("device", "is_cuda", "is_meta"))
_WHEN_FINITE = {
    getattr(owner, name): name == "isfinite"
    for owner in (torch, Tensor)
    for name in ("isnan", "isinf", "isfinite")
}
_redispatch = getattr(torch.overrides, "redispatch_function", None)  # older versions lack it
_SKIPPED = "fitprof_skipped"
FAILED_IN = "fitprof_module"  # the attribute of an error that names where it was raised
TRIAL_THREADS: set[int] = set()  # what these threads run is no real work, so nothing may time it


@contextmanager
def unnoticed(device: torch.device) -> Iterator[None]:
    """For running the user's code on a copy: no random draw or section of it remains."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type in ("cpu", "meta") else [device]
    with (
        torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        TRIAL_THREADS.add(threading.get_ident())
        try:
            yield
        finally:
            TRIAL_THREADS.discard(threading.get_ident())
            random.setstate(python)
            np.random.set_state(numpy)


def is_constant(tensor: Tensor, is_buffer: bool) -> bool:
    """Whether a run on shapes keeps this tensor's values: models branch on masks and lengths."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    return not tensor.requires_grad and (is_buffer or not tensor.dim())


class Sandbox(TorchFunctionMode):
    """Swaps fake tensors in. As a function mode, it also catches those outside any module."""

    def __init__(
        self, interpreter: Callable[..., Interpreter], on_backward: Callable[[], None]
    ) -> None:
        super().__init__()
        self.interpreter, self._on_backward = interpreter(self.adopt, self._in_pass), on_backward
        self.names: dict[nn.Module, str] = {}
        self.parameters: list[FakeTensor] = []
        self.buffers: list[FakeTensor] = []
        self.resize: Resize | None = None
        self.substitutes = Substitutes()
        # For a plan: every tensor that it meets is on the device, and has the type that this gives.
        self.placed_as: Callable[[Tensor, str], torch.dtype] | None = None
        self.host_copies: dict[int, tuple[Tensor, Tensor]] = {}  # of tensors on a modelled GPU
        self.packings: dict[nn.Module, quantized.Packing] = {}  # of layers that a plan quantizes
        self._fakes: dict[int, tuple[Tensor, FakeTensor]] = {}
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}  # of packed layers
        self._storages: dict[int, FakeStorage] = {}
        self._undo = ExitStack()
        self._thread = threading.get_ident()
        self._inputs: list[Any] = []
        self._in_backward = False
        self._passes: set[int] = set()
        # A dispatch mode sees only the parts of a composite operator, which may have a user's rule.
        self._counted_whole = {
            function: name
            for name in USERS_RULES
            if not name.startswith("aten.") and dispatch_api.is_composite(name)
            for operator in dispatch_api.overloads(name)
            for function in (operator, operator.overloadpacket)
        }

    @contextmanager
    def opened(self) -> Iterator[None]:
        interpreter = self.interpreter
        with self._undo as undo:
            undo.enter_context(
                unnoticed(torch.device("cpu") if interpreter.gpu else interpreter.device)
            )
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            undo.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(autograd_api.eager_backward())
            if interpreter.gpu is not None:
                undo.enter_context(as_on_cuda(interpreter.gpu, interpreter.autocast))
            hooks = nn.modules.module
            undo.enter_context(hooks.register_module_forward_pre_hook(self._enter))
            undo.enter_context(hooks.register_module_forward_hook(self._leave, always_call=True))
            undo.callback(self._close)
            yield

    def _close(self) -> None:
        self.interpreter.closed = True
        torch.clear_autocast_cache()
        for real, _ in self._fakes.values():  # a custom Function can reach a real leaf
            if real.is_leaf and isinstance(real.grad, FakeTensor):
                real.grad = None

    def adopt(self, real: Tensor, kind: str | None = None) -> FakeTensor:
        if isinstance(real, FakeTensor):
            return real
        if id(real) not in self._fakes:
            with dispatch_api.no_torch_function(), dispatch_api.no_dispatch_modes():
                self._fakes[id(real)] = (real, self._make_fake(real, kind))
        return self._fakes[id(real)][1]

    def renewable(self, real: Tensor) -> Callable[[], None]:
        """For an input. Returns what undoes a step's changes to it: the next gets a new batch."""
        first = self.adopt(real)
        spec, memory, values = first.spec, first.memory, first.memory.values

        def renew() -> None:
            memory.values, memory.borrowed = values, values is not None
            if not real.requires_grad:
                self._fakes[id(real)] = (real, fake_tensor(spec, memory))

        return renew

    def _make_fake(self, real: Tensor, kind: str | None) -> FakeTensor:
        interpreter = self.interpreter
        if nn.parameter.is_lazy(real):
            interpreter.stop(Obstacle("the model has lazy parameters that its first call creates"))
        wrapper = type(real).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wrapper or real.layout != torch.strided or real.is_nested or real.is_quantized:
            interpreter.stop(Obstacle("the step uses sharded, sparse, nested or quantized tensors"))
        is_parameter = isinstance(real, nn.Parameter)
        kind = PARAMETERS if is_parameter else kind or INPUTS
        source = self.host_copies[id(real)][1] if id(real) in self.host_copies else real
        unreadable = source.is_meta or (source.is_cuda and interpreter.gpu is not None)
        if self.resize and kind == INPUTS:
            source = self.resize(torch.empty_like(source, device="meta") if unreadable else source)
        device = interpreter.device if source.is_meta or real.is_meta else real.device
        if self.placed_as and (real.dim() or kind in (PARAMETERS, BUFFERS)):
            device, dtype = interpreter.device, self.placed_as(real, kind)
            if dtype != source.dtype:
                keeps = not unreadable and is_constant(source, kind == BUFFERS)
                source = (
                    source.to(dtype)
                    if keeps
                    else torch.empty_like(source, dtype=dtype, device="meta")
                )
        identity, storage = dispatch_api.storage_identity(source), source.untyped_storage()
        memory = self._storages.get(identity) if source is real else None
        if memory is None:
            # A batch that is a slice of a data set in memory costs its own size, not the set's.
            size = min(storage.nbytes(), source.nbytes) if kind == INPUTS else storage.nbytes()
            memory = interpreter.allocate(size, device, kind)
            memory.size = storage.nbytes()
            readable = not (unreadable or source.is_meta)
            if readable and (interpreter.compute or is_constant(source, kind == BUFFERS)):
                memory.values, memory.borrowed = storage, True
            if source is real and size == memory.size:
                self._storages[identity] = memory
        with torch.inference_mode(False):
            made: Any = fake_tensor(TensorSpec.of(source, device), memory)
            if is_parameter:
                made = nn.Parameter(made, real.requires_grad)
                self.parameters.append(made)
            elif real.requires_grad:
                made.requires_grad_()
                if not real.is_leaf:  # only such a tensor may be changed in place
                    with torch.enable_grad():
                        made = _NonLeaf.apply(made)
        if kind == BUFFERS:
            self.buffers.append(made)
        vars(made).update({k: v for k, v in vars(real).items() if k not in vars(made)})
        return made  # type: ignore[no-any-return]

    def add_model(self, model: nn.Module, name: str = "") -> None:
        for layer in model.modules():
            if layer not in self.names and (packing := quantized.packing_of(layer)):
                self.packings[layer] = packing
            if layer not in self.names and layer in self.packings:
                self._pack(layer)
        for real in model.parameters():
            self.adopt(real)
        for buffer in model.buffers():
            self.adopt(buffer, BUFFERS)
        for dotted, module in list(model.named_modules(prefix=name)):
            if module not in self.names:
                self.names[module] = torch_api.plain_name(dotted)
                self._swap_attributes(module)
                self._adapt(module)

    def _pack(self, layer: Any) -> None:
        shape = quantized.features(layer)
        assert shape is not None
        with dispatch_api.no_torch_function(), dispatch_api.no_dispatch_modes():
            packed = quantized.packed_weight(shape, self.packings[layer])
        self._fakes[id(layer.weight)] = (layer.weight, self.adopt(packed))
        self._forwards[layer] = partial(quantized.forward, layer, shape, self.packings[layer])

    def _swap_attributes(self, module: nn.Module) -> None:
        """They are put back, since a copy's code may also call a module that was not copied."""

        def swapped(value: Any) -> Any:
            return self._fakes[id(value)][1] if id(value) in self._fakes else value

        attributes = vars(module)
        self._undo.callback(attributes.update, dict(attributes))
        self._undo.callback(attributes.clear)
        for name, value in attributes.items():
            if type(value) is list and value and isinstance(value[0], Tensor):
                attributes[name] = [swapped(item) for item in value]
            elif isinstance(value, dict) and name in torch_api.TENSOR_TABLES:
                attributes[name] = {key: swapped(item) for key, item in value.items()}
            else:
                attributes[name] = swapped(value)

    def _adapt(self, module: nn.Module) -> None:
        if isinstance(module, nn.RNNBase):
            self.interpreter.recorder.in_library.add(self.names[module])
        if module in self._forwards:
            vars(module)["forward"] = self._forwards[module]
        elif isinstance(module, torch.jit.ScriptModule):
            self._undo.enter_context(torch_api.scripted_state(module, self.adopt))
        elif isinstance(module, nn.SyncBatchNorm):  # the same work, without the other ranks
            vars(module)["forward"] = partial(nn.BatchNorm2d.forward, module)
        elif isinstance(module, nn.RNNBase) and torch.backends.cudnn.enabled:
            # cuDNN wants the weights' addresses.
            self._undo.callback(setattr, torch.backends.cudnn, "enabled", True)
            torch.backends.cudnn.enabled = self.interpreter.device.type != "cuda"
        elif any(kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__):
            for name in ("forward", "update", "compute"):
                vars(module)[name] = partial(self._tolerate, module, getattr(module, name))

    def _tolerate(
        self, metric: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """A metric reads values, but its result is only logged, so that need not end the run."""
        interpreter = self.interpreter
        earlier, in_metric, interpreter.in_metric = (
            interpreter.obstacle,
            interpreter.in_metric,
            True,
        )
        try:
            if vars(metric).get(_SKIPPED):  # it has no state to compute from
                return torch.empty((), device="meta")
            return method(*args, **kwargs)
        except Obstacle:
            if earlier or in_metric:  # the outer call must not go on without this one's result
                raise
            interpreter.obstacle, vars(metric)[_SKIPPED] = None, True
            return torch.empty((), device="meta")
        finally:
            interpreter.in_metric = in_metric

    def _enter(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if module not in self.names:  # a function's model, or one made on the spot
            caller = self.interpreter.counter.tree.stack[-1].name
            name = f"{caller}.{type(module).__name__}".lstrip(".")
            if not caller and name in self.names.values():
                name += f"_{len(self.names)}"
            with dispatch_api.no_torch_function(), dispatch_api.no_dispatch_modes():
                self.add_model(module, name)
        self.interpreter.counter.tree.enter(self.names[module])
        self._inputs.append([tuple(arg.spec.shape) for arg in args if isinstance(arg, FakeTensor)])

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() != self._thread or not self._inputs:
            return
        shapes, error = self._inputs.pop(), sys.exc_info()[1]
        if error is not None:  # the error is not kept: it would keep its frames' tensors alive
            name = self.names.get(module) or "the model"
            inputs = ", ".join(map(str, shapes)) or "none"
            where = f"{name} ({type(module).__name__}), input shapes {inputs}"
            vars(error).setdefault(FAILED_IN, where)
        self.interpreter.counter.tree.leave()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_SIZE and id(args[0]) not in self._fakes:
            return func(*args, **kwargs or {})
        if func in _READS_DEVICE and self.interpreter.gpu is not None and not self.placed_as:
            return func(*args)  # of a real tensor; a fake tensor answers for itself
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple):
            args = (torch_api.tree_map_only(FakeTensor, FakeTensor.item, args[0]), *args[1:])
        args = self._swap(args)
        kwargs = dict(zip(kwargs, self._swap(tuple(kwargs.values())))) if kwargs else {}
        if func is Tensor.backward or func is torch.autograd.backward:
            return self._backward(func, types, args, kwargs)
        if func is Tensor.data_ptr:
            self.interpreter.stop(
                NeedsValues("the step passes a tensor's data_ptr() to other code")
            )
        if func in self._counted_whole and self.interpreter.counter.counting:
            return self._count_whole(func, args, kwargs)
        func, args, kwargs = self.substitutes(func, args, kwargs)
        self.interpreter.plain_integers = func is dispatch_api.pad_packed_sequence.value
        out = call_on_meta(func, args, kwargs) if self.interpreter.gpu else func(*args, **kwargs)
        if func in _WHEN_FINITE and isinstance(out, FakeTensor):
            out.memory.expected = _WHEN_FINITE[func]
        return out

    def _count_whole(self, func: Any, args: Any, kwargs: Any) -> Any:
        counter, name = self.interpreter.counter, self._counted_whole[func]
        with counter.paused():
            out = func(*args, **kwargs)
        node = autograd_api.running_node()
        work = counter.work(name, USERS_RULES[name], node, args, kwargs, out)
        counter.count(name, work, node, args, out)
        return out

    def _backward(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """A mode is off inside a call, and activation checkpointing runs the user's code there."""
        if not self._in_backward:  # `Tensor.backward` calls the other one
            self._on_backward()
        earlier, self._in_backward = self._in_backward, True
        try:
            if self.interpreter.gpu is None:
                return func(*args, **kwargs)
            with self:
                if _redispatch is not None:
                    return _redispatch(func, types, args, kwargs)
                if func is Tensor.backward:
                    return torch.autograd.backward(args[0], kwargs.pop("gradient"), **kwargs)
                # Given no tensor, it does not come back here.
                inputs = _edges(kwargs.pop("inputs") or ()) or None
                return func(_edges(args[0]), inputs=inputs, **kwargs)
        finally:
            self._in_backward = earlier

    def _in_pass(self) -> None:
        """In older versions, `torch.autograd.backward` tells no mode. Its pass is found here."""
        number = autograd_api.backward_pass_id()
        if not (self._in_backward or number in self._passes):
            self._passes.add(number)
            callers = [frame.f_code for frame, _ in traceback.walk_stack(None)]
            # None is for `torch.autograd.grad`, and two for a reentrant checkpoint's pass.
            if callers.count(torch.autograd.backward.__code__) == 1:
                self._on_backward()

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._swap(item) for item in value])
        if (
            type(value) is FakeTensor
            or not isinstance(value, Tensor)
            or autograd_api.is_mapped(value)
        ):
            return value
        return (
            value if any(value is plain for plain in self.interpreter.plain) else self.adopt(value)
        )


def _edges(tensors: Any) -> list[Any]:
    return [get_gradient_edge(t) if isinstance(t, Tensor) else t for t in tensors]


class _NonLeaf(torch.autograd.Function):
    """Turns a leaf fake tensor into a non-leaf one."""

    @staticmethod
    def forward(ctx: Any, tensor: FakeTensor) -> FakeTensor:
        return fake_tensor(tensor.spec, tensor.memory)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        return None
