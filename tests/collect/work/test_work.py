"""The work of real steps, counted from the shapes in a trace."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from fitprof import estimate
from tests import zoo
from tests.training import Tiny, fit, has_note, loader


def test_on_another_system_the_trace_gives_the_counts_and_says_so(no_child, capsys):
    calls, model = [], Tiny()
    model.register_forward_hook(lambda *_: calls.append(1))
    profile = fit(model, verbose=True, peak_flops=1e9).profile
    cost, metrics = profile.estimate, profile.metrics()
    assert (cost.route, cost.parameters, len(calls)) == ("trace", 178, 20)
    assert (cost.forward_macs, cost.backward_macs) == (4 * 160, 4 * (160 + 32))
    assert metrics["profile/throughput/mfu"] == pytest.approx(
        2 * 4 * 352 / profile.steps.total_ms * 1000 / 1e9
    )
    assert not {f"profile/estimate/{n}_bytes" for n in ("peak", "activation")} & metrics.keys()
    assert has_note(profile, "only on Linux")
    assert "will be counted from a trace" in " ".join(capsys.readouterr().out.split())


def test_without_a_trace_either_both_reasons_are_given(no_child):
    profile = fit(trace=False).profile
    assert profile.estimate is None
    assert has_note(profile, "There is no estimate: fitprof can confine")
    assert has_note(profile, "Nor could real steps be counted")


LAYERS = {
    "convolution": (lambda: nn.Conv2d(4, 6, 3, 2, 1, 2, groups=2), (2, 4, 9, 11)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 9)),
    "pooling": (lambda: nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(3, 2)), (2, 1, 9, 9)),
    "upsampling": (
        lambda: nn.Sequential(nn.Conv2d(1, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")),
        (2, 1, 9, 9),
    ),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0), (5, 2, 16)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_trace_gives_what_the_run_on_shapes_does(name, no_child):
    build, shape = LAYERS[name]
    model, x = Tiny(), torch.randn(shape)
    model.net, model.loss = build(), lambda batch: model(batch).sum()
    traced = fit(model, DataLoader([x] * 4, None), wait=2, warmup=0, active=1).profile.estimate
    expected = estimate(model.net, x, loss=torch.sum)
    assert (traced.route, traced.uncounted) == ("trace", [])
    assert (traced.forward_macs, traced.backward_macs) == (
        expected.forward_macs,
        expected.backward_macs,
    )
    assert traced.forward_flops == pytest.approx(expected.forward_flops, rel=0.01)
    assert traced.backward_flops == pytest.approx(expected.backward_flops, rel=0.03)


@pytest.mark.parametrize("name", ["resnet18", "convnext", "gpt2", "llama", "gru", "gan"])
def test_ordinary_models_are_estimated_first_and_pass_the_audit(name):
    profile, _ = zoo.fit(name, "cpu", small=True)
    assert (profile.estimate.route, profile.estimate.macs_error) == ("shapes", 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_passes_the_audit(reentrant):
    class Checkpointed(Tiny):
        def forward(self, x):
            return checkpoint(self.net, x.requires_grad_(), use_reentrant=reentrant)

    cost = fit(Checkpointed(), loader(10)).profile.estimate
    assert (cost.backward_macs, cost.macs_error) == (4 * (320 + 128 + 32 * reentrant), 0)


def test_the_audit_finds_later_steps_that_do_more_than_the_first():
    class Growing(Tiny):
        def loss(self, batch):
            return sum(Tiny.loss(self, batch) for _ in range(2 if self.global_step else 1))

    profile = fit(Growing()).profile
    assert profile.metrics()["profile/estimate/macs_error"] == -0.5
    assert profile.steps.macs == 2 * 4 * 352
    assert has_note(profile, "differ by -50%")


def test_the_audit_replaces_an_estimate_that_made_up_a_wrong_value():
    class Banded(Tiny):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss + super().loss(batch) if 0.51 < loss.item() < 100 else loss

    torch.manual_seed(0)
    cost = fit(Banded()).profile.estimate
    assert (cost.route, cost.forward_macs) == ("trace", 2 * 4 * 160)


class Attending(Tiny):
    """For 4 samples of length n, forward has 4 * (160 * n + 2 * 2 * n * n) MACs."""

    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def loss(self, batch):
        self.clock.spend(10)
        x = self(batch)[:, None]
        return F.scaled_dot_product_attention(x, x, x).sum()


@pytest.mark.parametrize("lengths", [range(5, 8), range(20, 400)], ids=["few", "many"])
def test_flops_a_second_when_shapes_vary(lengths, clock):
    drawn = random.Random(0).choices(lengths, k=60)
    drawn[7:10] = lengths[0], lengths[len(lengths) // 2], lengths[-1]
    data = DataLoader([torch.ones(4, n, 8) for n in drawn], None)
    profile = fit(Attending(clock), data, peak_flops=1e9).profile
    clean = [drawn[point.step] for point in profile.series if point.clean]
    macs = sum(4 * ((160 + 192) * n + (4 + 8) * n * n) for n in clean) / len(clean)
    metrics = profile.metrics()
    assert metrics["profile/throughput/mfu"] == pytest.approx(2 * macs / 0.010 / 1e9, rel=0.01)
    assert "profile/estimate/peak_error" not in metrics


def test_batches_of_almost_one_size_are_not_scaled_to_far_larger_ones(clock):
    data = DataLoader(
        [torch.ones(4, 100 + step if step < 12 else 400, 8) for step in range(30)], None
    )
    profile = fit(Attending(clock), data).profile
    assert "profile/throughput/tflops_per_s" not in profile.metrics()


def test_work_that_shapes_do_not_decide_gives_no_flops_a_second():
    class Uneven(Tiny):
        def loss(self, batch):
            return sum(Tiny.loss(self, batch) for _ in range(1 + self.global_step % 3))

    profile = fit(Uneven(), loader()).profile
    assert "profile/throughput/tflops_per_s" not in profile.metrics()
    assert has_note(profile, "TFLOP/s and MFU are absent")
