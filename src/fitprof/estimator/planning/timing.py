"""Predicts a program's time: its kernels against the GPU's limits, the host, and the links."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fitprof.costs import matrix
from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.planning import work
from fitprof.estimator.planning.constants import Constants
from fitprof.estimator.planning.layouts.pipeline import Stage
from fitprof.estimator.planning.links import Links
from fitprof.estimator.planning.program import KernelRun, Program
from fitprof.estimator.planning.work import KernelWork
from fitprof.estimator.tape import KernelCall, Phase

_USUAL_SHARE = 0.72  # of its peak, which a large matmul reaches in the median row of the table
# Whose TF32 setting each kind of arithmetic follows.
_FAMILIES = {"matmul": matrix.MATRIX, "convolution": matrix.CONVOLUTION}
_COLUMNS = {Phase.FORWARD: 0, Phase.LOSS: 0, Phase.BACKWARD: 1, Phase.UPDATE: 2}  # of `Times`


class NoRate(Exception):
    """The table has no rate for a type in which the step multiplies."""


class Times(NamedTuple):
    """The milliseconds of one batch. Communication counts only where it is exposed."""

    forward_ms: float
    backward_ms: float
    optimizer_ms: float
    communication_ms: float


def _rate(gpu: Datasheet, dtype: str, tf32: bool) -> float:
    """The FLOP/s of a large matmul. A power limit keeps many GPUs far below their peak."""
    if (peak := gpu.peak(dtype, tf32)) is None:
        raise NoRate(dtype)
    plain = dtype == "float32" and not (tf32 and gpu.tf32_tflops)
    measured = gpu.measured_float32_tflops if plain else gpu.measured_half_tflops
    return peak * (
        measured / (gpu.float32_tflops if plain else gpu.half_tflops) if measured else _USUAL_SHARE
    )


class Timeline:
    """One program on one kind of GPU. It is built once, and can be timed with any constants."""

    def __init__(
        self,
        calls: list[KernelCall],
        program: Program,
        links: Links,
        uses_tf32: Callable[[str], bool],
    ) -> None:
        self._gpu = gpu = links.gpu
        self._links, self._batches = links, program.batches
        self.calls, self.tf32_matmuls = calls, bool(gpu.tf32_tflops and uses_tf32(matrix.MATRIX))
        runs = [run for batch in program.batches for run in batch]
        self._counts = np.zeros((len(runs), len(calls)))
        for row, run in zip(self._counts, runs):
            row[list(run.calls)] = list(run.calls.values())
        self._shares = np.array(
            [program.update_share if run.phase == Phase.UPDATE else 1 for run in runs]
        )
        self._copies = np.array([(run.copies, run.copied_bytes) for run in runs])
        self._exchanges = np.array([(run.exchanges, run.exchanged_bytes) for run in runs])
        self._offloads = np.array([(run.offloaded_bytes, run.host_bytes) for run in runs])
        kernels = [
            (i, k) for i, call in enumerate(calls) for k in work.kernels(call, gpu.multiprocessors)
        ]
        self._call_of = np.array([index for index, _ in kernels], int)
        self._launches = np.bincount(self._call_of, minlength=len(calls))
        self._host_calls = (1 + self._launches) * [not call.in_library for call in calls]
        newer = {"attention": "hopper_attention"} if gpu.generation[0] >= 9 else {}
        field = Constants._fields.index
        self._access = [field(kernel.access) for _, kernel in kernels]
        self._arithmetic = [field(newer.get(k.arithmetic, k.arithmetic)) for _, k in kernels]
        self._compute_s = np.array([self._at_full_rate(kernel, uses_tf32) for _, kernel in kernels])
        self._memory_s = (
            np.array([kernel.bytes for _, kernel in kernels]) / 1e9 / gpu.memory_gb_per_s
        )

    def _at_full_rate(self, kernel: KernelWork, uses_tf32: Callable[[str], bool]) -> float:
        family = _FAMILIES.get(kernel.arithmetic)
        tf32 = uses_tf32(family) and self._gpu.takes_tf32(family) if family else False
        return kernel.flops and kernel.flops / _rate(self._gpu, kernel.dtype, tf32)

    def call_seconds(self, constants: Constants) -> np.ndarray:
        """Each call's time on the device. Near the roofline's ridge, both limits add to it."""
        shares = np.array(constants)
        compute = self._compute_s / shares[self._arithmetic]
        memory = self._memory_s / shares[self._access]
        return np.bincount(self._call_of, np.hypot(compute, memory), len(self._launches))

    def call_shares(self, constants: Constants) -> list[float]:
        """Each call's part of the device's time."""
        seconds = (self._shares @ self._counts) * self.call_seconds(constants)
        return list((seconds / (seconds.sum() or 1)).tolist())

    def batches(self, constants: Constants) -> list[np.ndarray]:
        """The seconds of a batch before the last one, if there is such, and of the last one.

        Each has the columns of `Times`.
        """
        launches = self._counts @ self._launches + self._copies[:, 0]
        device = self._shares * (self._counts @ self.call_seconds(constants))
        device += self._copies[:, 1] / (1e9 * self._gpu.memory_gb_per_s * constants.streaming)
        device += launches * constants.kernel_us / 1e6
        device += self._offloads[:, 1] / (1e9 * constants.host_gb_per_s)
        host = (self._counts @ self._host_calls + self._copies[:, 0]) * constants.operator_us / 1e6
        host += self._exchanges[:, 0] * constants.collective_us / 1e6
        blocked = self._links.exchange_s(self._exchanges[:, 0], self._exchanges[:, 1], constants)
        blocked += self._offloads[:, 0] / (1e9 * constants.pcie_gb_per_s)
        rows = iter(zip(host.tolist(), device.tolist(), blocked.tolist()))
        return [np.array(self._run(batch, rows, constants)) for batch in self._batches]

    def _run(
        self, batch: list[KernelRun], rows: Iterator[tuple[float, ...]], constants: Constants
    ) -> list[float]:
        """On three clocks that start at 0: the host's, the compute stream's and the link's."""
        host = device = link = last_wait = 0.0
        spent, ends = [0.0] * 4, {}
        for number, (run, (host_s, device_s, blocked_s)) in enumerate(zip(batch, rows)):
            host += host_s
            began, device = device, max(device + device_s + blocked_s, host)
            spent[_COLUMNS[run.phase]] += device - began - blocked_s
            began = device - blocked_s
            if run.starts and (seconds := self._links.collective_s(run.starts, constants)):
                link = ends[number] = (
                    max(link, host, last_wait if run.starts.ahead else device) + seconds
                )
                device += seconds * constants.interference
            if run.waits_for in ends:
                device = last_wait = max(device, ends[run.waits_for])
            spent[3] += device - began
            if run.host_waits:
                host = device
        return spent


class JobTimeline(NamedTuple):
    """An update of the whole job: its stages, each with its timeline."""

    stages: list[tuple[Stage, Timeline]]
    links: Links

    def times(self, constants: Constants) -> Times:
        """Of the update, over its number of batches."""
        return self.with_bubble(constants)[0]

    def with_bubble(self, constants: Constants) -> tuple[Times, float]:
        """And the milliseconds of those in which a pipeline fills or drains.

        Under 1F1B, one micro-batch passes all stages, and the slowest stage sets the others' pace.
        """
        batches, passes, tails = self.links.setting.accumulation, [], []
        for stage, timeline in self.stages:
            *earlier, last = timeline.batches(constants)
            usual = earlier[0] if earlier else last * (1, 1, 0, 1)
            sending = 2 * self.links.send_s(stage.sent_bytes, constants)
            passes.append(usual + np.array((0, 0, 0, sending)))
            tying = self.links.send_s(stage.tied_bytes, constants)
            tails.append(last - usual + (0, 0, 0, tying))
        slowest = max(passes, key=sum)
        through = sum(s.copies * each.sum() for (s, _), each in zip(self.stages, passes))
        bubble = float(through - slowest.sum()) / batches
        mean = slowest + (max(tails, key=sum) / batches) + (0, 0, 0, bubble)
        return Times(*(1000 * mean).tolist()), 1000 * bubble
