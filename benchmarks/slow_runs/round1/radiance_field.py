"""Lightning-AI/pytorch-lightning 12344: detect_anomaly tripled the step until turned off."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("anomaly",)
GPU = True


class LargeKernels(torch.autograd.Function):
    """Stands for the device time of a full-size layer."""

    @staticmethod
    def forward(ctx, x, nanoseconds):
        ctx.nanoseconds = nanoseconds
        torch.cuda._sleep(nanoseconds)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(2 * ctx.nanoseconds)
        return gradient, None


class Field(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.register_buffer("depths", torch.linspace(2, 6, 64))
        self.register_buffer("frequencies", 2.0 ** torch.arange(10))
        self.layers = nn.ModuleList(nn.Linear(256 if i else 60, 256) for i in range(8))
        self.head = nn.Linear(256, 4)

    def training_step(self, batch, index):
        origins, directions, colours = batch
        points = origins[:, None] + directions[:, None] * self.depths[:, None]
        angles = (points[..., None] * self.frequencies).flatten(2)
        x = torch.cat([angles.sin(), angles.cos()], -1)
        for layer in self.layers:
            x = LargeKernels.apply(F.relu(layer(x)), 800_000)
        rgb, density = self.head(x).split([3, 1], -1)
        thickness = F.softplus(density) / 16
        weights = (1 - torch.exp(-thickness)) * torch.exp(thickness - thickness.cumsum(1))
        return F.mse_loss((weights * rgb.sigmoid()).sum(1), colours)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 5e-4, fused=True)


def train(fixed, watch):
    rays = torch.rand(100, 3, 1024, 3)
    loader = DataLoader(TensorDataset(*rays.unbind(1)), batch_size=None, pin_memory=True)
    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=1,
        max_epochs=1,
        detect_anomaly=not fixed,  # cause
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Field(), loader)
