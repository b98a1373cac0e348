"""The checks of `gpu_check`: `python -m benchmarks.gpu_jobs NAME` prints one's rows."""

import gc
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import fmean, median

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import benchmarks.common  # noqa: F401  # it silences the libraries
import fitprof
from fitprof.estimator.devices import gpu_table
from tests.fake_time import InBackward
from tests.gpu.device import ON_GPU, launch
from tests.nvml import stand_in
from tests.training import profiler, trainer

SIMULATED = "DRYGPU" in os.environ
NOT_JUDGED = "not judged"  # by a device that computes nothing
PASSES = ("forward", "backward", "optimizer")


def row(*cells):
    print("ROW", json.dumps(cells), flush=True)


def compare(check, ours, reference, unit, within=None, least=0.0, judged=True):
    """`within` is a share of the reference, and `least` a difference that always passes."""
    if ours is None:
        return row(check, "absent", f"{reference:.2f} {unit}", "", "MISSED")
    met = abs(ours - reference) <= max(least, within * reference)
    result = NOT_JUDGED if not judged else "ok" if met else "MISSED"
    change = f"{ours / reference - 1:+.1%}"
    return row(check, f"{ours:.2f} {unit}", f"{reference:.2f} {unit}", change, result)


class Job(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.net = make()

    def training_step(self, batch):
        return mean_square(self.net(batch[0]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def mean_square(output):
    return output.float().square().mean()


def perceptron():
    return nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(4096, 4096), nn.GELU())))


def encoder():
    layers = (nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers)


def convolutions():
    block = lambda: (nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU())  # noqa: E731
    return nn.Sequential(nn.Conv2d(3, 128, 3, padding=1), *(m for _ in range(6) for m in block()))


def repeated(x, steps):
    """The batch lies on the device, so a step is its three passes."""
    return DataLoader([[x]] * steps, batch_size=None)


def stopwatch(model, x, autocast=False):
    """Each pass's ms in a plain loop that synchronises around it."""

    def now():
        torch.cuda.synchronize()
        return 1000 * time.perf_counter()

    optimizer, steps = model.cuda().configure_optimizers(), []
    for _ in range(12):
        marks = [now()]
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model.training_step([x])
        optimizer.zero_grad()
        marks.append(now())
        loss.backward()
        marks.append(now())
        optimizer.step()
        steps.append([b - a for a, b in pairwise([*marks, now()])])
    return dict(zip(PASSES, map(median, zip(*steps[4:]))))


class Planted(Job):
    """drygpu's kernels take no time, so there the passes get some."""

    def training_step(self, batch):
        loss = super().training_step(batch)
        if not SIMULATED or type(loss) is not torch.Tensor:  # the estimate cannot use the device
            return loss
        launch(70)
        return InBackward.apply(loss, lambda: launch(100))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: launch(50 * SIMULATED))
        return optimizer


def phases_and_weights():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # with it, cuBLAS repeats its results
    x, callback, weights = torch.randn(4096, 4096, device="cuda"), profiler(), []
    reference = stopwatch(Planted(perceptron), x)
    for callbacks in ([], [callback]):
        trainer(*callbacks, **ON_GPU).fit(model := Planted(perceptron), repeated(x, 36))
        weights.append([] if SIMULATED else list(model.parameters()))
    for name in PASSES:
        ours = callback.profile.steps.phases_ms.get(name)
        compare(f"{name} against a synchronised stopwatch", ours, reference[name], "ms", 0.1, 3.0)
    different = sum(not torch.equal(*pair) for pair in zip(*weights))
    result = NOT_JUDGED if SIMULATED else "MISSED" if different else "ok"
    found = "" if SIMULATED else f"{different} of {len(weights[0])} differ"
    row("identical weights with and without", found, "", "", result)


def allocators_peak(model, x, precision):
    """In MiB, for a Trainer without fitprof. The first two steps may try kernels out."""
    steady = lightning.Callback()
    steady.on_train_batch_start = lambda *a: a[3] != 2 or torch.cuda.reset_peak_memory_stats()
    gc.collect()
    trainer(steady, precision=precision, **ON_GPU).fit(model, repeated(x, 5))
    return torch.cuda.max_memory_allocated() / 2**20


def estimate_and_plan():
    sheet = gpu_table.of_device(torch.cuda.get_device_name())
    for make, shape, precision in (
        (encoder, (16, 512, 1024), "32-true"),
        (encoder, (16, 512, 1024), "bf16-mixed"),
        (convolutions, (32, 3, 96, 96), "32-true"),
    ):
        name, x = f"{make.__name__}, {precision}", torch.randn(shape, device="cuda")
        reference, callback = allocators_peak(Job(make), x, precision), profiler(trace=False)
        trainer(callback, precision=precision, **ON_GPU).fit(Job(make), repeated(x, 1))
        peak = getattr(callback.profile.estimate, "peak_bytes", None)
        # The estimate leaves cuDNN's workspaces out.
        within = 0.15 if make is convolutions else 0.05
        ours = peak and peak / 2**20
        compare(f"estimate against the allocator: {name}", ours, reference, "MiB", within)
        measured = sum(stopwatch(Job(make), x, precision != "32-true").values())
        if sheet is None:
            row(f"plan against the step: {name}", "this GPU is not in the table", "", "", "MISSED")
            continue
        with torch.device("meta"):
            model, batch = make(), torch.empty(shape)
        step = {"loss": mean_square, "optimizer": torch.optim.AdamW, "precision": precision}
        (option,) = fitprof.plan(model, batch, gpu=sheet.name, **step).options
        limit = (option.expected_error, 0.0, not SIMULATED)  # the error that the plan itself states
        compare(f"plan against the step: {name}", option.step_ms, measured, "ms", *limit)


def after_trace(pin_memory=False):
    """A step of many small launches, which is what an attached CUPTI slows."""

    def step_ms(**settings):
        marks, watch = [], lightning.Callback()
        watch.on_train_batch_start = lambda *_: marks.append(time.perf_counter())
        rows = TensorDataset(torch.randn(300 * 8, 64))
        data = DataLoader(rows, 8, num_workers=1, pin_memory=pin_memory)
        model = Job(lambda: nn.Sequential(*(nn.Linear(64, 64) for _ in range(30))))
        trainer(watch, profiler(**settings), **ON_GPU).fit(model, data)
        return 1000 * median(b - a for a, b in pairwise(marks[50:]))

    before = fmean(step_ms(trace=False) for _ in range(2))
    step_ms()
    after = fmean(step_ms(trace=False) for _ in range(2))  # no analysis runs beside these
    check = f"a step after the default trace, and before: pin_memory={pin_memory}"
    compare(check, after, before, "ms", 0.05 if after > before else 1, judged=not SIMULATED)


def after_trace_pinned():
    after_trace(pin_memory=True)


def smi(uuid, stop):
    """The utilization and the watts that nvidia-smi gives, or that the stand-in for NVML does."""
    query = ["--query-gpu=utilization.gpu,power.draw", "--format=csv,noheader,nounits"]
    readings = [(90.0, 400.0)] * SIMULATED
    while not (stop.wait(0.2) or SIMULATED):
        text = subprocess.check_output(["nvidia-smi", f"--id=GPU-{uuid}", *query], text=True)
        readings.append(tuple(map(float, text.split(","))))
    return [fmean(column) for column in zip(*readings)]


def nvml():
    if SIMULATED:
        stand_in.report(utilization=90, watts=400)
    x, callback = torch.randn(4096, 4096, device="cuda"), profiler(trace=False, estimate=False)
    model, stop, watch = Planted(perceptron), threading.Event(), lightning.Callback()
    with ThreadPoolExecutor() as pool:
        asked = []
        uuid = torch.cuda.get_device_properties(0).uuid
        watch.on_train_batch_end = lambda *_: asked or asked.append(pool.submit(smi, uuid, stop))
        watch.on_train_end = watch.on_exception = lambda *_: stop.set()
        seconds = {"seconds": 2 if SIMULATED else 15}
        trainer(callback, watch, max_time=seconds, **ON_GPU).fit(model, repeated(x, 100_000))
    (percent, watts), figures = asked[0].result(), callback.profile.metrics()
    busy, power_w, energy_j = (
        figures.get(f"profile/device/{n}") for n in ("utilization", "power_w", "energy_j")
    )
    peer = "its stand-in" if SIMULATED else "nvidia-smi"
    compare(f"utilization from NVML against {peer}", busy and 100 * busy, percent, "%", 0.1)
    compare(f"power from NVML against {peer}", power_w, watts, "W", 0.15)
    reference_j = watts * (callback.profile.totals.steps_s or 0.0)
    compare(
        f"energy from NVML against {peer}", energy_j, reference_j, "J", 0.2, judged=not SIMULATED
    )


if __name__ == "__main__":
    globals()[sys.argv[1]]()
