"""SimCLR trains a small convolutional encoder in Lightning on two views of each image."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def stage(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def augment(images):
    """Flips and jitters a whole batch at once, each image in its own way."""
    flip, contrast, brightness = torch.rand(3, len(images), 1, 1, 1, device=images.device)
    images = torch.where(flip < 0.5, images.flip(-1), images)
    return images * (0.6 + 0.8 * contrast) + 0.4 * (brightness - 0.5)


class SimCLR(lightning.LightningModule):
    def __init__(self, temperature=0.5):
        super().__init__()
        self.temperature = temperature
        self.encoder = nn.Sequential(
            stage(3, 32),
            stage(32, 64),
            stage(64, 128),
            stage(128, 256),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.projector = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64))

    def training_step(self, batch, index):
        (images,) = batch
        views = augment(torch.cat([images, images]))
        z = F.normalize(self.projector(self.encoder(views)), dim=1)
        similarity = (z @ z.T / self.temperature).fill_diagonal_(float("-inf"))
        partners = torch.arange(len(z), device=self.device).roll(len(images))
        loss = F.cross_entropy(similarity, partners)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.06, momentum=0.9, weight_decay=5e-4)


def train(fixed, watch):
    model = SimCLR().to(memory_format=torch.channels_last)
    data = TensorDataset(torch.randn(64 * 60, 3, 32, 32))
    loader = DataLoader(data, batch_size=64, shuffle=True, drop_last=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(model, loader)
