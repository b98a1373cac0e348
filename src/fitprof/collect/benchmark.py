"""`fitprof.benchmark`: model and loader, each alone."""

import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn
from tqdm.auto import tqdm

from fitprof.collect.loader_benchmark import first_batch, time_loader
from fitprof.collect.model_benchmark import Loss, ModelBench
from fitprof.estimator.shadow import Obstacle
from fitprof.record.parts import Benchmark
from fitprof.render import terminal, views
from fitprof.settings import whole_number

WARMUP, ITERATIONS = 3, 30


class BenchmarkResult(Benchmark, kw_only=True):
    def __str__(self) -> str:
        return terminal.benchmark(self)

    def _repr_html_(self) -> str:
        from fitprof.render import pages

        return pages.fragment([views.benchmark(self)], self.notes)


def benchmark(
    model: nn.Module,
    loader: Any,
    loss: Loss | None = None,
    warmup: int = WARMUP,
    iterations: int = ITERATIONS,
) -> BenchmarkResult:
    """Times eval forward, forward, backward and the loader, each alone. Nothing is left changed.

    Args:
        model: Any module, on the device to be timed.
        loader: A DataLoader, or anything else that can be iterated more than once.
        loss: `loss(model, batch)` gives the loss. A LightningModule needs none.
        warmup: Iterations that are not timed.
        iterations: Iterations that are timed.
    """
    warmup, iterations = (
        whole_number("warmup", warmup, 0),
        whole_number("iterations", iterations, 1),
    )
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    try:
        batch = move_data_to_device(first_batch(loader), device)
        with progress("the loader", warmup + iterations) as tick:
            loader_ms, notes = time_loader(loader, warmup, iterations, tick)
        with progress("the model", 2 * (warmup + iterations)) as tick:
            times = ModelBench(model, loss, None, device).run(batch, warmup, iterations, tick)
    except Obstacle as obstacle:
        raise ValueError(f"there is no benchmark: {obstacle}") from None
    batches = None
    with suppress(TypeError):
        batches = len(loader) if isinstance(loader, Sized) else None
    return combine(times | {"loader": loader_ms}, batches, notes)


def combine(
    times: dict[str, float | None], batches: float | None, notes: list[str]
) -> BenchmarkResult:
    forward, backward, loader = times.get("forward"), times.get("backward"), times.get("loader")
    result = BenchmarkResult(notes=list(notes))
    if forward is not None and backward is not None:
        both = times["forward_backward"] = forward + backward
        result.loader_overhead = None if loader is None else max(0.0, loader - both) / both
    elif forward is not None:
        result.notes.append("The benchmark has no backward time: the loss needs no gradient.")
    for name, ms in times.items():
        setattr(result, f"{name}_ms", ms)
        setattr(result, f"epoch_{name}_s", ms * batches / 1000 if ms and batches else None)
    if not batches:
        result.notes.append("The benchmark has no times for an epoch: the loader has no length.")
    return result


@contextmanager
def progress(what: str, total: int, shown: bool = True) -> Iterator[Callable[[], None]]:
    if not shown:
        yield lambda: None
        return
    with _Bar(desc=f"fitprof times {what}", total=total, leave=False, file=sys.stderr) as bar:

        def tick() -> None:
            bar.update(bar.n < total)

        yield tick


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # its monitor is a thread that would stay
