"""Runs torch's operators on fake tensors, and records their work and memory.

Integer and constant tensors keep their values, since models branch on masks and lengths. With
`compute`, every tensor does: that is a real step, on memory that is copied before it is written.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NoReturn

import torch
from torch import Generator

from fitprof.estimator.devices.autocast import Autocast
from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.errors import NeedsValues, Obstacle
from fitprof.estimator.shapes import inference
from fitprof.estimator.shapes.allocations import AllocationLog
from fitprof.estimator.shapes.fake_tensor import FakeStorage, FakeTensor, TensorSpec, fake_tensor
from fitprof.estimator.shapes.guesses import Guess, Guesser
from fitprof.estimator.shapes.inference import OperatorInfo, Output
from fitprof.estimator.shapes.recorder import Recorder
from fitprof.estimator.shapes.work_counter import WorkCounter
from fitprof.estimator.tape import PARAMETERS, TEMPORARIES, WORKSPACES
from fitprof.private import autograd_api, dispatch_api

_MOST_KNOWN_FLOATS = 1 << 20
_MOST_KNOWN_INTEGERS = 1 << 22
_aten = torch.ops.aten
_COMPARES_WHOLE = ("aten.equal", "aten.allclose")
# How the expected outcome of a check for NaN or infinity passes through an operator.
_LOGIC: dict[str, Callable[[list[Any]], bool]] = {
    **dict.fromkeys(("aten.any", "aten.bitwise_or", "aten.logical_or", "aten.sum"), any),
    **dict.fromkeys(("aten.all", "aten.bitwise_and", "aten.logical_and", "aten._to_copy"), all),
    **dict.fromkeys(("aten.bitwise_not", "aten.logical_not"), lambda values: not values[0]),
}


class Interpreter:
    """Gives each operator's results as fake tensors, inside its `mode`."""

    def __init__(
        self,
        device: torch.device,
        gpu: Gpu | None,
        compute: bool,
        guess: Guess,
        adopt: Callable[[torch.Tensor], FakeTensor],
        in_pass: Callable[[], None],
    ) -> None:
        self.mode = dispatch_api.dispatch_mode(self.dispatch)
        self.device, self.gpu, self.compute = device, gpu, compute
        self.allocations, self.counter, self.autocast = (
            AllocationLog(device),
            WorkCounter(),
            Autocast(),
        )
        self.recorder = Recorder(self.allocations, self.counter.tree, device)
        self.guesser = Guesser(guess)
        self._adopt = adopt  # gives the fake tensor for a real one
        self._in_pass = in_pass  # comes before each operator of a backward pass
        self.optimizing = self.closed = self.in_metric = False
        self.plain_integers = False  # for C++ that reads and writes lengths by address
        self.plain: list[torch.Tensor] = []
        self.obstacle: Obstacle | None = None  # kept, since the user's code may catch it
        self._hardware = gpu or Gpu.of(device)  # a real step runs on the device itself
        self._infos: dict[Any, OperatorInfo] = {}
        self._results: dict[Any, Any] = {}
        self._workspaces: set[bool] = set()  # forward's and backward's

    def stop(self, obstacle: Obstacle) -> NoReturn:
        self.obstacle = self.obstacle or obstacle
        raise obstacle

    def allocate(self, size: int, device: torch.device, kind: str = TEMPORARIES) -> FakeStorage:
        return FakeStorage(self, size, self.allocations.allocate(size, device, kind))

    def read(self, tensor: FakeTensor, reader: Callable[[torch.Tensor], Any]) -> Any:
        with dispatch_api.no_torch_function(), dispatch_api.no_dispatch_modes():
            if tensor.memory.values is not None:
                return reader(tensor.known(to_write=True))
            try:
                if tensor.numel() > _MOST_KNOWN_INTEGERS:
                    raise NeedsValues("the step reads a large tensor with tolist() or numpy()")
                placeholder = self._guess(tensor.dtype, tensor.memory.expected)
            except Obstacle as obstacle:
                self.stop(obstacle)
            return reader(torch.full(tensor.shape, placeholder, dtype=tensor.dtype))

    def _guess(self, dtype: torch.dtype, expected: bool | None = None) -> Any:
        if self.in_metric or self.closed or self.compute:
            raise NeedsValues("the step calls .item() or branches on a tensor's value")
        return self.guesser.value(dtype, expected)

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.closed:
            return inference.call_with(func, args, kwargs, _left_over)
        with dispatch_api.no_torch_function():
            # Autograd detaches what it saves only under a dispatch mode, so that is no call.
            if func is _aten.detach.default and type(args[0]) is FakeTensor:
                return self._view(args[0].spec, args[0])
            self.autocast.expire_cache()
            try:
                return self._run(func, args, kwargs)
            except Obstacle as obstacle:
                self.stop(obstacle)

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        info = self._infos.get(operator)
        if info is None:
            info = self._infos[operator] = OperatorInfo(operator, self.device, self._hardware)
        if info.communicates:
            raise Obstacle("the step communicates with other ranks")
        if info.composite:  # only under inference_mode do these come this far
            with self.mode:
                return operator.decompose(*args, **kwargs)
        if operator.namespace == "profiler" or (
            self.plain_integers and operator is _aten.empty.memory_format and _is_long(kwargs)
        ):
            return operator(*args, **kwargs)
        if operator is _aten.lift_fresh.default:  # torch.tensor(...)
            device = self.device if args[0].is_meta else args[0].device
            return self._wrap(inference.results(args[0], [], device), [], info, args[0])
        tensors: list[FakeTensor] = []
        key: list[Any] = [operator, *kwargs]
        args = self._scan(args, tensors, key)
        kwargs = dict(zip(kwargs, self._scan(kwargs.values(), tensors, key))) if kwargs else kwargs
        node, call = autograd_api.running_node(), tuple(key)
        if node is not None:
            self._in_pass()
        self.recorder.before(node)
        out = self._evaluate(operator, info, args, kwargs, tensors, call)
        here = bool(tensors) and tensors[0].spec.device.type == self.device.type
        if info.uses_cublas and here:
            self._reserve_workspace(in_backward=node is not None)
        if info.name in _LOGIC and isinstance(out, FakeTensor):
            expected = [tensor.memory.expected for tensor in tensors]
            out.memory.expected = None if None in expected else _LOGIC[info.name](expected)
        caller = self.counter.tree.running(node)
        if info.scratch and here:
            self.allocations.scratch(info.scratch(*args, out=out), (caller, info.name))
        if node is not None and operator is _aten.add.Tensor:
            out.memory.entry.is_sum = not autograd_api.is_view(args[0])
        counts, work, number = self.counter.counting and not self.optimizing, None, 0
        if counts or self.recorder.for_plan:
            work = self.counter.work(info.name, info.rule, node, args, kwargs, out)
        if counts:
            self.counter.count(info.name, work, node, args, out)
        if self.recorder.for_plan:
            number = self.recorder.describe(info, call, (args, kwargs, out), work, caller.name)
        if number:
            written = info.written(args, kwargs) if info.in_place else out
            self.recorder.connect(caller.name, tensors, written)
        self.recorder.called(caller.name, number, waits=info.reads_values)
        return out

    def _reserve_workspace(self, in_backward: bool) -> None:
        """The backward pass has a thread, and so a workspace, of its own."""
        if in_backward not in self._workspaces:
            self._workspaces.add(in_backward)
            assert self._hardware is not None
            self.allocations.allocate(
                self._hardware.cublas_workspace_bytes(), self.device, WORKSPACES
            )

    def _scan(self, values: Any, tensors: list[FakeTensor], key: list[Any]) -> list[Any]:
        """Swaps in fake tensors, lists them, and builds the key for the cache of results."""
        scanned = []
        for value in values:
            if isinstance(value, torch.Tensor):
                value = value if type(value) is FakeTensor else self._adopt(value)
                tensors.append(value)
                key.append(value.spec)
            elif isinstance(value, list | tuple):
                key.append(len(value))
                value = self._scan(value, tensors, key)
            else:
                value = None if isinstance(value, Generator) else value  # it must not advance
                key += (type(value), value)
            scanned.append(value)
        return scanned

    def _evaluate(
        self,
        operator: Any,
        info: OperatorInfo,
        args: Any,
        kwargs: Any,
        tensors: list[FakeTensor],
        key: Any,
    ) -> Any:
        known = all(tensor.memory.values is not None for tensor in tensors)
        device = self._result_device(kwargs, tensors)
        if info.reads_values and known:
            return self._execute(operator, info, args, kwargs, tensors)
        if operator is dispatch_api.read_scalar.value:
            if self.optimizing:  # a norm or a flag, which does not change what is allocated
                return 1.0 if tensors[0].is_floating_point() else 1
            return self._guess(tensors[0].dtype, tensors[0].memory.expected)
        if info.name in _COMPARES_WHOLE:
            return self._guess(torch.bool)
        if info.name == "aten._is_all_true" and not known:  # only checks ask this: let them pass
            return self._run(_aten.lift_fresh.default, [torch.tensor(True)], {})
        if operator is dispatch_api.pack_sequences.value:
            return self._pack(info, *args)
        if info.in_place and (self.optimizing or len({t.spec.shape for t in tensors}) == 1):
            results = None
            specs = [tensor.spec for tensor in info.written(args, kwargs)]
        else:
            if key not in self._results:
                if known and self.compute and not self.optimizing and not operator.is_view:
                    return self._execute(operator, info, args, kwargs, tensors)
                try:
                    self._results[key] = inference.infer(operator, info, args, kwargs, device)
                except NeedsValues:
                    if not known:
                        if (chosen := inference.selected(info, args, device)) is None:
                            raise
                        return self._wrap(chosen, tensors, info, None)
                    return self._execute(operator, info, args, kwargs, tensors)
            results = self._results[key]
            specs = [result.spec for result in _flat(results)]
        to_meta = self.gpu is None and str(kwargs.get("device")) == "meta"
        wanted = known and not operator.is_view and not to_meta
        if wanted and all(map(self._worth_computing, specs)):
            return self._execute(operator, info, args, kwargs, tensors)
        if info.signature.written and torch.Tag.inplace_view not in operator.tags:
            for tensor in info.written(args, kwargs):
                # Weights keep their values through an update, for the next real forward pass.
                if not (self.optimizing and tensor.memory.entry.kind == PARAMETERS):
                    tensor.memory.values = None
        if info.in_place:
            return args[0] if info.signature.returned else None
        return self._wrap(results, tensors, info, None)

    def _result_device(self, kwargs: Any, tensors: list[FakeTensor]) -> torch.device:
        if kwargs.get("device") is not None:
            device = torch.device(kwargs["device"])
            same = device.type == "meta" or (
                device.type == self.device.type and device.index is None
            )
            return self.device if same else device
        devices = (tensor.spec.device for tensor in tensors if tensor.spec.device.type != "cpu")
        return next(devices, torch.device("cpu"))

    def _worth_computing(self, spec: TensorSpec) -> bool:
        if self.optimizing:
            return not spec.shape  # step counters
        most = _MOST_KNOWN_FLOATS if spec.dtype.is_floating_point else _MOST_KNOWN_INTEGERS
        return self.compute or prod(spec.shape) <= most

    def _execute(
        self, operator: Any, info: OperatorInfo, args: Any, kwargs: Any, tensors: list[FakeTensor]
    ) -> Any:
        for tensor in info.written(args, kwargs):
            tensor.known(to_write=True)
        operands: list[torch.Tensor] = []
        device = self._result_device(kwargs, tensors)
        if self.gpu is not None and "device" in info.signature.names[len(args) :]:
            kwargs = {**kwargs, "device": "cpu"}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}

        def real(tensor: FakeTensor) -> torch.Tensor:
            operands.append(tensor.known())
            return operands[-1]

        # oneDNN's LSTM keeps its workspace only when gradients are on.
        with torch.set_grad_enabled(info.name == "aten.mkldnn_rnn_layer"):
            out = inference.call_with(operator, args, kwargs, real)
        if info.in_place:
            return args[0] if info.signature.returned else None
        return self._wrap(inference.results(out, operands, device), tensors, info, out)

    def _wrap(self, result: Any, tensors: list[FakeTensor], info: OperatorInfo, real: Any) -> Any:
        if type(result) is list:
            reals = real if real is not None else [None] * len(result)
            wrapped = [self._wrap(item, tensors, info, value) for item, value in zip(result, reals)]
            return tuple(wrapped) if len(info.signature.returned) > 1 else wrapped
        if type(result) is not Output:
            return result
        if result.shares_with is None:
            memory = self.allocate(result.size, result.spec.device)
            caller = self.counter.tree.running(autograd_api.running_node())
            memory.entry.origin = (caller, info.name)
            memory.values = None if real is None or real.is_meta else real.untyped_storage()
            return fake_tensor(result.spec, memory)
        base = tensors[result.shares_with]
        if not info.signature.written:
            return self._view(result.spec, base)
        target = tensors[0] if info.name == "aten.set_" else base
        if result.size > base.memory.size and (result.spec != base.spec):  # `out=` and `resize_`
            values = base.memory.values if real is not None else None
            base.memory = self.allocate(result.size, result.spec.device)
            base.memory.entry.origin = (self.counter.tree.stack[-1], info.name)
            base.memory.values = values
        if result.spec != target.spec:
            with dispatch_api.no_dispatch_modes():
                target.data = fake_tensor(result.spec, base.memory)
        target.spec, target.memory = result.spec, base.memory
        return target

    def _view(self, spec: TensorSpec, base: FakeTensor) -> FakeTensor:
        if torch.is_inference_mode_enabled() and not base.is_inference():
            with torch.inference_mode(False):  # a view shares its base's version counter
                return fake_tensor(spec, base.memory)
        return fake_tensor(spec, base.memory)

    def _pack(
        self, info: OperatorInfo, padded: FakeTensor, lengths: FakeTensor, batch_first: bool
    ) -> Any:
        if lengths.memory.values is None:
            raise NeedsValues("the step packs sequences by lengths that it computes")
        source = padded.known() if self.compute else torch.empty(*padded.shape[:2], 1)
        data, batch_sizes = dispatch_api.pack_sequences(source, lengths.known(), batch_first)
        if not self.compute:
            data = padded.on_meta().new_empty(len(data), *padded.shape[2:])
        self.plain.append(batch_sizes)
        return self._wrap(
            inference.results(data, [], padded.spec.device), [], info, data
        ), batch_sizes


def _left_over(tensor: FakeTensor) -> torch.Tensor:
    """For a fake tensor that a trial on a copy left in a global or a cache."""
    if tensor.memory.values is None:
        raise Obstacle("this fake tensor was cached during fitprof.estimate, and has no values")
    return tensor.known().to(tensor.spec.device)


def _is_long(kwargs: Any) -> bool:
    return bool(kwargs.get("dtype") == torch.int64)


def _flat(results: Any) -> list[Output]:
    if type(results) is list:
        return [result for item in results for result in _flat(item)]
    return [results] if type(results) is Output else []
