"""These need a GPU, and import neither mlflow nor hydra."""

import statistics
import time

import pytest
import torch
from torch import nn

import fitprof
from tests.training import At, Tiny, fit, loader, profiler, trainer

pytestmark = pytest.mark.gpu
ON_GPU = {"accelerator": "cuda", "devices": 1}


class Heavy(Tiny):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(8, 4096), *(nn.Linear(4096, 4096) for _ in range(6)), nn.Linear(4096, 2)
        )


def synchronised_ms(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start), result


def test_phases_match_a_synchronised_reference():
    model, data = Heavy(), loader(40, 4096)
    metrics = fit(model, data, options=ON_GPU).profile.metrics()
    model, batch, times = model.cuda(), [tensor.cuda() for tensor in next(iter(data))], []
    for _ in range(10):
        forward, loss = synchronised_ms(lambda: model.loss(batch))
        times.append((forward, synchronised_ms(loss.backward)[0]))
    forward, backward = map(statistics.median, zip(*times))
    assert metrics["profile/step/forward_ms"] == pytest.approx(forward, rel=0.15)
    assert metrics["profile/step/backward_ms"] == pytest.approx(backward, rel=0.15)
    assert metrics["profile/trace/kernels"] > 0


def test_no_clean_step_synchronises(monkeypatch):
    calls, counts, synchronize = [], [], torch.cuda.synchronize
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *args: calls.append(synchronize(*args)))
    marks = [At(index, lambda: counts.append(len(calls))) for index in (15, 39)]
    fit(Heavy(), loader(40, 256), options=ON_GPU, others=marks)
    assert counts[0] == counts[1]


def test_steps_after_a_trace_are_about_as_fast_as_before():
    series = fit(data=loader(400), options=ON_GPU, wait=200).profile.series
    before, after = (
        [p.total_ms for p in part if p.clean] for part in (series[50:200], series[250:])
    )
    ratio = statistics.median(after) / statistics.median(before)
    print(f"steps after a trace take {ratio:.2f} times as long")
    assert ratio < 1.5


def test_the_estimate_is_near_the_allocators_peak_which_is_not_reset():
    torch.cuda.reset_peak_memory_stats()
    metrics = fit(Heavy(), loader(14, 4096), options=ON_GPU).profile.metrics()
    assert metrics["profile/memory/peak_bytes"] == torch.cuda.max_memory_allocated()
    assert abs(metrics["profile/estimate/peak_error"]) < 0.15


def test_counts_of_the_fused_kernels():
    q = torch.randn(2, 4, 16, 8, device="cuda", dtype=torch.float16, requires_grad=True)
    assert (
        fitprof.estimate(nn.functional.scaled_dot_product_attention, q, q, q).forward_macs == 32_768
    )
    assert (
        fitprof.estimate(nn.LSTM(8, 16).cuda(), torch.randn(5, 2, 8).cuda()).forward_macs == 15_360
    )


def test_out_of_memory_saves_the_allocators_snapshot():
    callback = profiler()
    with pytest.raises(torch.OutOfMemoryError):
        trainer(callback, At(3, lambda: torch.empty(1 << 42, device="cuda")), **ON_GPU).fit(
            Tiny(), loader()
        )
    assert (callback.run_dir / "allocator_snapshot.rank0.pickle").exists()


def test_fsdp_trains_and_says_why_it_has_no_estimate():
    profile = fit(options=ON_GPU | {"strategy": "fsdp"}, benchmark=True).profile
    assert (profile.totals.steps, profile.estimate) == (20, None)
    assert any("sharded" in note for note in profile.notes)
