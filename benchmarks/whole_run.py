"""What a profiler adds to a whole process: its import, its work, and its wait for MLflow."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from benchmarks.common import judge, mean_with_interval, show

ROUNDS, EPOCHS = 12, "6"
EXAMPLE = Path(__file__).parents[1] / "examples/slow_loader.py"
# Each one's FITPROF, and the Trainer's `profiler`.
WAYS = {
    "no profiler": ("0", None),
    "fitprof": ("1", None),
    "fitprof, mlflow=False": ("mlflow=0", None),
    "SimpleProfiler": ("0", "simple"),
    "PyTorchProfiler": ("0", "pytorch"),
}
LAUNCHER = """
import functools, runpy, lightning
lightning.Trainer = functools.partial(lightning.Trainer, profiler={profiler!r})
runpy.run_path({script!r}, run_name="__main__")
"""


def process_s(variable, profiler):
    """In an empty folder, so that MLflow's store has to be created too."""
    code = LAUNCHER.format(profiler=profiler, script=str(EXAMPLE))
    command, environment = [sys.executable, "-c", code, "--epochs", EPOCHS], {"FITPROF": variable}
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(
            command, cwd=folder, env=os.environ | environment, capture_output=True, check=True
        )
        return time.perf_counter() - began


def one_round(chance):
    """In a new order each time. Ratios are taken within a round, since the machine drifts."""
    return {way: process_s(*WAYS[way]) for way in chance.sample(list(WAYS), len(WAYS))}


if __name__ == "__main__":
    chance, count = random.Random(0), int(sys.argv[1]) if sys.argv[1:] else ROUNDS
    rounds = [one_round(chance) for _ in range(count)]
    ratios = {way: [each[way] / each["no profiler"] for each in rounds] for way in WAYS}
    rows = [
        [
            way,
            mean_with_interval([each[way] for each in rounds]),
            mean_with_interval(ratios[way], 3),
        ]
        for way in WAYS
    ]
    show(f"The whole process, over {count} rounds", ["", "s", "ratio"], rows)
    judge("fitprof takes at most 1.05 times as long", fmean(ratios["fitprof"]) <= 1.05)
