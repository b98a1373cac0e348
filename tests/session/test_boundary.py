"""A fault in any function that runs during the steps leaves the training as it would have been."""

import os
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.profilers import SimpleProfiler

import fitprof
from tests.training import At, Tiny, fit, loader, ours, profiler, trainer

SOURCE = str(Path(fitprof.__file__).parent)
# Where others' code calls ours. These hold the `try`, or only pass a call on to one that does.
ENTRIES = {
    "base.py": {"call"},
    "callback.py": {
        *("on_train_batch_start", "on_train_batch_end", "on_before_backward"),
        *("on_train_start", "on_validation_start", "on_validation_batch_start"),
    },
    "profiler_proxy.py": {
        "span",
        "start",
        "stop",
        "__enter__",
        "__exit__",
        "__init__",
        "__class__",
    },
    "torch_api.py": {"__call__"},
    "timer.py": {"_in_hook"},
    "hooks.py": {"before", "run", "<lambda>"},
    "lightning_api.py": {"announced"},
    "stage.py": {"_saves"},
    "methods.py": {"__call__"},
    "guard.py": {"__call__"},
}


class Manual(Tiny):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def is_entry(frame):
    code = frame.f_code
    return code.co_name in ENTRIES.get(os.path.basename(code.co_filename), ())


class Watching(lightning.Callback):
    """Has `on_call` see each call of a function of fitprof's, from the first step to the last."""

    def __init__(self, on_call):
        self.on_call = on_call

    def trace(self, frame, event, argument):
        if frame.f_code.co_filename.startswith(SOURCE) and not is_entry(frame):
            self.on_call(frame.f_code)

    def on_train_start(self, *_):
        sys.settrace(self.trace)

    def on_train_end(self, *_):
        sys.settrace(None)

    def on_exception(self, *_):
        sys.settrace(None)

    def on_train_batch_end(self, *_):
        pass  # a hook of the user's, which has a span


def train(kind, *callbacks):
    torch.manual_seed(0)
    model = kind()
    options = {"max_epochs": 2, "log_every_n_steps": 2, "enable_checkpointing": True}
    trainer(*callbacks, **options).fit(model, loader(5), loader(1))
    return [weight.tolist() for weight in model.parameters()]


def watched(kind, on_call):
    callback = profiler(strict=False, wait=2, warmup=0, active=4, trace_on_slowdown=99)
    return train(kind, Watching(on_call), callback)


@pytest.fixture(autouse=True)
def _quick(monkeypatch, no_child):
    """Other processes, and searching the heap for other profilers, would take most of the time."""
    monkeypatch.setattr(
        "fitprof.collect.traces.analysis_queue.AnalysisQueue.drain",
        lambda self: self.abandon() or (),
    )
    monkeypatch.setattr("gc.get_referrers", lambda *_: [])


def functions(kind):
    called = {}
    watched(kind, lambda code: called.setdefault(code))
    return [code for code in called if not code.co_name.startswith("<")]  # parts of the others


@pytest.mark.parametrize("part", range(2))
def test_a_fault_in_each_function_of_the_steps(part):
    automatic = functions(Tiny)
    only_manual = [code for code in functions(Manual) if code not in automatic]
    assert {"compiled_graphs", "switch", "add", "claim", "export"} <= {c.co_name for c in automatic}
    for kind, codes in ((Tiny, automatic), (Manual, only_manual)):
        bare = train(kind)
        for faulty in codes[part::2]:

            def fail(code, faulty=faulty):
                if code is faulty:
                    raise ArithmeticError("planted")  # this also ends the tracing

            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert watched(kind, fail) == bare, faulty
            assert len(ours(caught)) <= 2, (faulty, ours(caught))
            assert not torch.autograd._profiler_enabled(), faulty


def test_the_callbacks_hooks_stay_callable():
    callback, seen = profiler(), []
    hooks = [name for name in vars(lightning.Callback) if name.startswith("on_")]
    look = At(19, lambda: seen.extend(callable(getattr(callback, name)) for name in hooks))
    trainer(callback, look).fit(Tiny(), loader())
    assert seen == [True] * len(hooks)


def test_a_subclass_in_a_file_named_like_lightnings_is_called_and_timed():
    calls = []

    def on_train_batch_end(self, *_):
        calls.append(1)

    on_train_batch_end.__module__ = "callbacks.callback"
    members = {"on_train_batch_end": on_train_batch_end, "__module__": "callbacks.callback"}
    callback = type("Mine", (fitprof.ProfilingCallback,), members)(mlflow=False, verbose=False)
    trainer(callback, type("Other", (lightning.Callback,), members)()).fit(Tiny(), loader(40))
    assert len(calls) == 80
    assert "Other.on_train_batch_end" in callback.profile.steps.hooks_ms


@pytest.mark.parametrize("users", [None, SimpleProfiler])
def test_the_trainers_profiler_keeps_its_contract(users):
    seen = []

    class Profiling(Tiny):
        def on_train_batch_end(self, *_):
            own = self.trainer.profiler
            own.mark = 1
            with own.profile(action_name="mine") as name:
                pass
            seen.append((name, own.profile("mine")(abs)(-1), isinstance(own, kind)))

    model, given = Profiling(), users and users()
    kind = users or lightning.pytorch.profilers.PassThroughProfiler
    fit(model, options={"profiler": given})
    assert seen == [("mine", 1, True)] * 20
    assert model.trainer.profiler.mark == 1
    assert not given or len(given.recorded_durations["mine"]) == 40
