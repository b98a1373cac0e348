"""Runs torch's operators on shadows, and keeps account of their work and memory.

Integer and constant tensors keep their values, since models branch on masks and lengths. With
`compute`, every tensor does: that is a real step, on memory that is copied before it is written.
"""

import time
from collections.abc import Callable
from math import prod
from typing import Any, NoReturn

import torch

from fitprof.estimator import shapes
from fitprof.estimator.ledger import PARAMETERS, TEMPORARIES, Ledger
from fitprof.estimator.shadow import Block, NeedsValues, Obstacle, Shadow, Spec, shadow
from fitprof.estimator.shapes import Facts, Result
from fitprof.estimator.tally import Tally
from fitprof.private import torch_api

_MOST_KNOWN_FLOATS = 1 << 20
_MOST_KNOWN_INTEGERS = 1 << 22
_aten = torch.ops.aten


class OutOfTime(Obstacle):
    pass


class Machine(torch_api.TorchDispatchMode):
    def __init__(self, device: torch.device, compute: bool, deadline: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.compute = device, compute
        self.ledger, self.tally = Ledger(device), Tally()
        self.adopt: Callable[[torch.Tensor], Shadow]  # gives the shadow of a real tensor
        self.optimizing = self.closed = False
        self.plain_integers = False  # for C++ that reads and writes lengths by address
        self.plain: list[torch.Tensor] = []
        self.values_read = False
        self.obstacle: Obstacle | None = None  # kept, since the user's code may catch it
        self.generators: dict[torch.Generator, torch.Tensor] = {}
        self._deadline = deadline
        self._facts: dict[Any, Facts] = {}
        self._results: dict[Any, Any] = {}

    def stop(self, obstacle: Obstacle) -> NoReturn:
        self.obstacle = self.obstacle or obstacle
        raise obstacle

    def block(self, size: int, device: torch.device, kind: str = TEMPORARIES) -> Block:
        return Block(self, size, self.ledger.allocate(size, device, kind))

    def read(self, tensor: Shadow, how: str, reader: Callable[[torch.Tensor], Any]) -> Any:
        if tensor.block.values is None:
            self.stop(NeedsValues(f"the step calls {how}"))
        self.values_read = True
        with torch_api.no_torch_function(), torch_api.no_dispatch_modes():
            return reader(tensor.known(to_write=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.closed:
            raise Obstacle("a stand-in tensor outlived fitprof's estimate; set estimate=False")
        with torch_api.no_torch_function():
            if func is _aten.detach.default and type(args[0]) is Shadow:  # autograd's, and many
                return self._view(args[0].spec, args[0])
            if time.monotonic() > self._deadline:
                self.stop(OutOfTime("it ran out of time"))
            try:
                return self._run(func, args, kwargs or {})
            except Obstacle as obstacle:
                self.stop(obstacle)

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        facts = self._facts.get(operator) or self._facts.setdefault(operator, Facts(operator))
        if facts.communicates:
            raise Obstacle("the step communicates with other ranks")
        if facts.signature.composite:  # only under inference_mode do these come this far
            with self:
                return operator.decompose(*args, **kwargs)
        if operator.namespace == "profiler" or (
            self.plain_integers and operator is _aten.empty.memory_format and _is_long(kwargs)
        ):
            return operator(*args, **kwargs)
        if operator is _aten.lift_fresh.default:  # torch.tensor(...)
            return self._wrap(shapes.results(args[0], [], self.device), [], facts, args[0])
        tensors: list[Shadow] = []
        key: list[Any] = [operator, *kwargs]
        args = self._scan(args, tensors, key)
        kwargs = dict(zip(kwargs, self._scan(kwargs.values(), tensors, key))) if kwargs else kwargs
        out = self._evaluate(operator, facts, args, kwargs, tensors, tuple(key))
        node = torch_api.running_node()
        # Unobserved, autograd adds the gradients of two branches in place.
        if node is None or operator is not _aten.add.Tensor:
            on_cpu = facts.scratch and tensors[0].spec.device.type == self.device.type == "cpu"
            self.ledger.check_peak(facts.scratch(*args, out=out) if facts.scratch and on_cpu else 0)
        if self.tally.counting and not self.optimizing:
            self.tally.count(facts.name, facts.rule, node, args, kwargs, out)
        return out

    def _scan(self, values: Any, tensors: list[Shadow], key: list[Any]) -> list[Any]:
        """Swaps in shadows, lists them, and builds the key under which the results are cached."""
        scanned = []
        for value in values:
            if isinstance(value, torch.Tensor):
                value = value if type(value) is Shadow else self.adopt(value)
                tensors.append(value)
                key.append(value.spec)
            elif isinstance(value, list | tuple):
                key.append(len(value))
                value = self._scan(value, tensors, key)
            else:
                if isinstance(value, torch.Generator):
                    self.generators.setdefault(value, value.get_state())
                key += (type(value), value)
            scanned.append(value)
        return scanned

    def _evaluate(
        self, operator: Any, facts: Facts, args: Any, kwargs: Any, tensors: list[Shadow], key: Any
    ) -> Any:
        known = all(tensor.block.values is not None for tensor in tensors)
        device = self._result_device(kwargs, tensors)
        if facts.reads_values and known:
            self.values_read |= not self.optimizing and facts.name != "aten.index"
            return self._execute(operator, facts, args, kwargs, tensors)
        if operator is torch_api.READ_SCALAR:
            if self.optimizing:  # a norm or a flag, which does not change what is allocated
                return 1.0 if tensors[0].is_floating_point() else 1
            raise NeedsValues("the step calls .item() or branches on a tensor's value")
        if facts.name == "aten._is_all_true" and not known:  # only checks ask this: let them pass
            return self._run(_aten.lift_fresh.default, [torch.tensor(True)], {})
        if operator is torch_api.PACK_SEQUENCES:
            return self._pack(facts, *args)
        if facts.in_place and (self.optimizing or len({t.spec.shape for t in tensors}) == 1):
            results = None
            specs = [tensor.spec for tensor in facts.written(args, kwargs)]
        else:
            if key not in self._results:
                if known and self.compute and not self.optimizing and not operator.is_view:
                    return self._execute(operator, facts, args, kwargs, tensors)
                self._results[key] = shapes.infer(operator, facts, args, kwargs, device)
            results = self._results[key]
            specs = [result.spec for result in _flat(results)]
        wanted = known and not operator.is_view and str(kwargs.get("device")) != "meta"
        if wanted and all(map(self._worth_computing, specs)):
            return self._execute(operator, facts, args, kwargs, tensors)
        if facts.signature.written and torch.Tag.inplace_view not in operator.tags:
            for tensor in facts.written(args, kwargs):
                # Weights keep their values through an update, for the next real forward pass.
                if not (self.optimizing and tensor.block.entry.kind == PARAMETERS):
                    tensor.block.values = None
        if facts.in_place:
            return args[0] if facts.signature.returned else None
        return self._wrap(results, tensors, facts, None)

    def _result_device(self, kwargs: Any, tensors: list[Shadow]) -> torch.device:
        if kwargs.get("device") is not None:
            device = torch.device(kwargs["device"])
            same = device.type == "meta" or (
                device.type == self.device.type and device.index is None
            )
            return self.device if same else device
        devices = (tensor.spec.device for tensor in tensors if tensor.spec.device.type != "cpu")
        return next(devices, torch.device("cpu"))

    def _worth_computing(self, spec: Spec) -> bool:
        if self.optimizing:
            return not spec.shape  # step counters
        most = _MOST_KNOWN_FLOATS if spec.dtype.is_floating_point else _MOST_KNOWN_INTEGERS
        return self.compute or prod(spec.shape) <= most

    def _execute(
        self, operator: Any, facts: Facts, args: Any, kwargs: Any, tensors: list[Shadow]
    ) -> Any:
        for tensor in facts.written(args, kwargs):
            tensor.known(to_write=True)
        operands: list[torch.Tensor] = []

        def real(tensor: Shadow) -> torch.Tensor:
            operands.append(tensor.known())
            return operands[-1]

        # oneDNN's LSTM keeps its workspace only when gradients are on.
        with torch.set_grad_enabled(facts.name == "aten.mkldnn_rnn_layer"):
            out = shapes.call_with(operator, args, kwargs, real)
        if facts.in_place:
            return args[0] if facts.signature.returned else None
        return self._wrap(shapes.results(out, operands, self.device), tensors, facts, out)

    def _wrap(self, result: Any, tensors: list[Shadow], facts: Facts, real: Any) -> Any:
        if type(result) is list:
            reals = real if real is not None else [None] * len(result)
            wrapped = [
                self._wrap(item, tensors, facts, value) for item, value in zip(result, reals)
            ]
            return tuple(wrapped) if len(facts.signature.returned) > 1 else wrapped
        if type(result) is not Result:
            return result
        if result.shares_with is None:
            block = self.block(result.size, result.spec.device)
            block.entry.origin = (self.tally.tree.stack[-1], facts.name)
            block.values = None if real is None or real.is_meta else real.untyped_storage()
            return shadow(result.spec, block)
        base = tensors[result.shares_with]
        if not facts.signature.written:
            return self._view(result.spec, base)
        target = tensors[0] if facts.name == "aten.set_" else base
        if result.size > base.block.size and (result.spec != base.spec):  # `out=` and `resize_`
            values = base.block.values if real is not None else None
            base.block = self.block(result.size, result.spec.device)
            base.block.entry.origin = (self.tally.tree.stack[-1], facts.name)
            base.block.values = values
        if result.spec != target.spec:
            with torch_api.no_dispatch_modes():
                target.data = shadow(result.spec, base.block)
        target.spec, target.block = result.spec, base.block
        return target

    def _view(self, spec: Spec, base: Shadow) -> Shadow:
        if torch.is_inference_mode_enabled() and not base.is_inference():
            with torch.inference_mode(False):  # a view shares its base's version counter
                return shadow(spec, base.block)
        return shadow(spec, base.block)

    def _pack(self, facts: Facts, padded: Shadow, lengths: Shadow, batch_first: bool) -> Any:
        if lengths.block.values is None:
            raise NeedsValues("the step packs sequences by lengths that it computes")
        source = padded.known() if self.compute else torch.empty(*padded.shape[:2], 1)
        data, batch_sizes = torch_api.PACK_SEQUENCES(source, lengths.known(), batch_first)
        if not self.compute:
            data = padded.on_meta().new_empty(len(data), *padded.shape[2:])
        self.plain.append(batch_sizes)
        return self._wrap(
            shapes.results(data, [], padded.spec.device), [], facts, data
        ), batch_sizes


def _is_long(kwargs: Any) -> bool:
    return bool(kwargs.get("dtype") == torch.int64)


def _flat(results: Any) -> list[Result]:
    if type(results) is list:
        return [result for item in results for result in _flat(item)]
    return [results] if type(results) is Result else []
