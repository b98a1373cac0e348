"""The memory that the default trace adds to the training process, as a step's operators grow."""

import json
import resource
import subprocess
import sys
import tempfile

import psutil
import torch
from lightning.pytorch.profilers import PyTorchProfiler

import fitprof
from benchmarks.common import judge, show
from benchmarks.empty_step import Empty, batches, trainer

# Calls of a recurrent cell, and whether they have gradients. Each with them is 77 operators.
STEPS = {
    "20,000 operators": (260, True),
    "60,000 operators": (780, True),
    "200,000 operators": (2600, True),
    "200,000 operators, under no_grad": (9000, False),
}


class Unrolled(Empty):
    def __init__(self, calls, gradients):
        super().__init__()
        self.cell, self.calls, self.gradients = torch.nn.RNNCell(8, 8), calls, gradients

    def training_step(self, batch):
        state = batch
        with torch.set_grad_enabled(self.gradients):
            for _ in range(self.calls):
                state = self.cell(batch, state)
        return self.layer(state).sum()


def one_run(step, kind, folder):
    """The process's peak and its last resident memory, in MB, and the steps that were traced."""
    ours = fitprof.ProfilingCallback(verbose=False, mlflow=False, enabled=kind == "fitprof")
    theirs = PyTorchProfiler(folder, "p", export_to_chrome=False) if kind == "peer" else None
    trainer(folder, 11, [ours], profiler=theirs).fit(Unrolled(*STEPS[step]), batches(11))
    traced = ours.profile.metrics().get("profile/trace/steps", 0) if ours.profile else None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return peak / 1e6, psutil.Process().memory_info().rss / 1e6, traced


def in_new_process(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        code = f"from {__spec__.name} import *; print(json.dumps(one_run{(*arguments, folder)}))"
        return json.loads(subprocess.check_output([sys.executable, "-c", code]).splitlines()[-1])


if __name__ == "__main__":
    rows, peaks = [], []
    for step in STEPS:
        bare, ours = in_new_process(step, "bare"), in_new_process(step, "fitprof")
        peer = in_new_process(step, "peer") if step == "60,000 operators" else None
        peaks.append(ours[0] - bare[0])
        theirs = f"{peer[0] - bare[0]:.0f}" if peer else ""
        rows.append(
            [step, f"{ours[2]:.0f}", f"{peaks[-1]:.0f}", f"{ours[1] - bare[1]:.0f}", theirs]
        )
    headers = ["a step of", "steps traced", "at the peak", "at the end", "PyTorchProfiler's peak"]
    show("MB added", headers, rows)
    judge("the default trace adds at most 500 MB", max(peaks) <= 500)
