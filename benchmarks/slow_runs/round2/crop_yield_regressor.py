"""torchgeo/torchgeo 1754: each sample loaded the whole archive until the arrays were cached."""

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORDS = ("np.load", "npz", "read_array", "zipfile", "whole file", "entire file", "read_archive")


class Counties(Dataset):
    def __init__(self, path, keep):
        self.path = path
        self.kept = self.read_archive() if keep else None

    def read_archive(self):
        with np.load(self.path) as archive:  # cause
            return archive["bands"], archive["yields"]  # cause

    def __len__(self):
        return 256

    def __getitem__(self, index):
        bands, yields = self.kept or self.read_archive()  # cause
        return torch.from_numpy(bands[index]).float() / 255, yields[index]


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(9, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 1),
        )

    def training_step(self, batch, index):
        bands, yields = batch
        return nn.functional.mse_loss(self.net(bands).squeeze(1), yields)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def train(fixed, watch):
    rng = np.random.default_rng(0)
    bands = rng.integers(0, 256, (256, 9, 32, 32), dtype=np.uint8)
    np.savez("counties.npz", bands=bands, yields=rng.random(256, dtype=np.float32))
    loader = DataLoader(Counties("counties.npz", keep=fixed), batch_size=32, shuffle=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=10,
        callbacks=watch.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regressor(), loader)
