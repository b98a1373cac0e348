"""The process's memory and the accelerator's. The allocator's peak counters are only read."""

import sys
import time
import weakref
from collections.abc import Iterable
from typing import Any

import psutil
import torch

from fitprof import host
from fitprof.private import torch_api
from fitprof.record.parts import Memory

_LEAST_INTERVAL_S = 0.005


def _lifetime_peak() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def free_bytes(device: torch.device, held: int) -> int | None:
    """What tensors can take in all. `held` is what the step's tensors take already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type != "cpu":
        return None
    return host.free_memory_bytes() + held


class MemoryWatch:
    """A peak counter shows this run's peak only if it rises during this run."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._allocator: Any = (
            getattr(torch, device.type) if device.type in ("cuda", "xpu") else None
        )
        self._process = psutil.Process()
        self._earlier_process_peak, self._process_peak = _lifetime_peak(), 0
        self._earlier_device_peak = self._allocator and self._allocator.max_memory_allocated(device)
        self._device_peak: int | None = None
        self._sampled_at = 0.0

    def discount_peak(self) -> None:
        """After fitprof's own trials, whose memory is not the training's."""
        if self._allocator is not None:
            self._earlier_device_peak = self._allocator.max_memory_allocated(self._device)
            self._device_peak = None

    def sample(self, force: bool = False) -> tuple[int | None, int | None]:
        now = time.monotonic()
        if now - self._sampled_at < _LEAST_INTERVAL_S and not force:
            return None, None
        self._sampled_at = now
        process = self._process.memory_info().rss
        self._process_peak = max(self._process_peak, process)
        if self._allocator is None:
            return (
                process,
                torch.mps.current_allocated_memory() if self._device.type == "mps" else None,
            )
        allocated = self._allocator.memory_stats_as_nested_dict(self._device)["allocated_bytes"][
            "all"
        ]
        if allocated["peak"] != self._earlier_device_peak:
            self._device_peak = max(self._device_peak or 0, allocated["peak"])
        return process, allocated["current"]

    def result(self) -> Memory:
        self.sample(force=True)
        lifetime = _lifetime_peak()
        properties = self._allocator and self._allocator.get_device_properties(self._device)
        return Memory(
            peak_bytes=self._device_peak,
            process_peak_bytes=lifetime
            if lifetime > self._earlier_process_peak
            else self._process_peak,
            device_total_bytes=properties.total_memory if properties else None,
            host_total_bytes=host.total_memory_bytes(),
        )


class StandingMemory:
    """The CPU tensors that live through a whole trace, and so appear in none of its events."""

    def __init__(self, model: torch.nn.Module, optimizers: Iterable[Any]) -> None:
        tensors: list[Any] = [*model.parameters(), *model.buffers()]
        tensors += [weight.grad for weight in model.parameters()]
        for optimizer in optimizers:
            tensors += torch_api.tree_leaves(list(getattr(optimizer, "state", {}).values()))
        plain = (t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter))
        storages = (t.untyped_storage() for t in plain if t.is_cpu and t.layout == torch.strided)
        self._alive = weakref.WeakSet(storages)

    def bytes_left(self) -> int:
        return sum(storage.nbytes() for storage in self._alive)
