import os
import signal
import time
import warnings

import pytest
import torch

import fitprof
from fitprof.private import profiler_api
from tests.gpu.device import ON_GPU, Launching, launch, simulated_only
from tests.training import (
    Tiny,
    fit,
    has_note,
    loader,
    ours,
    profiler,
    python,
    trace_files,
    trainer,
)

pytestmark = pytest.mark.gpu
READ_KINETO = torch.__version__ >= "2.14.0a0"  # an earlier one is never asked to detach
QUICK = {"estimate": False, "modules": False}


@pytest.fixture
def at_stops(monkeypatch):
    """The value that Kineto finds in TEARDOWN_CUPTI at each stop."""
    seen, stop = [], torch.profiler.profile.stop_trace
    monkeypatch.setattr(
        torch.profiler.profile,
        "stop_trace",
        lambda self: (seen.append(os.environ.get("TEARDOWN_CUPTI")), stop(self)),
    )
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    return seen


@pytest.mark.skipif(bool(torch.version.hip), reason="ROCm has no CUPTI")
@pytest.mark.parametrize(
    ("case", "detached"),
    [
        ("plain", [False, False, READ_KINETO]),  # the warm-up's stop, and each window's
        ("pin_memory", [False] * 3),
        ("graph", [False] * 3),
        ("forbidden", [False] * 3),
        ("asked for", [False, True, True]),
    ],
)
def test_cupti_is_detached_after_the_last_trace_where_that_is_safe(at_stops, case, detached):
    if case == "asked for" and "DRYGPU" in os.environ and not READ_KINETO:
        pytest.skip("that Kineto waits at exit for a callback, which drygpu does not make")
    if choice := {"forbidden": "0", "asked for": "1"}.get(case):
        os.environ["TEARDOWN_CUPTI"] = choice
    graph = torch.cuda.CUDAGraph() if case == "graph" else None
    data = loader(9, **{"pin_memory": True, "num_workers": 1} if case == "pin_memory" else {})
    schedule = {"wait": 2, "warmup": 1, "active": 1, "repeat": 2}
    traces = fit(data=data, options=ON_GPU, **schedule, **QUICK).profile.traces
    assert [value == "1" for value in at_stops] == detached
    assert os.environ.get("TEARDOWN_CUPTI") == choice
    assert [trace.figures["kernels"] > 0 for trace in traces] == [True, True]
    del graph


@pytest.mark.parametrize("extra_ms", [0, 12])
def test_a_slowdown_after_the_trace_is_told_with_its_cure(extra_ms, monkeypatch):
    class Slowed(Launching):
        def loss(self, batch):
            launch(extra_ms * (self.global_step >= 10))
            return super().loss(batch)

    monkeypatch.setenv("TEARDOWN_CUPTI", "0")
    on_device = [[tensor.cuda() for tensor in batch] for batch in loader(24)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = torch.utils.data.DataLoader(on_device, None)
        profile = fit(Slowed(), data, options=ON_GPU, **QUICK).profile
    assert profile.aftermath.before_ms == pytest.approx(60, rel=0.05)
    assert profile.aftermath.after_ms == pytest.approx(60 + extra_ms, rel=0.05)
    assert has_note(profile, "TEARDOWN_CUPTI=1") == bool(extra_ms)
    assert ["slower since the trace" in text for text in ours(caught)] == [True] * bool(extra_ms)


@simulated_only
def test_a_trace_without_kernels_names_the_likely_causes(monkeypatch):
    monkeypatch.setenv("DRYGPU_NO_CUPTI", "1")
    callback = fit(Launching(), loader(12), options=ON_GPU, **QUICK)
    metrics = callback.profile.metrics()
    assert has_note(callback.profile, "Nsight")
    assert not {"profile/trace/kernels", "profile/trace/device_busy_us"} & metrics.keys()
    assert metrics["profile/step/backward_ms"] >= 39
    command = "from fitprof.cli.main import main; main()"  # fitprof may not be installed
    assert "Nsight" in python("-c", command, "trace", trace_files(callback)[0]).stdout


@pytest.fixture
def stuck(monkeypatch):
    """Work that outlasts the test, on a stream that is then left behind."""
    # Else the test would end only with that work: Lightning moves the model off the device.
    monkeypatch.setattr("lightning.pytorch.Trainer._teardown", lambda _: None)
    handler, stream = signal.getsignal(signal.SIGINT), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        yield stream
    signal.signal(signal.SIGINT, handler)
    stream.synchronize()


@pytest.mark.parametrize(
    ("loop", "error", "step"),
    [("lightning", KeyError, 8), ("lightning", KeyboardInterrupt, 4), ("plain", KeyError, 8)],
)
def test_after_an_exception_nothing_waits_for_a_stuck_device(stuck, loop, error, step, monkeypatch):
    """Step 8 is traced, and step 4 has its modules timed."""
    waits = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: waits.append(not stuck.query()))

    def fail():
        launch(4000)
        waits.clear()
        raise error

    model = Tiny()
    if loop == "lightning":
        held = profiler(estimate=False)
        model.on_train_batch_end = lambda *arguments: fail() if arguments[2] == step else None
        with pytest.raises((error, SystemExit)):
            trainer(held, **ON_GPU).fit(model, loader())
    else:
        optimizer = model.cuda().configure_optimizers()
        held = fitprof.Profiler(model, optimizer, mlflow=False, verbose=False, strict=True)
        with pytest.raises(error), held:
            for index, batch in enumerate(held.steps(loader())):
                model.loss([tensor.cuda() for tensor in batch]).backward()
                optimizer.step()
                fail() if index == step else None
    assert waits == []
    assert held.profile.totals.steps >= step
    assert (
        len(held.profile.traces) == has_note(held.profile, "device was still busy") == (step == 8)
    )
    assert not profiler_api.profiler_recording()


def test_a_paused_window_does_not_count_the_pause_as_the_devices_idling():
    model = Tiny()
    model.on_validation_epoch_end = lambda: time.sleep(0.5)
    figures = fit(model, loader(8), loader(1), ON_GPU | {"max_epochs": 2}).profile.traces[0].figures
    assert figures["steps"] == 3
    assert 0.3 < figures["device_span_us"] / figures["step_us"] < 1.1


@simulated_only
def test_a_synchronising_line_is_named():
    class Reading(Tiny):
        def loss(self, batch):
            for _ in range(5):
                launch(5)
                batch[0].sum().item()
                torch.ones(600, 600) @ torch.ones(600, 600)
            return super().loss(batch)

    found = fit(Reading(), loader(20), options=ON_GPU, **QUICK).profile.findings()
    assert "batch[0].sum().item()" in next(f for f in found if f.id == "host_sync").evidence
