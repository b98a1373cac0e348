"""What a trace may take: events, memory, disk, and which parts of the run it covers."""

import gc
import itertools
import json
import os
import shutil
import signal
import textwrap
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import fitprof
from tests.training import (
    At,
    Tiny,
    dataset,
    events,
    fit,
    has_note,
    loader,
    ours,
    profiler,
    python,
    run,
    trace_files,
    traced_steps,
    trainer,
)


class Looping(Tiny):
    def __init__(self, rounds, gradients):
        super().__init__()
        self.rounds, self.gradients = rounds, gradients

    def loss(self, batch):
        x = self(batch[0])
        with torch.set_grad_enabled(self.gradients):
            y = x
            for _ in range(self.rounds):
                y = y.tanh() + 1
        return (x + y).sum()


def assert_closes_at_the_budget(model, *others):
    settings = {"active": 20, "max_trace_events": 40_000, "estimate": False}
    callback = fit(model, loader(30), others=others, **settings)
    (file,) = trace_files(callback)
    assert 15_000 < sum(event["ph"] in "Xi" for event in events(file)) < 60_000
    assert has_note(callback.profile, "max_trace_events=40000")


def test_a_window_closes_before_it_passes_its_budget():
    assert_closes_at_the_budget(Looping(500, True))


def test_the_budget_holds_without_glibc(monkeypatch):
    monkeypatch.setattr("fitprof.host._libc", None)
    assert_closes_at_the_budget(Looping(500, True))


def test_the_budget_holds_while_the_heap_shrinks():
    cache = [[bytearray(50_000) for _ in range(100)] for _ in range(6)]
    assert_closes_at_the_budget(Looping(500, True), *(At(step, cache.pop) for step in range(7, 13)))


def test_the_budget_holds_on_a_fast_machine(monkeypatch):
    seconds = itertools.count(step=0.005)  # a step's 7,400 events take 0.7 µs each
    clock = SimpleNamespace(monotonic=lambda: next(seconds))
    monkeypatch.setattr("fitprof.collect.traces.recording.time", clock)
    model = Looping(500, False)  # no graph, so only the heap tells
    model.on_train_start = gc.collect
    assert_closes_at_the_budget(model)


@pytest.mark.parametrize("gradients", [True, False], ids=["foreseen", "dropped"])
def test_a_step_past_the_budget_is_not_traced_and_later_traces_work(gradients):
    model, callback = Looping(3000, gradients), profiler(max_trace_events=8000, estimate=False)

    def shrink():
        model.rounds = 1
        callback.trace_next(2)

    trainer(callback, At(12, shrink)).fit(model, loader())
    assert [traced_steps(file) for file in trace_files(callback)] == [[13, 14]]
    assert has_note(callback.profile, "A step was not traced")


@pytest.mark.parametrize("grows_by", ["a cache", "the optimizer's state"])
def test_other_growth_of_the_heap_is_not_taken_for_events(grows_by):
    class Growing(Tiny):
        def on_train_batch_end(self, *_):
            time.sleep(0.1)
            cache.extend(bytearray(50_000) for _ in range(200 * (grows_by == "a cache")))

    model, cache = Growing(), []
    model.extra = torch.nn.ParameterList(torch.ones(20_000) for _ in range(50))
    model.loss = lambda batch: Tiny.loss(model, batch) + torch.stack(list(model.extra)).sum()
    options = {"accumulate_grad_batches": 8}
    callback = fit(model, loader(10), options=options, max_trace_events=20_000, estimate=False)
    assert [traced_steps(file) for file in trace_files(callback)] == [[7, 8, 9]]


def test_a_step_of_200_000_operators_takes_little_memory_and_gives_it_back():
    script = """
        import json, resource, psutil
        from tests.collect.traces.test_limits import *

        def mib():
            return resource.getrusage(0).ru_maxrss >> 10, psutil.Process().memory_info().rss >> 20

        fit()
        trainer().fit(Looping(30_000, False), loader(1))
        before = mib()
        callback = fit(Looping(30_000, False), loader(9), estimate=False, active=2)
        print(json.dumps([after - earlier for after, earlier in zip(mib(), before)]))
    """
    peak, kept = json.loads(python("-c", textwrap.dedent(script)).stdout)
    assert peak < 300
    assert kept < 50


def test_a_window_pauses_for_validation_and_the_epochs_hooks():
    class Validating(Tiny):
        def validation_step(self, batch):
            return batch[0].cosh()

        def on_train_epoch_end(self):
            torch.ones(1).sinh()

    options = {"max_epochs": 2, "val_check_interval": 4}
    model = Validating()
    model.net[0], model.net[2] = torch.nn.Linear(8, 4096), torch.nn.Linear(4096, 2)
    callback = fit(model, loader(8), loader(5), options=options, wait=3, warmup=0, active=7)
    (file,) = trace_files(callback)
    names = Counter(event.get("name") for event in events(file))
    assert traced_steps(file) == list(range(3, 10))
    assert (names["aten::addmm"], names["aten::cosh"], names["aten::sinh"]) == (14, 0, 0)
    assert [work.forward_macs for work in callback.profile.traces[0].work] == [4 * 4096 * 10] * 7
    assert abs(callback.profile.metrics()["profile/estimate/peak_error"]) < 0.1


@pytest.mark.parametrize("where", ["between epochs", "inside a step"])
def test_no_window_is_open_when_a_loader_forks(where, monkeypatch):
    recording, fork = [], os.fork

    def watched():
        if pid := fork():
            recording.append(torch.autograd._profiler_enabled())
        return pid

    monkeypatch.setattr(os, "fork", watched)
    short = DataLoader(dataset(12), 4, num_workers=1, multiprocessing_context="fork")
    if where == "between epochs":
        callback = fit(data=short, options={"max_epochs": 2}, wait=1, warmup=0, active=4)
    else:
        both = lightning.pytorch.utilities.CombinedLoader([short, loader(6)], "max_size_cycle")
        model = Tiny()
        model.loss = lambda batch: Tiny.loss(model, batch[0])
        callback = fit(model, both, wait=1, warmup=0, active=4)
    assert recording == [False, False]
    whole = [1, 2, 3, 4] if where == "between epochs" else [1, 2, 4]
    assert [traced_steps(file) for file in trace_files(callback)] == [whole]


def test_a_nearly_full_disk_gets_no_trace(monkeypatch, recwarn):
    usage = shutil.disk_usage(".")._replace(free=4 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    callback = fit(Looping(300, True), strict=False)
    written = sum(file.stat().st_size for file in callback.run_dir.rglob("*") if file.is_file())
    assert written < 0.1 * usage.free
    assert not list(callback.run_dir.glob("traces/*"))
    assert ["nearly full" in warning for warning in ours(recwarn)] == [True]
    assert fitprof.load(callback.run_dir).totals.steps == 20


def test_report_recovers_the_trace_of_a_killed_run_and_no_temporary_file_stays(tmp_path):
    script = """
        from tests.training import *
        fit(others=[At(11, lambda: __import__("os").kill(__import__("os").getpid(), 9))])
    """
    os.environ["TMPDIR"] = str(scratch := tmp_path / "scratch")
    scratch.mkdir()
    python("-c", textwrap.dedent(script), code=-signal.SIGKILL)
    (raw,) = Path().glob("fitprof_logs/*/traces/.*.raw")
    raw.with_name(raw.name.replace(".0000.", ".0001.")).write_bytes(raw.read_bytes()[:5000])
    run("fitprof", "report", "fitprof_logs")
    assert [traced_steps(file) for file in raw.parent.iterdir()] == [[7, 8, 9]]
    assert fitprof.load("fitprof_logs").metrics()["profile/trace/steps"] == 3
    assert "aten::addmm" in (raw.parents[1] / "report.html").read_text()
    assert not list(scratch.glob("*fitprof*"))
