"""The device's limits: a GPU's from its datasheet, and a CPU's by a measurement of about 0.1 s."""

import functools
import time

import numpy as np
import torch

from fitprof import host
from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.step import Step
from fitprof.costs.matrix import MATRIX
from fitprof.estimator.devices import limits
from fitprof.estimator.devices.tf32 import uses_tf32
from fitprof.record.parts import Limits

_MEASURE_AFTER_S = 30.0  # or at the end
_LEAST_FREE_BYTES = 1 << 30


@functools.cache
def _flops_per_s(dtype: torch.dtype, threads: int) -> float:
    def matmul(side: int) -> functools.partial[torch.Tensor]:
        return functools.partial(torch.mm, *torch.ones(2, side, side, dtype=dtype, device="cpu"))

    with torch.autocast("cpu", enabled=False):
        return limits.measure_flops(matmul)


@functools.cache
def _bytes_per_s(threads: int) -> float:
    # NumPy asks for huge pages, which halves the time that it takes to get the memory.
    return limits.measure_bandwidth(lambda count: torch.from_numpy(np.ones(count, np.float32)).neg_)


class LimitsCollector(Collector):
    """It draws no random number, and measures nothing after a failure or with little memory."""

    part, kind = "finding the device's limits", "throughput"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._due = self.run.device.type == "cpu" and not self.run.rank
        self._began, self._clean = time.monotonic(), False
        self._measured: Limits | None = None

    def steps_timed(self, steps: list[Step]) -> None:
        if self._due:
            self._clean = self._clean or any(step.clean for step in steps)
            # After a clean step, no trace is open.
            if steps and steps[-1].clean and time.monotonic() - self._began > _MEASURE_AFTER_S:
                self.finish(None)

    def finish(self, error: BaseException | None) -> None:
        if not (self._due and self._clean) or error is not None:
            return
        self._due, threads = False, torch.get_num_threads()
        own = {"16": "float16", "64": "float64"}.get((self.run.setup.precision or "")[:2])
        doubles = any(weight.dtype == torch.float64 for weight in self.run.model.parameters())
        own = "float64" if doubles else own
        if host.free_memory_bytes() > _LEAST_FREE_BYTES:
            types = filter(None, ("float32", "bfloat16", own))
            with host.own_memory():  # about 90 MB
                rates = {f"{MATRIX} {t}": _flops_per_s(getattr(torch, t), threads) for t in types}
                self._measured = Limits(rates, _bytes_per_s(threads), measured=True)

    def result(self) -> Measurements:
        if self.run.device.type == "cuda":
            return Measurements(limits=limits.of_gpu(self.run.setup.device, uses_tf32))
        return Measurements(limits=self._measured)
