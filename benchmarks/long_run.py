"""Memory, time a step and the files' size, from ten thousand steps to a million."""

import sys
import tempfile
import time

import lightning
import numpy as np
import psutil
import torch

import fitprof
from benchmarks.common import judge, show
from benchmarks.empty_step import Empty, batches, trainer

WINDOW = 5000


class Checkpoints(lightning.Callback):
    def __init__(self, profiler, marks):
        self.profiler, self.marks, self.rows = profiler, marks, []
        self.starts = np.zeros(WINDOW)

    def on_train_batch_start(self, fitter, module, batch, index):
        self.starts[index % WINDOW] = time.thread_time()
        if index + 1 in self.marks:
            step_us = 1e6 * np.percentile(np.diff(self.starts), 10)
            files = (f for f in self.profiler.run_dir.rglob("*") if f.suffix != ".partial")
            size = sum(file.stat().st_size for file in files if file.suffix in (".json", ".state"))
            self.rows.append(
                (index + 1, psutil.Process().memory_info().rss / 2**20, step_us, size / 1024)
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    last = int(sys.argv[1]) if sys.argv[1:] else 10**6
    with tempfile.TemporaryDirectory() as scratch:
        profiler = fitprof.ProfilingCallback(
            tracking_uri=f"sqlite:///{scratch}/mlflow.db", verbose=False, strict=True
        )
        watch = Checkpoints(profiler, {10**4, 10**5, last})
        trainer(scratch, last, [profiler, watch]).fit(Empty(), batches(last))
    show(
        "One fit",
        ["steps", "process MiB", "CPU µs a step", "JSON files, KiB"],
        [[f"{v:,.0f}" for v in row] for row in watch.rows],
    )
    memory, speed, size = (b / a for a, b in zip(watch.rows[0][1:], watch.rows[-1][1:]))
    judge(f"memory stays flat ({memory:.3f} times)", memory < 1.02)
    judge(f"the time a step stays flat ({speed:.3f} times)", speed < 1.1)
    judge(f"the files stay within their series' factor of two ({size:.2f} times)", size < 2)
