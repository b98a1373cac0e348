"""A model of a CUDA device, which the estimator uses in place of a real one.

To Python, its fake tensors say that they are on the GPU. To torch's C++ they are meta tensors, and
`kernels` and `autocast` make the choices that torch would make for a real one.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import DefaultDeviceType

from fitprof.muting import NullObject

META = torch.device("meta")
_MOST_COPIED_ELEMENTS = 1 << 22
_MOST_COPIED_BYTES = 64 << 20
_MEMORY_BUS = ("memory_clock_rate", "memory_bus_width")
_BYTES_A_KILOHERTZ_BIT, _BUS_BITS = 2 * 1000 / 8, 1024  # only clock times width is known
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Gpu(NamedTuple):
    """The facts about a GPU that decide its kernels and its memory."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int
    multiprocessors: int
    memory_bytes_per_s: float = 0  # if it is known

    @classmethod
    def of(cls, device: torch.device) -> "Gpu | None":
        if device.type != "cuda":
            return None
        found = torch.cuda.get_device_properties(device)
        capability = (found.major, found.minor)
        kilohertz, bits = (getattr(found, name, 0) for name in _MEMORY_BUS)  # older torch has none
        rate = _BYTES_A_KILOHERTZ_BIT * kilohertz * bits
        return cls(found.name, capability, found.total_memory, found.multi_processor_count, rate)

    def cublas_workspace_bytes(self) -> int:
        """What torch sets aside for each thread that multiplies matrices."""
        pools = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        default = [(4096, 8)] if self.capability[0] >= 9 else [(4096, 2), (16, 8)]
        return sum(1024 * int(kib) * int(count) for kib, count in pools or default)

    @contextmanager
    def patch_torch_cuda(self) -> Iterator[None]:
        """Has `torch.cuda` answer from this model, in every thread. Never beside a training run."""
        major, minor = self.capability
        properties = SimpleNamespace(
            name=self.name,
            major=major,
            minor=minor,
            total_memory=self.memory_bytes,
            multi_processor_count=self.multiprocessors,
            memory_clock_rate=round(self.memory_bytes_per_s / _BYTES_A_KILOHERTZ_BIT / _BUS_BITS),
            memory_bus_width=_BUS_BITS,
            warp_size=32,
            is_integrated=0,
        )
        answers = {
            "is_available": True,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "current_device": 0,
            "get_device_capability": self.capability,
            "get_device_name": self.name,
            "get_device_properties": properties,
            "mem_get_info": (self.memory_bytes, self.memory_bytes),
            "get_rng_state": torch.get_rng_state(),
            "stream": nullcontext(),
            **dict.fromkeys(("current_stream", "default_stream", "Stream", "Event"), NullObject()),
            **dict.fromkeys(("synchronize", "empty_cache", "set_rng_state", "_lazy_init")),
        }
        replacements: list[tuple[Any, dict[str, Any]]] = [
            (
                torch.cuda,
                {name: _giving(a) for name, a in answers.items()} | {"device": _SameDevice},
            ),
            (torch, {"Generator": _HostGenerator}),
            # Whose autocast a checkpoint restores, if no tensor is among its positional arguments.
            (DefaultDeviceType, {"get_device_type": staticmethod(_giving("cuda"))}),
            (
                torch.accelerator,
                dict.fromkeys(("synchronize", "current_accelerator"), _giving(None)),
            ),
        ]
        with ExitStack() as undo:
            for owner, names in replacements:
                for name, answer in names.items():
                    undo.callback(setattr, owner, name, inspect.getattr_static(owner, name))
                    setattr(owner, name, answer)
            yield


class _SameDevice(nullcontext[None]):
    """A stand-in for `torch.cuda.device`, which must stay a class."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class _HostGenerator(torch.Generator):
    """A stand-in for `torch.Generator`. No operator on shapes draws from it."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        return super().__new__(cls)


def _giving(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def _names_gpu(value: Any) -> bool:
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return type(value) is int or (isinstance(value, str) and value.startswith("cuda"))


def call_on_meta(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a torch function, with the meta device wherever the call names a GPU."""
    if function is Tensor.cuda:
        return args[0].to(META)
    if function is Tensor.type and len(args) > 1 and re.search(r"\.(cuda|meta)\.", str(args[1])):
        kind = re.findall(r"\w+Tensor", str(args[1]))[-1]  # as in "torch.cuda.FloatTensor"
        return args[0].to(META, getattr(torch, kind).dtype)
    if function is Tensor.to and len(args) > 1 and _names_gpu(args[1]):
        args = (args[0], META, *args[2:])
    device = kwargs.get("device") or (args[0].device if function is Tensor.new_tensor else None)
    if kwargs.get("device") == 0 or _names_gpu(device):
        is_tensor = isinstance(args[function is Tensor.new_tensor] if args else None, Tensor)
        if function in _FROM_DATA and not is_tensor:  # on the meta device, it would lose its values
            return function(*args, **{**kwargs, "device": "cpu"}).to(META)
        kwargs = {**kwargs, "device": META}
    return function(*args, **kwargs)


def copy_to_host(tensors: Iterable[Tensor]) -> dict[int, tuple[Tensor, Tensor]]:
    """By id, each small tensor on a GPU with a copy of it. The child cannot make these."""
    copies, room = {}, _MOST_COPIED_BYTES
    for tensor in tensors:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        small = plain and tensor.numel() <= _MOST_COPIED_ELEMENTS and tensor.nbytes <= room
        if small and tensor.is_cuda and id(tensor) not in copies:
            copies[id(tensor)] = (tensor, tensor.detach().cpu())
            room -= tensor.nbytes
    return copies
