"""Times a loader alone, on an independent copy."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from fitprof.estimator.sandbox import unnoticed
from fitprof.estimator.shadow import Obstacle
from fitprof.estimator.snapshot import Snapshot
from fitprof.estimator.stand_ins import Untouchable
from fitprof.private import torch_api

_MOST_COPIED_ELEMENTS = 1 << 27
_ONE_SHOT = "the loader draws from an iterator, which cannot be read twice or copied"


def _refuse(_: Obstacle) -> NoReturn:
    raise Obstacle(_ONE_SHOT)


def _independent(value: Any) -> Any:
    if isinstance(value, DataLoader):
        twin = copy.copy(value)
        torch_api.forget_iterator(twin)
        return twin
    if type(value) is torch.Tensor and value.numel() <= _MOST_COPIED_ELEMENTS:
        return value.clone()  # a data set may augment in place
    is_stream = hasattr(type(value), "__next__") and not hasattr(value, "seek")
    return Untouchable(value, _refuse, _independent) if is_stream else value


@contextmanager
def borrowed(loader: Any) -> Iterator[Any]:
    """A loader to read from. Its generators, sampler and data set are put back afterwards."""
    snapshot = Snapshot(_independent)
    try:
        with unnoticed(torch.device("cpu")):
            twin = snapshot.visit(loader)
            if isinstance(twin, DataLoader):
                snapshot.visit(vars(twin))
            yield twin
    finally:
        snapshot.restore()


def first_batch(loader: Any) -> Any:
    with borrowed(loader) as twin:
        for batch in twin:
            return batch
    raise ValueError("the loader is empty: there is no batch to time")


def time_loader(
    loader: Any, warmup: int, iterations: int, tick: Callable[[], None]
) -> tuple[float, list[str]]:
    """Milliseconds a batch, and notes.

    Batches are taken as fast as they come, so none is waiting. Workers deliver in rounds, one
    batch each; the first round pays for their start, and only whole rounds are timed.
    """
    workers = max(1, getattr(loader, "num_workers", 0))
    skip = workers * max(1, -(-warmup // workers))
    spent_s, batches, notes = 0.0, 0, []
    with borrowed(loader) as twin:
        while batches < iterations:
            wanted = skip + workers * -(-(iterations - batches) // workers)
            times = _arrivals(twin, wanted, tick)
            count = len(times) - 1
            if not count:
                raise ValueError("the loader is empty: there is no batch to time")
            if count < 2 * workers:
                start, end = 0, count
                notes = ["The loader is too short for a steady rate: its time includes its start."]
            else:
                start = skip if count >= skip + workers else workers
                end = start + (count - start) // workers * workers
            spent_s, batches, skip = (
                spent_s + times[end] - times[start],
                batches + end - start,
                workers,
            )
    return 1000 * spent_s / batches, notes


def _arrivals(loader: Any, most: int, tick: Callable[[], None]) -> list[float]:
    times = [time.perf_counter()]
    for _ in loader:
        times.append(time.perf_counter())
        tick()
        if len(times) > most:
            break
    return times
