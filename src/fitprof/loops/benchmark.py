"""`fitprof.benchmark`: model and loader, each alone."""

from collections.abc import Sized
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from fitprof.collect.benchmark.loader import first_batch, time_loader
from fitprof.collect.benchmark.model import ModelBench
from fitprof.collect.benchmark.result import ITERATIONS, WARMUP, BenchmarkResult, combine, progress
from fitprof.estimator.errors import Obstacle
from fitprof.loops.lightning.side_steps import Loss, copied_step
from fitprof.settings import whole_number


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
    warmup = whole_number("warmup", warmup, 0)
    iterations = whole_number("iterations", iterations, 1)
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    try:
        batch = move_data_to_device(first_batch(loader), device)
        with progress("the loader", warmup + iterations) as tick:
            loader_ms, notes = time_loader(loader, warmup, iterations, tick)
        with progress("the model", 2 * (warmup + iterations)) as tick:
            bench = ModelBench(model, partial(copied_step, model, loss, None), device)
            times = bench.run(batch, warmup, iterations, tick)
    except Obstacle as obstacle:
        raise ValueError(f"there is no benchmark: {obstacle}") from None
    batches = None
    with suppress(TypeError):
        batches = len(loader) if isinstance(loader, Sized) else None
    return combine(times | {"loader": loader_ms}, batches, notes)
