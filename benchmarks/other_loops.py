"""How right and how cheap the adapters for plain loops and for Hugging Face's Trainer are."""

import tempfile
import threading
import time
from contextlib import nullcontext, suppress

import numpy as np
import torch
import transformers
from torch import nn

import fitprof
from benchmarks.common import judge, mean_with_interval, show

PLANTED_MS = {"loader": 10, "forward": 7, "backward": 13, "optimizer": 5}
TURN = 25


def spend(phase):
    """Spins, since a sleep ends late."""
    until = time.perf_counter() + PLANTED_MS[phase] / 1000
    while time.perf_counter() < until:
        pass


class Planted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        spend("forward")
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        spend("backward")
        return gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self):
        return Planted.apply(self.weight)


class Optimizer(torch.optim.Optimizer):
    def step(self, closure=None):
        spend("optimizer")


def slow_batches():
    for _ in range(200):
        spend("loader")
        yield torch.ones(4)


def known_times(way, quiet):
    """By phase, fitprof's milliseconds and the planted ones."""
    model, every = Model(), 4 if way == "accumulation" else 1
    optimizer = Optimizer(model.parameters(), {})
    scaler = torch.amp.GradScaler("cpu", 1.0, enabled=way == "GradScaler")
    with suppress(KeyError), fitprof.Profiler(model, optimizer, **quiet) as profiler:
        for index, _ in enumerate(profiler.steps(slow_batches()), 1):
            scaler.scale(model()).backward()
            if index % every == 0:
                scaler.step(optimizer)
                scaler.update()
            if index == 152 and way == "break":
                break
            if index == 152 and way == "exception":
                raise KeyError
    planted = PLANTED_MS | {"optimizer": PLANTED_MS["optimizer"] / every}
    return [(profiler.profile.steps.phases_ms[name], ms) for name, ms in planted.items()]


def accuracy(quiet):
    ways = ("plain", "accumulation", "GradScaler", "break", "exception")
    found = {way: known_times(way, quiet) for way in ways}
    rows = [[way, *(f"{got - ms:+.2f}" for got, ms in each)] for way, each in found.items()]
    show("Measured less planted, ms", ["", *PLANTED_MS], rows)
    pairs = [pair for each in found.values() for pair in each]
    judge("within 5% or 0.3 ms", all(abs(got - ms) <= max(0.3, 0.05 * ms) for got, ms in pairs))


def plain_loop(kind, tick, quiet):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loader = torch.utils.data.DataLoader(torch.zeros(8).expand(80_000, 8), batch_size=4)
    profiled = kind == "fitprof"
    with fitprof.Profiler(model, optimizer, **quiet) if profiled else nullcontext() as profiler:
        for batch in profiler.steps(loader) if profiled else loader:
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            tick()


def hugging_face(kind, tick, quiet):
    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            tick()

    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    texts = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 8 * 2000
    silent = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(
        quiet["output_dir"], num_train_epochs=1, use_cpu=True, disable_tqdm=True, **silent
    )
    callbacks = [Ticks(), fitprof.HuggingFaceCallback(enabled=kind == "fitprof", **quiet)]
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=texts, callbacks=callbacks).train()


def side_by_side(loop, quiet):
    """As in `overhead`: the runs take turns, so that all meet the machine's drift."""
    kinds = ("bare", "control", "fitprof")
    batons = [threading.Semaphore(not position) for position in range(len(kinds))]
    times = {kind: [] for kind in kinds}

    def run(kind, own, following):
        began = 0.0

        def tick():
            nonlocal began
            times[kind].append(1e6 * (time.perf_counter() - began))
            if len(times[kind]) % TURN == 0:
                following.release()
                own.acquire()
            began = time.perf_counter()

        own.acquire()
        try:
            loop(kind, tick, quiet)
        finally:
            following.release()

    turns = zip(kinds, batons, batons[1:] + batons[:1])
    threads = [threading.Thread(target=run, args=turn) for turn in turns]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    settled = {kind: np.array(us[2 * TURN :]).reshape(-1, TURN) for kind, us in times.items()}
    bare, control, profiled = (np.median(settled[kind], 1) for kind in kinds)
    return bare.mean(), control - bare, profiled - bare


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"output_dir": scratch, "mlflow": False, "verbose": False, "strict": True}
        accuracy(settings)
        costs = {loop.__name__: side_by_side(loop, settings) for loop in (plain_loop, hugging_face)}
    rows = [
        [
            name,
            f"{bare:.0f}",
            *(mean_with_interval(us, 0) for us in (control, added)),
            f"{1 + added.mean() / bare:.3f}",
        ]
        for name, (bare, control, added) in costs.items()
    ]
    show("The median step, in µs", ["", "bare", "the control adds", "fitprof adds", "ratio"], rows)
    judge("a plain loop's clean step costs at most 0.1 ms", costs["plain_loop"][2].mean() <= 100)
