"""pytorch/pytorch 9406: distances came from a broadcast difference, not from a matrix product."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("cdist", "pdist", "broadcast", "pairwise", "large intermediate", "large temporar")


class DeepKernel(lightning.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.features = nn.Sequential(
            nn.Linear(90, 1024), nn.ReLU(), nn.Linear(1024, 768), nn.ReLU(), nn.Linear(768, 64)
        )
        self.noise = nn.Parameter(torch.zeros(()))

    def squared_distances(self, points):
        if self.fixed:
            lengths = points.square().sum(1)
            return (lengths[:, None] + lengths - 2 * points @ points.T).clamp_min(0)
        return (points[:, None] - points[None]).square().sum(-1)  # cause

    def training_step(self, batch):
        inputs, targets = batch
        kernel = torch.exp(-0.5 * self.squared_distances(self.features(inputs)))
        factor = torch.linalg.cholesky(kernel + self.noise.exp() * torch.eye(len(kernel)))
        whitened = torch.linalg.solve_triangular(factor, targets, upper=False)
        return (0.5 * whitened.square().sum() + factor.diagonal().log().sum()) / len(kernel)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4, fused=True)


def train(fixed, watch):
    inputs = torch.randn(60 * 256, 90)
    data = TensorDataset(inputs, inputs[:, :1].sin())
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_steps=60,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(DeepKernel(fixed), DataLoader(data, 256, shuffle=True))
