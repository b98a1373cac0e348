"""What the tests of trials share."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from fitprof.tune.protocol import TrialConfig
from fitprof.tune.runner import Overrides, Runner

OURS = ("tuning", "fitprof_logs")
# It sleeps where a real one would work, so that its times are known.
SLEEPER = """
import time, torch, {package} as L
from torch.utils.data import DataLoader, Dataset

class Data(Dataset):
    def __len__(self):
        return {samples}

    def __getitem__(self, index):
        time.sleep({load_s})
        return torch.full((3, 4, 4), index / 100)

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Conv2d(3, 2, 3)

    def training_step(self, batch, _):
        time.sleep({step_s})
        self.log("loss", loss := self.net(batch).square().mean())
        return loss

    def validation_step(self, batch, _):
        self.log("val", 1.0)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def loader(**options):
    return DataLoader(Data(), 2, **options)
"""


def script(main, package="lightning.pytorch", samples=2000, load_s=0.0, step_s=0.02):
    head = SLEEPER.format(package=package, samples=samples, load_s=load_s, step_s=step_s)
    Path("train.py").write_text(head + main)
    return [sys.executable, "train.py"]


def line_of(text):
    lines = Path("train.py").read_text().splitlines()
    return next(f"train.py:{number}" for number, line in enumerate(lines, 1) if text in line)


def run_trials(command, *orders):
    run = Runner(command, Path("tuning").resolve(), threading.Event())
    return [
        run(n, order, Overrides(), 200, 200) for n, order in enumerate(orders or [TrialConfig()])
    ]


def files_here():
    files = (path for path in Path().rglob("*") if path.is_file() and path.parts[0] not in OURS)
    return {str(path): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def survivors(folder):
    """The other processes that work in this folder."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ancestor = process.pid == os.getpid() or process.ppid() == os.getpid()
            if not ancestor and process.cwd() == str(folder):
                found.append(process)
    return found
