"""Records a trial as a tape."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from fitprof.costs.operand import Work
from fitprof.estimator.call_tree import CallTree, ModuleCall
from fitprof.estimator.shapes.allocations import AllocationLog, Entry
from fitprof.estimator.shapes.fake_tensor import FakeTensor
from fitprof.estimator.shapes.inference import OperatorInfo
from fitprof.estimator.tape import (
    GRADIENTS,
    ROOT,
    Event,
    Flow,
    KernelCall,
    Layout,
    Phase,
    Tape,
    TapedWeight,
)
from fitprof.private import autograd_api, torch_api


class Recorder:
    """Adds phases, calls and units to the log of allocations, and makes the tape from that."""

    def __init__(self, log: AllocationLog, tree: CallTree, device: torch.device) -> None:
        # Kernels, gradients and units are recorded only for a plan, in the first step.
        self.for_plan = False
        self.modules: list[str] = []  # the one that runs, for each call
        self.units: Mapping[str, int] = {}  # by a module's name
        self.unit_of: dict[int, int] = {}  # by a weight's id
        self.master_itemsizes: dict[int, int] = {}  # likewise, where the passes see a copy
        self.weight_names: dict[int, str] = {}  # likewise
        self.in_library: set[str] = set()  # the modules that are one call of cuDNN
        self.blocks = ""
        self._log, self._tree, self._device_type = log, tree, device.type
        self._phase, self._in_node = Phase.FORWARD, False
        self._open: tuple[int, ...] = ()  # units, the outermost first
        self._enclosing: dict[ModuleCall, tuple[int, ...]] = {}
        self._calls = [KernelCall("on the host")]
        self._known: dict[Any, int] = {}
        self._weights: list[FakeTensor] = []
        self._gradients: dict[int, Entry] = {}
        self._flows: list[tuple[list[Entry], list[Entry], str]] = []

    def follow(self, weights: list[FakeTensor]) -> None:
        """Has the weights that it has not seen yet tell when their gradients are complete."""
        for weight in weights[len(self._weights) :]:
            if self.for_plan and weight.requires_grad:
                done = partial(self._gradient_is_complete, len(self._weights))
                weight.register_post_accumulate_grad_hook(done)  # type: ignore[no-untyped-call]
            self._weights.append(weight)

    def _gradient_is_complete(self, index: int, weight: FakeTensor) -> None:
        if self.for_plan and isinstance(weight.grad, FakeTensor):
            self._gradients[index] = weight.grad.memory.entry
            self._log.mark(Event.GRADIENT, index)

    def begin(self, phase: Phase) -> None:
        self._enter(())
        self._phase, self._in_node = phase, False
        self._log.mark(Event.PHASE, phase)

    def step_ends(self) -> None:
        self._enter(())
        self._log.mark(Event.STEP_ENDS)
        self._phase, self.for_plan = Phase.FORWARD, False

    def before(self, node: Any) -> None:
        """`node` is the autograd node that runs the next operator, or None."""
        if node is None and self._in_node and self._phase == Phase.BACKWARD:
            self.begin(Phase.FORWARD)
        self._in_node = node is not None
        in_units = self.for_plan and self.units
        if in_units and not (node is not None and autograd_api.accumulates_gradient(node)):
            call = self._tree.running(node)
            if call not in self._enclosing:
                self._enclosing[call] = tuple(self._units_around(call))[::-1]
            self._enter(self._enclosing[call])

    def _units_around(self, call: ModuleCall | None) -> Iterator[int]:
        while call is not None:
            if call.name in self.units:
                yield self.units[call.name]
            call = call.parent

    def _enter(self, units: tuple[int, ...]) -> None:
        if units != self._open:
            for unit in reversed([unit for unit in self._open if unit not in units]):
                self._log.mark(Event.UNIT_ENDS, unit)
            for unit in [unit for unit in units if unit not in self._open]:
                self._log.mark(Event.UNIT_BEGINS, unit)
            self._open = units

    def called(self, module: str, number: int = 0, waits: bool = False) -> None:
        """Follows the allocations of the call. `number` is from `describe`."""
        if self.for_plan and not number and module in self.in_library:
            return
        self.modules.append(module)
        self._log.mark(Event.CALL, number)
        if waits and number:
            self._log.mark(Event.WAIT)

    def connect(self, module: str, inputs: list[FakeTensor], outputs: Any) -> None:
        """Notes the memory that a call reads and writes, by which a plan divides the step."""
        written = [outputs] if type(outputs) is FakeTensor else torch_api.tree_leaves(outputs)
        reads, writes = (
            [
                tensor.memory.entry
                for tensor in tensors
                if isinstance(tensor, FakeTensor) and tensor.spec.device.type == self._device_type
            ]
            for tensors in ((inputs, written) if self._phase < Phase.FIRST_UPDATE else ((), ()))
        )
        self._flows.append((reads, writes, module))

    def describe(
        self, info: OperatorInfo, key: Any, call: tuple[Any, ...], work: Work | None, module: str
    ) -> int:
        """The number on the tape of a call, which is its arguments, its keywords and its result."""
        key = key, module in self.in_library
        if key not in self._known:
            args, kwargs, out = call
            if kernel := self._kernel_call(info, args, kwargs, out, work[0] if work else None):
                kernel.in_library = key[1]
            self._known[key] = len(self._calls) if kernel else 0
            self._calls += [kernel] if kernel else []
        return self._known[key]

    def _kernel_call(
        self, info: OperatorInfo, args: Any, kwargs: Any, out: Any, macs: int | None
    ) -> KernelCall | None:
        if not info.launches:
            return None
        inputs = self._layouts((args, kwargs))
        outputs = self._layouts(info.written(args, kwargs) if info.in_place else out)
        if not (inputs or outputs):
            return None
        named = {**dict(zip(info.signature.names, args)), **kwargs}
        options = {
            name: [*map(int, value)] if isinstance(value, list) else int(value)
            for name, value in named.items()
            if all(isinstance(v, int) for v in (value if isinstance(value, list) else [value]))
        }
        return KernelCall(info.name, inputs, outputs, options, macs)

    def _layouts(self, values: Any) -> list[Layout]:
        specs = (
            leaf.spec for leaf in torch_api.tree_leaves(values) if isinstance(leaf, FakeTensor)
        )
        return [
            Layout(s.shape, s.strides, str(s.dtype).removeprefix("torch."), s.dtype.itemsize)
            for s in specs
            if s.device.type == self._device_type
        ]

    def tape(self) -> tuple[Tape, list[Entry]]:
        """With the allocation in each of its slots."""
        events, slots, entries = self._log.numbered()
        for entry in self._gradients.values():
            entry.kind = GRADIENTS
        sizes, kinds = [entry.requested for entry in entries], [entry.kind for entry in entries]
        standing = list(range(len(self._log.standing)))
        weights = [self._taped(index, slots) for index in range(len(self._weights))]
        flows = [
            Flow([slots.get(e, -1) for e in reads], [slots.get(e, -1) for e in writes], module)
            for reads, writes, module in self._flows
        ]
        tape = Tape(events, sizes, kinds, standing, self._calls, weights, self.blocks, flows)
        return tape, entries

    def _taped(self, index: int, slots: dict[Entry, int]) -> TapedWeight:
        weight, gradient = self._weights[index], self._gradients.get(index)
        return TapedWeight(
            weight.numel(),
            weight.shape[0] if weight.dim() else 1,
            weight.itemsize,
            self.master_itemsizes.get(id(weight), weight.itemsize),
            self.unit_of.get(id(weight), ROOT),
            slots.get(gradient) if gradient else None,
            bool(gradient and gradient.origin and gradient.origin[1] == "aten.add"),
            slots.get(weight.memory.entry, -1),
            self.weight_names.get(id(weight), ""),
        )
