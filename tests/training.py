"""Small models, data and a quiet Trainer."""

import gzip
import json
import subprocess
import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fitprof import ProfilingCallback

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Tiny(lightning.LightningModule):
    """Its forward pass is 8 * 16 + 16 * 2 = 160 MACs a sample."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def dataset(samples):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(samples, 8, generator=generator), torch.arange(samples) % 2)


def loader(batches=20, batch_size=4, **options):
    return DataLoader(dataset(batches * batch_size), batch_size, **options)


def profiler(**settings):
    return ProfilingCallback(
        **{"strict": True, "mlflow": "tracking_uri" in settings, "verbose": False, **settings}
    )


def trainer(*callbacks, **options):
    defaults = {"max_epochs": 1, "logger": False, "accelerator": "cpu", "num_sanity_val_steps": 0}
    return lightning.Trainer(callbacks=list(callbacks), **{**QUIET, **defaults, **options})


def fit(model=None, data=None, val=None, options=None, others=(), **settings):
    callback = profiler(**settings)
    trainer(callback, *others, **options or {}).fit(
        Tiny() if model is None else model, loader() if data is None else data, val
    )
    return callback


class At(lightning.Callback):
    """Calls `action` at the start of one batch."""

    def __init__(self, batch_index, action):
        self.batch_index, self.action = batch_index, action

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == self.batch_index:
            self.action()


def trace_files(callback):
    return sorted(callback.run_dir.glob("traces/*"))


def events(file):
    return json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]


def traced_steps(file):
    names = (event.get("name", "") for event in events(file))
    return sorted(int(name.partition("#")[2]) for name in names if name.startswith("ProfilerStep#"))


def has_note(profile, words):
    return any(words in note for note in profile.notes)


def ours(caught):
    return [
        str(warning.message) for warning in caught if str(warning.message).startswith("fitprof")
    ]


def run(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
