"""Times a loader alone, on an independent copy."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from fitprof.estimator.copying import Copier
from fitprof.estimator.shapes.sandbox import unnoticed


@contextmanager
def borrowed(loader: Any, owner: Any = None) -> Iterator[Any]:
    """A copy of the loader, its generators, its sampler and its data set, but not `owner`."""

    def cloned(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.numel() * tensor.element_size()
        if size > copy.bytes_left:
            return tensor
        copy.bytes_left -= size
        return tensor.detach().clone()  # a data set may augment in place

    with unnoticed(torch.device("cpu")), closing(Copier(cloned)) as copy:
        copy.replaced[id(owner)] = owner  # a data module's collate function leads to it
        yield copy(loader)


def first_batch(loader: Any) -> Any:
    with borrowed(loader) as twin:
        for batch in twin:
            return batch
    raise ValueError("the loader is empty: there is no batch to time")


def time_loader(
    loader: Any, warmup: int, iterations: int, tick: Callable[[], None], owner: Any = None
) -> tuple[float, list[str]]:
    """Milliseconds a batch, and notes.

    Batches are taken as fast as they come, so none is waiting. Workers deliver in rounds, one
    batch each; the first round pays for their start, and only whole rounds are timed.
    """
    workers = max(1, getattr(loader, "num_workers", 0))
    skip = workers * max(1, -(-warmup // workers))
    spent_s, batches, notes = 0.0, 0, []
    with borrowed(loader, owner) as twin:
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
            spent_s += times[end] - times[start]
            batches, skip = batches + end - start, workers
    return 1000 * spent_s / batches, notes


def _arrivals(loader: Any, most: int, tick: Callable[[], None]) -> list[float]:
    times = [time.perf_counter()]
    for _ in loader:
        times.append(time.perf_counter())
        tick()
        if len(times) > most:
            break
    return times
