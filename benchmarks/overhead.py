"""What fitprof adds to an empty step, beside Lightning's own profilers."""

import random
import tempfile
import time
import timeit

import numpy as np
import torch
from lightning.pytorch.profilers import PyTorchProfiler, SimpleProfiler

import fitprof
from benchmarks.common import judge, show
from benchmarks.empty_step import Empty, Stopwatch, batches, trainer

FITS, SHORT, LONG, SETTLED = 20, 400, 30_000, 20


def fit(kind, folder, steps, **settings):
    """The microseconds of each step, and the seconds before the first and after the last."""
    watch, options = Stopwatch(), {}
    callbacks = [watch]
    if kind == "fitprof":
        uri = f"sqlite:///{folder}/mlflow.db"
        callbacks.append(
            fitprof.ProfilingCallback(tracking_uri=uri, verbose=False, strict=True, **settings)
        )
    elif kind.endswith("Profiler"):
        options["profiler"] = {
            "SimpleProfiler": SimpleProfiler,
            "PyTorchProfiler": PyTorchProfiler,
        }[kind](folder, "p")
    began = time.perf_counter()
    trainer(folder, steps, callbacks, **options).fit(Empty(), batches(steps))
    return (
        1e6 * np.diff(watch.starts),
        watch.starts[0] - began,
        time.perf_counter() - watch.starts[-1],
    )


def one_off_costs(folder):
    first = fit("fitprof", folder, 40)
    bare, steps = (
        np.median([np.hstack(fit(kind, folder, 40)) for _ in range(5)], axis=0)
        for kind in ("bare", "fitprof")
    )
    extra = steps - bare
    rows = [
        ["first start: importing MLflow, creating a store", f"{first[1] - bare[-2]:.2f} s"],
        ["a later start", f"{1000 * extra[-2]:.0f} ms"],
        ["the estimate", f"{extra[0] / 1000:.0f} ms"],
        ["a trace of three steps", f"{extra[4:12].sum() / 1000:.0f} ms"],
        ["the end: analysis, report, MLflow", f"{1000 * extra[-1]:.0f} ms"],
    ]
    show("One-off costs", ["part", "added"], rows)


def clean_step(folder):
    kinds = ["bare", "bare (control)", "fitprof", "SimpleProfiler", "PyTorchProfiler"]
    best, order = dict.fromkeys(kinds, np.inf), random.Random(0)
    for _ in range(FITS):
        for kind in order.sample(kinds, len(kinds)):
            best[kind] = min(best[kind], np.percentile(fit(kind, folder, SHORT)[0][SETTLED:], 10))
    bare = best["bare"]
    rows = [
        [kind, f"{us:.0f}", f"{us - bare:+.0f}", f"{us / bare:.3f}"] for kind, us in best.items()
    ]
    show(f"10th percentile of the quietest of {FITS} fits", ["", "µs", "added", "ratio"], rows)
    judge("a clean step takes at most 1.03 times a bare one", best["fitprof"] <= 1.03 * bare)


def long_fit(folder):
    means = {"bare": [], "fitprof": []}
    for _ in range(3):
        for kind, found in means.items():
            found.append(fit(kind, folder, LONG)[0][SETTLED:].mean())
    rows = [
        [kind, f"{min(us):.0f}", f"{min(us) / min(means['bare']):.3f}"]
        for kind, us in means.items()
    ]
    show(f"Mean of {LONG:,} steps, logging included, best of 3", ["", "µs", "ratio"], rows)


def idle_section():
    def marked():
        with fitprof.section("idle"):
            pass

    us = min(timeit.repeat(marked, number=100_000, repeat=9)) * 10
    judge(f"a section costs under 1 µs when nothing collects ({us:.2f} µs)", us < 1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    idle_section()
    with tempfile.TemporaryDirectory() as scratch:
        fit("bare", scratch, 40)
        for measure in (one_off_costs, clean_step, long_fit):
            measure(scratch)
