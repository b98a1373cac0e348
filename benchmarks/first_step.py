"""What fitprof adds to short stages: to the first fit of a process, and to each later stage."""

import json
import subprocess
import sys
import tempfile
import time
from statistics import median, quantiles

from benchmarks.common import show
from benchmarks.empty_step import Empty, batches, trainer

ROUNDS, REPEATS, STEPS = 9, 3, 40
LATER = ("fit", "validate", "test")
SETTINGS = {
    "bare": None,
    "the defaults": {},
    "estimate=False": {"estimate": False},
    "mlflow=False": {"mlflow": False},
}


class Timed(Empty):
    first_step = None

    def on_before_backward(self, loss):
        self.first_step = self.first_step or time.perf_counter()


class Evaluated(Empty):
    validation_step = test_step = Empty.training_step


def stage_s(stage, model, callbacks):
    began, options = time.perf_counter(), {} if stage == "fit" else {"verbose": False}
    getattr(trainer(".", STEPS, callbacks), stage)(model, batches(STEPS), **options)
    return time.perf_counter() - began


def one_process(kind):
    """Seconds for each column. The first fit's include the import of the callback."""
    began, model, callbacks = time.perf_counter(), Timed(), []
    if SETTINGS[kind] is not None:
        from fitprof import ProfilingCallback

        callbacks.append(ProfilingCallback(verbose=False, strict=True, **SETTINGS[kind]))
    stage_s("fit", model, callbacks)
    first = [model.first_step - began, time.perf_counter() - began]
    later = [[stage_s(stage, Evaluated(), callbacks) for stage in LATER] for _ in range(REPEATS)]
    return first + [sum(times) / REPEATS for times in zip(*later)]


def in_new_process(kind):
    """In an empty folder, so that MLflow's store has to be created too."""
    code = f"import os, sys; from {__spec__.name} import *; os.chdir(sys.argv[1]); "
    code += f"print(json.dumps(one_process({kind!r})))"
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(subprocess.check_output([sys.executable, "-c", code, folder]))


def added(times, bare):
    low, middle, high = (each - median(bare) for each in quantiles(times, n=4))
    return f"{middle:+.2f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    rounds = [{kind: in_new_process(kind) for kind in SETTINGS} for _ in range(ROUNDS)]
    columns = {kind: list(zip(*(each[kind] for each in rounds))) for kind in SETTINGS}
    bare = columns.pop("bare")
    names = ["before the first step", "the first fit", *(f"a later {stage}" for stage in LATER)]
    show(
        f"Seconds added to {STEPS} empty steps: the median and quartiles of {ROUNDS} new processes",
        ["", *columns],
        [
            [name, *(added(times[index], bare[index]) for times in columns.values())]
            for index, name in enumerate(names)
        ],
    )
