"""A timm ResNet on a folder of JPEGs. The table names the expensive transform.

python image_folder.py [FOLDER] [WORKERS]; without a folder, it makes one of noise.
"""

import sys
from pathlib import Path

import lightning
import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import write_jpeg
from torchvision.transforms import v2

from fitprof import ProfilingCallback


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.net = timm.create_model("resnet10t", num_classes=classes)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def noise_folder(root=Path("noise")):
    for index in range(160):
        (root / str(index % 2)).mkdir(parents=True, exist_ok=True)
        image = torch.randint(256, (3, 128, 128), dtype=torch.uint8)
        write_jpeg(image, str(root / str(index % 2) / f"{index}.jpg"))
    return root


def images(root, workers):
    steps = [
        v2.ToImage(),
        v2.GaussianBlur(21),
        v2.RandomResizedCrop(48),
        v2.ToDtype(torch.float, True),
    ]
    return DataLoader(ImageFolder(root, v2.Compose(steps)), 8, shuffle=True, num_workers=workers)


if __name__ == "__main__":
    data = images(
        sys.argv[1] if sys.argv[1:] else noise_folder(), int(sys.argv[2]) if sys.argv[2:] else 1
    )
    callback = ProfilingCallback(transforms=True)
    trainer = lightning.Trainer(max_epochs=1, logger=False, callbacks=[callback])
    trainer.fit(Classifier(len(data.dataset.classes)), data)
