"""One estimate: two trial steps in a sandbox. The first gives the counts, the second is steady."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fitprof.analysis.units import size
from fitprof.estimator import memory
from fitprof.estimator.copying import Copier
from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.errors import NeedsValues
from fitprof.estimator.shapes import memory_timeline, optimizers
from fitprof.estimator.shapes.allocations import Entry
from fitprof.estimator.shapes.fake_tensor import FakeTensor
from fitprof.estimator.shapes.guesses import Guess
from fitprof.estimator.shapes.inputs import describe_inputs, tensors_in
from fitprof.estimator.shapes.interpreter import Interpreter
from fitprof.estimator.shapes.quantized import parameters_in
from fitprof.estimator.shapes.sandbox import Resize, Sandbox
from fitprof.estimator.tape import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER_STATE,
    TEMPORARIES,
    Phase,
    Tape,
)
from fitprof.private import dispatch_api
from fitprof.record.parts import Cost, StepCost
from fitprof.record.redact import describe

_NO_ADDRESS = ("data pointer", "not allocated yet", "tensor subclasses")
PAGED = (
    "The paged optimizer has {} of state in all, which is outside torch's allocator and these "
    "figures. What the GPU has no room for moves to the host, which slows the update."
)


class Trial:
    """Runs a step in a sandbox, and gives its cost."""

    def __init__(
        self, device: torch.device, gpu: Gpu | None, compute: bool, guess: Guess, on_copy: bool
    ) -> None:
        self._copier = Copier(lambda tensor: tensor)  # fake tensors keep these from being written
        self._on_copy = on_copy
        self.sandbox = Sandbox(
            partial(Interpreter, device, gpu, compute, guess), self._backward_begins
        )
        self.interpreter = self.sandbox.interpreter
        self.recorder = self.interpreter.recorder
        self.optimizer_problem: str | None = None
        self.tape: Tape | None = None  # once there is a result with a peak
        self.never_updated: list[Tensor] = []  # frozen weights that get a gradient all the same
        self._stepped: list[Optimizer] = []
        self._paged: list[int] = []  # the bytes of each piece of a paged optimizer's state
        self._first = True
        self._forward_began: int | None = None
        self._backward_passes = 0
        self._gradients: dict[int, int] = {}
        self._calls: dict[str, int] = {}
        self._inputs = self._named_inputs = ""

    @contextmanager
    def opened(self) -> Iterator[None]:
        try:
            with closing(self._copier), self.sandbox.opened():
                yield
        except RuntimeError as error:
            if any(words in str(error) for words in _NO_ADDRESS):
                raise NeedsValues("the step passes a tensor's memory to other code") from error
            raise
        finally:
            if self.interpreter.obstacle:
                raise self.interpreter.obstacle

    def own(self, value: Any) -> Any:
        """The user's objects, as the trial may change them."""
        return self._copier(value) if self._on_copy else value

    def run(
        self,
        step: Callable[[Any], None],
        inputs: Any,
        steps: int,
        resize: Resize | None,
        others: bool,
    ) -> None:
        """`resize` applies to the inputs, and with `others` to every tensor that the step meets."""
        self._inputs, self._named_inputs = describe_inputs(inputs), describe_inputs(inputs, True)
        self.sandbox.resize = resize
        renewals = [self.sandbox.renewable(real) for real in tensors_in(inputs)]
        self.sandbox.resize = resize if others else None
        for self._first in (True, False)[:steps]:
            with closing(Copier(self.sandbox.adopt)) as copy:
                given = copy(inputs)  # a step may pop its labels from the batch
                self._forward_began = len(self.interpreter.allocations.entries)
                self.sandbox.substitutes.sparse_gradients.clear()
                with self.interpreter.mode, self.sandbox:
                    step(given)
            self.recorder.step_ends()
            del copy, given
            for renew in renewals:
                renew()
            self._note_gradients()
            self.interpreter.counter.counting = False
            self._calls = self._calls or dict(self.interpreter.counter.tree.calls)

    def forward_ends(self) -> None:
        torch.clear_autocast_cache()
        self.interpreter.autocast.expire_cache()
        if self._forward_began is None:
            return
        self.recorder.begin(Phase.LOSS)
        for entry in self.interpreter.allocations.entries[self._forward_began :]:
            if entry.alive and entry.kind == TEMPORARIES:
                entry.kind = ACTIVATIONS
                if self._first and entry.origin:
                    self.interpreter.counter.add_activation(entry)
        self._forward_began = None

    def _backward_begins(self) -> None:
        self.forward_ends()
        self._backward_passes += self._first
        with dispatch_api.no_torch_function():
            self.recorder.follow(self.sandbox.parameters)
        self.recorder.begin(Phase.BACKWARD)

    def _note_gradients(self) -> None:
        if sparse := self.sandbox.substitutes.sparse_gradients:
            self.optimizer_problem = "fitprof has no model of the memory of sparse gradients"
        with dispatch_api.no_torch_function():
            for weight in self.sandbox.parameters:
                if isinstance(weight.grad, FakeTensor):
                    weight.grad.memory.entry.kind = GRADIENTS
                    self._gradients[id(weight)] = sparse.get(id(weight), weight.grad.nbytes)

    def drop_gradients(self) -> None:
        with dispatch_api.no_torch_function():
            for weight in self.sandbox.parameters:
                weight.grad = None

    @contextmanager
    def optimizing(self) -> Iterator[None]:
        """If the optimizer fails on fake tensors, the estimate has counts but no peak."""
        interpreter = self.interpreter
        earlier, interpreter.optimizing = interpreter.obstacle, True
        try:
            with nullcontext() if interpreter.gpu else dispatch_api.no_torch_function():
                yield
        except Exception as error:  # noqa: BLE001  # the user's optimizer may raise anything
            self.optimizer_problem, interpreter.obstacle = describe(error), earlier
        finally:
            interpreter.optimizing = False

    def step(self, optimizer: Optimizer) -> None:
        self._note_gradients()
        if optimizers.needs_closure(optimizer):
            self.optimizer_problem = f"{type(optimizer).__name__} may repeat the step many times"
        if self.optimizer_problem is None:
            self._stepped += [optimizer] * (optimizer not in self._stepped)
            optimizers.page_out(optimizer, self._paged)
            with self.optimizing():
                for weight in self.never_updated:
                    weight.grad = None
                if self.recorder.for_plan:
                    self.recorder.begin(Phase.FIRST_UPDATE)
                    optimizer.step()
                self.recorder.begin(Phase.UPDATE)
                optimizer.step()
            self.recorder.begin(Phase.FORWARD)

    def result(self) -> StepCost:
        """To be called while the sandbox is open."""
        interpreter, sandbox = self.interpreter, self.sandbox
        rows = interpreter.counter.modules()
        modules = {"": self._with_weights(rows[""], sandbox.parameters, calls=1)}
        for module, name in sandbox.names.items():
            if name not in modules:
                modules[name] = self._with_weights(
                    rows[name], module.parameters(), self._calls.get(name, 0)
                )
        state = {
            tensor.memory.entry
            for optimizer in self._stepped
            for tensor in tensors_in(list(optimizer.state.values()))
            if isinstance(tensor, FakeTensor)
        }
        for entry in state:
            entry.kind = OPTIMIZER_STATE
        total, whole = modules[""], self.optimizer_problem is None
        widening = total.gradient_bytes / (sum(self._gradients.values()) or 1) or 1
        cost = StepCost(
            parameters=total.parameters,
            parameter_bytes=total.parameter_bytes,
            buffer_bytes=sum(buffer.nbytes for buffer in sandbox.buffers),
            forward_macs=total.forward_macs,
            backward_macs=total.backward_macs,
            forward_flops=total.forward_flops,
            backward_flops=total.backward_flops,
            activation_bytes=total.activation_bytes,
            gradient_bytes=total.gradient_bytes,
            optimizer_bytes=round(widening * sum(entry.size for entry in state)) if whole else None,
            peak_bytes=None,
            recomputed_macs=interpreter.counter.recomputed_macs,
            macs_by_kind=dict(interpreter.counter.macs_by_kind),
            backward_passes=self._backward_passes,
            route="real step" if interpreter.compute else "shapes",
            inputs=self._inputs,
            named_inputs=self._named_inputs,
            modules=modules,
            operators=dict(interpreter.counter.operators),
            uncounted=sorted(interpreter.counter.uncounted),
            notes=list(self._notes()),
        )
        if whole:
            self._add_peak(cost)
        return cost

    def _add_peak(self, cost: StepCost) -> None:
        self.recorder.follow(self.sandbox.parameters)
        self.tape, entries = self.recorder.tape()
        allocations, sizes = memory.as_recorded(self.tape), [entry.size for entry in entries]
        usage = memory.replay(allocations, sizes, caching=self.interpreter.device.type == "cuda")
        alive = [entries[slot] for slot in memory.alive_at_peak(allocations, usage)]
        cost.peak_bytes = usage.peak_bytes
        cost.peak_parts = memory.peak_parts(allocations, sizes, usage)
        cost.peak_modules = memory_timeline.by_module(alive, self._owners())
        cost.course = memory_timeline.timeline(self.tape, usage.totals, self.recorder.modules)

    def _owners(self) -> dict[Entry, str]:
        """The module of each weight, buffer and piece of the optimizer's state."""
        owners = {}
        for module, name in self.sandbox.names.items():
            weights = list(module.parameters(recurse=False))
            states = [each.state.get(weight) for each in self._stepped for weight in weights]
            for tensor in tensors_in([weights, list(module.buffers(recurse=False)), states]):
                if isinstance(tensor, FakeTensor):
                    owners[tensor.memory.entry] = name
        return owners

    def _with_weights(self, row: Cost, weights: Iterable[Tensor], calls: int) -> Cost:
        row.calls = calls
        for weight in weights:
            # Under sharding, the passes may see narrower copies than those that are kept.
            itemsize = self.recorder.master_itemsizes.get(id(weight), weight.itemsize)
            row.parameters += parameters_in(weight)
            row.parameter_bytes += weight.numel() * itemsize
            row.gradient_bytes += self._gradients.get(id(weight), 0) * itemsize // weight.itemsize
        return row

    def _notes(self) -> Iterator[str]:
        interpreter = self.interpreter
        if interpreter.counter.uncounted:
            names = ", ".join(sorted(interpreter.counter.uncounted))
            yield f"The estimate leaves out the work of {names}; fitprof.register_cost adds a rule."
        yield from interpreter.counter.failed_rules.values()
        if self.optimizer_problem:
            yield f"The estimate has no optimizer state and no peak: {self.optimizer_problem}."
        if self._paged:
            yield PAGED.format(size(sum(self._paged)))
        if self.sandbox.substitutes.flex_attention:
            yield "Unless flex_attention is compiled, it takes more memory than estimated."
        if self.sandbox.substitutes.unread_mask:
            yield (
                "flex_attention is counted in full, since its block mask has no values here. To "
                "leave out the blocks that it skips, make the mask on the CPU."
            )
