"""Like all of this folder, these need a GPU or drygpu, and import neither mlflow nor hydra."""

import gc
import os
import statistics
import time
from functools import partial
from itertools import pairwise

import pytest
import torch
from lightning import Callback
from torch import nn

import fitprof
from tests.fake_time import InBackward
from tests.gpu.device import ON_GPU, Launching, calls, launch, simulated_only
from tests.training import At, Tiny, fit, has_note, loader

pytestmark = pytest.mark.gpu
UNTRACED = {"trace": False, "estimate": False, "modules": False, "lines": False}


@pytest.mark.parametrize(
    ("precision", "fused"),
    [("32-true", False), ("16-mixed", False), ("bf16-mixed", False), ("bf16-mixed", True)],
)
def test_phases_modules_and_kernels_in_each_precision(precision, fused):
    model = Launching()
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), fused=fused or None)
    profile = fit(model, loader(18), options=ON_GPU | {"precision": precision}).profile
    metrics, root = profile.metrics(), profile.modules[""]
    # A gradient scaler makes the host wait, so the device then idles while work is launched.
    for ms in (metrics["profile/step/forward_ms"], root.device_forward_ms):
        assert 20 <= ms < 32
    for ms in (metrics["profile/step/backward_ms"], root.device_backward_ms):
        assert 39 <= ms < 52
    assert metrics["profile/trace/kernel_us"] == pytest.approx(3 * 60_000, rel=0.05)
    assert profile.estimate.forward_macs == 4 * 160
    assert profile.setup.optimizer_kernels == ("fused" if fused else "foreach")


@pytest.mark.parametrize("every", [1, 4])
def test_a_hooks_work_on_the_device_is_the_hooks(every):
    class Averaging(Callback):
        def on_train_batch_start(self, trainer, *_):
            launch(15 * every) if trainer.global_step % every == every - 1 else None

    steps = fit(Launching(), loader(22), None, ON_GPU, [Averaging()], **UNTRACED).profile.steps
    assert steps.hooks_ms["Averaging.on_train_batch_start"] == pytest.approx(15, rel=0.1)
    assert steps.phases_ms["forward"] == pytest.approx(20, abs=5)


@simulated_only
@pytest.mark.parametrize("model", [Tiny, Launching])
def test_a_clean_step_takes_few_events_and_never_waits(model):
    kinds, counts = ("event_records", "event_queries", "syncs"), []
    last = 200 if model is Tiny else 40
    looks = [At(step, lambda: counts.append(list(map(calls, kinds)))) for step in (15, last)]
    on_device = [[tensor.cuda() for tensor in batch] for batch in loader(last + 1)]
    fit(model(), torch.utils.data.DataLoader(on_device, None), options=ON_GPU, others=looks)
    records, queries, syncs = ((b - a) / (last - 15) for a, b in zip(*counts))
    assert (records <= 8, queries <= 4 * 9, syncs) == (True, True, 0), (records, queries)


def test_work_on_a_side_stream_is_not_counted_twice():
    class Aside(nn.Module):
        stream = torch.cuda.Stream()

        def __init__(self):
            super().__init__()
            self.inner = nn.Identity()

        def forward(self, x):
            launch(30)
            with torch.cuda.stream(self.stream):
                return self.inner(x)

    model = Tiny()
    model.net.append(Aside())
    profile = fit(model, loader(8), options=ON_GPU, trace=False, estimate=False).profile
    assert 30 <= profile.modules[""].device_forward_ms < 45


def test_a_host_bound_step_adds_up_to_a_stopwatch():
    times = []
    stopwatch = Callback()
    stopwatch.on_train_batch_start = lambda *_: times.append(time.perf_counter())
    data = loader(
        60, collate_fn=lambda rows: time.sleep(0.01) or torch.utils.data.default_collate(rows)
    )
    steps = fit(data=data, options=ON_GPU, others=[stopwatch], **UNTRACED).profile.steps
    gaps = [1000 * (b - a) for a, b in pairwise(times[2:])]
    assert steps.p50_ms == pytest.approx(statistics.median(gaps), rel=0.15)
    assert steps.phases_ms["loader"] == pytest.approx(steps.host_loader_ms, rel=0.1)


def mfu_peak(model, data):
    """The peak that the MFU is a share of."""
    profile = fit(model, data, options=ON_GPU, wait=3, warmup=0, active=1, modules=False).profile
    cost, metrics = profile.estimate, profile.metrics()
    rate = 2000 * (cost.forward_macs + cost.backward_macs) / metrics["profile/step/total_ms"]
    return rate / metrics["profile/throughput/mfu"] / 1e12


@simulated_only
@pytest.mark.parametrize("setting", ["default", "ieee", "tf32", "autocast"])
def test_mfu_weighs_the_peak_by_each_kind_of_work(setting, request):
    model = Tiny()
    model.net = nn.Sequential(
        nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 16, 1), nn.Flatten(), nn.Linear(128, 2)
    )
    convolution, product = 2 * 8 * 16, 3 * 128 * 2  # MACs a sample; the input needs no gradient
    peaks = {"default": (156, 19.5), "ieee": (19.5, 19.5), "tf32": (156, 156)}.get(setting)
    if setting == "autocast":  # the model's own, of which the Trainer knows nothing
        model.loss, peaks = torch.autocast("cuda", torch.bfloat16)(model.loss), (312, 312)
    elif setting != "default":
        for flags in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):
            request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
            flags.fp32_precision = setting
    wanted = (convolution + product) / (convolution / peaks[0] + product / peaks[1])
    assert mfu_peak(model, loader(6)) == pytest.approx(wanted)


def test_counts_of_the_fused_kernels():
    q = torch.randn(2, 4, 16, 8, device="cuda", dtype=torch.float16, requires_grad=True)
    attention = nn.functional.scaled_dot_product_attention
    assert fitprof.estimate(attention, q, q, q).forward_macs == 32_768
    with torch.backends.cudnn.flags(enabled=False):  # drygpu lacks its recurrent layers
        lstm = nn.LSTM(8, 16).cuda()
    assert fitprof.estimate(lstm, torch.randn(5, 2, 8).cuda()).forward_macs == 15_360


def test_a_plain_loops_phases_get_the_devices_time():
    model = Tiny().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model.register_forward_hook(lambda *_: launch(30))
    model.net.register_forward_hook(lambda *call: InBackward.apply(call[2], lambda: launch(40)))
    optimizer.register_step_post_hook(lambda *_: launch(20))
    with fitprof.Profiler(model, optimizer, mlflow=False, verbose=False, strict=True) as held:
        for x in held.steps([torch.ones(4, 8).cuda()] * 28):
            model(x).sum().backward()
            optimizer.step()
    planted, phases = {"forward": 30, "backward": 40, "optimizer": 20}, held.profile.steps.phases_ms
    assert {name: phases[name] for name in planted} == pytest.approx(planted, rel=0.2)
    assert held.profile.estimate.forward_macs == 4 * 160


def test_a_known_gpu_gets_a_predicted_step_beside_the_measured_one():
    profile = fit(Tiny(), loader(12), options=ON_GPU, trace=False).profile
    metrics, phases = profile.metrics(), profile.steps.phases_ms
    predicted = metrics["profile/estimate/step_ms"]
    assert 0.05 < predicted < 2  # a few dozen launches
    measured = phases["forward"] + phases["backward"] + phases["optimizer"]
    assert metrics["profile/estimate/step_error"] == pytest.approx(predicted / measured - 1)
    assert has_note(profile, "not checked on: steps limited by kernel launches")


def test_a_finished_run_leaves_no_garbage_that_aborts_a_forked_worker():
    gc.collect()
    gc.disable()
    try:
        fit(options=ON_GPU, estimate=False)
        if not (child := os.fork()):
            gc.collect()
            os._exit(0)
    finally:
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0
