"""The estimator's fake tensor: a real one's shape, dtype and device, without its memory.

Meta tensors would ignore autocast and pick other kernels than the real device. torch's own
FakeTensor does both right, but is many times slower. For a modelled GPU, see `devices/gpu.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from fitprof.estimator.errors import Obstacle
from fitprof.estimator.shapes.allocations import AllocationLog, Entry
from fitprof.private import dispatch_api, torch_api

# Some kernels write to small arguments without declaring it, as batch norm does to its statistics.
_ALWAYS_COPIED_BYTES = 1 << 20
_META = torch.device("meta")


class TensorSpec(NamedTuple):
    """A tensor's shape, layout, type and device."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor, device: torch.device) -> "TensorSpec":
        offset = int(tensor.storage_offset())
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, device)

    def view(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Owner(Protocol):
    """What runs the operators of a fake tensor, which is the interpreter."""

    allocations: AllocationLog
    gpu: Any

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any: ...

    def read(self, tensor: "FakeTensor", reader: Callable[[torch.Tensor], Any]) -> Any: ...

    def stop(self, obstacle: Obstacle) -> NoReturn: ...


class FakeStorage:
    """The memory that a tensor and its views share. It is freed when the last of them is."""

    __slots__ = ("borrowed", "entry", "expected", "owner", "size", "values")

    def __init__(self, owner: Owner, size: int, entry: Entry) -> None:
        self.owner, self.size, self.entry = owner, size, entry
        self.values: torch.UntypedStorage | None = None
        self.borrowed = False  # the values are the user's own memory
        self.expected: bool | None = None  # of a check for NaN or infinity, when all is finite

    def __del__(self) -> None:
        self.owner.allocations.free(self.entry)


class FakeTensor(torch.Tensor):
    """A tensor without memory, whose operators go to its storage's owner."""

    spec: TensorSpec
    memory: FakeStorage

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = torch_api.tree_leaves((args, kwargs))
        owner = next(leaf for leaf in leaves if isinstance(leaf, FakeTensor)).memory.owner
        return owner.dispatch(func, args, kwargs or {})

    # On a modelled GPU, torch's C++ takes it for a meta tensor.
    device = property(lambda self: self.spec.device)
    is_cuda = property(lambda self: self.spec.device.type == "cuda")
    is_meta = False

    def get_device(self) -> int:
        return -1 if self.spec.device.type == "cpu" else self.spec.device.index or 0

    def on_meta(self) -> torch.Tensor:
        return self.spec.view(torch.UntypedStorage(self.memory.size, device="meta"))

    def known(self, to_write: bool = False) -> torch.Tensor:
        """Its values. The user's memory is copied before anything can write to it."""
        memory = self.memory
        assert memory.values is not None
        if memory.borrowed and (to_write or memory.size <= _ALWAYS_COPIED_BYTES):
            memory.values, memory.borrowed = memory.values.clone(), False
        return self.spec.view(memory.values)

    def tolist(self) -> Any:
        return self.memory.owner.read(self, torch.Tensor.tolist)

    def numpy(self, *, force: bool = False) -> Any:
        return self.memory.owner.read(self, lambda real: real.numpy(force=force))

    def __format__(self, format_spec: str) -> str:
        return format(0.0, format_spec) if format_spec and not self.spec.shape else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={self.spec.shape}, dtype={self.spec.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.memory.owner.stop(Obstacle("the step saves or sends a tensor"))


def fake_tensor(spec: TensorSpec, memory: FakeStorage) -> FakeTensor:
    modelled = memory.owner.gpu is not None and spec.device.type == "cuda"
    tensor = dispatch_api.tensor_without_memory(
        FakeTensor, spec, _META if modelled else spec.device
    )
    tensor.spec, tensor.memory = spec, memory
    return tensor
