"""Times every module, forward and backward.

The backward pass is timed by hooks on autograd's nodes. Hooks on modules would wrap tensors,
which breaks in-place operators and misses outputs that are not plain tensors.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from fitprof.analysis.traces.names import MODULE_ANNOTATION
from fitprof.collect import annotations
from fitprof.collect.steps.clock import DeviceClock, durations
from fitprof.estimator.call_tree import CallTree, ModuleCall
from fitprof.estimator.shapes.inputs import describe_inputs, tensors_in
from fitprof.estimator.shapes.sandbox import TRIAL_THREADS
from fitprof.private import autograd_api, torch_api
from fitprof.private.distributed_api import WholeWeights
from fitprof.record.parts import Module

_SEALED = (torch.jit.ScriptModule, nn.DataParallel)  # whose replicas would share our wrappers
Account = tuple[ModuleCall, bool]  # whose time, and whether it is backward's


def visible_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By dotted name. A compiled or scripted part is one module: nothing can reach inside it."""
    found: dict[str, nn.Module] = {}
    seen = set()

    def visit(name: str, module: nn.Module) -> None:
        seen.add(module)
        found[name] = module
        if not (torch_api.is_compiled(module) or isinstance(module, _SEALED)):
            for child_name, child in module.named_children():
                if child not in seen:
                    visit(f"{name}.{child_name}" if name else child_name, child)

    visit("", model)
    return found


def wrap_modules(modules: dict[str, nn.Module], watch: torch_api.CallWatch) -> Callable[[], None]:
    """Tells `watch` of each module's calls. Returns what undoes that."""
    undo = [torch_api.wrap_call(module, name, watch) for name, module in modules.items() if name]

    def unwrap() -> None:
        while undo:
            undo.pop()()

    return unwrap


def _reraise(error: Exception) -> None:
    raise error


class ModuleAnnotations:
    """Names each module's call in a trace."""

    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self.fail = fail

    def enter(self, name: str, args: Any, kwargs: Any) -> Any:
        return None if TRIAL_THREADS else annotations.begin(MODULE_ANNOTATION + name)

    def leave(self, token: Any, output: Any) -> None:
        annotations.end(token)


class ModuleTimer:
    """Gives the time between module calls and autograd nodes to the module that owns it."""

    def __init__(
        self, clock: DeviceClock | None, fail: Callable[[Exception], None] = _reraise
    ) -> None:
        self.fail = fail
        self.steps = 0
        self.running = False
        self.backward_is_compiled = autograd_api.watch_for_compiled_backward()
        self._clock, self._now = clock, time.perf_counter_ns
        self._tree = CallTree()
        self._host: defaultdict[Account, float] = defaultdict(float)
        self._device: defaultdict[Account, float] = defaultdict(float)
        self._inputs: dict[str, tuple[str, int]] = {}
        self._marks: list[tuple[Account | None, Any]] = []
        self._hooked: set[Any] = set()
        self._handles: list[Any] = []
        self._since = 0
        self._pass = -1
        self.begin_step()
        self._thread = threading.get_ident()

    def resume(self) -> None:
        """From here, time that is in no module is the root's own."""
        self._charge(None)
        self.running, self._thread = True, threading.get_ident()

    def pause(self, at_ns: int | None = None) -> None:
        if self.running:
            self._charge((self._tree.stack[-1], False), at_ns)
        self.running = False

    def begin_step(self) -> None:
        self._before = (self._host.copy(), self._device.copy(), self._tree.calls.copy())

    def drop_step(self) -> None:
        """Forgets a step that did not run to its end. The device is not waited for."""
        self.running, self._marks = False, []
        self._host, self._device, self._tree.calls = self._before
        self.end_step(count=False)

    def end_step(self, count: bool = True) -> None:
        self.pause()
        while self._handles:
            self._handles.pop().remove()
        self._hooked.clear()
        self._tree.forget_nodes()
        if self.read_device():
            self.steps += count
        else:
            self.drop_step()

    def keep_hooks(self) -> None:
        """For a backward pass that comes later. The hooks then go when their graph does."""
        self._handles.clear()

    def read_device(self) -> bool:
        """Returns whether the device finished its work in time."""
        if self._clock is not None and self._marks:
            marks, self._marks = [pair for pair in self._marks if pair[1] is not None], []
            spans = self._clock.wait() and durations(self._clock, [mark for _, mark in marks])
            for (account, _), ns in zip(marks[1:], spans or ()):
                if account is not None:
                    self._device[account] += ns
            return isinstance(spans, list)
        return True

    def _charge(self, account: Account | None, until_ns: int | None = None) -> None:
        """Gives the time since the last charge to an account, or to nobody."""
        now = self._now() if until_ns is None else max(until_ns, self._since)
        if account is not None:
            self._host[account] += now - self._since
        self._since = now
        if self._clock is not None:
            self._marks.append((account, self._clock.mark()))

    def enter(self, name: str, args: Any, kwargs: Any) -> bool | None:
        """Returns whether the call is part of a backward pass, or None if it is not timed."""
        # In a backward pass, activation checkpointing is running the module again.
        backward, inputs = autograd_api.running_node() is not None, (args, kwargs)
        ours = backward or (self.running and threading.get_ident() == self._thread)
        if TRIAL_THREADS or not ours:
            return None
        caller = self._tree.stack[-1]
        own = self._tree.enter(name)
        if backward and len(self._tree.stack) == 2:
            caller = own.parent or caller
        self._charge((caller, backward))
        self.claim(inputs, caller, backward)
        if name not in self._inputs:
            self.note_inputs(name, inputs)
        self._charge(None)
        return backward

    def leave(self, token: bool, output: Any) -> None:
        own, backward = self._tree.stack[-1], token
        self._charge((own, backward))
        self._tree.leave()
        self.claim(output, own, backward, is_output=len(self._tree.stack) == 1)
        self._charge(None)

    def note_inputs(self, name: str, inputs: Any) -> None:
        dense = [t for t in tensors_in(inputs, 4) if t.layout == torch.strided and not t.is_nested]
        self._inputs[name] = describe_inputs(dense), sum(t.numel() * t.itemsize for t in dense)

    def disown(self, inputs: Any) -> None:
        """What made the model's inputs is no part of the model."""
        nodes = (tensor.grad_fn for tensor in tensors_in(inputs, 4) if tensor.grad_fn is not None)
        self._hooked |= {(False, autograd_api.sequence_number(node)) for node in nodes}

    def claim_for_root(self, value: Any) -> None:
        self.claim(value, self._tree.root, False, is_output=True)

    def claim(self, value: Any, owner: ModuleCall, again: bool, is_output: bool = False) -> None:
        """Hooks the nodes behind `value` that have no owner yet. No node is kept alive."""
        if self.backward_is_compiled():
            return
        waiting = [t.grad_fn for t in tensors_in(value, 4) if t.grad_fn is not None]
        if is_output:
            begins = partial(self._in_hook, self._pass_begins)
            self._handles += [node.register_prehook(begins) for node in waiting]
        hook = partial(self._in_hook, partial(self._node_ends, (owner, True)))
        while waiting:
            node: Any = waiting.pop()
            weight = getattr(node, "variable", None) if not node.next_functions else None
            key = (again, autograd_api.sequence_number(node)) if weight is None else id(weight)
            if key not in self._hooked:
                self._hooked.add(key)
                self._handles.append(node.register_hook(hook))
                waiting += [parent for parent, _ in node.next_functions if parent is not None]

    def _in_hook(self, work: Callable[[], None], *_: Any) -> None:
        if torch.compiler.is_compiling():  # compiled autograd was switched on after the call
            return
        try:
            work()
        except Exception as error:  # noqa: BLE001  # the boundary
            self.fail(error)

    def _pass_begins(self) -> None:
        if self._pass != autograd_api.backward_pass_id():
            self._pass = autograd_api.backward_pass_id()
            self._charge((self._tree.stack[-1], False) if self.running else None)

    def _node_ends(self, account: Account) -> None:
        earlier, self._pass = self._pass, autograd_api.backward_pass_id()
        self._charge(account if earlier == self._pass else None)

    def rows(self, model: nn.Module, weights: WholeWeights) -> dict[str, Module]:
        """`share` is of the root's time."""
        if not self.steps:
            return {}
        host, device = (self._by_name(spent) for spent in (self._host, self._device))
        main = device if self._clock else host
        whole = sum(filter(None, main[""][:2])) or 1.0
        rows: dict[str, Module] = {}
        for name, module in visible_modules(model).items():
            if name in host:
                shape, size = self._inputs.get(name, (None, None))
                own_weights = weights.of(module)
                row = Module(
                    type=getattr(module, "original_name", None) or type(module).__name__,
                    calls=self._tree.calls[name] / self.steps if name else 1.0,
                    forward_ms=host[name][0] or 0.0,
                    backward_ms=host[name][1],
                    self_forward_ms=host[name][2] or 0.0,
                    self_backward_ms=None if host[name][1] is None else host[name][3] or 0.0,
                    device_forward_ms=device[name][0],
                    device_backward_ms=device[name][1],
                    share=sum(filter(None, main[name][:2])) / whole,
                    self_share=sum(filter(None, main[name][2:])) / whole,
                    parameters=sum(weight.elements for weight in own_weights),
                    trainable_parameters=sum(w.elements for w in own_weights if w.trains),
                    input_shape=shape,
                    input_bytes=size,
                )
                if (wrapper := rows.setdefault(torch_api.plain_name(name), row)) is not row:
                    _absorb(wrapper, row)
        return rows

    def _by_name(self, spent: dict[Account, float]) -> defaultdict[str, list[float | None]]:
        """Milliseconds a step: forward and backward with the children, and then without."""
        times: defaultdict[str, list[float | None]] = defaultdict(lambda: [None] * 4)
        for (call, backward), ns in list(spent.items()):
            cells = [(name, int(backward)) for name in self._tree.enclosing(call)]
            for name, column in (*cells, (call.name, 2 + backward)):
                times[name][column] = (times[name][column] or 0.0) + ns / 1e6 / self.steps
        return times


def _absorb(wrapper: Module, inner: Module) -> None:
    """A wrapper, such as FSDP's or a checkpoint's, shares one row with what it wraps."""
    wrapper.type, wrapper.self_forward_ms = (
        inner.type,
        wrapper.self_forward_ms + inner.self_forward_ms,
    )
    wrapper.self_share = (wrapper.self_share or 0.0) + (inner.self_share or 0.0)
    if inner.self_backward_ms is not None:
        wrapper.self_backward_ms = (wrapper.self_backward_ms or 0.0) + inner.self_backward_ms
