"""Real jobs: false changes in steady ones, the age of `fitprof watch`, and a flood of requests."""

import os
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import judge, show
from fitprof.record.live import CAPTURE_REQUEST, STACKS_REQUEST
from fitprof.render.status import aged
from fitprof.tracking.lookup import live_status
from tests.training import profiler, trainer


class Noisy(lightning.LightningModule):
    """It computes on a batch of a random size, and sleeps for a random time."""

    def __init__(self, seed, spread):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
        self.random, self.spread = np.random.default_rng(seed), spread

    def training_step(self, batch):
        time.sleep(0.01 * self.random.lognormal(0, self.spread))
        return self.net(batch[0][: self.random.integers(64, 256)]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(callback, seconds, seed=0, spread=0.3, workers=0):
    data = DataLoader(TensorDataset(torch.randn(200, 256, 256)), None, num_workers=workers)
    trainer(callback, max_epochs=-1, max_time={"seconds": seconds}).fit(Noisy(seed, spread), data)
    return callback.profile


def false_changes(seconds):
    runs = (fit(profiler(), seconds, seed, seed % 4 * 0.2, seed % 2) for seed in range(20))
    false = sum(len(profile.stretches) > 1 for profile in runs)
    judge(f"at most 1 of 20 steady runs has a change ({false})", false <= 1)


def beside(work, callback, seconds):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.05):
            with suppress(OSError, ValueError):  # before the run, and after it
                work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        return fit(callback, seconds)
    finally:
        stop.set()
        thread.join()


def age_in_mlflow(seconds):
    uri, ages = f"sqlite:///{os.getcwd()}/mlflow.db", []

    def look():
        time.sleep(0.5)
        if (output := callback._session and callback._session._output) and output.run_id:
            ages.extend(aged(each).age_s for each in [live_status(output.run_id, uri)] if each)

    beside(look, callback := profiler(tracking_uri=uri), seconds)
    judge(f"the status in MLflow is under 10 s old (at most {max(ages):.1f} s)", max(ages) < 10)


def flood(seconds):
    def ask(wanted):
        for folder in Path().glob("flooded/*"):  # the quiet job's writer works as hard
            (folder / (CAPTURE_REQUEST if wanted else "one")).write_text('{"steps": 100}')
            (folder / (STACKS_REQUEST if wanted else "two")).write_text("{}")

    rows = []
    for wanted in (False, True, True, False):
        profile = beside(lambda w=wanted: ask(w), profiler(output_dir="flooded"), seconds)
        captures = sum(trace.reason == "capture" for trace in profile.traces)
        rows.append((wanted, profile.totals.steps / profile.totals.wall_s, captures))
    show(
        "A flood",
        ["requests", "steps/s", "captures"],
        [[str(a), f"{b:.1f}", str(c)] for a, b, c in rows],
    )
    quiet, flooded = (
        np.mean([rate for w, rate, _ in rows if w is which]) for which in (False, True)
    )
    judge(f"a flood costs at most 10% ({1 - flooded / quiet:.1%})", flooded > 0.9 * quiet)


if __name__ == "__main__":
    torch.set_num_threads(1)
    checks = {"changes": (false_changes, 15), "age": (age_in_mlflow, 40), "flood": (flood, 60)}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for check, seconds in (checks[name] for name in sys.argv[1:] or checks):
            check(seconds)
