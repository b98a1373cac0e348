"""FITPROF on an unchanged loop whose model, optimizer and loader Accelerate has prepared."""

import os
from pathlib import Path

import pytest

import fitprof
from tests.training import python

SCRIPT = """
import os, sys, time, torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

class Slow(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.005)
        return super().__getitem__(index)

def fit(epochs, own=None):
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, data = torch.nn.Linear(4, 1), Slow(torch.randn(80, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer = accelerator.prepare(model, optimizer)
    loader, held_out = accelerator.prepare(DataLoader(data, 4, True), DataLoader(data, 40))
    for epoch in range(epochs):
        model.train()
        for (x,) in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        model.eval()
        for (x,) in held_out:
            with torch.no_grad():
                loss = accelerator.gather_for_metrics(model(x)).square().mean()
    os.write(1, f"loss {loss.item()}\\n".encode())
    return accelerator
"""


def run(ending, *launcher, code=0, variable="mlflow=0,trace=0,output_dir=logs"):
    Path("train.py").write_text(SCRIPT + ending)
    done = python(*launcher, "train.py", env=os.environ | {"FITPROF": variable}, code=code)
    losses = [line for line in done.stdout.splitlines() if line.startswith("loss ")]
    return losses, [fitprof.load(each) for each in Path().glob("logs/*/")], done.stderr


def test_each_fit_gets_a_profile_and_trains_as_it_does_alone():
    ending = "fit(2).end_training(); fit(1); fit(3); 1 / 0"
    alone, none, _ = run(ending, code=1, variable="0")
    losses, profiles, said = run(ending, code=1)
    assert (losses, none) == (alone, []) and "FITPROF" not in said
    profiles.sort(key=lambda each: each.totals.steps)
    assert [each.totals.steps for each in profiles] == [20, 40, 60]
    assert [each.status for each in profiles] == ["finished", "finished", "failed"]
    metrics = profiles[1].metrics()
    assert metrics["profile/step/loader_ms"] > 15 and metrics["profile/step/backward_ms"] > 0


@pytest.mark.parametrize("ending", ["fit(2)", "fit(2); torch.distributed.destroy_process_group()"])
def test_ranks_make_one_profile(ending):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    _, [profile], said = run(ending, *launcher)
    assert (profile.totals.steps, len(profile.ranks)) == (20, 2), said


def test_it_stands_back_for_the_scripts_own_profiler():
    ending = """
import fitprof
with fitprof.Profiler(torch.nn.Linear(1, 1), enabled=False):
    fit(1)
"""
    assert run(ending)[1] == []
