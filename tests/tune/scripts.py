"""What the tests of trials share."""

import os
import sys
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from fitprof.tune.files.protection import Protection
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


@contextmanager
def runner(command, needs_overlay=False):
    """Gives a function that runs one trial. It has `files`, and what was `said` of them."""
    folder, said, numbers = Path("tuning/trials").resolve(), [], iter(range(100))
    with closing(Protection(command, folder, said.append)) as files:
        if needs_overlay and said:
            pytest.skip(said[0])
        with closing(Runner(command, folder, files, threading.Event())) as trials:

            def run(config=None, limit_s=200):
                return trials(next(numbers), config or TrialConfig(), Overrides(), limit_s, 200)

            run.files, run.said = files, said
            yield run


def run_trials(command, *configs, needs_overlay=False):
    with runner(command, needs_overlay) as run:
        return [run(config) for config in configs or [None]]


def turn(**changes):
    return TrialConfig(changes=changes, stays=True, in_turn=True)


def measured(attempt):
    assert attempt.status == "measured", (attempt.reason, attempt.last_lines)
    return attempt.measurement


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
