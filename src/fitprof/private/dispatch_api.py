"""The private names of torch's dispatcher, by which a step runs on shapes."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch

from fitprof.private import autograd_api, torch_api
from fitprof.private.names import Needs, Private

T = TypeVar("T", bound=torch.Tensor)

Operator = Any  # one overload, such as torch.ops.aten.add.Tensor
read_scalar = Private("torch:ops.aten._local_scalar_dense.default")
pack_sequences = Private("torch:ops.aten._pack_padded_sequence.default")
pad_packed_sequence = Private("torch:_pad_packed_sequence")
no_torch_function = Private("torch._C:DisableTorchFunction")
no_dispatch_modes = Private("torch.utils._python_dispatch:_disable_current_modes")
_mode = Private("torch.utils._python_dispatch:TorchDispatchMode")
_make_wrapper = Private("torch:Tensor._make_wrapper_subclass")
_forbid_address = Private("torch._C:_set_throw_on_mutable_data_ptr")
_has_kernel = Private("torch._C:_dispatch_has_kernel")
_has_kernel_for = Private("torch._C:_dispatch_has_kernel_for_dispatch_key")
_registered_for = Private("torch._C:_dispatch_get_registrations_for_dispatch_key")
_key, _keys = Private("torch._C:DispatchKey"), Private("torch._C:DispatchKeySet")
_including = Private("torch._C:_IncludeDispatchKeyGuard")
_excluding = Private("torch._C:_SetExcludeDispatchKeyGuard")
# The autocast key of a backend that torch does not ship. It lies above autograd, so it also sees
# the operators that are made of others, and no thread meets it unless that thread asks to.
_unused_key = Private("torch._C:DispatchKey.AutocastIPU")
_interception = threading.local()
_COMPOSITE = "CompositeImplicitAutograd"

# The estimator probes their behaviour with a step whose cost is known.
SHAPES = Needs(
    *(read_scalar, pack_sequences, pad_packed_sequence, no_torch_function, no_dispatch_modes),
    *(_mode, _make_wrapper, _forbid_address, _has_kernel, _has_kernel_for),
    *(autograd_api.running_node, autograd_api.backward_pass_id, autograd_api.is_mapped),
    *(autograd_api.next_sequence_number, torch_api.tree_leaves, torch_api.tree_map_only),
)


@functools.cache
def _mode_class() -> Any:
    class Mode(_mode.value):  # type: ignore[name-defined, misc]
        """Hands each operator to its `run`."""

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.run(func, args, kwargs or {})

    return Mode


def dispatch_mode(run: Callable[[Operator, Any, Any], Any]) -> AbstractContextManager[Any]:
    """Inside it, this thread's operators call `run(operator, args, kwargs)`."""
    mode = _mode_class()()
    mode.run = run
    return mode  # type: ignore[no-any-return]


def tensor_without_memory(kind: type[T], spec: Any, device: torch.device) -> T:
    """A tensor that names a device and has no memory. Asking for its address raises."""
    shape, strides, offset, dtype, _ = spec
    tensor: T = _make_wrapper(
        kind, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device
    )
    _forbid_address(tensor)
    return tensor


def storage_identity(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, also on the meta device, where addresses are 0."""
    return int(tensor.untyped_storage()._cdata)


class Signature(NamedTuple):
    """What an operator's schema says of its arguments and results."""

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
    return Signature(
        [a.name for a in arguments], written, returned, has_kernel(operator, _COMPOSITE)
    )


class Argument(NamedTuple):
    """One argument in an operator's schema."""

    name: str
    type: str  # such as "Optional[Tensor]"
    keyword_only: bool
    has_default: bool
    default: Any


def arguments(operator: Operator) -> list[Argument]:
    return [
        Argument(a.name, str(a.real_type), a.kwarg_only, a.has_default_value(), a.default_value)
        for a in operator._schema.arguments
    ]


def overloads(name: str) -> list[Operator]:
    """Of a name such as "aten.add". There are none if the dispatcher does not know it."""
    namespace, _, short = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def name_of(operator: object) -> str:
    """Such as "aten.mm", for an entry of `torch.ops`, a `custom_op` or a name."""
    operator = getattr(operator, "_opoverload", operator)
    return str(getattr(operator, "overloadpacket", operator)).replace("::", ".")


def has_kernel(operator: Operator, key: str) -> bool:
    return bool(_has_kernel(operator.name()) and _has_kernel_for(operator.name(), key))


def is_composite(name: str) -> bool:
    """Whether torch splits it into other operators before a dispatch mode sees it."""
    dispatched = (operator for operator in overloads(name) if _has_kernel(operator.name()))
    functional = (operator for operator in dispatched if "out" not in signature(operator).names)
    return all(has_kernel(operator, _COMPOSITE) for operator in functional)


@functools.cache
def cuda_autocast_operators() -> frozenset[str]:
    """By name and overload, such as "softmax.int". A build without CUDA knows them too."""
    names = _registered_for("AutocastCUDA")
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


@functools.cache
def _register_interception(names: frozenset[str]) -> list[torch.library.Library]:
    def kernel(name: str, operator: Operator, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(operator.redispatch, keys.remove(_unused_key.value))
        return _interception.choose(name, operator, proceed, args, kwargs)

    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _unused_key.value.name)
    for name in names:
        packet, _, overload = name.partition(".")
        if hasattr(torch.ops.aten, packet):  # older versions lack some
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            own = functools.partial(kernel, name, operator)
            aten.impl(operator, own, _unused_key.value.name, with_keyset=True)
    return [others, aten]


@contextmanager
def intercepting(names: frozenset[str], choose: Callable[..., Any]) -> Iterator[None]:
    """In this thread, those operators call `choose(name, operator, proceed, args, kwargs)`."""
    _register_interception(names)
    _interception.choose = choose
    try:
        with _including(_unused_key.value), _excluding(_unused_key.value, False):
            yield
    finally:
        del _interception.choose


def call_as_on_cuda(operator: Operator, *args: Any) -> Any:
    """Under a dispatch mode, reaches an operator that is whole on CUDA and composite elsewhere."""
    key, keys = _key.value, _keys.value
    return operator.redispatch(keys(key.AutogradCUDA) | keys(key.Python) | keys(key.CUDA), *args)


def use_one_thread() -> None:
    """For a forked child, where the threads of every pool are gone.

    `torch.set_num_threads` may wait for them, and torch's own copy of MKL hides from threadpoolctl.
    """
    import threadpoolctl  # not in the training process, where it would set KMP_DUPLICATE_LIB_OK

    threadpoolctl.threadpool_limits(1)
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libtorch_cpu.so").MKL_Set_Num_Threads_Local(1)
