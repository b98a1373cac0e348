"""A benchmark's result, and its progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from fitprof.record.parts import Benchmark
from fitprof.render import terminal, views

WARMUP, ITERATIONS = 3, 30


class BenchmarkResult(Benchmark, kw_only=True):
    """The benchmark's figures. Print it for a table."""

    def __str__(self) -> str:
        return terminal.benchmark(self)

    def _repr_html_(self) -> str:
        from fitprof.render import pages

        return pages.fragment([views.benchmark(self)], self.notes)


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
    with _ProgressBar(
        desc=f"fitprof times {what}", total=total, leave=False, file=sys.stderr
    ) as bar:

        def tick() -> None:
            bar.update(bar.n < total)

        yield tick


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    """A progress bar that leaves no thread behind."""

    monitor_interval = 0  # its monitor is a thread that would stay
