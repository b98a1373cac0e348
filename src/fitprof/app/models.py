"""The sample model."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fitprof.app.vision import torchvision


class LeNet(nn.Module):
    """The classic small convolutional network."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)
        self.pool, self.shrink = nn.MaxPool2d(2), nn.AdaptiveMaxPool2d(5)
        self.fc1, self.fc2, self.fc3 = (
            nn.Linear(400, 120),
            nn.Linear(120, 84),
            nn.Linear(84, num_classes),
        )

    def forward(self, images: Tensor) -> Any:
        features = self.shrink(self.conv2(self.pool(self.conv1(images).relu())).relu())
        return self.fc3(self.fc2(self.fc1(features.flatten(1)).relu()).relu())


class Classifier(LightningModule):
    """An image classifier. `network` is "lenet", or the name of a torchvision model."""

    def __init__(self, network: str = "lenet", num_classes: int = 10, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.net: nn.Module = (
            LeNet(num_classes)
            if network == "lenet"
            else torchvision().models.get_model(network, num_classes=num_classes)
        )

    def forward(self, images: Tensor) -> Any:
        return self.net(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        correct = self(batch[0]).argmax(1) == batch[1]
        self.log("val_accuracy", correct.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)
