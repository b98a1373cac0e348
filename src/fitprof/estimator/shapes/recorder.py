"""Records a trial's first step as a tape."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from fitprof.estimator import tape
from fitprof.estimator.call_tree import CallTree, ModuleCall
from fitprof.estimator.shapes.allocations import AllocationLog, Entry
from fitprof.estimator.shapes.inference import Facts
from fitprof.estimator.shapes.shadow import Shadow
from fitprof.estimator.tape import KernelCall, Layout, Mark, Phase, Tape, TapedWeight
from fitprof.private import autograd_api, torch_api

# Marks that become other events once the step is whole.
_SCRATCH, _ADDED_IN_PLACE, _END = -1, -2, -3


class Recorder:
    """Puts marks among a log's allocations, and reads the tape off that log."""

    def __init__(self, log: AllocationLog, tree: CallTree, device: torch.device) -> None:
        self.on = False
        self.units: Mapping[str, int] = {}  # by a module's name
        self.unit_of: dict[int, int] = {}  # by a weight's id
        self.master_itemsizes: dict[int, int] = {}  # likewise, where the passes see a copy
        self.blocks = ""
        self._log, self._tree, self._device_type = log, tree, device.type
        self._phase, self._in_node = Phase.FORWARD, False
        self._open: tuple[int, ...] = ()  # units, the outermost first
        self._enclosing: dict[ModuleCall, tuple[int, ...]] = {}
        self._calls = [KernelCall("on the host")]
        self._known: dict[Any, int] = {}
        self._weights: list[Shadow] = []
        self._gradients: dict[int, Entry] = {}

    def follow(self, weights: list[Shadow]) -> None:
        """Has the weights that it has not seen yet tell when their gradients are complete."""
        for weight in weights[len(self._weights) :]:
            if self.on and weight.requires_grad:
                done = partial(self._gradient_is_complete, len(self._weights))
                weight.register_post_accumulate_grad_hook(done)  # type: ignore[no-untyped-call]
            self._weights.append(weight)

    def _gradient_is_complete(self, index: int, weight: Shadow) -> None:
        if self.on and isinstance(weight.grad, Shadow):
            self._gradients[index] = weight.grad.block.entry
            self._log.mark(Mark.GRADIENT, index)

    def begin(self, phase: Phase) -> None:
        if self.on:
            self._enter(())
            self._phase, self._in_node = phase, False
            self._log.mark(Mark.PHASE, phase)

    def end(self) -> None:
        if self.on:
            self._enter(())
            self._log.mark(_END, 0)
            self.on = False

    def before(self, node: Any) -> None:
        """`node` is the autograd node that runs the next operator, or None."""
        if node is None and self._in_node and self._phase == Phase.BACKWARD:
            self.begin(Phase.FORWARD)
        self._in_node = node is not None
        if self.units and not (node is not None and autograd_api.accumulates_gradient(node)):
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
                self._log.mark(Mark.UNIT_ENDS, unit)
            for unit in [unit for unit in units if unit not in self._open]:
                self._log.mark(Mark.UNIT_BEGINS, unit)
            self._open = units

    def after(
        self, facts: Facts, key: Any, call: tuple[Any, ...], scratch: int | None, adds: bool
    ) -> None:
        """`call` is the arguments, keywords, result and work. `adds`: autograd sums gradients."""
        if key not in self._known:
            described = self._describe(facts, *call)
            self._known[key] = len(self._calls) if described else 0
            self._calls += [described] if described else []
        if adds:
            self._log.mark(_ADDED_IN_PLACE, 0)
        if scratch is not None:
            self._log.mark(_SCRATCH, scratch)
        self._log.mark(Mark.CALL, self._known[key])
        if facts.reads_values and self._known[key]:
            self._log.mark(Mark.WAIT, 0)

    def _describe(
        self, facts: Facts, args: Any, kwargs: Any, out: Any, work: Any
    ) -> KernelCall | None:
        if not facts.launches:
            return None
        inputs = self._layouts((args, kwargs))
        outputs = self._layouts(facts.written(args, kwargs) if facts.in_place else out)
        if not (inputs or outputs):
            return None
        named = {**dict(zip(facts.signature.names, args)), **kwargs}
        options = {
            name: [*map(int, value)] if isinstance(value, list) else int(value)
            for name, value in named.items()
            if all(isinstance(v, int) for v in (value if isinstance(value, list) else [value]))
        }
        return KernelCall(facts.name, inputs, outputs, options, work and work[0])

    def _layouts(self, values: Any) -> list[Layout]:
        specs = (leaf.spec for leaf in torch_api.tree_leaves(values) if isinstance(leaf, Shadow))
        return [
            Layout(s.shape, s.strides, str(s.dtype).removeprefix("torch."), s.dtype.itemsize)
            for s in specs
            if s.device.type == self._device_type
        ]

    def tape(self) -> Tape:
        slots: dict[Entry, int] = {}
        sizes: list[int] = []
        kinds: list[str] = []

        def slot(size: int, kind: str) -> int:
            sizes.append(size)
            kinds.append(kind)
            return len(sizes) - 1

        for entry in self._log.standing:
            if entry.size and entry.kind != tape.PARAMETERS:
                slots[entry] = slot(entry.requested, entry.kind)
        standing = list(slots.values())
        events: list[tuple[int, int]] = []
        for event, value in self._steps(slots):
            if event == _SCRATCH:
                own = slot(value, tape.TEMPORARIES)
                events += (Mark.ALLOCATE, own), (Mark.FREE, own)
            elif event == Mark.ALLOCATE:
                slots[value] = slot(value.requested, value.kind)
                events.append((event, slots[value]))
            else:
                events.append((event, value))
        weights = [self._taped(index, slots) for index in range(len(self._weights))]
        for weight in weights:
            if weight.gradient is not None:
                kinds[weight.gradient] = tape.GRADIENTS
        return Tape(events, sizes, kinds, standing, self._calls, weights, self.blocks)

    def _taped(self, index: int, slots: dict[Entry, int]) -> TapedWeight:
        weight, gradient = self._weights[index], self._gradients.get(index)
        return TapedWeight(
            weight.numel(),
            weight.shape[0] if weight.dim() else 1,
            weight.itemsize,
            self.master_itemsizes.get(id(weight), weight.itemsize),
            self.unit_of.get(id(weight), tape.ROOT),
            slots.get(gradient) if gradient else None,
            bool(gradient and gradient.origin and gradient.origin[1] == "aten.add"),
        )

    def _steps(self, slots: dict[Entry, int]) -> Iterator[tuple[int, Any]]:
        """The log's events. An allocation comes as its entry, which the caller gives a slot."""
        log = [event for event in self._log.events if not isinstance(event, int)]
        reused: set[Entry] = set()
        for position, event in enumerate(log):
            if isinstance(event, tuple):
                if event[0] == _END:
                    return
                if event[0] != _ADDED_IN_PLACE:
                    yield event
            elif event in slots:
                if event not in reused:
                    yield Mark.FREE, slots[event]
            elif event.size and event.kind != tape.PARAMETERS:
                added = log[position + 1 : position + 2] == [(_ADDED_IN_PLACE, 0)]
                into = _summand(event, log[position + 3 : position + 6], slots) if added else None
                if into is None:
                    yield Mark.ALLOCATE, event
                else:
                    slots[event] = slots[into]
                    reused.add(into)


def _summand(total: Entry, following: Iterable[Any], slots: dict[Entry, int]) -> Entry | None:
    """Unobserved, autograd adds into a summand that nothing else holds, which is freed next."""
    for event in following:
        if not isinstance(event, Entry) or event not in slots:
            return None
        if event.size == total.size:
            return event
    return None
