"""The private names of torch's modules, loaders and compiler. tests/private pins them."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Protocol

import torch

from fitprof.private.names import Needs, Private, Unsupported

tree_leaves = Private("torch.utils._pytree:tree_leaves")
tree_map_only = Private("torch.utils._pytree:tree_map_only")
_counters = Private("torch._dynamo.utils:counters")
_pin_memory_loop = Private("torch.utils.data._utils.pin_memory:_pin_memory_loop")
is_jit_tracing: Any = vars(torch.jit)["is_tracing"]  # public, and untyped
TENSOR_TABLES = ("_parameters", "_buffers")  # the attributes of a module that hold them
_CALL_SLOT = "_compiled_call_impl"  # a module calls this, if it is set, in place of its own call
WAIT_FOR_WORKERS = "_try_get_data"  # a method of a DataLoader's iterator


def load_compiler() -> None:
    """Dispatch modes and optimizers import it on first use, which each child would do anew."""
    torch.compiler.disable(load_compiler)


def own_attributes(value: Any) -> dict[str, Any]:
    """What a copy of a module, an optimizer or a loader takes over from the original."""
    attributes = dict(vars(value))
    if isinstance(value, torch.utils.data.DataLoader):  # it must not share persistent workers
        attributes.update(_iterator=None, persistent_workers=False)
    elif isinstance(value, torch.optim.Optimizer):  # a scheduler's wrapper holds the original
        attributes.pop("step", None)
    elif isinstance(wrapper := attributes.get(_CALL_SLOT), _WrappedCall):
        attributes[_CALL_SLOT] = wrapper.before
    return attributes


def compiled_graphs() -> int | None:
    """None if this version does not tell."""
    if "torch._dynamo" not in sys.modules:
        return 0
    try:
        return int(_counters.value["stats"].get("unique_graphs", 0))
    except Unsupported:
        return None


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()`, or a compiled forward or step method."""
    methods = (getattr(module, name, None) for name in ("forward", "training_step"))
    call = getattr(module, _CALL_SLOT, None)
    return (
        type(module).__name__ == "OptimizedModule"
        or (call.before if isinstance(call, _WrappedCall) else call) is not None
        or any(
            hasattr(method, "_torchdynamo_orig_callable")
            and not getattr(method, "_torchdynamo_disable", False)
            for method in methods
        )
    )


def uncompiled(module: torch.nn.Module) -> Any:
    return dict(module.named_children()).get("_orig_mod", module)


def pins_memory(thread: threading.Thread) -> bool:
    """Whether it is a DataLoader's thread for that."""
    return vars(thread).get("_target") is _pin_memory_loop.value


def cuda_graphs_exist() -> bool:
    kind = torch.cuda.CUDAGraph
    return any(type(found) is kind for found in gc.get_referrers(kind))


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


class CallWatch(Protocol):
    """Is told of a module's calls. `fail` gets what the other two raise."""

    def enter(self, name: str, args: Any, kwargs: Any) -> Any:
        """Returns a token for `leave`, or None to pass over this call."""

    def leave(self, token: Any, output: Any) -> None: ...

    def fail(self, error: Exception) -> None: ...


class _WrappedCall:
    """A module's watched call. A copy or a pickle of the module gets what was there before."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.had, self.before = _CALL_SLOT in vars(module), vars(module).get(_CALL_SLOT)
        self.watches: tuple[tuple[str, CallWatch], ...] = ()  # the outermost first
        self._module, self._call = module, self.before or module._call_impl

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_jit_tracing():
            return self._call(*args, **kwargs)
        # A replica of DataParallel's shares the module's attributes, and must run its own weights.
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not self._module and isinstance(caller, type(self._module)):
            return (self.before or caller._call_impl)(*args, **kwargs)
        entered, output = [], None
        try:
            for name, watch in self.watches:
                try:
                    entered.append((watch, watch.enter(name, args, kwargs)))
                except Exception as error:  # noqa: BLE001  # the boundary
                    watch.fail(error)
            output = self._call(*args, **kwargs)
        finally:
            for watch, token in reversed(entered):
                try:
                    if token is not None:
                        watch.leave(token, output)
                except Exception as error:  # noqa: BLE001  # the boundary
                    watch.fail(error)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.before

    def __reduce__(self) -> Any:
        return type(None), ()


def wrap_call(module: torch.nn.Module, name: str, watch: CallWatch) -> Callable[[], None]:
    """Puts a wrapper around a module's call, and returns what takes it off.

    Forward hooks will not do: scripted modules refuse them, compiled ones skip them, transformer
    layers leave their fast path, and copies of the module keep them.
    """
    CALLS.check()
    attributes, entry = vars(module), (name, watch)
    found = attributes.get(_CALL_SLOT)
    wrapper = attributes[_CALL_SLOT] = (
        found if isinstance(found, _WrappedCall) else _WrappedCall(module)
    )
    wrapper.watches += (entry,)

    def unwrap() -> None:
        wrapper.watches = tuple(other for other in wrapper.watches if other is not entry)
        if not wrapper.watches and attributes.get(_CALL_SLOT) is wrapper:
            del attributes[_CALL_SLOT]
            attributes.update({_CALL_SLOT: wrapper.before} if wrapper.had else {})

    return unwrap


def _calls_the_slot() -> bool:
    """a module's call goes through its _compiled_call_impl."""
    module, calls = torch.nn.Module(), list[int]()
    vars(module)[_CALL_SLOT] = calls.append
    with suppress(NotImplementedError):  # it went on to its forward
        module(1)
    return bool(calls) and hasattr(module, "_call_impl")


CALLS = Needs(probe=_calls_the_slot)


def is_watched(module: torch.nn.Module) -> bool:
    """`module.compile()` throws the wrapper away."""
    return isinstance(vars(module).get(_CALL_SLOT), _WrappedCall)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own mapping, which also takes what is no module."""
    return module._modules


def reconfigure_loader(loader: Any, settings: dict[str, Any]) -> None:
    """Sets what a DataLoader takes only as it is made, and drops workers that persist."""
    if shut_down := getattr(getattr(loader, "_iterator", None), "_shutdown_workers", None):
        shut_down()
    vars(loader).update(settings, _iterator=None)


def module_call(frame: FrameType) -> tuple[Any, Any, Any] | None:
    """The module, the arguments and the keywords, if the frame is that of a module's call."""
    if frame.f_code.co_name != "_call_impl":
        return None
    values = frame.f_locals
    return (values["self"], values["args"], values["kwargs"]) if "kwargs" in values else None
