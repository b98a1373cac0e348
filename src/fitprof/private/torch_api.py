"""Every private name of torch that fitprof needs. tests/private fails when one changes."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

T = TypeVar("T", bound=torch.Tensor)

Operator = Any  # one overload, such as torch.ops.aten.add.Tensor
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
PACK_SEQUENCES = torch.ops.aten._pack_padded_sequence.default

no_torch_function = torch._C.DisableTorchFunction
no_dispatch_modes = _disable_current_modes
DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
running_node: Any = torch._C._current_autograd_node  # None outside a backward pass
backward_pass_id: Any = torch._C._current_graph_task_id  # -1 outside one
is_mapped: Any = torch._C._functorch.is_functorch_wrapped_tensor  # inside vmap or torch.func
next_sequence_number: Any = torch._C._autograd._get_sequence_nr
PAD_PACKED_SEQUENCE = torch._pad_packed_sequence


def sequence_number(node: Any) -> int:
    """Autograd numbers its nodes in the order that the forward pass creates them."""
    return int(node._sequence_nr())


def hollow_tensor(kind: type[T], spec: Any) -> T:
    """A tensor that names a real device and has no memory. Asking for its address raises."""
    shape, strides, offset, dtype, device = spec
    tensor: T = kind._make_wrapper_subclass(
        kind, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def storage_identity(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, also on the meta device, where addresses are 0."""
    return int(tensor.untyped_storage()._cdata)


class Signature(NamedTuple):
    names: list[str]
    written: list[int]  # the arguments that the operator changes
    returned: list[int | None]  # for each result, the argument that it is or is a view of
    composite: bool  # made of other operators


def signature(operator: Operator) -> Signature:
    def aliases(value: Any) -> set[str]:
        return set(value.alias_info.before_set) if value.alias_info else set()

    arguments = operator._schema.arguments
    returned = [
        next((i for i, a in enumerate(arguments) if aliases(a) & aliases(result)), 0)
        if result.alias_info
        else None
        for result in operator._schema.returns
    ]
    written = [i for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
    name, key = operator.name(), "CompositeImplicitAutograd"
    composite = torch._C._dispatch_has_kernel(name) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )
    return Signature([argument.name for argument in arguments], written, returned, composite)


def compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"].get("unique_graphs", 0)) if dynamo else 0


def compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()`, or a compiled forward or step method."""
    methods = (getattr(module, name, None) for name in ("forward", "training_step"))
    return (
        type(module).__name__ == "OptimizedModule"
        or getattr(module, "_compiled_call_impl", None) is not None
        or any(
            hasattr(method, "_torchdynamo_orig_callable")
            and not getattr(method, "_torchdynamo_disable", False)
            for method in methods
        )
    )


def plain_name(name: str) -> str:
    """A module's dotted name without the wrappers that compiling and checkpointing add."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


@contextmanager
def scripted_state(module: Any, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Swaps a scripted module's tensors for a while. They live outside its `__dict__`."""
    saved = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
    training = module.training
    try:
        for name, tensor in saved.items():
            module._c.setattr(name, stand_in(tensor))
        yield
    finally:
        module.training = training
        for name, tensor in saved.items():
            module._c.setattr(name, tensor)


def profiler_recording() -> bool:
    """Whether any torch profiler records. One that waits or warms up does not show."""
    return torch.autograd.profiler._is_profiler_enabled


def profiler_on_this_thread() -> bool:
    """False once another profiler has prepared itself, and so cancelled the one that ran."""
    return bool(torch._C._autograd._profiler_enabled())


def profiler_count() -> int:
    """A number that changes when a profiler is prepared: each instance refers to its class."""
    return sys.getrefcount(torch.autograd.profiler.profile)


def profilers_in_use() -> list[Any]:
    """Every profiler that is started and not stopped, whether it waits, warms up or records."""
    inner, outer = torch.autograd.profiler.profile, torch.profiler.profile
    return [
        found
        for found in gc.get_referrers(inner, outer, *outer.__subclasses__())
        if (type(found) is inner and vars(found).get("entered") and not found.kineto_results)
        or (issubclass(type(found), outer) and vars(found).get("step_rec_fn") is not None)
    ]


def abandon_profiler(profile: torch.profiler.profile) -> None:
    """For one that another has cancelled. Stopping it would stop the other."""
    if profile.profiler is not None:
        profile.profiler.entered = False
    if not profiler_on_this_thread():
        torch.autograd.profiler._set_is_profiler_enabled(False)


def disable_profiler() -> None:
    if profiler_on_this_thread():
        torch._C._autograd._disable_profiler()
    torch.autograd.profiler._set_is_profiler_enabled(False)


class _WrappedCall:
    """A copy or a pickle of the module gets what was there before, not the original's call."""

    def __init__(self, call: Callable[..., Any], before: Any) -> None:
        self.call, self.before = call, before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.before

    def __reduce__(self) -> Any:
        return type(None), ()


def wrap_call(module: torch.nn.Module, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Puts a wrapper around a module's call, and returns what takes it off.

    Forward hooks will not do: scripted modules refuse them, compiled ones skip them, transformer
    layers leave their fast path, and copies of the module keep them.
    """
    attributes, slot = vars(module), "_compiled_call_impl"
    had, compiled = slot in attributes, attributes.get(slot)
    plain = compiled or module._call_impl
    wrapper = attributes[slot] = _WrappedCall(wrap(plain), compiled)

    def unwrap() -> None:
        wrapper.call = plain  # a shallow copy may still have it
        if attributes.get(slot) is wrapper:
            del attributes[slot]
            attributes.update({slot: compiled} if had else {})

    return unwrap


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own mapping, which also takes what is no module."""
    return module._modules


def forget_iterator(loader: torch.utils.data.DataLoader[Any]) -> None:
    """For a copy of a loader, which must not share the original's persistent workers."""
    vars(loader).update(_iterator=None, persistent_workers=False)


def dump_allocator_snapshot(path: str) -> None:
    torch.cuda.memory._dump_snapshot(path)


def default_store() -> Any:
    """The key-value store that the ranks met through."""
    return torch.distributed.distributed_c10d._get_default_store()
