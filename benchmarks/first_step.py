"""How much later the first step starts, and how much longer a short run takes, in a new process."""

import json
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.common import judge, show
from benchmarks.empty_step import Empty, Stopwatch, batches, trainer

ROUNDS, STEPS = 5, 40
SETTINGS = {
    "bare": None,
    "fitprof, estimate=False": {"estimate": False},
    "fitprof": {},
    "fitprof, mlflow=False": {"mlflow": False},
}


class Timed(Empty):
    first_step = None

    def on_before_backward(self, loss):
        self.first_step = self.first_step or time.perf_counter()


def one_run(kind):
    """Seconds from before importing the callback to the first step, and to the end of the fit."""
    began, model, callbacks = time.perf_counter(), Timed(), [Stopwatch()]
    if SETTINGS[kind] is not None:
        from fitprof import ProfilingCallback

        callbacks.append(ProfilingCallback(verbose=False, strict=True, **SETTINGS[kind]))
    trainer(".", STEPS, callbacks).fit(model, batches(STEPS))
    return model.first_step - began, time.perf_counter() - began


def in_new_process(kind):
    """In an empty folder, so that MLflow's store has to be created too."""
    code = f"import os, sys; from {__spec__.name} import *; os.chdir(sys.argv[1]); "
    code += f"print(json.dumps(one_run({kind!r})))"
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(subprocess.check_output([sys.executable, "-c", code, folder]))


if __name__ == "__main__":
    rounds = [{kind: in_new_process(kind) for kind in SETTINGS} for _ in range(ROUNDS)]
    medians = {
        kind: [statistics.median(column) for column in zip(*(each[kind] for each in rounds))]
        for kind in SETTINGS
    }
    added = {kind: [a - b for a, b in zip(row, medians["bare"])] for kind, row in medians.items()}
    show(
        f"Seconds added to a fit of {STEPS} empty steps, the median of {ROUNDS} new processes",
        ["", "before the first step", "in all"],
        [[kind, *(f"{s:+.2f}" for s in row)] for kind, row in added.items() if kind != "bare"],
    )
    later_s = added["fitprof, estimate=False"][0]
    judge("the first step starts at most 0.5 s later, the estimate aside", later_s <= 0.5)
