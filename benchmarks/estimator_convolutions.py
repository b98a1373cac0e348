"""The estimated peak of convolutional models on the CPU, against the allocator's events.

None of these models was used to choose the bound on a convolution's scratch memory.
"""

from functools import partial
from statistics import median

import torch
from torch import nn
from torchvision.models import get_model

import fitprof
from benchmarks.common import show
from tests.allocator import real_peak, summed

IMAGES, CLIPS = (8, 3, 128, 128), (2, 3, 8, 64, 64)
CLASSIFIERS = (
    *("alexnet", "vgg11_bn", "squeezenet1_1", "resnext50_32x4d", "regnet_y_400mf"),
    *("mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2_x1_0", "efficientnet_b0"),
    "convnext_tiny",
)


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


def stack(*layers):
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))


def generator():
    return stack(*(nn.ConvTranspose2d(256 >> n, 128 >> n, 4, 2, 1) for n in range(4)))


def autoencoder():
    down = [nn.Conv2d(3, 32, 3, 2, 1), nn.Conv2d(32, 64, 3, 2, 1)]
    return stack(*down, nn.ConvTranspose2d(64, 32, 2, 2), nn.ConvTranspose2d(32, 3, 2, 2))


def dilated_1d():
    return stack(*(nn.Conv1d(64, 64, 3, dilation=1 << n, padding=1 << n) for n in range(6)))


def plain_3d():
    return stack(*(nn.Conv3d(a, b, 3, padding=1) for a, b in ((3, 16), (16, 32), (32, 32))))


def segmenter(name):
    return partial(get_model, name, weights_backbone=None)


def converted(name, **to):
    return lambda: get_model(name).to(**to)


def mixed(name):
    return lambda: Autocast(get_model(name))


REAL = {
    **{name: (partial(get_model, name), IMAGES) for name in CLASSIFIERS},
    "lraspp_mobilenet_v3_large": (segmenter("lraspp_mobilenet_v3_large"), IMAGES),
    "deeplabv3_mobilenet_v3_large": (segmenter("deeplabv3_mobilenet_v3_large"), IMAGES),
    "r3d_18": (partial(get_model, "r3d_18"), CLIPS),
    "r2plus1d_18": (partial(get_model, "r2plus1d_18"), CLIPS),
    "mc3_18, one clip": (partial(get_model, "mc3_18"), (1, *CLIPS[1:])),
    "mobilenet_v2, channels last": (
        converted("mobilenet_v2", memory_format=torch.channels_last),
        IMAGES,
    ),
    "squeezenet1_1, bfloat16": (mixed("squeezenet1_1"), (4, 3, 96, 96)),
    "mobilenet_v3_small, bfloat16": (mixed("mobilenet_v3_small"), IMAGES),
}
SHALLOW = {
    "DCGAN generator": (generator, (32, 256, 4, 4)),
    "autoencoder": (autoencoder, IMAGES),
    "dilated 1-D": (dilated_1d, (8, 64, 2048)),
    "plain 3-D": (plain_3d, (2, 3, 16, 32, 32)),
}


def error(build, shape):
    make_input = partial(torch.randn, shape)
    cost = fitprof.estimate(build(), make_input(), loss=summed, optimizer=torch.optim.Adam)
    return cost.peak_bytes / real_peak(build, make_input) - 1


if __name__ == "__main__":
    setup = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    for title, models in (("torchvision's models", REAL), ("Stacks of 3 to 6 layers", SHALLOW)):
        errors = {name: error(*case) for name, case in models.items()}
        rows = [[name, f"{found:+.1%}"] for name, found in errors.items()]
        rows.append(["median size", f"{median(map(abs, errors.values())):.1%}"])
        show(f"{title} ({setup})", ["model", "error of the peak"], rows)
