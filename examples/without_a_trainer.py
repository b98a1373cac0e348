"""The estimate, the module table and sections, on resnet18.

In a notebook, an estimate, a profile or a Timings at the end of a cell shows as HTML tables.
"""

import torch
from torchvision.models.resnet import BasicBlock, ResNet

import fitprof


@fitprof.profile_modules(enable=True, profile_gpu=True, skip_first=True)
class ResNet18(ResNet):
    def __init__(self):
        super().__init__(BasicBlock, [2, 2, 2, 2])


if __name__ == "__main__":
    model, images = ResNet18(), torch.randn(4, 3, 128, 128)

    estimate = fitprof.estimate(model, images, optimizer=torch.optim.AdamW)
    print(estimate)
    print("The largest batch in 8 GiB:", estimate.max_batch_size(8 << 30))

    with fitprof.Timings() as timings:
        for _ in range(3):
            with fitprof.section("step"):
                model(images).sum().backward()
    print(model)
    print(timings)
