"""Plants a fault, follows the first advice, and holds the promised saving against the real one."""

import re
import tempfile
import time

import lightning
import torch
from torch.utils.data import DataLoader, Dataset

import fitprof
from benchmarks.common import judge, show
from benchmarks.empty_step import Stopwatch, trainer

STEPS, SETTLED = 215, 15


class Model(lightning.LightningModule):
    """Its step waits 20 ms, as for a device, which leaves both cores to the loader."""

    def __init__(self, width=64, fused=False, wait_s=0.02):
        super().__init__()
        self.layer, self.fused, self.wait_s = torch.nn.Linear(width, width), fused, wait_s

    def training_step(self, batch):
        time.sleep(self.wait_s)
        return self.layer(batch.expand(-1, self.layer.in_features)).sum()

    def validation_step(self, batch):
        time.sleep(0.02)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=self.fused)


class Data(Dataset):
    def __init__(self, length=STEPS, item_s=0.0):
        self.length, self.item_s = length, item_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.item_s)
        return torch.ones(1)


class Plotter(lightning.Callback):
    def __init__(self, every):
        self.every = every

    def on_train_batch_end(self, fitter, *_):
        time.sleep(0.015 * (fitter.global_step % self.every == 0))


def slow_start(worker):
    time.sleep(0.3)


def loader_bound(advice):
    workers = int(re.search(r"num_workers=(\d+)", advice)[1]) if advice else 0
    return {"data": DataLoader(Data(item_s=0.03), num_workers=workers)}


def loader_startup(advice):
    persistent = "persistent_workers=True" in advice
    return {
        "data": DataLoader(
            Data(20), num_workers=1, worker_init_fn=slow_start, persistent_workers=persistent
        )
    }


def slow_hooks(advice):
    return {"callbacks": [Plotter(every=50 if advice else 1)]}


def validation_heavy(advice):
    return {
        "validation": DataLoader(Data(5)),
        "options": {"val_check_interval": 100 if advice else 5},
    }


def slow_optimizer(advice):
    return {"model": Model(width=2048, fused="fused=True" in advice, wait_s=0)}


def run(model=None, data=None, validation=None, callbacks=(), options=None):
    """The milliseconds a step by a stopwatch of its own, all pauses included, and the findings."""
    watch, profiler = (
        Stopwatch(),
        fitprof.ProfilingCallback(mlflow=False, verbose=False, trace=False, strict=True),
    )
    with tempfile.TemporaryDirectory() as scratch:
        fitter = trainer(scratch, STEPS, [profiler, watch, *callbacks], **options or {})
        fitter.fit(model or Model(), data or DataLoader(Data()), validation)
    starts = watch.starts[SETTLED:]
    return 1000 * (starts[-1] - starts[0]) / (len(starts) - 1), profiler.profile.findings()


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = []
    for fault in (loader_bound, loader_startup, slow_hooks, validation_heavy, slow_optimizer):
        before_ms, (first, *_) = run(**fault(""))
        assert first.id == fault.__name__, first
        rows.append((first.id, first.saving_ms, before_ms - run(**fault(first.advice))[0]))
    cells = [
        [name, f"{promised:.1f}", f"{real:.1f}", f"{promised / real - 1:+.0%}"]
        for name, promised, real in rows
    ]
    show("Milliseconds saved a step", ["finding", "promised", "real", "error"], cells)
    judge(
        "each promise is within 20%",
        all(abs(promised / real - 1) <= 0.2 for _, promised, real in rows),
    )
