"""What fitprof adds to an empty step, beside Lightning's own profilers.

A shared machine's speed drifts by more than these costs. So the fits run side by side, each on a
thread, and take turns of a few steps: all of them meet the same drift.
"""

import sys
import tempfile
import threading
import time
import timeit

import lightning
import numpy as np
import torch
from lightning.pytorch.profilers import SimpleProfiler

import fitprof
from benchmarks.common import judge, mean_with_interval, show
from benchmarks.empty_step import Empty, batches, trainer

KINDS = ["bare", "bare (control)", "fitprof", "SimpleProfiler"]
TURN, SETTLED = 50, 50


class Turns(lightning.Callback):
    """Times each step, and lets the next fit run after every few."""

    def __init__(self, own, following):
        self.own, self.following = own, following
        self.steps_us, self.began = [], None

    def on_train_batch_start(self, fitter, module, batch, index):
        now = time.perf_counter()
        if index > SETTLED:
            self.steps_us.append(1e6 * (now - self.began))
        if index % TURN == TURN - 1:
            self.following.release()
            self.own.acquire()
        self.began = time.perf_counter()


def fit(kind, folder, steps, turns):
    callbacks = [turns]
    if kind == "fitprof":
        uri = f"sqlite:///{folder}/mlflow.db"
        callbacks.append(fitprof.ProfilingCallback(tracking_uri=uri, verbose=False, strict=True))
    profiler = SimpleProfiler(folder, "p") if kind == "SimpleProfiler" else None
    turns.own.acquire()
    try:
        trainer(folder, steps, callbacks, profiler=profiler).fit(Empty(), batches(steps))
    finally:
        turns.following.release()


def side_by_side(folder, steps):
    """The microseconds of each step of each kind of fit."""
    batons = [threading.Semaphore(not position) for position in range(len(KINDS))]
    turns = dict(zip(KINDS, map(Turns, batons, batons[1:] + batons[:1])))
    threads = [threading.Thread(target=fit, args=(k, folder, steps, turns[k])) for k in KINDS]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return {kind: np.array(each.steps_us) for kind, each in turns.items()}


def steps_beside_peers(folder, steps):
    times = side_by_side(folder, steps)
    # Each turn's median step, less the bare fit's in the same round.
    turns = {
        k: np.median(us[: len(us) // TURN * TURN].reshape(-1, TURN), 1) for k, us in times.items()
    }
    rows = [
        [
            kind,
            f"{np.median(us):.0f}",
            mean_with_interval(turns[kind] - turns["bare"], 0),
            f"{np.median(us) / np.median(times['bare']):.3f}",
            f"{us.mean() / times['bare'].mean():.3f}",
        ]
        for kind, us in times.items()
    ]
    headers = ["", "median µs", "added µs", "ratio of medians", "ratio of means"]
    show(f"{steps:,} steps each", headers, rows)
    cheaper = turns["fitprof"].mean() <= turns["SimpleProfiler"].mean()
    judge("a clean step costs no more than under SimpleProfiler", cheaper)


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
        steps_beside_peers(scratch, int(sys.argv[1]) if sys.argv[1:] else 30_000)
