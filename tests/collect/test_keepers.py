"""`memory_growth` names the line that keeps the tensors, and looking for it changes nothing."""

import gc
import inspect
import sys
import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback

import fitprof
from tests.records import simulated
from tests.training import Tiny, fit, loader

QUIET = {"trace": False, "estimate": False, "modules": False, "lines": False}
SEEN = {}


@pytest.fixture(autouse=True)
def _earlier_runs_are_freed():
    gc.collect()


def large():
    return torch.ones(9 << 20)  # past the size up to which the heap reuses freed memory


def line(text):
    lines = inspect.getsource(inspect.getmodule(line)).splitlines()
    return f"{__file__}:{next(n for n, each in enumerate(lines, 1) if each.endswith('# ' + text))}"


class Meter:
    def __init__(self):
        self.values = defaultdict(list)

    def update(self, value):
        self.values["loss"].append(value)  # a meter


class Keeps(Tiny):
    def __init__(self, way):
        super().__init__()
        self.way, self.total, self.meter = way, 0, Meter()
        self.table = [torch.ones(1 << 20) for _ in range(9)]
        self.table.append(torch.ones(1))  # which does not grow

    def on_train_epoch_start(self):
        self.outputs = []

    def loss(self, batch):
        if self.way == "a list":
            self.outputs.append({"logits": large()})  # a list
        elif self.way == "a sum":
            self.total = self.total + (self(batch[0]).sum() * large()).mean()  # a sum
        elif self.way == "a meter":
            self.meter.update(large())
        elif self.way == "a global":
            SEEN[self.global_step] = large().numpy()  # a global
        return super().loss(batch)


class Saves(Callback):
    def __init__(self, on):
        self.on, self.saved = on, []

    def on_train_batch_end(self, *_):
        if self.on:
            self.saved += [large()]  # a callback


@pytest.mark.parametrize("way", ["a list", "a sum", "a meter", "a global", "a callback", None])
def test_the_keeper_is_found(way):
    profile = fit(Keeps(way), loader(10), others=[Saves(way == "a callback")], **QUIET).profile
    SEEN.clear()
    assert [each.where for each in profile.memory.keepers] == ([line(way)] if way else [])
    run = simulated()
    run.memory.keepers = profile.memory.keepers
    for point in run.series:
        point.process_bytes = (1000 + point.step) << 20
    [finding] = [each for each in run.findings() if each.id == "memory_growth"]
    assert finding.where == (way and line(way))


def plain_loop():
    """Apart from its test, whose rewritten assertions call `locals`."""
    model, history, alive = torch.nn.Linear(8, 2), [], []
    # Its trace follows this function's lines, after the first looks at its variables.
    with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, wait=7) as profiler:
        temporary = None
        for batch in profiler.steps(loader(12)):
            earlier, temporary = temporary and weakref.ref(temporary), Meter()
            alive.append(earlier and earlier())
            history.append(model(batch[0]).sum() * large())  # a local
    return profiler.profile, alive


def test_a_local_variable_of_a_plain_loop_and_nothing_lives_longer_for_it():
    profile, alive = plain_loop()
    assert [each.where for each in profile.memory.keepers] == [line("a local")]
    assert not any(alive)


def test_the_dictionary_that_locals_gave_stays_as_it_was():
    model, history = torch.nn.Linear(8, 2), []
    config = locals()
    before = dict(config)
    with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, **QUIET) as profiler:
        for batch in profiler.steps(loader(6)):
            history.append(model(batch[0]).sum() * large())
    assert config.keys() == before.keys()


def with_vars():
    model = torch.nn.Linear(8, 2)
    config = vars()
    with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, **QUIET) as profiler:
        for batch in profiler.steps(loader(6)):
            model(batch[0])
    return list(config)


def with_exec():
    model = torch.nn.Linear(8, 2)
    exec("rate = 0.1")
    with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, **QUIET) as profiler:
        for batch in profiler.steps(loader(6)):
            model(batch[0])
    return eval("rate")


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="each call then makes a new dictionary")
def test_so_does_the_one_that_vars_gave_or_exec_wrote_to():
    assert with_vars() == ["model"]
    assert with_exec() == 0.1


def with_vars_of_an_object():
    model, history = torch.nn.Linear(8, 2), []
    with fitprof.Profiler(model, **vars(SimpleNamespace(mlflow=False, **QUIET))) as profiler:
        for batch in profiler.steps(loader(12)):
            history.append(model(batch[0]).sum() * large())  # beside vars
    return profiler.profile


def test_vars_of_an_object_hides_no_keeper():
    assert [each.where for each in with_vars_of_an_object().memory.keepers] == [line("beside vars")]
