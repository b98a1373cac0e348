"""Real sleeps and real work, against a stopwatch inside the planted line's function."""

import dis
import gc
import inspect
import json
import pickle
import statistics
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from torch.utils.data import DataLoader, Subset

import fitprof
from fitprof.collect.lines.callee import callee
from tests.causes import marked
from tests.training import Tiny, dataset, fit, has_note, loader

BARE = {"trace": False, "estimate": False, "modules": False}
WEIGHTS = torch.ones(700, 700)


@pytest.fixture(autouse=True)
def _steady_machine(monkeypatch):
    """If it gets busy in mid-run, the finding of a slowdown takes over the planted line."""
    monkeypatch.setattr("fitprof.analysis.findings.growth_rules._slowing", lambda *_: None)


def place(function, offset=1):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def finding(profile, wanted):
    return next((each for each in profile.findings() if each.id == wanted), None)


def sleeps():
    time.sleep(0.012)


def loops():
    return [index % 7 for index in range(350_000)]


def calls_python_code():
    json.dumps([{"index": index} for index in range(7000)], indent=1)


def calls_numpy():
    np.sort(np.sin(np.arange(600_000.0)))


class Planted(Tiny):
    """Its products take several times as long as the planted line."""

    def __init__(self, work=None):
        super().__init__()
        self.work, self.took_ms = work, []

    def loss(self, batch):
        if self.work:
            began = time.perf_counter()
            self.work()
            self.took_ms.append(1000 * (time.perf_counter() - began))
        WEIGHTS @ WEIGHTS
        torch.mm(WEIGHTS, WEIGHTS).sum()
        return super().loss(batch)


@pytest.mark.parametrize("work", [sleeps, loops, calls_python_code, calls_numpy])
def test_a_planted_line_is_found_with_its_time(work):
    model = Planted(work)
    profile = fit(model, loader(32), **BARE).profile
    # The samples give its time, unless the clean steps were faster.
    sampled_ms, clean_ms = (statistics.mean(model.took_ms[s]) for s in (slice(5, 9), slice(9, 32)))
    found = finding(profile, "slow_line")
    # On a busy machine, a stray sample may give the line a second, small row in another phase.
    row = next(row for row in profile.lines if f"{row.file}:{row.line}" == found.where)
    assert (found.where, row.phase) == (place(work), "forward")
    assert 0.65 * min(sampled_ms, clean_ms) < row.ms < 1.35 * sampled_ms
    assert [row.ms for row in profile.lines] == sorted(
        (row.ms for row in profile.lines), reverse=True
    )
    assert row.source in found.evidence
    assert row.called == {sleeps: "time.sleep", calls_python_code: "json.dumps"}.get(
        work, row.called
    )


def test_lines_that_only_run_operators_are_listed_and_no_finding():
    before = (sys.getswitchinterval(), list(gc.callbacks))
    profile = fit(Planted(), loader(24), **BARE).profile
    assert {row.source for row in profile.lines[:2]} == {
        "WEIGHTS @ WEIGHTS",
        "torch.mm(WEIGHTS, WEIGHTS).sum()",
    }
    assert finding(profile, "slow_line") is None
    assert (sys.getswitchinterval(), gc.callbacks) == before
    assert "fitprof-lines" not in [thread.name for thread in threading.enumerate()]


def test_a_users_code_may_be_installed_like_a_library(tmp_path, monkeypatch):
    (package := tmp_path / "lib/site-packages/torchish").mkdir(parents=True)
    (package / "__init__.py").write_text("import time\ndef work():\n    time.sleep(0.02)\n")
    monkeypatch.syspath_prepend(package.parent)
    profile = fit(Planted(__import__("torchish").work), loader(16), **BARE).profile
    assert finding(profile, "slow_line").where == f"{package}/__init__.py:3"
    assert "in loss (`self.work()`)" in finding(profile, "slow_line").evidence


def test_self_log_gets_its_own_advice():
    class Logging(Tiny):
        def training_step(self, batch):
            self.log_dict({f"value{index}": 1.0 for index in range(100)})
            return self.loss(batch)

    found = finding(fit(Logging(), loader(24), **BARE).profile, "slow_line")
    assert found.where == place(Logging.training_step)
    assert "self.log" in found.advice


class Decoding(Subset):
    def __getitems__(self, indices):
        time.sleep(0.03)
        return [self.dataset[index] for index in indices]


def seed(worker):
    Path("seeded").touch()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_loader_names_its_line_also_inside_workers(workers):
    data = DataLoader(
        Decoding(dataset(128), range(128)), 4, num_workers=workers, worker_init_fn=seed
    )
    callback = fit(data=data, **BARE)
    found, row = finding(callback.profile, "loader_bound"), callback.profile.lines[0]
    assert (found.where, row.phase) == (place(Decoding.__getitems__), "loader")
    assert row.ms == pytest.approx(callback.profile.steps.phases_ms["loader"], rel=0.3)
    assert (data.worker_init_fn, Path("seeded").exists()) == (seed, bool(workers))
    assert not list(callback.run_dir.glob(".*"))


def test_a_loader_that_is_saved_during_the_run_is_the_users():
    data, saved = loader(6, num_workers=1), []
    saver = Callback()
    saver.on_train_epoch_end = lambda *_: saved.append(pickle.dumps(data))
    fit(data=data, others=[saver], **BARE)
    assert b"fitprof" not in saved[0]
    assert pickle.loads(saved[0]).worker_init_fn is None


def test_a_slow_epoch_hook_is_sampled_the_next_time():
    class Plot(Callback):
        def on_train_epoch_end(self, *_):
            time.sleep(0.2)

    profile = fit(data=loader(8), others=[Plot()], options={"max_epochs": 3}, **BARE).profile
    found, row = finding(profile, "slow_hooks"), profile.lines[0]
    assert (found.id, found.where) == ("slow_hooks", place(Plot.on_train_epoch_end))
    assert (row.phase, row.ms) == ("epoch hooks", pytest.approx(600 / 24, rel=0.3))


def test_a_plain_loops_own_line():
    model = Tiny()
    with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, **BARE) as held:
        for batch in held.steps(loader(20)):
            model.loss(batch).backward()
            time.sleep(0.01)
    assert "time.sleep(0.01)" in finding(held.profile, "slow_line").evidence


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="needs 2.14")
def test_a_plain_loops_line_between_the_loss_and_backward_is_no_part_of_the_model():
    model = torch.nn.Sequential(torch.nn.Linear(8, 2))
    settings = BARE | {"modules": True}
    with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, **settings) as held:
        for x, _ in held.steps(loader(25)):
            loss = model(x).sum()
            time.sleep(0.05)
            loss.backward()
    row = held.profile.lines[0]
    assert (row.source, row.phase) == ("time.sleep(0.05)", "other")
    assert row.ms == pytest.approx(50, rel=0.3)
    assert held.profile.modules[""].forward_ms < 25


def test_without_lines_a_run_that_no_rule_explains_is_not_called_healthy():
    profile = fit(Planted(sleeps), loader(8), lines=False, **BARE).profile
    assert (profile.lines, profile.steps.count) == ([], 6)
    assert "healthy" not in str(profile)
    assert has_note(fit(data=loader(2), **BARE).profile, "No lines were sampled")


@pytest.mark.parametrize(
    ("source", "name", "of_torch"),
    [
        ("time.sleep(x + 1)", "time.sleep", False),
        ("y = sorted(x, key=len)", "sorted", False),
        ("np.linalg.inv(x)", "np.linalg.inv", False),
        ("self.lock.acquire()", "self.lock.acquire", False),
        ("torch.matmul(x, self.w[len(x)])", "torch.matmul", True),
        ("torch.ones(3).sum(0)", "the method sum", True),
        ("x.softmax(dim=-1)", "x.softmax", True),
        ("self.activation(x)", "self.activation", True),
    ],
)
def test_the_native_function_is_read_from_the_bytecode(source, name, of_torch):
    names = {"time": time, "np": np, "torch": torch}
    exec(f"def step(self, x):\n    {source}", names)
    code = names["step"].__code__
    last = [step for step in dis.get_instructions(code) if step.opname.startswith("CALL")][-1]
    assert callee(code, last.offset, names) == (name, of_torch)


def test_sampling_keeps_no_tensor_alive():
    alive, earlier = [], []

    def work():
        activation = torch.ones(1)
        alive.append(sum(each() is not None for each in earlier[:-1]))
        earlier.append(weakref.ref(activation))
        time.sleep(0.005)

    gc.disable()
    try:
        fit(Planted(work), loader(16), **BARE)
    finally:
        gc.enable()
    assert alive == [0] * 16


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a trace function needs Python 3.11")
def test_native_work_that_keeps_the_lock_is_not_booked_to_the_next_line():
    names = [str(index) for index in range(1_500_000)]

    def work():
        found = "absent" in names  # <-
        torch.tensor(found)

    assert finding(fit(Planted(work), loader(32), **BARE).profile, "slow_line").where == marked(
        work
    )


def scores():
    time.sleep(0.5)  # <-


def test_a_slow_evaluation_is_sampled_although_it_runs_once():
    class Scoring(Tiny):
        def validation_step(self, batch):
            scores()

    found = finding(fit(Scoring(), loader(12), loader(1), **BARE).profile, "slow_line")
    assert found.where == marked(scores) and "In validation" in found.evidence


def test_a_plain_loops_slow_evaluation_is_sampled():
    model = Tiny()
    with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, **BARE) as held:
        for batch in held.steps(loader(12)):
            model.loss(batch).backward()
        with torch.no_grad():
            for batch in loader(3):
                model.eval().loss(batch)
                scores()
    assert held.profile.findings()[0].where == marked(scores)


def test_a_plain_loops_long_validation_has_the_line_that_starts_it():
    model, rows = Planted(), torch.ones(200_000, 8)

    def evaluate():
        with torch.no_grad():
            return [model.eval()(rows).sum() for _ in range(80)]

    def train(held):
        for batch in held.steps(loader(12)):
            model.train().loss(batch).backward()
        evaluate()  # <-

    with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, **BARE) as held:
        train(held)
    assert finding(held.profile, "validation_heavy").where == marked(train)


def test_a_stall_that_begins_after_the_sampled_steps_gets_its_line():
    model = Planted(lambda: model.global_step % 10 == 9 and model.global_step > 25 and scores())
    assert finding(fit(model, loader(70), **BARE).profile, "stalls").where == marked(scores)
