"""The private names by which fitprof follows autograd's nodes and its backward passes."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fitprof.private.names import Needs, Private

running_node = Private("torch._C:_current_autograd_node")  # None outside a backward pass
backward_pass_id = Private("torch._C:_current_graph_task_id")  # -1 outside one
next_sequence_number = Private("torch._C:_autograd._get_sequence_nr")
is_mapped = Private("torch._C:_functorch.is_functorch_wrapped_tensor")  # in vmap or torch.func
_accumulation = Private("torch._C:_functions.AccumulateGrad")
_queue_callback = Private("torch.autograd:Variable._execution_engine.queue_callback")
_disable_compiled = Private("torch._dynamo.compiled_autograd:_disable")


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def _numbers_nodes() -> bool:
    """autograd numbers its nodes in the order that the forward pass creates them."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros(1, device="cpu", requires_grad=True)
        first = next_sequence_number()
        return [sequence_number(leaf.neg().grad_fn) for _ in range(2)] == [first, first + 1]


# No probe runs a backward pass: after one, a forked loader worker could no longer use autograd.
NODES = Needs(running_node, backward_pass_id, next_sequence_number, probe=_numbers_nodes)
PASSES = Needs(running_node, is_mapped, _queue_callback)


def accumulates_gradient(node: Any) -> bool:
    """Whether the node hands a leaf its gradient. Such nodes are outside the numbering."""
    return type(node) is _accumulation.value


def is_checkpointed() -> bool:
    """Whether what runs now is to be recomputed in the backward pass, or needs no gradient."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a checkpoint's hooks are active"):
            return not torch.is_grad_enabled()
    except RuntimeError:
        return True


def runs_forward(node: Any) -> bool:
    """Whether a node of the backward pass runs a checkpointed function again.

    `create_graph` also turns gradients on, but sets no hooks and needs no Function in Python.
    """
    reentrant = isinstance(node, torch.autograd.function.BackwardCFunction)
    return torch.is_grad_enabled() and (reentrant or is_checkpointed())


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It takes a node's hooks into the graph that it compiles."""
    config = sys.modules.get("torch._dynamo.config")
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(
        getattr(config, "compiled_autograd", False)
        or getattr(compiled, "compiled_autograd_enabled", False)
    )


def _captures() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("compiled_autograd", {}).get("captures", 0))


def watch_for_compiled_backward() -> Callable[[], bool]:
    """The result tells whether compiled autograd is on, or has been on around a pass since now."""
    before = _captures()
    return lambda: compiles_backward() or _captures() != before


def eager_backward() -> AbstractContextManager[Any]:
    return _disable_compiled() if compiles_backward() else nullcontext()


def eager_hook(work: Callable[[], object]) -> Callable[..., None]:
    """A hook that does nothing inside a compiled step or backward pass, which is left whole."""
    hidden = torch.compiler.disable(work)

    def hook(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            hidden()

    return hook


def after_gradients(callback: Callable[[], Any]) -> None:
    """From early in a backward pass, has `callback` run after its nodes and before DDP's wait."""
    _queue_callback(callback)


def after_backward(callback: Callable[[], Any]) -> None:
    """From inside a backward pass, has `callback` run as its last act, after DDP's wait."""
    after_gradients(functools.partial(after_gradients, callback))


def at_last_gradient(first_node: Any, callback: Callable[[], Any]) -> None:
    """`after_gradients` for a pass that has yet to begin. A compiled pass is left alone."""
    queue = _queue_callback.value  # nothing would catch its absence inside the pass

    def hook(_: Any) -> None:
        if not torch.compiler.is_compiling():
            queue(callback)

    if not compiles_backward():
        first_node.register_prehook(hook)


def is_view(tensor: Any) -> bool:
    """Whether autograd keeps another tensor alive with it, as its base."""
    return tensor._base is not None
