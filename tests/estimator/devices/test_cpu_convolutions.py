"""Peaks of convolutions on the CPU, against the allocator's events."""

from functools import partial

import pytest
import torch
from torch import nn

from fitprof import estimate
from tests.allocator import real_peak, summed

needs_avx2 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2", reason="the errors were measured with AVX2"
)
SEQUENCE, IMAGE, VOLUME = (2000,), (40, 44), (10, 12, 14)
PLAIN = partial(nn.Conv2d, 12, 12, 3, padding=1)

# A layer from twelve channels to twelve, the batch, and the size of a sample.
LAYERS = {
    "padded blocks": (PLAIN, 3, IMAGE),
    "one small image": (PLAIN, 1, (36, 40)),
    "large batch": (PLAIN, 16, (20, 20)),
    "one tap": (partial(nn.Conv2d, 12, 12, 1), 3, IMAGE),
    "volumes": (partial(nn.Conv3d, 12, 12, 3, padding=1), 2, VOLUME),
    "one volume": (partial(nn.Conv3d, 12, 12, 3, padding=1), 1, VOLUME),
    "dilated": (partial(nn.Conv1d, 12, 12, 3, dilation=8, padding=8), 4, SEQUENCE),
    "strided": (partial(PLAIN, stride=2), 4, (64, 64)),
    "grouped": (partial(PLAIN, groups=2), 3, IMAGE),
    "depthwise": (partial(PLAIN, groups=12), 3, IMAGE),
    "transposed": (partial(nn.ConvTranspose2d, 12, 12, 4, 2, 1), 2, (16, 16)),
    "transposed, uneven": (partial(nn.ConvTranspose2d, 12, 12, 3, 2), 2, (16, 16)),
    "transposed volumes": (partial(nn.ConvTranspose3d, 12, 12, 2, 2), 2, (4, 4, 4)),
}


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


def error(name, kind=nn.Sequential, **to):
    layer, batch, size = LAYERS[name]

    def build():
        return kind(layer(), nn.ReLU(), layer()).to(**to)

    def make_input():
        return torch.randn(batch, 12, *size).to(**to)

    found = estimate(build(), make_input(), loss=summed, optimizer=torch.optim.Adam)
    return found.peak_bytes / real_peak(build, make_input) - 1


# Scratch memory is a larger part of two layers' peak than of any real model's.
@needs_avx2
@pytest.mark.parametrize("name", LAYERS)
def test_peak_in_float32(name):
    most = 0.55 if name == "one tap" else 0.25  # on one thread, that one needs no scratch at all
    assert -0.12 < error(name) < most


@pytest.mark.parametrize("name", ["volumes", "dilated", "grouped", "transposed"])
def test_peak_in_float64(name):
    assert -0.03 < error(name, dtype=torch.float64) < 0.15


@pytest.mark.parametrize("name", ["padded blocks", "large batch", "transposed volumes"])
def test_peak_without_onednn(name, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert -0.03 < error(name) < 0.3


@needs_avx2
@pytest.mark.parametrize("name", ["one tap", "depthwise"])
def test_peak_under_autocast(name):
    assert -0.03 < error(name, kind=Autocast) < 0.3


@needs_avx2
@pytest.mark.parametrize("name", ["padded blocks", "transposed"])
def test_peak_in_channels_last(name):
    assert abs(error(name, memory_format=torch.channels_last)) < 0.03


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.channels_last_3d])
def test_results_are_laid_out_as_the_kernels_leave_them(layout, transposed):
    rank = 2 if layout == torch.channels_last else 3
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(16, 2, 3).to(memory_format=layout)

    def strides(x):
        out = layer(x)
        grads = torch.autograd.grad(out, (x, layer.weight), torch.ones_like(out))
        return [tensor.stride() for tensor in (out, *grads)]

    def check(x):
        assert strides(x) == real

    x = torch.zeros(2, 16, *[6] * rank, requires_grad=True)
    real = strides(x)
    assert estimate(check, x).route == "shapes"
