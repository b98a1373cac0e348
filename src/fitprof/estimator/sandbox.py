"""Puts shadows in place of the user's tensors for a while, and follows the modules that run."""

import io
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fitprof.estimator.ledger import BUFFERS, INPUTS, PARAMETERS
from fitprof.estimator.machine import Machine, OutOfTime
from fitprof.estimator.shadow import Block, NeedsValues, Obstacle, Shadow, Spec, shadow
from fitprof.estimator.snapshot import Snapshot, same_random_state
from fitprof.estimator.stand_ins import stand_in
from fitprof.private import torch_api

Resize = Callable[[Tensor], Tensor]

_ONLY_LOOKS = (Tensor.size, Tensor.__len__, Tensor.dim)  # as at the length of a data set
FAILED_IN = "fitprof_module"  # the attribute of an error that names where it was raised
TRIAL_THREADS: set[int] = set()  # what these threads run is no real work, so nothing may time it


@contextmanager
def unnoticed(device: torch.device) -> Iterator[None]:
    """For a trial of the user's code: no random draw, warning, print or section of it remains."""
    with (
        same_random_state(device),
        warnings.catch_warnings(),
        redirect_stdout(io.StringIO()),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        warnings.simplefilter("ignore")
        TRIAL_THREADS.add(threading.get_ident())
        try:
            yield
        finally:
            TRIAL_THREADS.discard(threading.get_ident())


class Sandbox(TorchFunctionMode):
    """As a function mode it also catches the real tensors that no snapshot reached."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.names: dict[nn.Module, str] = {}
        self.parameters: list[Shadow] = []
        self.buffers: list[Shadow] = []
        self.resize: Resize | None = None
        self.on_backward: Callable[[], None] = lambda: None
        self.special: dict[int, Any] = {}  # stand-ins, by the id of what they stand for
        self._snapshots = [Snapshot(self.replace)]
        self._shadows: dict[int, tuple[Tensor, Shadow]] = {}
        self._blocks: dict[int, Block] = {}
        self._undo = ExitStack()
        self._thread = threading.get_ident()
        self._inputs: list[Any] = []
        machine.adopt = self.adopt

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._undo as undo:
            undo.enter_context(unnoticed(self.machine.device))
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            undo.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
            if torch_api.compiler_loaded():
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            hooks = nn.modules.module
            undo.enter_context(hooks.register_module_forward_pre_hook(self._enter))
            undo.enter_context(hooks.register_module_forward_hook(self._leave, always_call=True))
            undo.callback(self._restore)
            yield

    def _restore(self) -> None:
        for snapshot in reversed(self._snapshots):
            snapshot.restore()
        torch.clear_autocast_cache()
        for generator, state in self.machine.generators.items():
            generator.set_state(state)
        for real, _ in self._shadows.values():  # a custom Function can reach a real leaf
            if real.is_leaf and isinstance(real.grad, Shadow):
                real.grad = None

    def release(self) -> None:
        """Drops every shadow, so that those still alive are known to have leaked."""
        self.machine.closed, self.machine.obstacle = True, None
        for held in (self._shadows, self._blocks, self.parameters, self.buffers, self.special):
            held.clear()

    def protect(self, value: Any) -> Any:
        """Has `value` put back afterwards. Returns what to use in its place."""
        with torch_api.no_torch_function(), torch_api.no_dispatch_modes():
            return self._snapshots[-1].visit(value)

    def replace(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            # Tensors that the step may never touch are left for the function mode to catch.
            return self.adopt(value) if id(value) in self._shadows else value
        if id(value) in self.special:
            return self.special[id(value)]
        return stand_in(value, self.machine.stop, self.protect)

    def adopt(self, real: Tensor, kind: str | None = None) -> Shadow:
        if isinstance(real, Shadow):
            return real
        if id(real) not in self._shadows:
            with torch_api.no_torch_function(), torch_api.no_dispatch_modes():
                self._shadows[id(real)] = (real, self._shadow(real, kind))
        return self._shadows[id(real)][1]

    def renewable(self, real: Tensor) -> Callable[[], None]:
        """For an input. Returns what undoes a step's changes to it: the next gets a new batch."""
        first = self.adopt(real)
        spec, block, values = first.spec, first.block, first.block.values

        def renew() -> None:
            block.values, block.borrowed = values, values is not None
            if not real.requires_grad:
                self._shadows[id(real)] = (real, shadow(spec, block))

        return renew

    def _shadow(self, real: Tensor, kind: str | None) -> Shadow:
        machine = self.machine
        if nn.parameter.is_lazy(real):
            machine.stop(Obstacle("the model has lazy parameters that its first call creates"))
        wrapper = type(real).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wrapper or real.layout != torch.strided or real.is_nested or real.is_quantized:
            machine.stop(Obstacle("the step uses sharded, sparse, nested or quantized tensors"))
        is_parameter = isinstance(real, nn.Parameter)
        kind = PARAMETERS if is_parameter else kind or INPUTS
        source = self.resize(real) if self.resize and kind == INPUTS else real
        device = machine.device if source.is_meta else source.device
        identity, storage = torch_api.storage_identity(source), source.untyped_storage()
        block = self._blocks.get(identity) if source is real else None
        if block is None:
            # A batch that is a slice of a data set in memory costs its own size, not the set's.
            size = min(storage.nbytes(), source.nbytes) if kind == INPUTS else storage.nbytes()
            block = machine.block(size, device, kind)
            block.size = storage.nbytes()
            constant = not (source.is_floating_point() or source.is_complex()) or (
                not source.requires_grad and (kind == BUFFERS or not source.dim())
            )
            if not source.is_meta and (machine.compute or constant):
                block.values, block.borrowed = storage, True
            if source is real and size == block.size:
                self._blocks[identity] = block
        with torch.inference_mode(False):
            made: Any = shadow(Spec.of(source, device), block)
            if is_parameter:
                made = nn.Parameter(made, real.requires_grad)
                self.parameters.append(made)
            elif real.requires_grad:
                made.requires_grad_()
                if not real.is_leaf:  # only such a tensor may be changed in place
                    with torch.enable_grad():
                        made = _Relay.apply(made)
        if kind == BUFFERS:
            self.buffers.append(made)
        vars(made).update({k: v for k, v in vars(real).items() if k not in vars(made)})
        return made  # type: ignore[no-any-return]

    def add_model(self, model: nn.Module, name: str = "") -> None:
        for real in model.parameters():
            self.adopt(real)
        for buffer in model.buffers():
            self.adopt(buffer, BUFFERS)
        # A snapshot of its own: an earlier one may have seen these before they had shadows.
        snapshot = Snapshot(self.replace)
        self._snapshots.append(snapshot)
        found = [
            (n, module)
            for n, module in model.named_modules(prefix=name)
            if module not in self.names
        ]
        for dotted, module in found:
            self.names[module] = torch_api.plain_name(dotted)
            snapshot.visit(module)
            self._adapt(module)

    def _adapt(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self._undo.enter_context(torch_api.scripted_state(module, self.adopt))
        elif isinstance(module, nn.SyncBatchNorm):  # the same work, without the other ranks
            vars(module)["forward"] = partial(nn.BatchNorm2d.forward, module)
        elif isinstance(module, nn.RNNBase) and torch.backends.cudnn.enabled:
            # cuDNN wants the weights' addresses.
            self._undo.callback(setattr, torch.backends.cudnn, "enabled", True)
            torch.backends.cudnn.enabled = self.machine.device.type != "cuda"
        elif any(kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__):
            for name in ("forward", "update", "compute"):
                vars(module)[name] = partial(self._tolerate, getattr(module, name))

    def _tolerate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A metric reads values, but its result is only logged, so that need not end the run."""
        earlier = self.machine.obstacle
        try:
            return method(*args, **kwargs)
        except Obstacle as obstacle:
            if isinstance(obstacle, OutOfTime) or earlier:
                raise
            self.machine.obstacle = None
            return torch.empty((), device="meta")

    def _enter(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if module not in self.names:  # a function's model, or one made on the spot
            caller = self.machine.tally.tree.stack[-1].name
            name = f"{caller}.{type(module).__name__}".lstrip(".")
            if not caller and name in self.names.values():
                name += f"_{len(self.names)}"
            with torch_api.no_torch_function(), torch_api.no_dispatch_modes():
                self.add_model(module, name)
        self.machine.tally.tree.enter(self.names[module])
        self._inputs.append([tuple(arg.spec.shape) for arg in args if isinstance(arg, Shadow)])

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() != self._thread or not self._inputs:
            return
        shapes, error = self._inputs.pop(), sys.exc_info()[1]
        if error is not None:  # the error is not kept: it would keep its frames' tensors alive
            name = self.names.get(module) or "the model"
            inputs = ", ".join(map(str, shapes)) or "none"
            where = f"{name} ({type(module).__name__}), input shapes {inputs}"
            vars(error).setdefault(FAILED_IN, where)
        self.machine.tally.tree.leave()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ONLY_LOOKS and id(args[0]) not in self._shadows:
            return func(*args, **kwargs or {})
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple):
            args = (torch_api.tree_map_only(Shadow, Shadow.item, args[0]), *args[1:])
        args = self._swap(args)
        kwargs = dict(zip(kwargs, self._swap(tuple(kwargs.values())))) if kwargs else {}
        if func is Tensor.backward or func is torch.autograd.backward:
            self.on_backward()
        elif func is Tensor.data_ptr:
            self.machine.stop(NeedsValues("the step hands a tensor's address to other code"))
        self.machine.plain_integers = func is torch_api.PAD_PACKED_SEQUENCE
        return func(*args, **kwargs)

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._swap(item) for item in value])
        if type(value) is Shadow or not isinstance(value, Tensor) or torch_api.is_mapped(value):
            return value
        return value if any(value is plain for plain in self.machine.plain) else self.adopt(value)


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Shadow) -> Shadow:
        return shadow(tensor.spec, tensor.block)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        return None
