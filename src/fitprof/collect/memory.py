"""The process's memory and the accelerator's. The allocator's peak counters are only read."""

import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch

from fitprof import host
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.timer import Step
from fitprof.guard import Guard
from fitprof.private import torch_api
from fitprof.record.parts import Memory, Record

GRADIENT_BUCKETS = "DDP buckets"  # a part of the estimated peak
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


def is_out_of_memory(error: BaseException | None) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


class MemoryCollector(Collector):
    """Follows the peaks. A peak counter shows this run's peak only if it rises during this run."""

    part, kind = "measuring memory", "memory"

    def __init__(self, context: Context, cpu_peaks: list[int]) -> None:
        super().__init__(context)
        device = self._device = self.run.device
        self._allocator: Any = device.type in ("cuda", "xpu") and getattr(torch, device.type)
        self._process, self._cpu_peaks, self._folder = psutil.Process(), cpu_peaks, context.folder
        self._earlier_process_peak, self._process_peak = _lifetime_peak(), 0
        self._earlier_device_peak = self._device_peak = 0
        self._sampled_at = 0.0

    def attach(self) -> None:
        if self._allocator:
            self._earlier_device_peak = self._allocator.max_memory_allocated(self._device)
            self._device_peak = 0

    def step_begins(self, step: Step) -> None:
        if step.trial:  # whose memory is not the training's
            self.attach()

    def sample(self, force: bool) -> tuple[int | None, int | None]:
        """The process's bytes and the device's, or neither if they were read a moment ago."""
        due = force or time.monotonic() - self._sampled_at >= _LEAST_INTERVAL_S
        return (self.guard(self._sample) if due else None) or (None, None)

    def _sample(self) -> tuple[int, int | None]:
        self._sampled_at, process = time.monotonic(), self._process.memory_info().rss
        self._process_peak = max(self._process_peak, process)
        if self._device.type == "mps":
            return process, torch.mps.current_allocated_memory()
        if not self._allocator:
            return process, None
        allocated = self._allocator.memory_stats_as_nested_dict(self._device)["allocated_bytes"]
        if allocated["all"]["peak"] != self._earlier_device_peak:
            self._device_peak = max(self._device_peak, allocated["all"]["peak"])
        return process, allocated["all"]["current"]

    def finish(self, error: BaseException | None) -> None:
        if is_out_of_memory(error) and self._device.type == "cuda" and (folder := self._folder()):
            file = str(folder / f"allocator_snapshot.rank{self.run.rank}.pickle")
            Guard("the allocator's snapshot", self.notifier)(
                torch_api.dump_allocator_snapshot, file
            )

    def fill(self, record: Record) -> None:
        self._sample()
        lifetime, peak, cost = _lifetime_peak(), self._device_peak, record.estimate
        if self._cpu_peaks:
            peak = max(self._cpu_peaks) + (cost.peak_parts.get(GRADIENT_BUCKETS, 0) if cost else 0)
        elif not peak and self._device.type != "cpu":
            peak = max(
                (int(t.figures.get("peak_device_bytes", 0)) for t in record.traces), default=0
            )
        properties = self._allocator and self._allocator.get_device_properties(self._device)
        rose = lifetime > self._earlier_process_peak
        record.memory = Memory(
            peak_bytes=peak or None,
            process_peak_bytes=lifetime if rose else self._process_peak,
            device_total_bytes=properties.total_memory if properties else None,
            host_total_bytes=host.total_memory_bytes(),
        )

    def notes(self, record: Record) -> Iterator[str]:
        if record.memory.peak_bytes is None:
            yield "There is no measured peak: " + (
                "on the CPU it takes a trace of two or more steps, with profile_memory=True."
                if self._device.type == "cpu"
                else "the device has no peak counter, or it stayed below an earlier peak."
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
