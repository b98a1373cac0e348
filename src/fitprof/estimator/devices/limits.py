"""A device's peak FLOP/s and bandwidth: looked up for a GPU, measured for a CPU. No torch."""

import functools
import time
from collections.abc import Callable

import numpy as np

from fitprof.analysis.job.collectives import Links
from fitprof.costs.matrix import CONVOLUTION, MATRIX, RECURRENT
from fitprof.estimator.devices import gpu_table
from fitprof.record.parts import Limits

_LONG_ENOUGH_S, _TOO_LONG_S, _LARGEST_SIDE = 0.001, 0.05, 2048
_BUFFER_FLOATS = 1 << 24  # 64 MiB, which is past most caches


def of_gpu(name: str | None, uses_tf32: Callable[[str], bool]) -> Limits | None:
    if (gpu := gpu_table.of_device(name or "")) is None:
        return None
    rates = {
        f"{family} {dtype}": rate
        for family in (MATRIX, CONVOLUTION, RECURRENT)
        for dtype in ("float32", "float16", "bfloat16")
        if (rate := gpu.peak(dtype, uses_tf32(family) and gpu.takes_tf32(family)))
    }
    return Limits(rates, 1e9 * gpu.memory_gb_per_s)


def links_of(name: str | None) -> Links | None:
    gpu = gpu_table.of_device(name or "")
    return Links(gpu.link_gb_per_s, gpu.network_gb_per_s, gpu.gpus_per_node) if gpu else None


def _best_s(work: Callable[[], object], times: int) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return max(1e-9, min(once() for _ in range(times)))


def measure_flops(matmul: Callable[[int], Callable[[], object]]) -> float:
    """`matmul` makes one of square matrices with that side. An emulated type stays small."""
    side, best, took_s = 64, 0.0, _TOO_LONG_S
    while True:
        earlier_s, took_s = took_s, _best_s(matmul(side), 3)
        best = max(best, 2 * side**3 / took_s)
        # On busy cores, threads wait for each other, and every small size takes equally long.
        shows_work = took_s > max(_LONG_ENOUGH_S, 3 * earlier_s)
        if shows_work or took_s > _TOO_LONG_S or side >= _LARGEST_SIDE:
            return best
        side *= 2


def measure_bandwidth(in_place: Callable[[int], Callable[[], object]]) -> float:
    """`in_place` makes what reads and writes that many float32 values."""
    return 2 * 4 * _BUFFER_FLOATS / _best_s(in_place(_BUFFER_FLOATS), 3)


@functools.cache
def of_this_cpu() -> Limits:
    """By NumPy, for a trace of which nothing else is known."""

    def matmul(side: int) -> Callable[[], object]:
        return functools.partial(np.matmul, *np.ones((2, side, side), np.float32))

    def negate(count: int) -> Callable[[], object]:
        values = np.ones(count, np.float32)
        return functools.partial(np.negative, values, out=values)

    return Limits({f"{MATRIX} float32": measure_flops(matmul)}, measure_bandwidth(negate), True)
