"""The process's memory and the accelerator's."""

import psutil
import torch

from fitprof import host
from fitprof.analysis.derive.measurements import Measurements, MemoryReadings
from fitprof.collect import allocator
from fitprof.collect.allocator import AllocatorCounters
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.slots import VALIDATION
from fitprof.collect.steps.step import WATCHED_STEPS, Step


class MemoryCollector(Collector):
    """Follows the peaks, and notes the memory in use on the last step of each lot."""

    part, kind = "measuring memory", "memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._device = self.run.device
        counts = self._device.type in ("cuda", "xpu")
        self._allocator = AllocatorCounters(self._device) if counts else None
        self._process, self._process_peak = psutil.Process(), 0
        self._earlier_process_peak, self._last_process_peak = host.peak_rss_bytes(), 0
        self._interrupted = allocator.BEFORE

    def step_begins(self, step: Step) -> None:
        if self._allocator and step.index < WATCHED_STEPS:
            self._allocator.step_begins(step.index)

    def step_ends(self, step: Step) -> None:
        if self._allocator and step.ran and step.index < WATCHED_STEPS:
            self._allocator.step_ends(step.index, self.run.model)

    def steps_timed(self, steps: list[Step]) -> None:
        if steps:
            steps[-1].memory = self._sample()

    def between_steps(self, stretch: str, hook: str) -> None:
        if self._allocator is None:
            return
        validated = self._allocator.stretch is allocator.VALIDATION
        if stretch is VALIDATION and not validated:
            self._interrupted = self._allocator.change_to(allocator.VALIDATION)
        elif stretch is not VALIDATION and validated:
            self._allocator.change_to(self._interrupted)

    def _sample(self) -> tuple[int, int | None]:
        process = self._process.memory_info().rss
        self._process_peak = max(self._process_peak, process)
        if self._device.type == "mps":
            return process, torch.mps.current_allocated_memory()
        return process, self._allocator.read() if self._allocator else None

    def finish(self, error: BaseException | None) -> None:
        self._sample()
        self._last_process_peak = host.peak_rss_bytes()  # what fitprof takes later is not the run's

    def result(self) -> Measurements:
        lifetime = self._last_process_peak or host.peak_rss_bytes()
        sampled = max(self._process_peak, self._process.memory_info().rss)
        may_autotune = bool(torch.backends.cudnn.benchmark or self.run.setup.compiled)
        readings = MemoryReadings(
            process_peak=max(sampled, lifetime if lifetime > self._earlier_process_peak else 0),
            host_total=host.total_memory_bytes(),
            allocator=self._allocator.result(may_autotune) if self._allocator else None,
        )
        return Measurements(memory_readings=readings)
